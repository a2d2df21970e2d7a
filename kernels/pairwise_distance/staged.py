"""The distance kernel in Gluon, where the register tile and the lanes of a warp are stated and not inferred.

The block loads each K step of a and b once, converts it to fp32 and stores it K-major in shared
memory, whatever the inputs' layout. For one coordinate a thread with 8 x 8 accumulators then needs
four 16-byte reads and 128 additions. The next step's global loads are in flight meanwhile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..vectors import load_vectors, store_vectors


@gluon.constexpr_function
def _loading(rows: int, k_step: int, axis: int, width: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """Return the layout in which a block loads a tile from global memory.

    Along K only two lanes share a row: that fills a 32-byte sector, and more would cause bank conflicts.
    """
    vector = [width, 1] if axis == 0 else [1, width]
    high, wide = rows // vector[0], k_step // vector[1]
    k_lanes = max(min(2 if axis == 1 else 1, wide), lanes // high, 1)
    row_warps = min(warps, max(high * k_lanes // lanes, 1))
    return gl.BlockedLayout(vector, [lanes // k_lanes, k_lanes], [row_warps, warps // row_warps], [axis, 1 - axis])


@gluon.jit
def _fetch(
    matrix: gl.tuple,
    k: gl.tensor,
    k_end: gl.tensor,
    ROWS: gl.constexpr,
    K_STEP: gl.constexpr,
    VECTORS: gl.constexpr,
    LANES: gl.constexpr,
) -> gl.tensor:
    base, first, length, row_stride, k_stride = matrix
    LAYOUT: gl.constexpr = _loading(ROWS, K_STEP, VECTORS.axis, VECTORS.width, LANES, gl.num_warps())
    rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = k + gl.arange(0, K_STEP, gl.SliceLayout(0, LAYOUT))[None, :]
    return load_vectors(base, rows * row_stride + columns * k_stride, rows < length, columns < k_end, VECTORS)


@gluon.jit(do_not_specialize=["m_length", "n_length", "k_length", "k_walk"])
def distances(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    m_length: gl.tensor,
    n_length: gl.tensor,
    k_length: gl.tensor,
    k_walk: gl.tensor,
    strides: gl.tuple,
    p: gl.tensor,
    M_LANES: gl.constexpr,
    N_LANES: gl.constexpr,
    M_WARPS: gl.constexpr,
    N_WARPS: gl.constexpr,
    M_SLICE: gl.constexpr,
    N_SLICE: gl.constexpr,
    K_STEP: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
    OUT: gl.constexpr,
    STEP: gl.constexpr,
    FINISH: gl.constexpr,
    WIDE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Compute distances: program (i, j) takes tile i over the j-th `k_walk` coordinates. `out` is [splits, M, N]."""
    INDEX: gl.constexpr = gl.int64 if WIDE else gl.int32
    M_TILE: gl.constexpr = M_WARPS * M_LANES * M_SLICE
    N_TILE: gl.constexpr = N_WARPS * N_LANES * N_SLICE
    LANES: gl.constexpr = M_LANES * N_LANES
    # A slice is made of runs of four, which is one read from shared memory and one store.
    TOTALS: gl.constexpr = gl.BlockedLayout(
        [min(M_SLICE, 4), min(N_SLICE, 4)], [M_LANES, N_LANES], [M_WARPS, N_WARPS], [1, 0]
    )
    K_MAJOR: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    a_shared = gl.allocate_shared_memory(gl.float32, [M_TILE, K_STEP], K_MAJOR)
    b_shared = gl.allocate_shared_memory(gl.float32, [N_TILE, K_STEP], K_MAJOR)

    n_tiles = gl.cdiv(n_length, N_TILE)
    m_first = (gl.program_id(0) // n_tiles).to(INDEX) * M_TILE
    n_first = (gl.program_id(0) % n_tiles).to(INDEX) * N_TILE
    split = gl.program_id(1).to(INDEX)
    k_first = split * k_walk
    k_end = gl.minimum(k_first + k_walk, k_length)
    a_matrix = (a, m_first, m_length, strides[0], strides[1])
    b_matrix = (b, n_first, n_length, strides[2], strides[3])
    if OVERLAP:
        gdc_wait()

    total = gl.zeros([M_TILE, N_TILE], gl.float32, TOTALS)
    a_next = _fetch(a_matrix, k_first, k_end, M_TILE, K_STEP, A, LANES)
    b_next = _fetch(b_matrix, k_first, k_end, N_TILE, K_STEP, B, LANES)
    for k in range(k_first, k_end, K_STEP):
        a_shared.store(a_next.to(gl.float32))
        b_shared.store(b_next.to(gl.float32))
        a_next = _fetch(a_matrix, k + K_STEP, k_end, M_TILE, K_STEP, A, LANES)
        b_next = _fetch(b_matrix, k + K_STEP, k_end, N_TILE, K_STEP, B, LANES)
        for i in gl.static_range(K_STEP):
            column = a_shared.slice(i, 1, dim=1).load(TOTALS)
            row = b_shared.permute((1, 0)).slice(i, 1, dim=0).load(TOTALS)
            total = STEP(total, column, row, p)
    if OVERLAP:
        gdc_launch_dependents()

    if gl.num_programs(1) == 1:
        total = FINISH(total, k_length, p)
    m = m_first + gl.arange(0, M_TILE, gl.SliceLayout(1, TOTALS))[:, None]
    n = n_first + gl.arange(0, N_TILE, gl.SliceLayout(0, TOTALS))[None, :]
    store_vectors(out, (split * m_length + m) * n_length + n, m < m_length, n < n_length, total, OUT)
