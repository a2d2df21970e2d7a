"""`LayerNorm` and `GroupNorm`, with their parameters' gradients from `norm_bwd_gamma_beta`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuner.instances.layers import INPUT_ALONE, autocast_inputs, leaves_to_torch, memory_format_of, takes_over
from tuner.instances.norm_bwd_gamma_beta.torch_operator import norm_bwd_gamma_beta

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default
_group_norm_backward = torch.ops.aten.native_group_norm_backward.default


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the gradients of its weight and bias from `ops.norm_bwd_gamma_beta`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not takes_over(input, weight):
            return super().forward(input)
        if input.is_cuda and torch.is_autocast_enabled("cuda"):
            input, weight, bias = autocast_inputs(torch.float32, input, weight, bias)
        apply = LayerNormalisation.apply if is_dynamo_compiling() else _apply_layer_norm
        return apply(input.contiguous(), weight, bias, self.normalized_shape, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the gradients of its weight and bias from `ops.norm_bwd_gamma_beta`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not takes_over(input, weight) or input.dim() < 2 or input.numel() == self.num_groups:
            return super().forward(input)
        if input.is_cuda and torch.is_autocast_enabled("cuda"):
            input, weight, bias = autocast_inputs(torch.float32, input, weight, bias)
        # torch's kernels for a GPU read channels first only.
        x = input.contiguous() if input.is_cuda else input.contiguous(memory_format=memory_format_of(input))
        return GroupNormalisation.apply(x, weight, bias, self.num_groups, self.eps)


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
        if leaves_to_torch(dy, x):
            return *_layer_norm_backward(*arguments, wanted), None, None
        dx = _layer_norm_backward(*arguments, INPUT_ALONE)[0] if wanted[0] else None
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
        if leaves_to_torch(dy, x):  # through autograd, since torch's backward kernel has no derivative either
            dy = torch.zeros_like(x) if dy._is_zerotensor() else dy  # torch 2.11 reads a lazy zero's memory
            with torch.enable_grad():
                y = torch.nn.functional.group_norm(x, groups, weight, bias, ctx.eps)
            sources = [each for each, needed in zip((x, weight, bias), wanted, strict=True) if needed]
            found = iter(torch.autograd.grad(y, sources, dy, create_graph=torch.is_grad_enabled()))
            return *(next(found) if needed else None for needed in wanted), None, None
        dy, planes = dy.contiguous(memory_format=memory_format_of(x)), _planes(x)
        dx = None
        if wanted[0]:
            dx = _group_norm_backward(dy, x, mean, inv_std, weight, *planes, groups, INPUT_ALONE)[0]
        full, stats = (planes[0], groups, -1, planes[2]), (planes[0], groups, 1, 1)
        views = dy.view(full), x.view(full), mean.view(stats), inv_std.view(stats)
        dgamma, dbeta = norm_bwd_gamma_beta(*views, (0, 3), out_dtype=weight.dtype)
        return dx, dgamma.view(-1), dbeta.view(-1) if wanted[2] else None, None, None


def _planes(x: Tensor) -> tuple[int, int, int]:
    batch, channels = x.shape[:2]
    return batch, channels, x.numel() // (batch * channels)


# `apply` without its preparations for `torch.func`. A transformer's forward pass is often bound by the host.
_apply_layer_norm = super(torch.autograd.Function, LayerNormalisation).apply
