"""The kernels that measure the ceilings."""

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


@triton.jit
def add_all(data: tl.tensor, rounds: tl.tensor, ADDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Run fp32 additions back to back, in several independent chains per thread."""
    pointers = data + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pointers)
    for _ in range(rounds):
        for _add in tl.static_range(ADDS):
            values = 0.75 - tl.abs(values)
    tl.store(pointers, values)
