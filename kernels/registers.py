"""Conversions between a tuple of tensors and one tensor whose last dim lies in each thread's registers.

Neither direction costs an instruction. The last dim is reshaped once, into dims of 2, since every
reshape is checked again after each of the compiler's passes.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _in_twos(shape: tuple[int, ...]) -> tuple[int, ...]:
    *leading, last = map(int, shape)
    return (*leading, *[2] * (last.bit_length() - 1))


@triton.constexpr_function
def _with_last(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    return (*map(int, shape), length)


@triton.jit
def _split(values: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    if LENGTH == 1:
        return (values,)
    else:
        even, odd = tl.split(values)
        halves, slices = (_split(even, LENGTH // 2), _split(odd, LENGTH // 2)), ()
        for i in tl.static_range(LENGTH):
            slices += (halves[i % 2][i // 2],)
        return slices


@triton.jit
def unstack(values: tl.tensor) -> tl.tuple:
    """Return the slices of `values` along its last dim, as a tuple."""
    return _split(tl.reshape(values, _in_twos(values.shape)), values.shape[len(values.shape) - 1])


@triton.jit
def _join(slices: tl.tuple, FIRST: tl.constexpr, EVERY: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    if LENGTH == 1:
        return slices[FIRST] if len(slices) > FIRST else tl.zeros_like(slices[0])
    else:
        even = _join(slices, FIRST, 2 * EVERY, LENGTH // 2)
        return tl.join(even, _join(slices, FIRST + EVERY, 2 * EVERY, LENGTH // 2))


@triton.jit
def stack(slices: tl.tuple) -> tl.tensor:
    """Stack the slices along a new last dim, which is padded with zeros to a power of two."""
    LENGTH: tl.constexpr = triton.next_power_of_2(len(slices))
    return tl.reshape(_join(slices, 0, 1, LENGTH), _with_last(slices[0].shape, LENGTH))
