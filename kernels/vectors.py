"""Loads and stores of a 2-D tile in vectors that the compiler could not have inferred.

The plan has checked the alignment, so one binary serves all lengths and strides that allow a width.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .tiles import _Constants


@dataclass(frozen=True)
class Vectors(_Constants):
    """Runs of `width` adjacent elements along dim `axis` of a tile. Adjacent lanes follow that dim too."""

    axis: int
    width: int


@triton.jit
def _hinted(
    base: tl.tensor, offsets: tl.tensor, rows: tl.tensor, columns: tl.tensor, VECTORS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    BYTES: tl.constexpr = VECTORS.width * base.dtype.element_ty.primitive_bitwidth // 8
    pointers, mask = base + offsets, rows & columns
    if VECTORS.axis == 0:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, [BYTES, 1]), [16, 1])
        return pointers, tl.max_constancy(mask, [VECTORS.width, 1])
    else:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, BYTES]), [1, 16])
        return pointers, tl.max_constancy(mask, [1, VECTORS.width])


@triton.jit
def load_vectors(
    base: tl.tensor, offsets: tl.tensor, rows: tl.tensor, columns: tl.tensor, VECTORS: tl.constexpr
) -> tl.tensor:
    """Load a 2-D tile in vectors, with zero wherever the mask `rows` or the mask `columns` is false."""
    pointers, mask = _hinted(base, offsets, rows, columns, VECTORS)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_vectors(
    base: tl.tensor, offsets: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, VECTORS: tl.constexpr
) -> None:
    pointers, mask = _hinted(base, offsets, rows, columns, VECTORS)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)
