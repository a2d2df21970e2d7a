"""The yardsticks for memory-bound kernels."""

import triton
import triton.language as tl


@triton.jit
def read_all(data: tl.tensor, totals: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Read adjacent blocks in 16-byte vectors, and write one word a block so that the reads are kept."""
    program = tl.program_id(0)
    tl.store(totals + program, tl.sum(tl.load(data + program * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def copy_all(source: tl.tensor, target: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets))
