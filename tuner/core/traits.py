"""The traits of a call that can make a config wrong although it was right on another call with the same key."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from tuner.core.code import digest

_MOST_FACTOR = 16  # a value up to this may count tiles, as an unroll factor or a group size does
_MOST_TILE = 2**40


@dataclass(frozen=True, kw_only=True)
class Traits:
    """A call as one config sees it."""

    constants: str  # a digest of a kernel's constexprs, or of a function's flags
    lengths: Mapping[str, int]  # the `tile_bits` of each integer and each dim, where they are not 0

    @staticmethod
    def of(constants: Mapping[str, Any], variables: Mapping[str, Any], tiles: Sequence[int]) -> "Traits":
        """Describe a call by its constants, as plain values, and by the integers and tensors among its variables."""
        lengths = {name: value for name, value in variables.items() if type(value) is int}
        for name, tensor in variables.items():
            if (shape := getattr(tensor, "shape", None)) is not None and hasattr(tensor, "data_ptr"):
                lengths |= {f"{name}:{dim}": length for dim, length in enumerate(shape_lengths(shape))}
        return Traits(
            constants=digest(repr(sorted(constants.items()))),
            lengths={name: bits for name, length in lengths.items() if (bits := tile_bits(length, tiles))},
        )

    @property
    def facts(self) -> set[tuple[str, int]]:
        """Each length's name, with each of its bits."""
        return {(name, at) for name, bits in self.lengths.items() for at in range(bits.bit_length()) if bits >> at & 1}


def tiles_of(values: Iterable[Any]) -> list[int]:
    """Return the sizes that a config's values may cut a length into: each of them, and its product with a small one."""
    sizes = sorted(value for value in values if type(value) is int and 1 < value < _MOST_TILE)
    return sorted({*sizes, *(small * large for small, large in combinations(sizes, 2) if small <= _MOST_FACTOR)})


def tile_bits(length: int, tiles: Sequence[int]) -> int:
    """Return two bits for each tile size: whether a length leaves a partial tile, and whether it needs several."""
    return sum((bool(length % tile) | (length > tile) << 1) << 2 * at for at, tile in enumerate(tiles))


def shape_lengths(shape: Sequence[int]) -> Sequence[int]:
    """Return the lengths that a kernel may cut into tiles: each dim of a tensor, and its number of elements."""
    return (*shape, math.prod(shape)) if len(shape) > 1 else shape
