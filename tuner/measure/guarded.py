"""Guard bytes around tensors, so that a stray read spoils a result and a stray write shows, and checksums of memory."""

import torch

from tuner.core.problem import first_element
from tuner.core.tensors import TensorSpec

GUARD_BYTES = 64 * 1024
GUARD = 0xFF  # the value of each guard byte, which makes a NaN in nearly every floating-point format
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALL_BITS = -1  # guard bytes, read as a signed integer
_MARKER = 0.4375  # every floating-point format holds it


def marker(tensor: torch.Tensor) -> float:
    """Return the value that an output is filled with, to see which of its elements a run writes."""
    return _MARKER if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 3


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS[tensor.itemsize])


def guard_bytes(size: int, location: torch.device) -> torch.Tensor:
    return torch.full((size,), GUARD, dtype=torch.uint8, device=location)


def checksum(memory: torch.Tensor) -> torch.Tensor:
    """Add up the whole 64-bit words among some bytes."""
    lead = -int(memory.storage_offset()) % 8
    return memory[lead : lead + (len(memory) - lead) // 8 * 8].view(torch.int64).sum()


class Guarded:
    """A tensor with a spec's strides and alignment. It starts as guard bytes, like its gaps and a band at each end."""

    def __init__(self, spec: TensorSpec, location: torch.device) -> None:
        size = spec.dtype.itemsize
        offset = GUARD_BYTES // size + first_element(spec)
        self.memory = guard_bytes(((offset + spec.span) * size + GUARD_BYTES) // 8 * 8 + 8, location)
        self.tensor = self.memory.view(spec.dtype).as_strided(spec.shape, spec.strides, offset)

    def poison(self) -> None:
        bits(self.tensor).fill_(_ALL_BITS)

    def unwritten(self) -> torch.Tensor:
        return bits(self.tensor) == _ALL_BITS

    def all_poison(self) -> torch.Tensor:
        return (self.memory.view(torch.int64) == _ALL_BITS).all()


def spread_exponents(values: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """Scale each value down by a random power of two. fp32 would add 16-bit values of one size with no rounding."""
    return values.float() * torch.randint(-12, 1, values.shape, device=values.device, generator=generator).exp2()
