"""The forward kernels of layer, RMS and group norm.

`normalize_rows` holds whole rows in registers, so it reads x once and writes y once. The others read x twice, and the
second pass finds some or all of it in L2: in one launch (`normalize_in_loops`), or with K split over programs
(`partial_moments`, `merge_moments` and `apply_statistics`). exchange.py does those three steps in one kernel.

`strides` holds the (M strides, K strides) of weight, bias, x and y. Without `CENTERED` the mean is taken as 0.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..tiles import (
    cluster_sum,
    k_positions,
    load_mapped,
    load_packed,
    load_totals,
    per_item,
    store_mapped,
    store_totals,
    unpack,
)
from .parts import last_step, load_affine, program_tile, sigmoid, thread_sums, two_cluster_sums

_LENGTHS = ["m_length", "k_length", "walk"]


@triton.jit
def _inside(walked: tl.tensor, k_count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return the mask of the K items before `k_count`. A run is all inside or all outside, so it takes one test."""
    return per_item(k_positions(TILE, 1) & -TILE.k_run) < k_count - walked


@triton.jit
def _output(
    centered: tl.tensor, inv_std: tl.tensor, scale: tl.tensor, shift: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    z = centered * (inv_std * scale) + shift
    return z * sigmoid(z) if SILU else z


@triton.jit(do_not_specialize=_LENGTHS)
def normalize_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    eps: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    AFFINE: tl.constexpr,
    CENTERED: tl.constexpr,
    SILU: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kept, reduced = program_tile((m_length, k_length, walk), divisors, TILE, WIDE, False)
    share = 1 / tl.maximum(k_length, 1).to(tl.float32)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    values = load_mapped(x, strides[2], kept, reduced, 0, TILE, X, STRATEGY)
    if CENTERED:
        sums = cluster_sum(thread_sums(values), TILE)
        means = sums * share
        means += tl.fma(-means, tl.maximum(k_length, 1).to(tl.float32), sums) * share  # as exact as a division
        values = tl.where(_inside(0, k_length, TILE), values - means, 0)
    if CENTERED and x.dtype.element_ty == tl.float32:  # in fp32, the rounding error of a large mean would show
        # Not `two_cluster_sums`, after which Triton 3.6 would give every thread the whole tile.
        rest, squares = cluster_sum(thread_sums(values), TILE), cluster_sum(thread_sums(values * values), TILE)
        means += rest * share
        values -= rest * share
        squares = tl.maximum(squares - rest * (rest * share), 0, tl.PropagateNan.ALL)
    else:
        squares = cluster_sum(thread_sums(values * values), TILE)
    inv_stds = tl.rsqrt(squares * share + eps)
    scale, shift = load_affine(weight, bias, strides, kept, reduced, 0, TILE, AFFINE, STRATEGY)
    store_mapped(
        y, _output(values, inv_stds, scale, shift, SILU), strides[3], kept, reduced, 0, TILE, Y, STRATEGY, False
    )
    store_totals(mean, kept[0], m_length, means if CENTERED else tl.zeros_like(inv_stds), TILE, 1)
    store_totals(inv_std, kept[0], m_length, inv_stds, TILE, 1)


@triton.jit
def walk_moments(
    x: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    CENTERED: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the mean of a program's share of K, and the sum of the squared deviations from that mean.

    Each thread sums around the mean of its own first slice, so a large mean does not cancel the spread.
    """
    STEP: tl.constexpr = TILE.k_cluster * TILE.k_slice
    k_count = reduced[1]
    values = load_mapped(x, strides, kept, reduced, 0, TILE, X, STRATEGY)
    if CENTERED:
        inside = _inside(0, k_count, TILE).to(tl.float32)
        origin = thread_sums(values) / tl.maximum(thread_sums(inside), 1)
        values -= inside * origin  # one instruction, where a select would be a second
        sums = thread_sums(values)
    squares = thread_sums(values * values)
    for walked in range(STEP, k_count, STEP):
        values = load_mapped(x, strides, kept, reduced, walked, TILE, X, STRATEGY)
        if CENTERED:
            values -= _inside(walked, k_count, TILE).to(tl.float32) * origin
            sums += thread_sums(values)
        squares += thread_sums(values * values)
    if CENTERED:
        runs = tl.cdiv(k_count - per_item(k_positions(TILE, TILE.k_slice)), TILE.k_cluster * TILE.k_run)
        counts, share = (runs * TILE.k_run).to(tl.float32), 1 / tl.maximum(k_count, 1).to(tl.float32)
        means = cluster_sum(counts * origin + sums, TILE) * share
        moved = origin - means
        rest, squares = two_cluster_sums(sums + counts * moved, squares + moved * (2 * sums + counts * moved), TILE)
        return means + rest * share, tl.maximum(squares - rest * (rest * share), 0, tl.PropagateNan.ALL)
    else:
        squares = cluster_sum(squares, TILE)
        return tl.zeros_like(squares), squares


@triton.jit
def walk_outputs(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    inv_stds: tl.tensor,
    channel_affine: tl.tuple,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    AFFINE: tl.constexpr,
    SILU: tl.constexpr,
    STRATEGY: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """Normalise a program's share of K and write y, going from the last tile to the first.

    `channel_affine` is the weight and the bias if they do not change along K, or else None. This is the last read of x,
    so L2 may evict it.
    """
    walked = last_step(reduced[1], TILE)
    while walked >= 0:
        values = unpack(load_packed(x, strides[2], kept, reduced, walked, TILE, X, STRATEGY, True), TILE, X)
        if channel_affine is None:
            scale, shift = load_affine(weight, bias, strides, kept, reduced, walked, TILE, AFFINE, STRATEGY)
        else:
            scale, shift = channel_affine
        values = _output(values - means, inv_stds, scale, shift, SILU)
        store_mapped(y, values, strides[3], kept, reduced, walked, TILE, Y, STRATEGY, EVICT)
        walked -= TILE.k_cluster * TILE.k_slice


@triton.jit(do_not_specialize=_LENGTHS)
def normalize_in_loops(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    eps: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    AFFINE: tl.constexpr,
    CENTERED: tl.constexpr,
    SILU: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kept, reduced = program_tile((m_length, k_length, walk), divisors, TILE, WIDE, False)
    if OVERLAP:
        gdc_wait()
    means, squares = walk_moments(x, strides[2], kept, reduced, TILE, X, CENTERED, STRATEGY)
    inv_stds = tl.rsqrt(squares / tl.maximum(k_length, 1).to(tl.float32) + eps)
    store_totals(mean, kept[0], m_length, means, TILE, 1)
    store_totals(inv_std, kept[0], m_length, inv_stds, TILE, 1)
    walk_outputs(
        x, weight, bias, y, means, inv_stds, None, strides, kept, reduced, TILE, X, Y, AFFINE, SILU, STRATEGY, False
    )
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit(do_not_specialize=[*_LENGTHS, "row"])
def partial_moments(
    x: tl.tensor,
    moments: tl.tensor,
    row: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    CENTERED: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write each split's mean and sum of squared deviations to `moments`, which is [splits, 2, row]."""
    kept, reduced = program_tile((m_length, k_length, walk), divisors, TILE, WIDE, False)
    if OVERLAP:
        gdc_wait()
    means, squares = walk_moments(x, strides[2], kept, reduced, TILE, X, CENTERED, STRATEGY)
    if OVERLAP:
        gdc_launch_dependents()
    moments += 2 * tl.program_id(1).to(tl.int64) * row
    store_totals(moments, kept[0], m_length, means, TILE, TILE.m_run)
    store_totals(moments + row, kept[0], m_length, squares, TILE, TILE.m_run)


@triton.jit(do_not_specialize=[*_LENGTHS, "group"])
def apply_statistics(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    group: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    AFFINE: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    SILU: tl.constexpr,
    EVICT: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kept, reduced = program_tile((m_length, k_length, walk), divisors, TILE, WIDE, True)
    if OVERLAP:
        gdc_wait()
    means, inv_stds = load_totals(mean, kept, group, TILE), load_totals(inv_std, kept, group, TILE)
    affine = load_affine(weight, bias, strides, kept, reduced, 0, TILE, AFFINE, STRATEGY) if PER_CHANNEL else None
    walk_outputs(
        x, weight, bias, y, means, inv_stds, affine, strides, kept, reduced, TILE, X, Y, AFFINE, SILU, STRATEGY, EVICT
    )
    if OVERLAP:
        gdc_launch_dependents()
