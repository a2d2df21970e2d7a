"""`Conv2d`, with its parameters' gradients from `conv2d_bwd_weight` and `reduce`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.instances.conv2d_bwd_weight.torch_operator import conv2d_bwd_weight
from tuner.instances.layers import is_plain, leaves_to_torch
from tuner.instances.reduce.torch_operator import reduce

_convolution_backward = torch.ops.aten.convolution_backward.default


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with its weight's gradient from `ops.conv2d_bwd_weight` and its bias's from `ops.reduce`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not (torch.is_grad_enabled() and is_plain(input, weight) and weight.requires_grad and input.dim() in (3, 4)):
            return super().forward(input)
        x, padding = self._padded(input if input.dim() == 4 else input.unsqueeze(0))
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            x, weight, bias = _autocast_inputs(torch.get_autocast_dtype(device_type), x, weight, bias)
        y = Convolution.apply(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        return y if input.dim() == 4 else y.squeeze(0)

    def _padded(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Pad x where the convolution cannot do so itself, and return it with the padding that is left to add."""
        if self.padding_mode != "zeros":
            return functional.pad(x, self._reversed_padding_repeated_twice, mode=self.padding_mode), (0, 0)
        if not isinstance(self.padding, str):
            return x, self.padding
        left, right, top, bottom = self._reversed_padding_repeated_twice
        if (left, top) != (right, bottom):
            x = functional.pad(x, (0, right - left, 0, bottom - top))
        return x, (top, left)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> Tensor:
        y = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        ctx.save_for_backward(x, weight)
        ctx.window, ctx.groups = (stride, padding, dilation), groups
        # The output shows which format torch chose, unless it has one channel or one pixel.
        ctx.channels_last = y.is_contiguous(memory_format=torch.channels_last) and not (
            y.is_contiguous() and (x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last))
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), wanted, window, groups = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.window, ctx.groups
        rest = weight.shape[:1], *window, False, (0, 0), groups
        if leaves_to_torch(dy, x):
            return *_convolution_backward(dy, x, weight, *rest, wanted), None, None, None, None
        # torch would make the same copies. Making them here lets all three gradients share them.
        layout = torch.channels_last if ctx.channels_last else torch.contiguous_format
        dy, x = dy.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
        dx = _convolution_backward(dy, x, weight, *rest, (True, False, False))[0] if wanted[0] else None
        dw = conv2d_bwd_weight(x, weight.shape, dy, *window, groups)
        return dx, dw, reduce(dy, "sum", (0, 2, 3)) if wanted[2] else None, None, None, None, None


def _autocast_inputs(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Any, Any]:
    """Cast the inputs as autocast would, so that the backward pass sees the cast tensors too."""
    return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
