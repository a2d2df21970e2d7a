"""Tensors laid out in poison, so that a stray read spoils a result and a stray write shows."""

import torch

from tuner.core.problem import first_element
from tuner.core.tensors import TensorSpec

GUARD_BYTES = 64 * 1024
_POISON = -1  # all bits set: a NaN in every floating-point format
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MARKER = 0.4375  # every floating-point format holds it


def marker(tensor: torch.Tensor) -> float:
    """What an output is filled with, to see which of its elements a run writes."""
    return _MARKER if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 3


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS[tensor.itemsize])


class Guarded:
    """A tensor with a spec's strides and alignment. It starts as poison, like its gaps and the bands at its ends."""

    def __init__(self, spec: TensorSpec, location: torch.device) -> None:
        size = spec.dtype.itemsize
        offset = GUARD_BYTES // size + first_element(spec)
        words = ((offset + spec.span) * size + GUARD_BYTES) // 8 + 1
        self._words = torch.full((words,), _POISON, dtype=torch.int64, device=location)
        self.tensor = self._words.view(spec.dtype).as_strided(spec.shape, spec.strides, offset)
        self._bits = self.tensor.view(INTEGERS[size])

    def poison(self) -> None:
        self._bits.fill_(_POISON)

    def unwritten(self) -> torch.Tensor:
        return self._bits == _POISON

    def all_poison(self) -> torch.Tensor:
        return (self._words == _POISON).all()

    def checksum(self) -> torch.Tensor:
        return self._words.sum()
