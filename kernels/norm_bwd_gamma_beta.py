"""The gradients of a normalisation's scale and shift.

`sum_tiles` reads dy and x exactly once and writes next to nothing, so its time is that of the read.
With split-K it leaves fp32 partial sums, a few hundred KiB that stay in L2, and `add_splits` adds
them in a fixed order. There is no counter and no atomic: results are bitwise repeatable, and the
workspace needs no clearing.

With `OVERLAP`, each kernel is launched while the one before it is still finishing (programmatic
dependent launch), and waits for it before touching memory. That hides the second launch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .tiles import cluster_sum, full_tile, k_positions, load_mapped, load_tile, m_positions, store_totals


@triton.jit(do_not_specialize=["m_length", "k_length", "k_walk", "row"])
def sum_tiles(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    partials: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    k_walk: tl.tensor,
    row: tl.tensor,
    m_divisors: tl.tuple,
    k_divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    DY: tl.constexpr,
    X: tl.constexpr,
    MEAN: tl.constexpr,
    INV_STD: tl.constexpr,
    DGAMMA_WIDTH: tl.constexpr,
    DBETA_WIDTH: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sum dgamma and dbeta: program (i, j) takes M tile i over the j-th `k_walk` elements of K.

    `strides` holds (M strides, K strides) of each input, and `partials` is [splits, 2, row].
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    m_first = tl.program_id(0).to(INDEX) * (TILE.m_cluster * TILE.m_slice)
    split = tl.program_id(1).to(INDEX)
    k_first = split * k_walk
    k_count = tl.minimum(k_walk, k_length - k_first)
    kept = (m_first, m_length - m_first, m_divisors)
    reduced = (k_first, k_count, k_divisors)
    if OVERLAP:
        gdc_wait()

    gamma_sums = full_tile(TILE, 1, 0, tl.float32)
    beta_sums = full_tile(TILE, 1, 0, tl.float32)
    walked = tl.zeros_like(k_first)
    while walked < k_count:
        dy_tile = load_mapped(dy, strides[0], kept, reduced, walked, TILE, DY, STRATEGY)
        x_tile = load_mapped(x, strides[1], kept, reduced, walked, TILE, X, STRATEGY)
        mean_tile = load_mapped(mean, strides[2], kept, reduced, walked, TILE, MEAN, STRATEGY)
        inv_std_tile = load_mapped(inv_std, strides[3], kept, reduced, walked, TILE, INV_STD, STRATEGY)
        gamma_sums += tl.sum(dy_tile * ((x_tile - mean_tile) * inv_std_tile), 0, keep_dims=True)
        beta_sums += tl.sum(dy_tile, 0, keep_dims=True)
        walked += TILE.k_cluster * TILE.k_slice
    if OVERLAP:
        gdc_launch_dependents()

    gamma = cluster_sum(gamma_sums, TILE)
    beta = cluster_sum(beta_sums, TILE)
    if tl.num_programs(1) == 1:
        store_totals(dgamma, m_first, m_length, gamma, TILE, DGAMMA_WIDTH)
        store_totals(dbeta, m_first, m_length, beta, TILE, DBETA_WIDTH)
    else:
        store_totals(partials + 2 * split * row, m_first, m_length, gamma, TILE, TILE.m_run)
        store_totals(partials + (2 * split + 1) * row, m_first, m_length, beta, TILE, TILE.m_run)


@triton.jit(do_not_specialize=["m_length", "splits", "row"])
def add_splits(
    partials: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    m_length: tl.tensor,
    splits: tl.tensor,
    row: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    DGAMMA_WIDTH: tl.constexpr,
    DBETA_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add up the splits: program (i, j) takes M tile i of output j. One tile spans all splits, to wait for L2 once."""
    m_first = tl.program_id(0).to(tl.int64) * (TILE.m_cluster * TILE.m_slice)
    output = tl.program_id(1)
    m = m_first + m_positions(TILE, ACCESS.width)
    k = k_positions(TILE, 1).to(tl.int64)
    if OVERLAP:
        gdc_wait()
    tile = load_tile(partials, (2 * k + output) * row + m, (m < m_length) & (k < splits), ACCESS, 0, tl.float32)
    totals = cluster_sum(tl.sum(tile, 0, keep_dims=True), TILE)
    if output == 0:
        store_totals(dgamma, m_first, m_length, totals, TILE, DGAMMA_WIDTH)
    else:
        store_totals(dbeta, m_first, m_length, totals, TILE, DBETA_WIDTH)
