"""What the layers share."""

import torch
from torch import Tensor

from tuner.instances.common import FLOATS
from tuner.runtime.torch_api import PLAIN_TENSORS, has_storage, is_transformed


def is_plain(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether the operations take these tensors, and no transform needs to see torch's operators."""
    for each in (x, *parameters):
        if each is not None and (type(each) not in PLAIN_TENSORS or each.dtype not in FLOATS):
            return False
    return (x.is_cuda or x.is_cpu) and not x.is_nested and x.numel() > 0 and not is_transformed()


def leaves_to_torch(dy: Tensor, x: Tensor) -> bool:
    """Whether a backward pass is all torch's: it is itself differentiated, or a tensor has no storage."""
    return torch.is_grad_enabled() or not (torch.compiler.is_dynamo_compiling() or (has_storage(dy) and has_storage(x)))
