"""Reductions along K: a pre-map, a combine and a post-map.

The input is read once and the output is small, so the time is that of the read, provided that the
loop does little for each element and has many loads in flight. It therefore folds each thread's K
slice into one accumulator, which leaves the registers to the loads, and keeps all work across lanes
and warps for the end.

A split reduction launches the kernel twice. The first launch pre-maps and leaves partial results;
the second combines them in a fixed order and post-maps. `OVERLAP` lets each launch start while the
kernel before it is still finishing. A minimum is the maximum of the flipped values.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .index_maps import merged_offset
from .tiles import full_tile, k_positions, load_tile, m_positions, per_item, store_totals


@triton.jit
def _map(values: tl.tensor, count: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    # In fp32 the plain division and square root are approximate, so the correctly rounded ones are used.
    if NAME == "abs":
        values = tl.abs(values)
    elif NAME == "square":
        values = values * values
    elif NAME == "flip":
        values = 0 - values if values.dtype.is_floating() else ~values
    elif NAME == "divide":
        divisor = tl.cast(count, values.dtype)
        values = tl.div_rn(values, divisor) if values.dtype == tl.float32 else values / divisor
    elif NAME == "root":
        values = tl.sqrt_rn(values) if values.dtype == tl.float32 else tl.sqrt(values)
    return values


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, COMBINE: tl.constexpr) -> tl.tensor:
    if COMBINE == "sum":
        return a + b
    elif COMBINE == "prod":
        return a * b
    elif a.dtype.is_floating():
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.maximum(a, b)


@triton.jit
def _beats(later: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Return whether `later` replaces `earlier` as the maximum: it is greater, or it is the first NaN."""
    return ~(later <= earlier) & (earlier == earlier)


@triton.jit
def _pairs(tile: tl.tensor) -> tl.tuple:
    """Split each thread's K slice into its even and its odd items."""
    tile = tl.reshape(tile, (tile.shape[0] // 2, 2, tile.shape[1], tile.shape[2], tile.shape[3]))
    return tl.split(tl.permute(tile, (0, 2, 3, 4, 1)))


@triton.jit
def _fold_slice(values: tl.tensor, items: tl.tensor, SPAN: tl.constexpr, COMBINE: tl.constexpr) -> tl.tuple:
    """Combine each thread's K slice pairwise, and track which item holds the maximum. A value covers `SPAN` items."""
    if values.shape[0] == 1:
        return values, items
    else:
        even, odd = _pairs(values)
        even_item, odd_item = _pairs(items)
        if COMBINE == "argmax":
            later = _beats(odd, even)
            values, items = tl.where(later, odd, even), tl.where(later, odd_item + SPAN, even_item)
        else:
            values, items = _combine(even, odd, COMBINE), even_item
        return _fold_slice(values, items, 2 * SPAN, COMBINE)


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    return bits ^ ((bits >> (WIDTH - 1)) & ((1 << (WIDTH - 1)) - 1))


@triton.jit
def _comparable(values: tl.tensor, COMBINE: tl.constexpr) -> tl.tensor:
    """Map floats to integers in the same order if `COMBINE` is "max", and leave other values as they are.

    Both zeros map to one integer, and all NaNs to one above infinity.
    """
    if COMBINE == "max" and values.dtype.is_floating():
        bits = tl.where(values == 0, 0, values).to(tl.int32 if values.dtype == tl.float32 else tl.int64, bitcast=True)
        return tl.where(values == values, _mirror_negatives(bits), (1 << (bits.dtype.primitive_bitwidth - 1)) - 1)
    else:
        return values


@triton.jit
def _fold(values: tl.tensor, AXIS: tl.constexpr, COMBINE: tl.constexpr) -> tl.tensor:
    if COMBINE == "sum":
        return tl.sum(values, AXIS, keep_dims=True)
    elif COMBINE == "prod":
        return tl.reduce(values, AXIS, _multiply, keep_dims=True)
    else:
        return tl.max(values, AXIS, keep_dims=True)


@triton.jit
def _first(values: tl.tensor, best: tl.tensor, positions: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the smallest of `positions` at which `values` equals `best`."""
    NOWHERE: tl.constexpr = (1 << (positions.dtype.primitive_bitwidth - 1)) - 1
    return tl.min(tl.where(values == best, positions, NOWHERE), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["m_length", "k_length", "k_walk", "count"])
def reduce_tiles(
    x: tl.tensor,
    x_index: tl.tensor,
    y: tl.tensor,
    index: tl.tensor,
    partials: tl.tensor,
    partial_index: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    k_walk: tl.tensor,
    count: tl.tensor,
    m_divisors: tl.tuple,
    k_divisors: tl.tuple,
    m_strides: tl.tuple,
    k_strides: tl.tuple,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    ENDS: tl.constexpr,
    SCALAR: tl.constexpr,
    PRE: tl.constexpr,
    COMBINE: tl.constexpr,
    POST: tl.constexpr,
    PADDING: tl.constexpr,
    IDENTITY: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Reduce x in the dtype of `partials`: program (i, j) takes M tile i over the j-th `k_walk` elements of K.

    index: None unless positions are wanted. x_index: the positions that x's values came from, if x
    holds partial results. PADDING: a value of x that changes no result. ENDS: None if all vectors
    are aligned; otherwise each row is read in vectors from its first aligned element on, and this
    is the tile in which its loose ends are read.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    COMPUTE: tl.constexpr = partials.dtype.element_ty
    ACROSS: tl.constexpr = 3 if TILE.k_fastest else 2
    m_first = tl.program_id(0).to(INDEX) * (TILE.m_cluster * TILE.m_slice)
    split = tl.program_id(1).to(INDEX)
    k_first = split * k_walk
    k_count = tl.minimum(k_walk, k_length - k_first)
    m = m_positions(TILE, 1 if ACCESS.along_k else ACCESS.width)
    k = k_positions(TILE, ACCESS.width if ACCESS.along_k else 1)
    in_m = m < m_length - m_first
    rows = merged_offset(m_first, m, m_divisors, m_strides, "divmod")
    if ENDS is None:
        body_rows, body = rows, k_count
    else:
        address = (x.to(tl.int64) // ((x.dtype.element_ty.primitive_bitwidth + 7) // 8)).to(INDEX) & (ACCESS.width - 1)
        head = tl.minimum((0 - address - rows - k_first) & (ACCESS.width - 1), k_count)
        body_rows, body = rows + head, (k_count - head) // ACCESS.width * ACCESS.width
    if OVERLAP:
        gdc_wait()
    if ENDS is not None:
        loose = k_positions(ENDS, 1)
        loose = tl.where(loose < head, loose, loose + body)
        ends = load_tile(x, rows + k_first + loose, in_m & (loose < k_count), SCALAR, PADDING, COMPUTE)

    # Until the loop ends, `found` is an index into this thread's own items, unless `x_index` gives positions.
    totals, found = full_tile(TILE, 1, IDENTITY, COMPUTE), full_tile(TILE, 1, 0, INDEX)
    walked = tl.zeros_like(k_first)
    while walked < k_count:
        offsets = body_rows + merged_offset(k_first, walked + k, k_divisors, k_strides, STRATEGY)
        mask = in_m & (walked + k < body)
        values = _map(load_tile(x, offsets, mask, ACCESS, PADDING, COMPUTE), count, PRE)
        if x_index is None:
            no_items = full_tile(TILE, TILE.k_slice, 0, tl.int32)
            values, item = _fold_slice(values, no_items, 1, COMBINE if index is None else "argmax")
            item += walked // TILE.k_cluster
        else:
            values, item = _fold_slice(values, load_tile(x_index, offsets, mask, ACCESS, 0, INDEX), 0, "argmax")
        if index is None:
            totals = _combine(totals, values, COMBINE)
        else:
            later = _beats(values, totals)
            totals, found = tl.where(later, values, totals), tl.where(later, item, found)
        walked += TILE.k_cluster * TILE.k_slice
    if OVERLAP:
        gdc_launch_dependents()

    totals = _comparable(totals, COMBINE)
    thread_totals = totals
    if ENDS is not None:
        end_items = _comparable(_map(ends, count, PRE), COMBINE)
        thread_totals = _combine(thread_totals, _fold(end_items, 0, COMBINE), COMBINE)
    total = _fold(thread_totals, ACROSS, COMBINE)

    if index is not None:
        position = found
        if x_index is None:
            run_start = per_item(k_positions(TILE, TILE.k_slice))
            position = found // TILE.k_run * (TILE.k_cluster * TILE.k_run) + run_start + found % TILE.k_run
        if ENDS is None:
            position = _first(totals, total, position, 0)
        else:
            position = _first(totals, total, position + per_item(head), 0)
            position = tl.minimum(position, _first(end_items, total, per_item(loose), 0))
        position = k_first + tl.min(position, ACROSS, keep_dims=True)
    if total.dtype != COMPUTE:
        total = _mirror_negatives(total).to(COMPUTE, bitcast=True)

    if tl.num_programs(1) == 1:
        store_totals(y, m_first, m_length, _map(total, count, POST), TILE, TILE.m_run)
        if index is not None:
            store_totals(index, m_first, m_length, position, TILE, TILE.m_run)
    else:
        store_totals(partials + split * m_length, m_first, m_length, total, TILE, TILE.m_run)
        if index is not None:
            store_totals(partial_index + split * m_length, m_first, m_length, position, TILE, TILE.m_run)
