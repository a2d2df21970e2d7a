"""The gradient of the distances with respect to a: row i is the sum over j of dy[i, j] * slope(a[i] - b[j]).

That is the product of dy and b with the multiply-add replaced, so it has `plain`'s tiling and its
names: N counts the coordinates, and K the rows of b. A thread keeps its tile of a in registers
beside its accumulators, and nothing of size M x N x K is ever stored.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..tiles import _range_on, _vectors, load_tile
from .plain import _load, _positions


@triton.jit(do_not_specialize=["m_length", "n_length", "k_length", "k_walk"])
def gradient(
    a: tl.tensor,
    b: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    m_length: tl.tensor,
    n_length: tl.tensor,
    k_length: tl.tensor,
    k_walk: tl.tensor,
    strides: tl.tuple,
    a_strides: tl.tuple,
    M_THREADS: tl.constexpr,
    N_THREADS: tl.constexpr,
    M_SLICE: tl.constexpr,
    N_SLICE: tl.constexpr,
    K_STEP: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    DY: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    SQUARES: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute a's gradient: program (i, j) takes tile i over the j-th `k_walk` rows of b.

    `strides` are those of dy, then those of b's transpose.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    tile, split = tl.program_id(0), tl.program_id(1).to(INDEX)
    across = tl.cdiv(n_length, N_THREADS * N_SLICE)
    threads = 0 * (_range_on(M_THREADS, 2) + _range_on(N_THREADS, 3))
    top = (tile // across).to(INDEX) * (M_THREADS * M_SLICE) + threads
    left = (tile % across).to(INDEX) * (N_THREADS * N_SLICE) + threads

    M_RUN: tl.constexpr = 1 if DY.along_k else DY.width
    B_RUN: tl.constexpr = 1 if B.along_k else B.width
    N_RUN: tl.constexpr = max(B_RUN, OUT_WIDTH)
    rows = top + tl.permute(_positions(M_SLICE, M_THREADS, 2, M_RUN, 1), (1, 0, 2, 3, 4))
    columns = left + _positions(N_SLICE, N_THREADS, 3, N_RUN, 1)
    dy_rows = top + _positions(M_SLICE, M_THREADS, 2, M_RUN, M_RUN)
    b_columns = left + _positions(N_SLICE, N_THREADS, 3, N_RUN, B_RUN)
    if OVERLAP:
        gdc_wait()

    inside = (rows < m_length) & (columns < n_length)
    a_tile = load_tile(a, rows * a_strides[0] + columns * a_strides[1], inside, A, 0, tl.float32)
    total = tl.zeros_like(a_tile)
    end = tl.minimum((split + 1) * k_walk, k_length)
    for k in range(split * k_walk, end, K_STEP):
        weights = _load((dy, m_length, strides[0], strides[1]), k, end, dy_rows, K_STEP, DY)
        b_tile = _load((b, n_length, strides[2], strides[3]), k, end, b_columns, K_STEP, B)
        for i in tl.static_range(K_STEP):
            weight = tl.permute(weights[i], (1, 0, 2, 3))
            if SQUARES:
                total += weight * (a_tile - b_tile[i])
            else:
                total += weight * ((a_tile > b_tile[i]).to(tl.float32) - (a_tile < b_tile[i]).to(tl.float32))
    if OVERLAP:
        gdc_launch_dependents()

    if SQUARES:
        total *= 2
    vectors = tl.reshape(total, (M_SLICE, N_SLICE // OUT_WIDTH, OUT_WIDTH, M_THREADS, N_THREADS))
    starts = left + _positions(N_SLICE, N_THREADS, 3, N_RUN, OUT_WIDTH)
    pointers = _vectors(out, (split * m_length + rows) * n_length + starts, OUT_WIDTH)
    tl.store(pointers, tl.permute(vectors, (0, 1, 3, 4, 2)), mask=(rows < m_length) & (starts < n_length))
