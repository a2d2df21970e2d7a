"""`pairwise_distance` as an operator, and the operator that its backward pass calls."""

from typing import Any

import torch
from torch import Tensor

from tuner.instances.pairwise_distance import OPERATION, gradient
from tuner.instances.torch_operators import (
    Forced,
    LibraryDispatcher,
    detach_if_view,
    name_of,
    no_derivative,
    refuse_backward,
)

_NORMS = {1: "l1", 2: "euclidean", None: "euclidean"}  # by minkowski's order


def _distances(a: Tensor, b: Tensor, metric: str = "l1", *, p: Any = None, instance: Forced = None) -> Tensor:
    return _operator(a, b, metric, None if p is None else float(p), name_of(instance))


def _gradient(a: Tensor, b: Tensor, dy: Tensor, metric: str = "l1", *, instance: Forced = None) -> Tensor:
    return _gradient_operator(a, b, dy, metric, name_of(instance))


pairwise_distance = LibraryDispatcher(OPERATION, _distances)
pairwise_distance_bwd = LibraryDispatcher(gradient.OPERATION, _gradient)


@torch.library.custom_op("tuner::pairwise_distance", mutates_args=())
def _operator(a: Tensor, b: Tensor, metric: str, p: float | None, instance: str | None) -> Tensor:
    return detach_if_view(pairwise_distance(a, b, metric, p=p, instance=instance))


@_operator.register_fake
def _(a: Tensor, b: Tensor, metric: str, p: float | None, instance: str | None) -> Tensor:
    return a.new_empty((*a.shape[:1], *b.shape[:1]), dtype=torch.float32)


@torch.library.custom_op("tuner::pairwise_distance_bwd", mutates_args=())
def _gradient_operator(a: Tensor, b: Tensor, dy: Tensor, metric: str, instance: str | None) -> Tensor:
    return pairwise_distance_bwd(a, b, dy, metric, instance=instance)


@_gradient_operator.register_fake
def _(a: Tensor, b: Tensor, dy: Tensor, metric: str, instance: str | None) -> Tensor:
    return a.new_empty(a.shape, dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, metric, p, _ = inputs
    ctx.metric = _NORMS.get(p, metric) if metric == "minkowski" else metric
    ctx.save_for_backward(a, b, output if ctx.metric == "euclidean" else None)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, distances), metric = ctx.saved_tensors, ctx.metric
    if metric == "euclidean":  # equal rows get no gradient, as in `torch.cdist`
        metric, dy = "sqeuclidean", (dy / distances).mul_(0.5).masked_fill_(distances == 0, 0)

    def gradient_of(first: Tensor, second: Tensor, dy: Tensor) -> Tensor:
        if metric not in ("l1", "sqeuclidean"):
            return no_derivative(dy, list(first.shape), first.dtype, f"pairwise_distance with the metric {metric}")
        return _gradient_operator(first, second, dy, metric, None).to(first.dtype)

    dy = dy.contiguous()  # so that any loss gives the two problems that `from_flags` describes
    da = gradient_of(a, b, dy) if ctx.needs_input_grad[0] else None
    db = gradient_of(b, a, dy.t()) if ctx.needs_input_grad[1] else None
    return da, db, None, None, None


_operator.register_autograd(_backward, setup_context=_keep)
refuse_backward(_gradient_operator, "pairwise_distance_bwd")
