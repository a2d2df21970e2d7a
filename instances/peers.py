"""The torch code that a program without the tuner would run for a problem, to compare against."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.problem import Problem
from tuner.core.tensors import TensorSpec
from tuner.instances.norm_bwd_gamma_beta.operation import NormProblem
from tuner.instances.normalization.backward_problem import BackwardProblem
from tuner.instances.normalization.forward_problems import ForwardProblem
from tuner.instances.normalization.in_torch import backward_formula, functional_norm
from tuner.instances.pairwise_distance.problem import METRICS, DistanceProblem
from tuner.instances.reduce.operation import ReduceProblem
from tuner.instances.transfer.operation import FUNCTIONS, TransferProblem

Expression = Callable[..., Any]  # takes the problem's inputs, in order

_REDUCTIONS: dict[str, Expression] = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}


def as_passed(problem: Problem, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the inputs as a model would pass them: a norm's statistics have length 1 where they broadcast."""
    narrow = ("mean", "inv_std") if isinstance(problem, NormProblem) else ()
    return [
        tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())] if name in narrow else tensor
        for name, tensor in inputs.items()
    ]


def plain_expression(problem: Problem) -> Expression | None:
    """Return the expression to give torch.compile, or None.

    A convolution has none, since Inductor calls cuDNN, as eager torch does.
    """
    if isinstance(problem, NormProblem):
        return partial(_norm, problem.dims, problem.out_dtype)
    if isinstance(problem, BackwardProblem):
        return partial(_norm_gradients, problem, list(problem.outputs.values()))
    if isinstance(problem, DistanceProblem):
        return partial(_distances, problem.metric, problem.p)
    if isinstance(problem, TransferProblem) and isinstance(problem.fn, str | None):
        return partial(_transfer, problem.fn, problem.out.dtype)
    return single_call(problem)


def single_call(problem: Problem) -> Expression | None:
    """Return torch's own function for the problem, or None.

    It may return less than the operation does: a norm without its statistics, or a position without its value.
    """
    if isinstance(problem, ForwardProblem):
        return partial(_normalization, problem)
    if (
        not isinstance(problem, ReduceProblem)
        or problem.kind not in _REDUCTIONS
        or problem.out_dtype != problem.x.dtype
    ):
        return None
    function, dims = _REDUCTIONS[problem.kind], problem.dims
    if not problem.return_index:
        return lambda x: function(x, dims)
    function = torch.argmin if problem.kind == "min" else torch.argmax
    return (lambda x: function(x, dims[0])) if len(dims) == 1 else None


def _norm(dims: tuple[int, ...], dtype: torch.dtype, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    dy, x, mean, inv_std = (tensor.float() for tensor in inputs)
    return (dy * (x - mean) * inv_std).sum(dims).to(dtype), dy.sum(dims).to(dtype)


def _normalization(problem: ForwardProblem, *inputs: Tensor) -> Tensor:
    named = dict(zip(problem.inputs, (tensor.to(problem.out_dtype) for tensor in inputs), strict=True))
    size = problem.num_groups or problem.normalized_shape
    return functional_norm(
        named["x"], size, named.get("weight"), named.get("bias"), problem.eps, problem.activation, problem.centered
    )


def _norm_gradients(problem: BackwardProblem, outputs: list[TensorSpec], *inputs: Tensor) -> list[Tensor]:
    gradients = backward_formula(problem, **dict(zip(problem.inputs, inputs, strict=True)))
    return [gradient.reshape(spec.shape).to(spec.dtype) for gradient, spec in zip(gradients, outputs, strict=False)]


def _distances(name: str, p: float | None, a: Tensor, b: Tensor) -> Tensor:
    metric = METRICS[name]
    terms = metric.terms(a.float()[:, None], b.float()[None], p)
    return metric.root(terms.amax(2) if metric.largest else terms.sum(2), a.shape[1], p)


def _transfer(fn: str | None, dtype: torch.dtype, src: Tensor) -> Tensor:
    return (FUNCTIONS[fn](src) if fn else src).to(dtype).clone(memory_format=torch.contiguous_format)
