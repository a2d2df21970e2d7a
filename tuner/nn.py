"""torch's layers, with their parameters' gradients from the tuned operations.

Each is a subclass with no state of its own. Where there is no such gradient to compute, or the
operations do not take the tensors, it runs torch's `forward`.
"""

from typing import TypeVar

import torch

from tuner.errors import ArgumentError
from tuner.instances.conv2d_bwd_weight.layers import Conv2d
from tuner.instances.norm_bwd_gamma_beta.layers import GroupNorm, LayerNorm

__all__ = ["Conv2d", "GroupNorm", "LayerNorm", "convert"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_LAYERS = (LayerNorm, GroupNorm, Conv2d)

for _layer in _LAYERS:
    _layer.__module__ = __name__  # a model that is saved whole names its classes, and only this name is public


def convert(model: _Model) -> _Model:
    """Turn each `torch.nn.LayerNorm`, `GroupNorm` and `Conv2d` of a model into ours, in place, and return the model.

    Only the modules' class changes, so parameters, hooks and optimisers stay as they are. Subclasses
    of torch's layers are left alone, since they may compute something else.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    ours = {kind.__base__: kind for kind in _LAYERS}
    for module in model.modules():
        if type(module) in ours:
            module.__class__ = ours[type(module)]
    return model
