"""`reduce` as an operator. Its derivatives are written in torch, so they can be differentiated again."""

import math
from typing import Any

import torch
from torch import Tensor

from tuner.core.operation import as_tuple
from tuner.instances import common, split_k
from tuner.instances.reduce.operation import KINDS, OPERATION, _dtypes
from tuner.instances.torch_operators import Forced, LibraryDispatcher, as_list, detach_if_view, name_of


def _through_library(
    x: Tensor,
    kind: str,
    dims: Any = None,
    *,
    keepdim: bool = False,
    return_index: bool = False,
    compute_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    instance: Forced = None,
) -> Any:
    listed = as_list(range(x.dim()) if dims is None else dims)
    outputs = _operator(x, kind, listed, bool(keepdim), bool(return_index), compute_dtype, out_dtype, name_of(instance))
    return tuple(outputs) if return_index else outputs[0]


reduce = LibraryDispatcher(OPERATION, _through_library)


@torch.library.custom_op("tuner::reduce", mutates_args=())
def _operator(
    x: Tensor,
    kind: str,
    dims: list[int],
    keepdim: bool,
    return_index: bool,
    compute_dtype: torch.dtype | None,
    out_dtype: torch.dtype | None,
    instance: str | None,
) -> list[Tensor]:
    dtypes = {"compute_dtype": compute_dtype, "out_dtype": out_dtype}
    outputs = reduce(x, kind, dims, keepdim=keepdim, return_index=return_index, **dtypes, instance=instance)
    return [detach_if_view(output) for output in as_tuple(outputs)]


@_operator.register_fake
def _(
    x: Tensor, kind: str, dims: Any, keepdim: bool, return_index: bool, compute: Any, out: Any, instance: Any
) -> list[Tensor]:
    common.chosen("kind", kind, KINDS)
    dims = split_k.sorted_dims(dims, x.dim())
    shape = [1 if dim in dims else n for dim, n in enumerate(x.shape) if keepdim or dim not in dims]
    y = x.new_empty(shape, dtype=_dtypes(x.dtype, kind, compute, out)[1])
    return [y, x.new_empty(shape, dtype=torch.int64)] if return_index else [y]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, kind, dims, _, return_index, compute, out, _ = inputs
    ctx.kind, ctx.dims, ctx.shape, ctx.dtype = kind, split_k.sorted_dims(dims, x.dim()), x.shape, x.dtype
    ctx.is_stepwise = not _dtypes(x.dtype, kind, compute, out)[0].is_floating_point
    result = output[-1] if return_index or kind == "norm2" else None
    ctx.save_for_backward(None if kind in ("sum", "mean") else x, result)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    (x, result), kind, dims = ctx.saved_tensors, ctx.kind, ctx.dims
    kept = [1 if dim in dims else n for dim, n in enumerate(ctx.shape)]
    dy = gradients[0].reshape(kept)
    if ctx.is_stepwise:  # x was rounded to whole numbers
        dx = torch.zeros_like(dy)
    elif kind in ("sum", "mean"):
        dx = dy if kind == "sum" else dy.to(_wide(ctx.dtype)) / math.prod(ctx.shape[dim] for dim in dims)
    else:
        dx = _scaled(dy, kind, x.to(_wide(x.dtype)), dims, None if result is None else result.reshape(kept))
    return dx.to(ctx.dtype).expand(ctx.shape), *[None] * 7


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _scaled(dy: Tensor, kind: str, x: Tensor, dims: tuple[int, ...], result: Any) -> Tensor:
    """Return dy times each element's derivative. `result` is norm2's output, or the index if there is one."""
    if kind == "sumsq":
        return 2 * x * dy
    if kind == "norm1":
        return x.sign() * dy
    if kind == "norm2":
        return (x / result.masked_fill(result == 0, 1) * dy).masked_fill(result == 0, 0)
    if kind == "prod":
        return _products_of_the_others(x, dims) * dy
    if result is None:  # equal extremes share the gradient, as in `torch.amax`
        values = x.detach().abs() if kind == "absmax" else x.detach()
        chosen = values == (values.amin(dims, True) if kind == "min" else values.amax(dims, True))
        dx = dy.to(x.dtype) / chosen.sum(dims, True) * chosen
    else:
        reduced = [n if dim in dims else 1 for dim, n in enumerate(x.shape)]
        dx = torch.where(torch.arange(math.prod(reduced), device=x.device).view(reduced) == result, dy, 0)
    return dx * x.sign() if kind == "absmax" else dx


def _products_of_the_others(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return for each element the product of all the others along `dims`.

    It multiplies running products from both ends, since dividing the whole product fails at a zero.
    """
    last = tuple(range(-len(dims), 0))
    moved = x.movedim(dims, last)
    rows = moved.flatten(last[0])
    before, after = (
        torch.nn.functional.pad(factors, (1, 0), value=1).cumprod(-1)[..., :-1] for factors in (rows, rows.flip(-1))
    )
    return (before * after.flip(-1)).reshape(moved.shape).movedim(last, dims)


_operator.register_autograd(_backward, setup_context=_keep)
