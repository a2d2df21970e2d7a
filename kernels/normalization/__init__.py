"""Layer, RMS and group norm. The statistics are over K, and each `group` indices of M share them.

Each kernel that is not alone in its call starts while the one before it is finishing, as `norm_bwd_gamma_beta`'s do.
Every sum has a fixed order, so results are bitwise repeatable.
"""
