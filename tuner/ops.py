"""The built-in operations, as functions. Each is a `tuner.Dispatcher`."""

from tuner.instances.conv2d_bwd_weight.torch_operator import conv2d_bwd_weight
from tuner.instances.norm_bwd_gamma_beta.torch_operator import norm_bwd_gamma_beta
from tuner.instances.pairwise_distance.torch_operator import pairwise_distance, pairwise_distance_bwd
from tuner.instances.reduce.torch_operator import reduce
from tuner.instances.transfer.torch_operator import transfer

__all__ = [
    "conv2d_bwd_weight",
    "norm_bwd_gamma_beta",
    "pairwise_distance",
    "pairwise_distance_bwd",
    "reduce",
    "transfer",
]
