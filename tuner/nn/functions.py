"""The layers for autograd. Each runs torch's forward kernel, and torch's backward kernel for the input alone.

The operations have no derivatives, so a backward pass that must itself be differentiated is all torch's.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.library.parameters import layer_conv2d_bwd_weight, norm_bwd_gamma_beta
from tuner.library.reduce import reduce

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default
_group_norm_backward = torch.ops.aten.native_group_norm_backward.default
_convolution_backward = torch.ops.aten.convolution_backward.default
_INPUT_ALONE = (True, False, False)


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Channels last if the tensor is that and not contiguous too."""
    if tensor.dim() in (4, 5) and not tensor.is_contiguous():
        last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        if tensor.is_contiguous(memory_format=last):
            return last
    return torch.contiguous_format


class LayerNormalisation(torch.autograd.Function):
    """x is contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Any, eps: float) -> Tensor:
        y, mean, inv_std = torch.native_layer_norm(x, shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, inv_std, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, mean, inv_std, weight, bias), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        dy = dy.contiguous()
        arguments = dy, x, weight.shape, mean, inv_std, weight, bias
        if torch.is_grad_enabled():
            return *_layer_norm_backward(*arguments, wanted), None, None
        dx = _layer_norm_backward(*arguments, _INPUT_ALONE)[0] if wanted[0] else None
        columns = weight.numel()
        matrices = dy.view(-1, columns), x.view(-1, columns), mean.view(-1, 1), inv_std.view(-1, 1)
        dgamma, dbeta = norm_bwd_gamma_beta(*matrices, 0, out_dtype=weight.dtype)
        if weight.dim() > 1:
            dgamma, dbeta = dgamma.view(weight.shape), dbeta.view(weight.shape)
        return dx, dgamma, dbeta if wanted[2] else None, None, None


class GroupNormalisation(torch.autograd.Function):
    """x is dense, in a memory format that torch's kernel takes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, eps: float) -> Tensor:
        y, mean, inv_std = torch.native_group_norm(x, weight, bias, *_planes(x), groups, eps)
        ctx.save_for_backward(x, mean, inv_std, weight, bias)
        ctx.groups, ctx.eps = groups, eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, mean, inv_std, weight, bias), wanted, groups = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.groups
        if torch.is_grad_enabled():  # torch's backward kernel has no derivative either
            y = torch.nn.functional.group_norm(x, groups, weight, bias, ctx.eps)
            sources = [each for each, needed in zip((x, weight, bias), wanted, strict=True) if needed]
            found = iter(torch.autograd.grad(y, sources, dy, create_graph=True))
            return *(next(found) if needed else None for needed in wanted), None, None
        dy, planes = dy.contiguous(memory_format=memory_format_of(x)), _planes(x)
        dx = None
        if wanted[0]:
            dx = _group_norm_backward(dy, x, mean, inv_std, weight, *planes, groups, _INPUT_ALONE)[0]
        full, stats = (planes[0], groups, -1, planes[2]), (planes[0], groups, 1, 1)
        views = dy.view(full), x.view(full), mean.view(stats), inv_std.view(stats)
        dgamma, dbeta = norm_bwd_gamma_beta(*views, (0, 3), out_dtype=weight.dtype)
        return dx, dgamma.view(-1), dbeta.view(-1) if wanted[2] else None, None, None


def _planes(x: Tensor) -> tuple[int, int, int]:
    batch, channels = x.shape[:2]
    return batch, channels, x.numel() // (batch * channels)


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
            y.is_contiguous() and memory_format_of(x) == torch.contiguous_format
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), wanted, window, groups = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.window, ctx.groups
        rest = weight.shape[:1], *window, False, (0, 0), groups
        if torch.is_grad_enabled():
            return *_convolution_backward(dy, x, weight, *rest, wanted), None, None, None, None
        # torch would make these same copies, and made here they serve all three gradients.
        layout = torch.channels_last if ctx.channels_last else torch.contiguous_format
        dy, x = dy.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
        dx = _convolution_backward(dy, x, weight, *rest, _INPUT_ALONE)[0] if wanted[0] else None
        dw = layer_conv2d_bwd_weight(x, weight.shape, dy, *window, groups)
        return dx, dw, reduce(dy, "sum", (0, 2, 3)) if wanted[2] else None, None, None, None, None
