"""The built-in operations, as functions. Each is a `tuner.Dispatcher`."""

from tuner.dispatch.dispatcher import Dispatcher
from tuner.instances.norm_bwd_gamma_beta import OPERATION as _NORM_BWD_GAMMA_BETA
from tuner.instances.reduce import OPERATION as _REDUCE
from tuner.instances.transfer import OPERATION as _TRANSFER

__all__ = ["norm_bwd_gamma_beta", "reduce", "transfer"]

norm_bwd_gamma_beta = Dispatcher(_NORM_BWD_GAMMA_BETA)
reduce = Dispatcher(_REDUCE)
transfer = Dispatcher(_TRANSFER)
