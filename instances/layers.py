"""What the layers share.

Each runs torch's forward kernel, and torch's backward kernel for the input alone. The operations have no
derivatives, so a backward pass that must itself be differentiated is all torch's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tuner.instances.common import FLOATS
from tuner.runtime.torch_api import PLAIN_TENSORS, has_storage

INPUT_ALONE = (True, False, False)  # the mask of the gradients that torch's backward kernel computes


def takes_over(x: Tensor, weight: Tensor | None) -> bool:
    """Whether a weight's gradient is wanted, and the operations take these tensors."""
    return (
        torch.is_grad_enabled()
        and type(x) in PLAIN_TENSORS
        and weight is not None
        and type(weight) in PLAIN_TENSORS
        and weight.requires_grad
        and x.dtype in FLOATS
        and weight.dtype in FLOATS
        and (x.is_cuda or x.is_cpu)
        and not x.is_nested
        and x.numel() > 0
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def leaves_to_torch(dy: Tensor, x: Tensor) -> bool:
    """Whether a backward pass is all torch's: it is itself differentiated, or a tensor has no storage."""
    return torch.is_grad_enabled() or not (torch.compiler.is_dynamo_compiling() or (has_storage(dy) and has_storage(x)))


def autocast_inputs(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Any, Any]:
    """What autocast does before torch's own function, which the backward pass has to see too."""
    return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Channels last if the tensor is that and not contiguous too."""
    if tensor.dim() in (4, 5) and not tensor.is_contiguous():
        last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        if tensor.is_contiguous(memory_format=last):
            return last
    return torch.contiguous_format
