"""Drop-in replacements for torch's layers, which run the tuned operations.

Each is a subclass with the same state dict. Where the operations do not take its tensors, it runs torch's `forward`.
"""

from typing import TypeVar

import torch

from tuner.errors import ArgumentError
from tuner.instances.conv2d_bwd_weight.layers import Conv2d
from tuner.instances.normalization.fusing import EmbeddingSiLU, fuse_activations
from tuner.instances.normalization.layers import GroupNorm, LayerNorm, RMSNorm

__all__ = ["Conv2d", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_LAYERS = (LayerNorm, RMSNorm, GroupNorm, Conv2d)

for _layer in (*_LAYERS, EmbeddingSiLU):
    _layer.__module__ = __name__  # a pickled model names its classes, and only this module's name is stable


def convert(model: _Model) -> _Model:
    """Turn each `torch.nn.LayerNorm`, `RMSNorm`, `GroupNorm` and `Conv2d` into ours, in place, and return the model.

    The modules' class changes, so parameters, hooks and optimisers stay as they are. Subclasses of torch's layers are
    left alone, since they may compute something else. A `GroupNorm` takes over the SiLU that alone follows it.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    replacements = {layer.__base__: layer for layer in _LAYERS}
    for module in model.modules():
        if type(module) in replacements:
            module.__class__ = replacements[type(module)]
    fuse_activations(model)
    return model
