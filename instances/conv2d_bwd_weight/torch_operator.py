"""`conv2d_bwd_weight` as a torch operator. It has no derivative of its own."""

from typing import Any

import torch
from torch import Tensor

from tuner import Device, Instance
from tuner.core.target import TORCH
from tuner.instances import conv2d_bwd_weight as conv
from tuner.instances.torch_operators import Forced, LibraryDispatcher, as_list, detach_if_view, name_of, refuse_backward
from tuner.targets.operation.target import OperationTarget

_FEW_CHANNELS = 4


class _Target(OperationTarget):
    def unmeasured(self, problem: Any, instance: Instance, device: Device) -> Instance:
        """Choose torch for an untuned problem on a GPU, unless the default instance is known to be faster.

        On an H100 the defaults always beat cuDNN where a group has few input channels, except for `gemm` and `packed`
        in fp32.
        """
        is_product = instance.family in (conv.GEMM.name, conv.PACKED.name)
        may_lose = problem.group_in > _FEW_CHANNELS or (is_product and problem.x.dtype == torch.float32)
        return TORCH if device.is_gpu and may_lose else instance


class _Dispatcher(LibraryDispatcher):
    _target_type = _Target


def _through_library(
    x: Tensor,
    weight_shape: Any,
    dy: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    instance: Forced = None,
) -> Tensor:
    window = as_list(stride), as_list(padding), as_list(dilation)
    return _operator(x, as_list(weight_shape), dy, *window, groups, name_of(instance))


conv2d_bwd_weight = _Dispatcher(conv.OPERATION, _through_library)


@torch.library.custom_op("tuner::conv2d_bwd_weight", mutates_args=())
def _operator(
    x: Tensor,
    weight_shape: list[int],
    dy: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    instance: str | None,
) -> Tensor:
    return detach_if_view(conv2d_bwd_weight(x, weight_shape, dy, stride, padding, dilation, groups, instance=instance))


@_operator.register_fake
def _(x: Tensor, weight_shape: list[int], dy: Tensor, *rest: Any) -> Tensor:
    layout = torch.channels_last if _is_channels_last(x, dy) else torch.contiguous_format
    return torch.empty(weight_shape, dtype=x.dtype, device=x.device, memory_format=layout)


refuse_backward(_operator, conv.OPERATION.name)


def _is_channels_last(x: Tensor, dy: Tensor) -> bool:
    """Compute `ConvProblem.channels_last` from tensors whose lengths may be symbolic."""
    for tensor in (x, dy):
        used = [dim for dim in range(1, tensor.dim()) if tensor.shape[dim] > 1 and tensor.stride(dim) > 0]
        if tensor.numel() > 0 and len(used) > 1 and used[0] == 1:
            return all(tensor.stride(1) < tensor.stride(dim) for dim in used[1:])
    return False
