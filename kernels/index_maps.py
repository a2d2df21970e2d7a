"""The device half of `tuner.IndexMap`: from an index into merged dims to a tensor's offset."""

import triton
import triton.language as tl


@triton.jit
def _unravel(upper: tl.tensor, divisors: tl.tuple, strides: tl.tuple, MAGIC: tl.constexpr) -> tl.tensor:
    offset = tl.zeros_like(upper)
    for i in tl.static_range(len(divisors) - 1, -1, -1):
        if MAGIC:
            narrow = upper.to(tl.uint32)
            high = tl.umulhi(narrow, tl.cast(divisors[i][1], tl.uint32))
            quotient = ((high + narrow) >> tl.cast(divisors[i][2], tl.uint32)).to(upper.dtype)
        else:
            quotient = upper // divisors[i][0]
        offset += (upper - quotient * divisors[i][0]) * strides[i + 1]
        upper = quotient
    return offset + upper * strides[0]


@triton.jit
def merged_offset(
    start: tl.tensor, step: tl.tensor, divisors: tl.tuple, strides: tl.tuple, STRATEGY: tl.constexpr
) -> tl.tensor:
    """Return the offset, in elements, of the merged index `start + step`.

    `start` is where this program's walk begins and `step` is how far it has come. `divisors` and
    `strides` come from an `IndexMap`, whose `refusal` says whether `STRATEGY` is valid for the walk.
    Pass both indices as int64 where an offset can reach 2^31.
    """
    if STRATEGY == "no_carry":
        # `start` does not change in the caller's loop, so the compiler unravels it once.
        return _unravel(start, divisors, strides, False) + step * strides[len(divisors)]
    else:
        return _unravel(start + step, divisors, strides, STRATEGY == "magic")
