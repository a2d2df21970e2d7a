"""Copies between two layouts, with an element operation and a cast on the way.

Each element is read once and written once, so the time is that of a copy, provided that both sides
are accessed in long runs. `copy_tiles` turns a tile round in shared memory when the two sides run
along different dims. `copy_lanes` does it with shuffles, where one of those dims is too short for a
tile. `OVERLAP` lets a launch start while the kernel before it is still finishing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .index_maps import merged_offset
from .lanes import from_lane, put_together, take_apart


@triton.jit
def _named(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        return tl.where(x < 0, 0, x)  # keeps NaN
    elif NAME == "abs":
        return tl.abs(x)
    elif NAME == "neg":
        return x * -1 if x.dtype.is_floating() else 0 - x
    elif NAME == "square":
        return x * x
    elif NAME == "exp":
        return tl.exp(x)
    elif NAME == "sigmoid":
        return 1 / (1 + tl.exp(-x))
    elif NAME == "silu":
        return x / (1 + tl.exp(-x))
    else:
        tl.static_assert(NAME == "gelu")
        return 0.5 * x * (1 + tl.erf(x * tl.full((), 0.7071067811865476, x.dtype)))


@triton.jit
def _convert(values: tl.tensor, NAME: tl.constexpr, FN: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Apply the named operation or the user's function, and cast to `DTYPE`. 16-bit floats are computed in fp32."""
    if NAME is None and FN is None and values.dtype == DTYPE:
        return values
    else:
        if values.dtype == tl.float16 or values.dtype == tl.bfloat16:
            values = values.to(tl.float32)
        if NAME is not None:
            values = _named(values, NAME)
        if FN is not None:
            values = FN(values)
        return values.to(DTYPE)


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, ALONG_ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    # The alignment sets the vector's width. The contiguity is at least 2 so that lanes follow the same dim.
    BYTES: tl.constexpr = WIDTH * ((base.dtype.element_ty.primitive_bitwidth + 7) // 8)
    pointers = base + (rows[:, None] + columns[None, :])
    if ALONG_ROWS:
        return tl.max_contiguous(tl.multiple_of(pointers, [BYTES, 1]), [max(WIDTH, 2), 1])
    else:
        return tl.max_contiguous(tl.multiple_of(pointers, [1, BYTES]), [1, max(WIDTH, 2)])


@triton.jit
def _inside(steps: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return `steps < count`, in a form that shows the compiler that the mask never cuts a vector."""
    return steps // WIDTH < count // WIDTH


@triton.jit(do_not_specialize=["row_count", "column_count", "fast_tiles"])
def copy_tiles(
    src: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    fast_tiles: tl.tensor,
    row_divisors: tl.tuple,
    column_divisors: tl.tuple,
    src_strides: tl.tuple,
    out_strides: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    SRC_ALONG_ROWS: tl.constexpr,
    SRC_WIDTH: tl.constexpr,
    OUT_ALONG_ROWS: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    NAME: tl.constexpr,
    FN: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy one [ROWS, COLUMNS] slice. With `ROWS_FIRST`, adjacent programs go down the rows, `fast_tiles` of them."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    slow, fast = tl.program_id(0) // fast_tiles, tl.program_id(0) % fast_tiles
    row = (fast if ROWS_FIRST else slow).to(INDEX) * ROWS
    column = (slow if ROWS_FIRST else fast).to(INDEX) * COLUMNS
    rows, columns = tl.arange(0, ROWS).to(INDEX), tl.arange(0, COLUMNS).to(INDEX)
    ROW_RUN: tl.constexpr = max(SRC_WIDTH if SRC_ALONG_ROWS else 1, OUT_WIDTH if OUT_ALONG_ROWS else 1)
    COLUMN_RUN: tl.constexpr = max(1 if SRC_ALONG_ROWS else SRC_WIDTH, 1 if OUT_ALONG_ROWS else OUT_WIDTH)
    mask = (
        _inside(rows, row_count - row, ROW_RUN)[:, None] & _inside(columns, column_count - column, COLUMN_RUN)[None, :]
    )
    sources = _tile(
        src,
        merged_offset(row, rows, row_divisors, src_strides[0], STRATEGY),
        merged_offset(column, columns, column_divisors, src_strides[1], STRATEGY),
        SRC_ALONG_ROWS,
        SRC_WIDTH,
    )
    targets = _tile(
        out,
        merged_offset(row, rows, row_divisors, out_strides[0], STRATEGY),
        merged_offset(column, columns, column_divisors, out_strides[1], STRATEGY),
        OUT_ALONG_ROWS,
        OUT_WIDTH,
    )
    if OVERLAP:
        gdc_wait()
    tl.store(targets, _convert(tl.load(sources, mask), NAME, FN, out.dtype.element_ty), mask)


@triton.jit
def _vectors(
    base: tl.tensor,
    side: tl.tuple,
    pixels: tl.tuple,
    NUMBER: tl.constexpr,
    PACKED: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tl.tuple:
    """Return the pointers and the mask of each lane's `NUMBER`-th vector, such that a warp's vectors are adjacent."""
    first, count, divisors = pixels
    strides, plane = side
    lane = tl.arange(0, 32)[None, :, None]
    if PACKED:
        owner, within = (32 * NUMBER + lane) // CHANNELS, (32 * NUMBER + lane) % CHANNELS * WIDTH
    else:
        owner, within = lane, NUMBER * tl.cast(plane, first.dtype)
    step = ((tl.arange(0, GROUPS)[:, None, None] * 32 + owner) * WIDTH).to(first.dtype)
    pointers = base + (merged_offset(first, step, divisors, strides, STRATEGY) + within + tl.arange(0, WIDTH))
    BYTES: tl.constexpr = WIDTH * ((base.dtype.element_ty.primitive_bitwidth + 7) // 8)
    return tl.max_contiguous(tl.multiple_of(pointers, [1, 1, BYTES]), [1, 2, 16]), step < count


@triton.jit
def _routes(NUMBER: tl.constexpr, OWNED: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return the round in which a lane's `NUMBER`-th packed vector changes lanes, and the lane at the other end.

    A warp's packed vector v is accessed by lane v % 32 and owned by lane v // CHANNELS. Neither lane moves another
    vector in the same round, so each round is one shuffle.
    """
    lane = tl.arange(0, 32)[None, :]
    vector = CHANNELS * lane + NUMBER if OWNED else 32 * NUMBER + lane
    owner = vector // CHANNELS
    # With an even number of channels, owners this far apart would otherwise meet at one accessing lane.
    APART: tl.constexpr = 32 // (CHANNELS & -CHANNELS)
    return (vector + owner // APART) % CHANNELS, vector % 32 if OWNED else owner


@triton.jit
def _exchange(elements: tl.tuple, TO_OWNERS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Move a warp's packed vectors from the lanes that access them to their owners, or back."""
    sent, taken = (), ()
    for n in tl.static_range(CHANNELS):
        sent += (_routes(n, not TO_OWNERS, CHANNELS),)
        taken += (_routes(n, TO_OWNERS, CHANNELS),)
    arrived = ()
    for turn in tl.static_range(CHANNELS):
        source = taken[0][1]
        for n in tl.static_range(1, CHANNELS):
            source = tl.where(taken[n][0] == turn, taken[n][1], source)
        for i in tl.static_range(WIDTH):
            offered = elements[i]
            for n in tl.static_range(1, CHANNELS):
                offered = tl.where(sent[n][0] == turn, elements[n * WIDTH + i], offered)
            arrived += (from_lane(offered, source),)
    moved = ()
    for n in tl.static_range(CHANNELS):
        for i in tl.static_range(WIDTH):
            kept = arrived[i]
            for turn in tl.static_range(1, CHANNELS):
                kept = tl.where(taken[n][0] == turn, arrived[turn * WIDTH + i], kept)
            moved += (kept,)
    return moved


@triton.jit(do_not_specialize=["pixel_count"])
def copy_lanes(
    src: tl.tensor,
    out: tl.tensor,
    pixel_count: tl.tensor,
    divisors: tl.tuple,
    src_side: tl.tuple,
    out_side: tl.tuple,
    CHANNELS: tl.constexpr,
    SRC_PACKED: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NAME: tl.constexpr,
    FN: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy between packed pixels (RGBRGB...) and planes (RR... GG... BB...), `GROUPS` x 32 x `WIDTH` of them.

    A lane owns all channels of `WIDTH` adjacent pixels: one vector of each plane, and `CHANNELS`
    adjacent packed vectors. A side is (its pixel strides, its channel stride).
    """
    first = tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * (GROUPS * 32 * WIDTH)
    pixels = (first, pixel_count - first, divisors)
    if OVERLAP:
        gdc_wait()
    loaded = ()
    for n in tl.static_range(CHANNELS):
        sources, mask = _vectors(src, src_side, pixels, n, SRC_PACKED, CHANNELS, GROUPS, WIDTH, STRATEGY)
        loaded += take_apart(_convert(tl.load(sources, mask), NAME, FN, out.dtype.element_ty))
    if SRC_PACKED:
        elements = _exchange(loaded, True, CHANNELS, WIDTH)
    else:
        packed = ()
        for i in tl.static_range(CHANNELS * WIDTH):
            packed += (loaded[i % CHANNELS * WIDTH + i // CHANNELS],)
        elements = _exchange(packed, False, CHANNELS, WIDTH)
    for n in tl.static_range(CHANNELS):
        targets, mask = _vectors(out, out_side, pixels, n, not SRC_PACKED, CHANNELS, GROUPS, WIDTH, STRATEGY)
        vectors = put_together(elements, n if SRC_PACKED else n * WIDTH, CHANNELS if SRC_PACKED else 1, WIDTH)
        tl.store(targets, vectors, mask)


@triton.jit
def apply_function(
    values: tl.tensor, results: tl.tensor, count: tl.tensor, FN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Apply a user's function to dense values, as the reference for a function that torch does not have."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        results + offsets, FN(tl.load(values + offsets, offsets < count)).to(results.dtype.element_ty), offsets < count
    )
