"""The layers `LayerNorm`, `RMSNorm` and `GroupNorm`, which run the corresponding operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner import ArgumentError
from tuner.instances.layers import is_plain
from tuner.instances.normalization.torch_operator import (
    Normalizer,
    group_norm,
    launch_with_autograd,
    layer_norm,
    rms_norm,
)
from tuner.runtime.torch_api import is_eager


def _normalize(
    function: Normalizer, x: Tensor, size: Any, weight: Any, bias: Any, eps: Any, activation: str | None = None
) -> Tensor | None:
    """Return y, or None if the layer must run torch's `forward`.

    Layer and RMS norm give a contiguous y, as in torch.
    """
    if is_eager():
        # A transformer's forward pass is often bound by the host, and a cached launch has passed the checks below.
        launch = function.cached_launch(x, size, weight, bias, eps, activation)
        if launch and (function.is_grouped or x.is_contiguous()):
            return launch_with_autograd(launch, x, weight, bias, (function, size, eps, activation))
    elif not torch.compiler.is_compiling():
        return None
    if not is_plain(x, weight, bias):
        return None
    if function.is_grouped and (x.dim() < 2 or x.numel() == size):
        return None
    return function.apply(x if function.is_grouped else x.contiguous(), size, weight, bias, eps, activation, None)


class LayerNorm(torch.nn.LayerNorm):
    """A `torch.nn.LayerNorm` that runs `ops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        y = _normalize(layer_norm, input, self.normalized_shape, self.weight, self.bias, self.eps)
        return super().forward(input) if y is None else y


class RMSNorm(torch.nn.RMSNorm):
    """A `torch.nn.RMSNorm` that runs `ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        y = _normalize(rms_norm, x, self.normalized_shape, self.weight, None, self.eps)
        return super().forward(x) if y is None else y


class GroupNorm(torch.nn.GroupNorm):
    """A `torch.nn.GroupNorm` that runs `ops.group_norm`. With `activation="silu"` it also applies SiLU."""

    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        if activation not in (None, "silu"):
            raise ArgumentError(f"activation: expected None or 'silu', got {activation!r:.60}")
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        y = _normalize(group_norm, input, self.num_groups, self.weight, self.bias, self.eps, self.activation)
        if y is not None:
            return y
        y = super().forward(input)
        return functional.silu(y) if self.activation else y

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self.activation!r}" * bool(self.activation)
