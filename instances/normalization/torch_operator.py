"""The normalisations as functions and as torch operators, with their derivatives."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner import Dispatcher, Operation
from tuner.instances import normalization
from tuner.instances.layers import leaves_to_torch
from tuner.instances.normalization.forward_problems import UPCASTS, in_autocast
from tuner.instances.normalization.in_torch import functional_norm
from tuner.instances.normalization.problem import is_channels_last
from tuner.instances.normalization.target import NormalizationTarget
from tuner.instances.torch_operators import Forced, as_list, detach_if_view, name_of

BoundLaunch = Callable[[], Sequence[Tensor]]  # returns y, the mean and the inverse standard deviation


class _Backward(Dispatcher):
    _target_type = NormalizationTarget


norm_bwd = _Backward(normalization.BACKWARD)


class Normalizer(Dispatcher):
    """The dispatcher of a forward norm. A call returns only y, and the statistics are kept for the backward pass.

    Its own methods take `size`, which is the normalised shape or the number of groups.
    """

    _target_type = NormalizationTarget

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self.is_grouped, self.is_centered = (
            operation is normalization.GROUP_NORM,
            operation is not normalization.RMS_NORM,
        )
        self._upcasts, self._operator = UPCASTS[operation.name], _forward_operator(self)
        self._through_library = self._with_bias if self.is_centered else self._without_bias

    def __call__(self, *args: Any, instance: Forced = None, **kwargs: Any) -> Any:
        return Dispatcher.__call__(self, *args, instance=instance, **kwargs)[
            0
        ]  # torch 2.11 cannot trace `super()` here

    def launch(self, x: Tensor, size: Any, weight: Any, bias: Any, eps: Any, activation: Any, instance: Forced) -> Any:
        """Run the operation and return y, the mean and the inverse standard deviation. Gradients must be off."""
        args, kwargs = self._arguments(x, size, weight, bias, eps, activation)
        return Dispatcher.__call__(self, *args, instance=instance, **kwargs)

    def cached_launch(self, x: Any, size: Any, weight: Any, bias: Any, eps: Any, activation: Any) -> BoundLaunch | None:
        """Return the cached launch bound to these arguments, or None.

        There is one if the arguments are plain tensors on a GPU and a call like this has been made before.
        """
        tensors: list[Tensor] = []
        args, kwargs = self._arguments(x, size, weight, bias, eps, activation)
        settings = self._settings and self._settings()
        run = self._launches.get(self._native_key(args, kwargs, None, settings, tensors))
        return run and partial(run, tensors)

    def _arguments(self, x: Any, size: Any, weight: Any, bias: Any, eps: Any, activation: Any) -> tuple[Any, Any]:
        args = (x, size, weight, bias, eps) if self.is_centered else (x, size, weight, eps)
        return args, {"activation": activation} if activation else {}

    def apply(
        self, x: Tensor, size: Any, weight: Any, bias: Any, eps: Any, activation: Any, instance: Forced
    ) -> Tensor:
        """Return y with autograd support. Only a compiled graph uses the operator, which costs far more host time."""
        if torch.compiler.is_compiling():
            upcasts = self._upcasts and x.is_cuda and in_autocast()
            return self._operator(x, weight, bias, as_list(size), eps, activation, upcasts, name_of(instance))[0]
        launch = partial(self.launch, x, size, weight, bias, eps, activation, instance)
        return launch_with_autograd(launch, x, weight, bias, (self, size, eps, activation))

    def _with_bias(
        self,
        x: Tensor,
        size: Any = None,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        normalized_shape: Any = None,
        num_groups: Any = None,
        activation: str | None = None,
        instance: Forced = None,
    ) -> tuple[Tensor]:
        size = size if size is not None else num_groups if self.is_grouped else normalized_shape
        return (self.apply(x, size, weight, bias, eps, activation, instance),)

    def _without_bias(
        self, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None, *, instance: Forced = None
    ) -> tuple[Tensor]:
        return (self.apply(x, normalized_shape, weight, None, eps, None, instance),)


def _gradients(ctx: Any, dy: Tensor, backward: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """Return the gradients of x, the weight and the bias."""
    (x, mean, inv_std, weight, bias), (function, size, eps, activation) = ctx.saved_tensors, ctx.call
    wanted = ctx.needs_input_grad[:3]
    if (backward is norm_bwd and leaves_to_torch(dy, x)) or torch.is_grad_enabled():
        return _torchs_gradients(function, dy, (x, weight, bias), wanted, size, eps, activation)
    kind = ((), size) if function.is_grouped else (size if isinstance(size, Sequence) else (size,), 0)
    frozen = not (wanted[1] or wanted[2])
    gradients = backward(dy, x, mean, inv_std, weight, bias, *kind, function.is_centered, activation, frozen)
    if frozen:
        return gradients if isinstance(gradients, Tensor) else gradients[0], None, None
    return gradients[0], gradients[1] if wanted[1] else None, gradients[2] if wanted[2] else None


def _torchs_gradients(
    function: Normalizer,
    dy: Tensor,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    size: Any,
    eps: Any,
    activation: Any,
) -> Any:
    """Compute the gradients through torch's autograd, so that they can be differentiated again."""
    # Torch 2.11 would read the memory of a zero tensor.
    dy = torch.zeros_like(inputs[0], dtype=dy.dtype) if dy._is_zerotensor() else dy
    with torch.enable_grad():
        # Differentiate views. Otherwise a weight that x itself depends on would get that path's gradient twice.
        inputs = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        weight, bias = (tensor if tensor is None else tensor.float() for tensor in inputs[1:])
        size = size if function.is_grouped else as_list(size)
        y = functional_norm(inputs[0].float(), size, weight, bias, eps, activation, function.is_centered).to(dy.dtype)
    sources = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
    gradients = iter(torch.autograd.grad(y, sources, dy, create_graph=torch.is_grad_enabled()))
    return tuple(next(gradients) if needed else None for needed in wanted)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, call: Any, launch: BoundLaunch) -> Tensor:
        y, mean, inv_std = launch()
        ctx.call = call
        ctx.save_for_backward(x, mean, inv_std, weight, bias)
        return detach_if_view(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *_gradients(ctx, dy, norm_bwd), None, None


# `apply` without its preparations for `torch.func`, which cost host time on every call.
_apply = super(torch.autograd.Function, _Normalize).apply


def launch_with_autograd(launch: BoundLaunch, x: Tensor, weight: Any, bias: Any, call: Any) -> Tensor:
    """Run `launch` and return y. The backward pass reads `call`: the `Normalizer`, size, eps and activation."""
    return _apply(x, weight, bias, call, launch) if torch.is_grad_enabled() else launch()[0]


def _forward_operator(function: Normalizer) -> Any:
    def size_of(lengths: list[int]) -> Any:
        return lengths[0] if function.is_grouped else lengths

    @torch.library.custom_op(f"tuner::{function.operation.name}", mutates_args=())
    def operator(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        size: list[int],
        eps: float | None,
        activation: str | None,
        upcasts: bool,
        instance: str | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        before = in_autocast()
        torch.set_autocast_enabled("cuda", upcasts)  # as it was when the graph was traced
        try:
            y, mean, inv_std = function.launch(x, size_of(size), weight, bias, eps, activation, instance)
        finally:
            torch.set_autocast_enabled("cuda", before)
        return detach_if_view(y), detach_if_view(mean), detach_if_view(inv_std)

    @operator.register_fake
    def _(x: Tensor, weight: Any, bias: Any, size: Any, eps: Any, activation: Any, upcasts: bool, instance: Any) -> Any:
        rows = x.shape[0] * size[0] if function.is_grouped else math.prod(x.shape[: -len(size)])
        mean, inv_std = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
        return _empty_like(x, torch.float32 if upcasts else x.dtype), mean, inv_std

    def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        x, weight, bias, size, eps, activation = inputs[:6]
        ctx.call = function, size_of(size), eps, activation
        ctx.save_for_backward(x, *output[1:], weight, bias)
        ctx.mark_non_differentiable(*output[1:])

    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
        return *_gradients(ctx, dy, _backward_operator), *[None] * 5

    operator.register_autograd(backward, setup_context=keep)
    return operator


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    layout = last if is_channels_last(x.shape, x.stride()) else torch.contiguous_format
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=layout)


@torch.library.custom_op("tuner::norm_bwd", mutates_args=())
def _backward_operator(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: list[int],
    num_groups: int,
    centered: bool,
    activation: str | None,
    frozen: bool,
) -> list[Tensor]:
    gradients = norm_bwd(dy, x, mean, inv_std, weight, bias, normalized_shape, num_groups, centered, activation, frozen)
    return list(map(detach_if_view, [gradients] if isinstance(gradients, Tensor) else gradients))


@_backward_operator.register_fake
def _(dy: Tensor, x: Tensor, mean: Any, inv_std: Any, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    parameters = () if rest[-1] else (bias if weight is None else weight, bias)
    return [_empty_like(x, x.dtype), *(tensor.new_empty(tensor.shape) for tensor in parameters if tensor is not None)]


layer_norm, rms_norm = Normalizer(normalization.LAYER_NORM), Normalizer(normalization.RMS_NORM)
group_norm = Normalizer(normalization.GROUP_NORM)
