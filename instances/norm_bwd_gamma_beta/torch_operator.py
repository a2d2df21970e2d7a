"""`norm_bwd_gamma_beta` as a torch operator. It has no derivative of its own."""

from typing import Any

import torch
from torch import Tensor

from tuner.instances.norm_bwd_gamma_beta.operation import OPERATION, WRITES
from tuner.instances.split_k import sorted_dims
from tuner.instances.torch_operators import Forced, LibraryDispatcher, as_list, detach_if_view, name_of, refuse_backward


def _through_library(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    dims: Any,
    *,
    out_dtype: torch.dtype | None = None,
    instance: Forced = None,
) -> tuple[Tensor, Tensor]:
    return _operator(dy, x, mean, inv_std, as_list(dims), out_dtype, name_of(instance))


norm_bwd_gamma_beta = LibraryDispatcher(OPERATION, _through_library)


@torch.library.custom_op("tuner::norm_bwd_gamma_beta", mutates_args=())
def _operator(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    dims: list[int],
    out_dtype: torch.dtype | None,
    instance: str | None,
) -> tuple[Tensor, Tensor]:
    dgamma, dbeta = norm_bwd_gamma_beta(dy, x, mean, inv_std, dims, out_dtype=out_dtype, instance=instance)
    return detach_if_view(dgamma), detach_if_view(dbeta)


@_operator.register_fake
def _(dy: Tensor, x: Tensor, mean: Any, inv_std: Any, dims: Any, out_dtype: Any, instance: Any) -> tuple[Tensor, ...]:
    dims = sorted_dims(dims, x.dim())
    shape = [n for dim, n in enumerate(x.shape) if dim not in dims]
    return tuple(x.new_empty(shape, dtype=out_dtype or x.dtype) for _ in WRITES)


refuse_backward(_operator, "norm_bwd_gamma_beta")
