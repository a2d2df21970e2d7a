"""The weight gradient as a matrix product whose second operand is never built.

For each group, M is the output channels, N is (filter row, filter column, input channel), and K is
the output positions (image, row, column). A tile of x is gathered through the index maps of N and K.

x is read once for each tap, from L2, and on an H100 that is the limit, not the tensor cores. So the
largest tile that the registers hold is the fastest, and it may consist of three parts along N,
since a 3x3 filter gives N a factor of 9 that no power of two divides.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..index_maps import merged_offset
from ..vectors import load_vectors, store_vectors


@triton.jit
def inside(place: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Return 0 <= place < length, computed with one unsigned comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if place.dtype == tl.int64 else tl.uint32
    return place.to(UNSIGNED) < tl.cast(length, UNSIGNED)


@triton.jit(do_not_specialize=["m_length", "n_length", "k_length", "k_walk", "height", "width"])
def multiply(
    x: tl.tensor,
    dy: tl.tensor,
    partials: tl.tensor,
    m_length: tl.tensor,
    n_length: tl.tensor,
    k_length: tl.tensor,
    k_walk: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    x_positions: tl.tuple,
    x_taps: tl.tuple,
    dy_positions: tl.tuple,
    strides: tl.tuple,
    window: tl.tuple,
    M_TILE: tl.constexpr,
    N_TILE: tl.constexpr,
    N_PARTS: tl.constexpr,
    K_TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    PARTIALS: tl.constexpr,
    PADDED: tl.constexpr,
    STRATEGY: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiply dy by the gathered x: program (i, j) takes tile i over the j-th `k_walk` positions.

    `partials` is [splits, groups, M, N]. Each of the three index maps is (divisors, strides). If `PADDED`, those of x
    have all three dims. `strides` are those of x's groups and of dy's channels. `window` is (stride, padding,
    dilation).
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    UNRAVEL: tl.constexpr = "divmod" if WIDE else "magic"  # for the taps, outside the loop
    group_stride, channel_stride = strides
    stride, padding, dilation = window
    m_tiles, n_tiles = tl.cdiv(m_length, M_TILE), tl.cdiv(n_length, N_PARTS * N_TILE)
    tile = tl.program_id(0).to(INDEX)
    group = tile // (m_tiles * n_tiles)
    m = tile // n_tiles % m_tiles * M_TILE + tl.arange(0, M_TILE)[:, None]
    n_first = tile % n_tiles * (N_PARTS * N_TILE)
    split = tl.program_id(1).to(INDEX)
    k_first = split * k_walk
    k_count = tl.minimum(k_walk, k_length - k_first)
    channels = (group * m_length + m) * channel_stride

    taps, totals = (), ()
    for part in tl.static_range(N_PARTS):
        n = part * N_TILE + tl.arange(0, N_TILE)[None, :]
        offset = group * group_stride + merged_offset(n_first, n, x_taps[0], x_taps[1], UNRAVEL)
        row, column = 0, 0
        if PADDED:
            row = merged_offset(n_first, n, x_taps[0], (dilation[0], 0, 0), UNRAVEL) - padding[0]
            column = merged_offset(n_first, n, x_taps[0], (0, dilation[1], 0), UNRAVEL) - padding[1]
            row = tl.where(n_first + n < n_length, row, height)
            offset -= padding[0] * tl.cast(x_taps[2], INDEX) + padding[1] * tl.cast(x_taps[3], INDEX)
        taps += ((n_first + n, offset, row, column),)
        totals += (tl.zeros((M_TILE, N_TILE), tl.float32),)
    if OVERLAP:
        gdc_wait()

    # Loop at least once. If a path skips the loop, ptxas makes each matrix instruction wait for the one before.
    for walked in range(0, tl.maximum(k_count, 1), K_TILE):
        k = walked + tl.arange(0, K_TILE)
        offsets = channels + merged_offset(k_first, k, dy_positions[0], dy_positions[1], STRATEGY)[None, :]
        dy_tile = load_vectors(dy, offsets, m < m_length, (k < k_count)[None, :], DY)
        positions = merged_offset(k_first, k, x_positions[0], x_positions[1], STRATEGY)[:, None]
        if PADDED:
            rows = merged_offset(k_first, k, x_positions[0], (0, stride[0], 0), STRATEGY)
            rows = tl.where(k < k_count, rows, height + padding[0])[:, None]
            columns = merged_offset(k_first, k, x_positions[0], (0, 0, stride[1]), STRATEGY)[:, None]
        updated = ()
        for part in tl.static_range(N_PARTS):
            tap, x_offset, tap_row, tap_column = taps[part]
            if PADDED:  # a position or a tap past the end has been given a row below the image
                masks = inside(rows + tap_row, height), inside(columns + tap_column, width)
            else:
                masks = (k < k_count)[:, None], tap < n_length
            x_tile = load_vectors(x, positions + x_offset, masks[0], masks[1], X)
            updated += (tl.dot(dy_tile, x_tile, totals[part], input_precision=PRECISION),)
        totals = updated
    if OVERLAP:
        gdc_launch_dependents()

    groups = tl.num_programs(0) // (m_tiles * n_tiles)
    first = ((split * groups + group) * m_length + m) * n_length
    for part in tl.static_range(N_PARTS):
        store_vectors(partials, first + taps[part][0], m < m_length, taps[part][0] < n_length, totals[part], PARTIALS)
