"""The built-in operations, as functions. Each is a `tuner.Dispatcher`."""

from tuner.dispatch.dispatcher import Dispatcher
from tuner.instances import norm_bwd_gamma_beta as _norm_bwd_gamma_beta

__all__ = ["norm_bwd_gamma_beta"]

norm_bwd_gamma_beta = Dispatcher(_norm_bwd_gamma_beta.OPERATION)
