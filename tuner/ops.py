"""The built-in operations, as functions. Each is a `tuner.Dispatcher`."""

from tuner.dispatch.dispatcher import Dispatcher
from tuner.instances.conv2d_bwd_weight import OPERATION as _CONV2D_BWD_WEIGHT
from tuner.instances.norm_bwd_gamma_beta import OPERATION as _NORM_BWD_GAMMA_BETA
from tuner.instances.pairwise_distance import OPERATION as _PAIRWISE_DISTANCE
from tuner.instances.reduce import OPERATION as _REDUCE
from tuner.instances.transfer import OPERATION as _TRANSFER

__all__ = ["conv2d_bwd_weight", "norm_bwd_gamma_beta", "pairwise_distance", "reduce", "transfer"]

conv2d_bwd_weight = Dispatcher(_CONV2D_BWD_WEIGHT)
norm_bwd_gamma_beta = Dispatcher(_NORM_BWD_GAMMA_BETA)
pairwise_distance = Dispatcher(_PAIRWISE_DISTANCE)
reduce = Dispatcher(_REDUCE)
transfer = Dispatcher(_TRANSFER)
