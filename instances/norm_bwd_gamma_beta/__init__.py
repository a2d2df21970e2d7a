"""`norm_bwd_gamma_beta`: the operation, its torch operator, and the layers that call it."""
