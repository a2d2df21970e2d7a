"""torch's layers, with their parameters' gradients from the tuned operations.

Each is a subclass with no state of its own. Where there is no such gradient to compute, or the
operations do not take the tensors, it runs torch's `forward`.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from tuner.errors import ArgumentError
from tuner.instances.common import FLOATS
from tuner.nn.functions import Convolution, GroupNormalisation, LayerNormalisation, memory_format_of

__all__ = ["Conv2d", "GroupNorm", "LayerNorm", "convert"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_PLAIN = (Tensor, torch.nn.Parameter)
# `apply` without its preparations for `torch.func`. A transformer's forward pass is often bound by the host.
_apply_layer_norm = super(torch.autograd.Function, LayerNormalisation).apply


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the gradients of its weight and bias from `ops.norm_bwd_gamma_beta`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_tuned(input, weight):
            return super().forward(input)
        if input.is_cuda and torch.is_autocast_enabled("cuda"):
            input, weight, bias = _cast(torch.float32, input, weight, bias)
        apply = LayerNormalisation.apply if is_dynamo_compiling() else _apply_layer_norm
        return apply(input.contiguous(), weight, bias, self.normalized_shape, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the gradients of its weight and bias from `ops.norm_bwd_gamma_beta`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_tuned(input, weight) or input.dim() < 2 or input.numel() == self.num_groups:
            return super().forward(input)
        if input.is_cuda and torch.is_autocast_enabled("cuda"):
            input, weight, bias = _cast(torch.float32, input, weight, bias)
        # torch's kernels for a GPU read channels first only.
        x = input.contiguous() if input.is_cuda else input.contiguous(memory_format=memory_format_of(input))
        return GroupNormalisation.apply(x, weight, bias, self.num_groups, self.eps)


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with its weight's gradient from `ops.conv2d_bwd_weight` and its bias's from `ops.reduce`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_tuned(input, weight) or input.dim() not in (3, 4):
            return super().forward(input)
        x, padding = self._padded(input if input.dim() == 4 else input.unsqueeze(0))
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            x, weight, bias = _cast(torch.get_autocast_dtype(device_type), x, weight, bias)
        y = Convolution.apply(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        return y if input.dim() == 4 else y.squeeze(0)

    def _padded(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """x with the padding that a convolution cannot add itself, and the rest of it."""
        if self.padding_mode != "zeros":
            return functional.pad(x, self._reversed_padding_repeated_twice, mode=self.padding_mode), (0, 0)
        if not isinstance(self.padding, str):
            return x, self.padding
        left, right, top, bottom = self._reversed_padding_repeated_twice
        if (left, top) != (right, bottom):
            x = functional.pad(x, (0, right - left, 0, bottom - top))
        return x, (top, left)


def convert(model: _Model) -> _Model:
    """Turn each `torch.nn.LayerNorm`, `GroupNorm` and `Conv2d` of a model into ours, in place, and return the model.

    Only the modules' class changes, so parameters, hooks and optimisers stay as they are. Subclasses
    of torch's layers are left alone, since they may compute something else.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    ours = {kind.__base__: kind for kind in (LayerNorm, GroupNorm, Conv2d)}
    for module in model.modules():
        if type(module) in ours:
            module.__class__ = ours[type(module)]
    return model


def _is_tuned(x: Tensor, weight: Tensor | None) -> bool:
    return (
        torch.is_grad_enabled()
        and type(x) in _PLAIN
        and weight is not None
        and type(weight) in _PLAIN
        and weight.requires_grad
        and x.dtype in FLOATS
        and weight.dtype in FLOATS
        and (x.is_cuda or x.is_cpu)
        and not x.is_nested
        and x.numel() > 0
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _cast(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Any, Any]:
    """What autocast does before torch's own function, which the backward pass has to see too."""
    return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
