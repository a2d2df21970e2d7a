"""The backward pass: dx = inv_std * (g - x_hat * mean(g * x_hat) - mean(g)), where g is x_hat's gradient.

`row_gradients` holds whole rows in registers, so it reads dy and x once and writes dx once. Each program walks along
M and keeps the sums for the weight and bias, which `add_splits` then adds up. With K split over programs,
`partial_sums`, `merge_sums` and `apply_sums` read dy and x twice.

`strides` holds the (M strides, K strides) of weight, bias, x, dy and dx.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..tiles import (
    cluster_sum,
    full_tile,
    k_positions,
    load_mapped,
    load_packed,
    load_totals,
    per_item,
    prefetch,
    prefetch_mapped,
    store_mapped,
    store_totals,
    unpack,
)
from .parts import last_step, load_affine, program_tile, sigmoid, thread_sums, two_cluster_sums

_LENGTHS = ["m_length", "k_length", "walk"]


@triton.jit
def _store_columns(base: tl.tensor, sums: tl.tensor, k_length: tl.tensor, TILE: tl.constexpr) -> None:
    k = per_item(k_positions(TILE, 1))
    tl.store(base + k, tl.sum(sums, 2, keep_dims=True), k < k_length)


@triton.jit
def _rows_from(first: tl.tensor, m_length: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """Return the `kept` tuple of the tile that starts at row `first`. A tile that starts before row 0 is empty."""
    return first, tl.where(first >= 0, m_length - first, 0), divisors[0]


@triton.jit
def _prefetch_rows(
    tensors: tl.tuple,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> None:
    prefetch_mapped(tensors[0], strides[2], kept, reduced, TILE, X, STRATEGY)
    prefetch_mapped(tensors[1], strides[3], kept, reduced, TILE, DY, STRATEGY)


@triton.jit
def _load_rows(
    tensors: tl.tuple,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    CENTERED: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tl.tuple:
    x, dy, mean, inv_std = tensors
    return (
        load_packed(x, strides[2], kept, reduced, 0, TILE, X, STRATEGY, False),
        load_packed(dy, strides[3], kept, reduced, 0, TILE, DY, STRATEGY, False),
        load_totals(mean, kept, 1, TILE) if CENTERED else tl.zeros((), tl.float32),
        load_totals(inv_std, kept, 1, TILE),
    )


@triton.jit(do_not_specialize=["m_length", "k_length", "row"])
def row_gradients(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    row: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    DX: tl.constexpr,
    AFFINE: tl.constexpr,
    CENTERED: tl.constexpr,
    SUMS: tl.constexpr,
    AHEAD: tl.constexpr,
    PIPELINED: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute dx with whole rows in registers, and each program's partial sums for dgamma and dbeta.

    `partials` is [programs, 2, row], and only the first `SUMS` of the two sums are written. The programs take the tiles
    in turn from the last to the first, since the previous kernel has left its last rows in L2. Each step prefetches the
    rows of `AHEAD` steps later into L2 and, if `PIPELINED`, loads the next step's rows into registers.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    ROWS: tl.constexpr = TILE.m_cluster * TILE.m_slice
    program, programs = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX)
    first, step = (tl.cdiv(m_length.to(INDEX), ROWS) - 1 - program) * ROWS, programs * ROWS
    tensors, reduced = (x, dy, mean, inv_std), (tl.zeros_like(first), k_length, divisors[1])
    share = 1 / tl.maximum(k_length, 1).to(tl.float32)
    for ahead in tl.static_range(AHEAD):  # a prefetch returns no values, so it need not wait for the previous kernel
        _prefetch_rows(
            tensors, strides, _rows_from(first - ahead * step, m_length, divisors), reduced, TILE, X, DY, STRATEGY
        )
    if OVERLAP:
        gdc_wait()
    if AHEAD > 0:  # prefetch the statistics too, or each step would wait for them to come from memory
        for start in range(program.to(tl.int64) * 1024, m_length, programs * 1024):
            rows = start + 8 * tl.arange(0, 128)
            prefetch(inv_std + rows, rows < m_length)
            if CENTERED:
                prefetch(mean + rows, rows < m_length)
    if PIPELINED:
        loaded = _load_rows(
            tensors, strides, _rows_from(first, m_length, divisors), reduced, TILE, X, DY, CENTERED, STRATEGY
        )
    all_rows = _rows_from(tl.zeros_like(first), m_length, divisors)  # the last tile would mask some threads' weights
    scale, _ = load_affine(weight, None, strides, all_rows, reduced, 0, TILE, AFFINE, STRATEGY)
    gamma_sums = tl.zeros((TILE.k_slice, 1, TILE.m_cluster, TILE.k_cluster), tl.float32)
    beta_sums = tl.zeros_like(gamma_sums)
    while first >= 0:
        kept = _rows_from(first, m_length, divisors)
        if not PIPELINED:
            loaded = _load_rows(tensors, strides, kept, reduced, TILE, X, DY, CENTERED, STRATEGY)
        x_vectors, dy_vectors, means, inv_stds = loaded
        if PIPELINED:
            following = _rows_from(first - step, m_length, divisors)
            loaded = _load_rows(tensors, strides, following, reduced, TILE, X, DY, CENTERED, STRATEGY)
        if AHEAD > 0:
            later = _rows_from(first - AHEAD * step, m_length, divisors)
            _prefetch_rows(tensors, strides, later, reduced, TILE, X, DY, STRATEGY)
        x_hat, gradients = (unpack(x_vectors, TILE, X) - means) * inv_stds, unpack(dy_vectors, TILE, DY)
        gamma_sums += tl.sum(gradients * x_hat, 1, keep_dims=True)
        beta_sums += tl.sum(gradients, 1, keep_dims=True)
        gradients *= scale
        if CENTERED:
            slopes, offsets = two_cluster_sums(thread_sums(gradients * x_hat), thread_sums(gradients), TILE)
            gradients -= offsets * share
        else:
            slopes = cluster_sum(thread_sums(gradients * x_hat), TILE)
        gradients = (gradients - x_hat * (slopes * share)) * inv_stds
        store_mapped(dx, gradients, strides[4], kept, reduced, 0, TILE, DX, STRATEGY, False)
        first -= step
    if OVERLAP:
        gdc_launch_dependents()
    partials += 2 * tl.program_id(0).to(tl.int64) * row
    if SUMS > 0:
        _store_columns(partials, gamma_sums, k_length, TILE)
    if SUMS > 1:
        _store_columns(partials + row, beta_sums, k_length, TILE)


@triton.jit
def _before_activation(
    dy: tl.tensor, x_hat: tl.tensor, scale: tl.tensor, shift: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    if SILU:
        z = x_hat * scale + shift
        gate = sigmoid(z)
        dy *= gate * (1 + z - z * gate)
    return dy


@triton.jit(do_not_specialize=[*_LENGTHS, "group", "row"])
def partial_sums(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    AFFINE: tl.constexpr,
    CENTERED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    SILU: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write each split's sums of g * x_hat and of g to `sums`, which is [splits, 2, row].

    If `PER_CHANNEL`, the sums leave out the channel's weight, so they also add up to its dgamma and dbeta.
    """
    kept, reduced = program_tile((m_length, k_length, walk), divisors, TILE, WIDE, False)
    if OVERLAP:
        gdc_wait()
    means = load_totals(mean, kept, group, TILE) if CENTERED else 0.0
    inv_stds = load_totals(inv_std, kept, group, TILE)
    if PER_CHANNEL:
        scale, shift = load_affine(weight, bias, strides, kept, reduced, 0, TILE, AFFINE, STRATEGY)
    slopes, offsets = full_tile(TILE, 1, 0, tl.float32), full_tile(TILE, 1, 0, tl.float32)
    walked = tl.zeros_like(reduced[1])
    while walked < reduced[1]:
        x_hat = (load_mapped(x, strides[2], kept, reduced, walked, TILE, X, STRATEGY) - means) * inv_stds
        gradients = load_mapped(dy, strides[3], kept, reduced, walked, TILE, DY, STRATEGY)
        if PER_CHANNEL:
            gradients = _before_activation(gradients, x_hat, scale, shift, SILU)
        elif weight is not None:
            gradients *= load_mapped(weight, strides[0], kept, reduced, walked, TILE, AFFINE, STRATEGY)
        slopes += thread_sums(gradients * x_hat)
        if CENTERED:
            offsets += thread_sums(gradients)
        walked += TILE.k_cluster * TILE.k_slice
    if OVERLAP:
        gdc_launch_dependents()
    slopes, offsets = two_cluster_sums(slopes, offsets, TILE)
    sums += 2 * tl.program_id(1).to(tl.int64) * row
    store_totals(sums, kept[0], m_length, slopes, TILE, TILE.m_run)
    store_totals(sums + row, kept[0], m_length, offsets, TILE, TILE.m_run)


@triton.jit(do_not_specialize=[*_LENGTHS, "group"])
def apply_sums(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    dx: tl.tensor,
    group: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    DX: tl.constexpr,
    AFFINE: tl.constexpr,
    CENTERED: tl.constexpr,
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
    means = load_totals(mean, kept, group, TILE) if CENTERED else 0.0
    inv_stds = load_totals(inv_std, kept, group, TILE)
    slopes, offsets = load_totals(slope, kept, group, TILE), load_totals(offset, kept, group, TILE)
    if PER_CHANNEL:
        scale, shift = load_affine(weight, bias, strides, kept, reduced, 0, TILE, AFFINE, STRATEGY)
    walked = last_step(reduced[1], TILE)
    while walked >= 0:
        x_hat = (load_mapped(x, strides[2], kept, reduced, walked, TILE, X, STRATEGY) - means) * inv_stds
        gradients = load_mapped(dy, strides[3], kept, reduced, walked, TILE, DY, STRATEGY)
        if not PER_CHANNEL:
            scale, shift = load_affine(weight, None, strides, kept, reduced, walked, TILE, AFFINE, STRATEGY)
        gradients = _before_activation(gradients, x_hat, scale, shift, SILU) * scale
        gradients = (gradients - (x_hat * slopes + offsets)) * inv_stds
        store_mapped(dx, gradients, strides[4], kept, reduced, walked, TILE, DX, STRATEGY, EVICT)
        walked -= TILE.k_cluster * TILE.k_slice
    if OVERLAP:
        gdc_launch_dependents()
