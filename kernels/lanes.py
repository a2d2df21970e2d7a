"""Device functions that move values between the 32 lanes of a warp.

A vector is taken apart into one [groups, 32] tensor for each element. Triton lays such a tensor out
with a lane for each column, so a gather along a row is one shuffle and needs no shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def take_apart(vectors: tl.tensor) -> tl.tuple:
    """Split a [groups, 32, V] tensor into a tuple of V tensors of [groups, 32]."""
    GROUPS: tl.constexpr = vectors.shape[0]
    WIDTH: tl.constexpr = vectors.shape[2]
    if WIDTH == 1:
        return (tl.reshape(vectors, (GROUPS, 32)),)
    else:
        first, second = tl.split(tl.permute(tl.reshape(vectors, (GROUPS, 32, 2, WIDTH // 2)), (0, 1, 3, 2)))
        return take_apart(first) + take_apart(second)


@triton.jit
def put_together(elements: tl.tuple, START: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Join every `STEP`-th of `elements`, from `START` on, into a [groups, 32, WIDTH] tensor."""
    if WIDTH == 1:
        return elements[START][:, :, None]
    else:
        even = put_together(elements, START, 2 * STEP, WIDTH // 2)
        odd = put_together(elements, START + STEP, 2 * STEP, WIDTH // 2)
        return tl.reshape(tl.join(even, odd), (even.shape[0], 32, WIDTH))


@triton.jit
def from_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Give each lane of `values`, [groups, 32], the value of the lane that `lane`, [1, 32], names for it."""
    return tl.gather(values, tl.broadcast_to(lane, values.shape), 1)


@triton.jit
def inter_row_exchange(
    values: tl.tensor,
    LOW: tl.constexpr = 0x76543210,
    HIGH: tl.constexpr = 0xFEDCBA98,
    SWIZZLE: tl.constexpr = False,
    FN: tl.constexpr = None,
) -> tl.tensor:
    """Give each lane a vector from the other half of its warp, beside its own: [lanes, V] -> [lanes, 2 V].

    Each 32 lanes are two rows of 16. A lane applies `FN` to its elements. With `SWIZZLE` it then takes
    the vector of another lane of its row, in the order 0, 8, 1, 9, ..., 7, 15. It reads the other
    row's vector from the lane that its 4-bit selector names: lanes 0 to 7 of a row find theirs in
    `LOW` and lanes 8 to 15 in `HIGH`, from the lowest bits up. The defaults name the lane straight
    across. In the result, the vector from row 0 comes first and the one from row 1 second.
    """
    tl.static_assert(len(values.shape) == 2, "values: expected [lanes, vector]")
    tl.static_assert(values.shape[0] % 32 == 0, "values: expected a multiple of 32 lanes")
    WIDTH: tl.constexpr = values.shape[1]
    if FN is not None:
        values = FN(values)
    lane = tl.arange(0, 32)[None, :]
    place, row = lane & 15, lane & 16
    words = tl.where(place < 8, tl.full((1, 32), LOW, tl.int64), tl.full((1, 32), HIGH, tl.int64))
    across = (row ^ 16) | ((words >> (4 * (place & 7))) & 15).to(tl.int32)
    elements = take_apart(tl.reshape(values, (values.shape[0] // 32, 32, WIDTH)))
    firsts, seconds = (), ()
    for i in tl.static_range(WIDTH):
        element = elements[i]
        if SWIZZLE:
            element = from_lane(element, row | (place >> 1) | ((place & 1) << 3))
        other = from_lane(element, across)
        firsts += (tl.where(row == 0, element, other),)
        seconds += (tl.where(row == 0, other, element),)
    return tl.reshape(put_together(firsts + seconds, 0, 1, 2 * WIDTH), (values.shape[0], 2 * WIDTH))
