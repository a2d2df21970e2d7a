"""The built-in operations, as functions. Each is a `tuner.Dispatcher`."""

from tuner.library.distance import pairwise_distance, pairwise_distance_bwd
from tuner.library.parameters import conv2d_bwd_weight, norm_bwd_gamma_beta
from tuner.library.reduce import reduce
from tuner.library.transfer import transfer

__all__ = [
    "conv2d_bwd_weight",
    "norm_bwd_gamma_beta",
    "pairwise_distance",
    "pairwise_distance_bwd",
    "reduce",
    "transfer",
]
