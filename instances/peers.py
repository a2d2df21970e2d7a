"""What a program without the tuner would write for a problem."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.problem import Problem
from tuner.instances.norm_bwd_gamma_beta.operation import NormProblem
from tuner.instances.pairwise_distance.problem import METRICS, DistanceProblem
from tuner.instances.reduce.operation import ReduceProblem
from tuner.instances.transfer.operation import FUNCTIONS, TransferProblem

Expression = Callable[..., Any]  # of the problem's inputs, in order

_REDUCTIONS: dict[str, Expression] = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}


def as_passed(problem: Problem, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """As a model has them: a norm's statistics have length 1 where they broadcast."""
    narrow = ("mean", "inv_std") if isinstance(problem, NormProblem) else ()
    return [
        each[tuple(slice(None if stride else 1) for stride in each.stride())] if name in narrow else each
        for name, each in inputs.items()
    ]


def plain_expression(problem: Problem) -> Expression | None:
    """What torch.compile is given. A convolution has none: Inductor calls cuDNN, as eager torch does."""
    if isinstance(problem, NormProblem):
        return partial(_norm, problem.dims, problem.out_dtype)
    if isinstance(problem, DistanceProblem):
        return partial(_distances, problem.metric, problem.p)
    if isinstance(problem, TransferProblem) and isinstance(problem.fn, str | None):
        return partial(_transfer, problem.fn, problem.out.dtype)
    return single_call(problem)


def single_call(problem: Problem) -> Expression | None:
    """torch's own function for a reduction. For a position it does less than we do, and returns no value with it."""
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
    dy, x, mean, inv_std = (each.float() for each in inputs)
    return (dy * (x - mean) * inv_std).sum(dims).to(dtype), dy.sum(dims).to(dtype)


def _distances(name: str, p: float | None, a: Tensor, b: Tensor) -> Tensor:
    metric = METRICS[name]
    terms = metric.terms(a.float()[:, None], b.float()[None], p)
    return metric.root(terms.amax(2) if metric.largest else terms.sum(2), a.shape[1], p)


def _transfer(fn: str | None, dtype: torch.dtype, src: Tensor) -> Tensor:
    return (FUNCTIONS[fn](src) if fn else src).to(dtype).clone(memory_format=torch.contiguous_format)
