"""The distance kernel in plain Triton, and the kernel that combines splits for both families.

Each thread loads its own rows of a and b, so nothing passes through shared memory, and threads that
want the same row meet in L1. The loads have the shape of `tiles`, with the M threads as the slower
cluster and the N threads as the faster. That gives each thread a register tile of accumulators.
With a K step of 1, Triton may lay out a load differently and convert it through shared memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..registers import unstack
from ..tiles import _range_on, _vectors, load_tile


@triton.jit
def _positions(
    SLICE: tl.constexpr, THREADS: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr, EVERY: tl.constexpr
) -> tl.tensor:
    """Return the position in the tile of each `EVERY`-th of a thread's rows, which come in runs of `RUN`."""
    item = _range_on(SLICE // EVERY, 1) * EVERY
    return (item // RUN * THREADS + _range_on(THREADS, DIM)) * RUN + item % RUN


@triton.jit
def _load(
    matrix: tl.tuple, k: tl.tensor, k_end: tl.tensor, rows: tl.tensor, K_STEP: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tuple:
    """Load one K step of a thread's rows, as a tensor of [1, rows, M threads, N threads] for each coordinate."""
    base, length, row_stride, k_stride = matrix
    EVERY: tl.constexpr = ACCESS.width if ACCESS.along_k else 1
    columns = k + _range_on(K_STEP // EVERY, 0) * EVERY
    mask = (rows < length) & (columns < k_end)
    tile = load_tile(base, rows * row_stride + columns * k_stride, mask, ACCESS, 0, tl.float32)
    return unstack(tl.reshape(tl.permute(tile, (1, 2, 3, 0)), (1, tile.shape[1], tile.shape[2], tile.shape[3], K_STEP)))


@triton.jit(do_not_specialize=["m_length", "n_length", "k_length", "k_walk"])
def distances(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m_length: tl.tensor,
    n_length: tl.tensor,
    k_length: tl.tensor,
    k_walk: tl.tensor,
    strides: tl.tuple,
    p: tl.tensor,
    M_THREADS: tl.constexpr,
    N_THREADS: tl.constexpr,
    M_SLICE: tl.constexpr,
    N_SLICE: tl.constexpr,
    K_STEP: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute distances: program (i, j) takes tile i over the j-th `k_walk` coordinates. `out` is [splits, M, N]."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    n_tiles = tl.cdiv(n_length, N_THREADS * N_SLICE)
    m_first = (tl.program_id(0) // n_tiles).to(INDEX) * (M_THREADS * M_SLICE)
    n_first = (tl.program_id(0) % n_tiles).to(INDEX) * (N_THREADS * N_SLICE)
    split = tl.program_id(1).to(INDEX)
    k_end = tl.minimum((split + 1) * k_walk, k_length)

    M_RUN: tl.constexpr = 1 if A.along_k else A.width
    B_RUN: tl.constexpr = 1 if B.along_k else B.width
    N_RUN: tl.constexpr = max(B_RUN, OUT_WIDTH)
    block = 0 * (_range_on(M_THREADS, 2) + _range_on(N_THREADS, 3))
    a_rows = m_first + _positions(M_SLICE, M_THREADS, 2, M_RUN, M_RUN) + block
    b_rows = n_first + _positions(N_SLICE, N_THREADS, 3, N_RUN, B_RUN) + block
    if OVERLAP:
        gdc_wait()

    total = tl.zeros((M_SLICE, N_SLICE, M_THREADS, N_THREADS), tl.float32)
    for k in range(split * k_walk, k_end, K_STEP):
        a_tile = _load((a, m_length, strides[0], strides[1]), k, k_end, a_rows, K_STEP, A)
        b_tile = _load((b, n_length, strides[2], strides[3]), k, k_end, b_rows, K_STEP, B)
        for i in tl.static_range(K_STEP):
            total = STEP(total, tl.permute(a_tile[i], (1, 0, 2, 3)), b_tile[i], p)
    if OVERLAP:
        gdc_launch_dependents()

    if tl.num_programs(1) == 1:
        total = FINISH(total, k_length, p)
    total = tl.reshape(total, (M_SLICE, N_SLICE // OUT_WIDTH, OUT_WIDTH, M_THREADS, N_THREADS))
    m = m_first + tl.permute(_positions(M_SLICE, M_THREADS, 2, M_RUN, 1), (1, 0, 2, 3, 4))
    n = n_first + _positions(N_SLICE, N_THREADS, 3, N_RUN, OUT_WIDTH)
    pointers = _vectors(out, (split * m_length + m) * n_length + n, OUT_WIDTH)
    tl.store(pointers, tl.permute(total, (0, 1, 3, 4, 2)), mask=(m < m_length) & (n < n_length))


@triton.jit(do_not_specialize=["splits", "k_length"])
def combine_splits(
    partials: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    k_length: tl.tensor,
    p: tl.tensor,
    LARGEST: tl.constexpr,
    FINISH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add up the totals of the splits, or take the `LARGEST`, in a fixed order, and finish them."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if OVERLAP:
        gdc_wait()
    totals = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        tile = tl.load(
            partials + split * size + offsets[None, :], mask=(split < splits) & (offsets < size)[None, :], other=0.0
        )
        totals = tl.maximum(totals, tile) if LARGEST else totals + tile
    total = tl.max(totals, 0) if LARGEST else tl.sum(totals, 0)
    tl.store(out + offsets, FINISH(total, k_length, p), mask=offsets < size)
