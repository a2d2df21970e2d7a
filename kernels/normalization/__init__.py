"""The kernels of layer, RMS and group norm. The statistics are over K, and each `group` indices of M share them.

In a call with several kernels, each starts while the one before it is finishing, as in `norm_bwd_gamma_beta`. Every sum
has a fixed order, so results are bitwise repeatable.
"""
