"""How far an output moves when its inputs change by a rounding. An error as small as that is no fault."""

import functools
from collections.abc import Callable, Iterable

import torch

_DRAWS = 3
_MOST_CHANGE = 0.25


def sensitivity(move: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """The largest size of each element's difference. `move` gives one for the number of a draw."""
    return functools.reduce(torch.maximum, (move(draw).abs().nan_to_num(0, 0) for draw in range(_DRAWS)))


def perturb(tensors: Iterable[torch.Tensor], change: float, seed: int) -> None:
    """Change each floating-point value by up to this share of it, or by its dtype's epsilon. fp8 is too coarse."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            most = min(max(change, torch.finfo(tensor.dtype).eps), _MOST_CHANGE)
            random = torch.Generator(tensor.device).manual_seed(seed := seed * 31 + 1 & 2**31 - 1)
            tensor.mul_(torch.empty(tensor.shape, device=tensor.device).uniform_(1 - most, 1 + most, generator=random))
