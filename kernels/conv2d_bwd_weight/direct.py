"""The weight gradient of depthwise and small groups, by multiply-adds in registers.

Such groups fill little of a tensor core's tile, and a matrix product would read x once for each tap.
Here a thread holds all taps of a few channels. It takes a patch of dy and the window of x around it,
and each value that it loads serves every tap that touches it: a 4x4 patch under a 7x7 filter needs
116 loads for 784 multiply-adds. Windows overlap, and neighbouring threads meet in L1.

The patch and the window are one load each, taken apart in registers, since Triton's time to choose
layouts grows with the loads times the square of the operations. Tensors are
[output slice, input slice, slower cluster, faster cluster], as `tiles` lays them out.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..index_maps import merged_offset
from ..registers import stack, unstack
from ..tiles import Access, _Constants, _range_on, load_tile
from .gemm import inside


@dataclass(frozen=True)
class Axis(_Constants):
    """The geometry of the filter and the patch along one axis, the rows or the columns."""

    taps: int
    patch: int
    stride: int
    dilation: int
    places: tuple[int, ...]  # the positions in x, from the window's start, that any tap of the patch touches


@dataclass(frozen=True)
class Threads(_Constants):
    """The layout of a block of `channels` x `patches` threads. If `depthwise`, both slices are the same channels."""

    channels: int
    patches: int
    patch_lanes: int  # how many of the `patches` threads lie within one warp
    channels_fastest: bool
    out_slice: int
    in_slice: int
    depthwise: bool


@triton.constexpr_function
def _index(places: tuple[int, ...], place: int) -> int:
    return list(places).index(place)


@triton.constexpr_function
def _count(places: tuple[int, ...]) -> int:
    return len(places)


@triton.constexpr_function
def _first(count: int) -> tuple[int, ...]:
    return tuple(range(count))


@triton.constexpr_function
def _halved(read: Access) -> Access:
    return Access(int(read.width) // 2, along_k=False)


@triton.jit
def _look_up(PLACES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Return `PLACES[index]`. The index runs over a thread's registers, so the compiler folds this into constants."""
    place = index
    for i in tl.static_range(_count(PLACES)):
        if PLACES[i] != i:
            place = tl.where(index == i, PLACES[i], place)
    return place


@triton.jit
def _load(
    start: tl.tensor,
    valid: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    READ: tl.constexpr,
    OUTER: tl.constexpr,
) -> tl.tuple:
    """Load a slice of channels at each of `ROWS` x `COLUMNS`, as a tuple of rows of slices.

    A slice lies along the first dim if `OUTER`, or else along the second.
    """
    top, height, row_stride = rows
    left, width, column_stride = columns
    COUNT: tl.constexpr = _count(ROWS) * _count(COLUMNS)
    place = _range_on(triton.next_power_of_2(COUNT), 0)
    row = top + _look_up(ROWS, place // _count(COLUMNS))
    column = _look_up(COLUMNS, place % _count(COLUMNS))
    mask = (place < COUNT) & inside(left + column, tl.where(valid & inside(row, height), width, 0))
    start += row * row_stride + left * column_stride
    offsets = column.to(left.dtype) * column_stride
    if start.dtype.element_ty == tl.bfloat16 and READ.width > 1:
        # Loaded as 32-bit words, each value converts in one instruction. A cast would first take the pairs apart.
        words = load_tile(start.to(tl.pointer_type(tl.uint32)), offsets // 2, mask, _halved(READ), 0, tl.uint32)
        values = tl.permute(tl.join(words << 16, words & 0xFFFF0000).to(tl.float32, bitcast=True), (0, 1, 4, 2, 3))
        values = tl.reshape(values, (words.shape[0], 2 * words.shape[1], words.shape[2], words.shape[3]))
    else:
        values = load_tile(start, offsets, mask, READ, 0, tl.float32)
    SLICE: tl.constexpr = values.shape[1]
    SHAPE: tl.constexpr = (
        SLICE if OUTER else 1,
        1 if OUTER else SLICE,
        values.shape[2],
        values.shape[3],
        values.shape[0],
    )
    slices, table = unstack(tl.reshape(tl.permute(values, (1, 2, 3, 0)), SHAPE)), ()
    for i in tl.static_range(_count(ROWS)):
        table += (slices[i * _count(COLUMNS) : (i + 1) * _count(COLUMNS)],)
    return table


@triton.jit
def _filter_row(totals: tl.tuple, dy_row: tl.tuple, x_row: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    updated = ()
    for tap in tl.static_range(COLUMNS.taps):
        total = totals[tap]
        for position in tl.static_range(COLUMNS.patch):
            value = x_row[_index(COLUMNS.places, position * COLUMNS.stride + tap * COLUMNS.dilation)]
            total = tl.fma(dy_row[position], value, total)
        updated += (total,)
    return updated


@triton.jit
def _block_sum(totals: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Sum `totals`, which has the taps as a fifth dim, over the threads along the patches.

    Lanes are summed by shuffles. Warps are summed after a change of layout, which moves whole vectors through shared
    memory, where `tl.sum` would take a store, a load and a shuffle for each value.
    """
    totals = tl.permute(totals, (0, 1, 3, 4, 2) if THREADS.channels_fastest else (0, 1, 2, 4, 3))
    A: tl.constexpr = totals.shape[0]
    B: tl.constexpr = totals.shape[1]
    TAPS: tl.constexpr = totals.shape[3]
    WARPS: tl.constexpr = THREADS.patches // THREADS.patch_lanes
    warps = unstack(tl.sum(tl.reshape(totals, (A, B, THREADS.channels, TAPS, WARPS, THREADS.patch_lanes)), 5))
    total = warps[0]
    for i in tl.static_range(1, WARPS):
        total += warps[i]
    return tl.expand_dims(total, 2 if THREADS.channels_fastest else 3)


@triton.jit(do_not_specialize=["patches", "walk", "groups", "height", "width", "out_height", "out_width"])
def slide(
    x: tl.tensor,
    dy: tl.tensor,
    partials: tl.tensor,
    patches: tl.tensor,
    walk: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    padding: tl.tuple,
    divisors: tl.tuple,
    x_strides: tl.tuple,
    dy_strides: tl.tuple,
    X_COLUMN_STRIDE: tl.constexpr,
    DY_COLUMN_STRIDE: tl.constexpr,
    GROUP_OUT: tl.constexpr,
    GROUP_IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    X: tl.constexpr,
    DY: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute partial weight gradients: program (i, j) takes block i of channel slices over the j-th `walk` patches.

    `divisors` unravel a patch into (image, row, column). The strides are (image, channel, row), and
    those of the columns are constants, so that they cost no instruction. `partials` is
    [splits, filter rows, filter columns, output channels, input channels of a group].
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    PATCH_DIM: tl.constexpr = 2 if THREADS.channels_fastest else 3
    thread = tl.program_id(0).to(INDEX) * THREADS.channels + _range_on(THREADS.channels, 5 - PATCH_DIM)
    if THREADS.depthwise:
        out_first = thread * THREADS.out_slice
        in_first, in_group = out_first, 0
    else:
        IN_SLICES: tl.constexpr = GROUP_IN // THREADS.in_slice
        out_first, in_group = thread // IN_SLICES * THREADS.out_slice, thread % IN_SLICES * THREADS.in_slice
        in_first = out_first // GROUP_OUT * GROUP_IN + in_group
    active = out_first < groups * GROUP_OUT
    x_channels = (in_first + _range_on(THREADS.in_slice // X.width, 1) * X.width) * x_strides[1]
    dy_channels = (out_first + _range_on(THREADS.out_slice // DY.width, 1) * DY.width) * dy_strides[1]
    split = tl.program_id(1).to(INDEX)
    first = split * walk
    count = tl.minimum(walk, patches - first)

    OUTER: tl.constexpr = 1 if THREADS.depthwise else THREADS.out_slice
    if THREADS.channels_fastest:
        zeros = tl.zeros((OUTER, THREADS.in_slice, THREADS.patches, THREADS.channels), tl.float32)
    else:
        zeros = tl.zeros((OUTER, THREADS.in_slice, THREADS.channels, THREADS.patches), tl.float32)
    row_of_zeros, totals = (), ()
    for _column in tl.static_range(COLUMNS.taps):
        row_of_zeros += (zeros,)
    for _row in tl.static_range(ROWS.taps):
        totals += (row_of_zeros,)
    if OVERLAP:
        gdc_wait()

    for walked in range(0, count, THREADS.patches):
        patch = walked + _range_on(THREADS.patches, PATCH_DIM)
        valid = active & (patch < count)
        image = merged_offset(first, patch, divisors, (1, 0, 0), STRATEGY)
        top = merged_offset(first, patch, divisors, (0, ROWS.patch, 0), STRATEGY)
        left = merged_offset(first, patch, divisors, (0, 0, COLUMNS.patch), STRATEGY)
        dy_values = _load(
            dy + (dy_channels + image * dy_strides[0]),
            valid,
            (top, out_height, dy_strides[2]),
            (left, out_width, DY_COLUMN_STRIDE),
            _first(ROWS.patch),
            _first(COLUMNS.patch),
            DY,
            not THREADS.depthwise,
        )
        x_values = _load(
            x + (x_channels + image * x_strides[0]),
            valid,
            (top * ROWS.stride - padding[0], height, x_strides[2]),
            (left * COLUMNS.stride - padding[1], width, X_COLUMN_STRIDE),
            ROWS.places,
            COLUMNS.places,
            X,
            False,
        )
        for i in tl.static_range(_count(ROWS.places)):
            updated = ()
            for tap in tl.static_range(ROWS.taps):
                taps = totals[tap]
                for position in tl.static_range(ROWS.patch):
                    if position * ROWS.stride + tap * ROWS.dilation == ROWS.places[i]:
                        taps = _filter_row(taps, dy_values[position], x_values[i], COLUMNS)
                updated += (taps,)
            totals = updated
    if OVERLAP:
        gdc_launch_dependents()

    TAPS: tl.constexpr = triton.next_power_of_2(COLUMNS.taps)
    weights = groups.to(INDEX) * (GROUP_OUT * GROUP_IN)
    weight = (out_first + _range_on(OUTER, 0)) * GROUP_IN + in_group + _range_on(THREADS.in_slice, 1)
    column = _range_on(TAPS, 4)
    pointers = partials + (split * (ROWS.taps * COLUMNS.taps) + column) * weights + weight
    for i in tl.static_range(ROWS.taps):
        sums = _block_sum(stack(totals[i]), THREADS)
        tl.store(pointers + i * COLUMNS.taps * weights, sums, mask=active & (column < COLUMNS.taps))
