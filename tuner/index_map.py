"""Merging dims into one index, and the three ways in which a kernel's loop takes it apart again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from tuner.errors import ArgumentError


@dataclass(frozen=True, kw_only=True)
class IndexMap:
    """One upper index that stands for lower indices of `lengths`, row-major, in several tensors.

    A kernel turns it into a tensor's offset with `tuner.language.merged_offset`.
    """

    STRATEGIES: ClassVar[tuple[str, ...]] = ("divmod", "magic", "no_carry")

    lengths: tuple[int, ...]
    strides: Mapping[str, tuple[int, ...]]

    @classmethod
    def merge(cls, *, shape: Sequence[int], dims: Sequence[int], strides: Mapping[str, Sequence[int]]) -> Self:
        """Merge `dims` of tensors that have one `shape` and each its own `strides`.

        Dims of length 1 are dropped, and neighbours that are contiguous in every tensor collapse.
        """
        length = math.prod(shape[dim] for dim in dims)
        if length <= 1:
            return cls(lengths=(length,), strides=dict.fromkeys(strides, (0,)))
        lengths: list[int] = []
        innermost: list[int] = []
        for dim in (dim for dim in dims if shape[dim] > 1):
            if innermost and all(each[innermost[-1]] == each[dim] * shape[dim] for each in strides.values()):
                lengths[-1] *= shape[dim]
                innermost[-1] = dim
            else:
                lengths.append(shape[dim])
                innermost.append(dim)
        merged = {name: tuple(each[dim] for dim in innermost) for name, each in strides.items()}
        return cls(lengths=tuple(lengths), strides=merged)

    @property
    def length(self) -> int:
        return math.prod(self.lengths)

    def divisors(self, strategy: str) -> tuple[tuple[int, ...], ...]:
        """The `divisors` argument of `merged_offset`. The first length is never divided by."""
        _check(strategy)
        return tuple((d, *_magic(d)) if strategy == "magic" else (d,) for d in self.lengths[1:])

    def refusal(self, strategy: str, *, walk: int) -> str | None:
        """Why `strategy` is not valid when program i walks from i * walk up to (i + 1) * walk."""
        _check(strategy)
        if strategy == "magic" and self.length > 2**31:
            return f"strategy: magic needs indices under 2^31, got a merged length of {self.length}"
        last = self.lengths[-1]
        if strategy == "no_carry" and len(self.lengths) > 1 and last % walk:
            return f"strategy: no_carry needs walks that cross no multiple of the last length {last}, got {walk} each"
        return None


def _check(strategy: str) -> None:
    if strategy not in IndexMap.STRATEGIES:
        raise ArgumentError(f"strategy: expected one of {', '.join(IndexMap.STRATEGIES)}, got {strategy!r}")


def _magic(divisor: int) -> tuple[int, int]:
    """The multiplier and shift with which n // divisor == (umulhi(n, multiplier) + n) >> shift."""
    shift = (divisor - 1).bit_length()
    multiplier = 2**32 * (2**shift - divisor) // divisor + 1
    # As an int32 with the same bits: Triton would pass 2^31 and up as an int64, in another binary.
    return (multiplier + 2**31) % 2**32 - 2**31, shift
