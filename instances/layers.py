"""Checks that the `torch.nn` layers share, to decide when to fall back to torch."""

import torch
from torch import Tensor

from tuner.instances.common import FLOATS
from tuner.runtime.torch_api import PLAIN_TENSORS, has_storage, is_transformed


def is_plain(x: Tensor, *parameters: Tensor | None) -> bool:
    """Return whether the operations support these tensors, and no transform needs to see torch's operators."""
    for tensor in (x, *parameters):
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.dtype not in FLOATS):
            return False
    return (x.is_cuda or x.is_cpu) and not x.is_nested and x.numel() > 0 and not is_transformed()


def leaves_to_torch(dy: Tensor, x: Tensor) -> bool:
    """Return whether torch must run the whole backward pass: it is itself differentiated, or a tensor lacks storage."""
    return torch.is_grad_enabled() or not (torch.compiler.is_dynamo_compiling() or (has_storage(dy) and has_storage(x)))
