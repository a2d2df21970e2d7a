"""Each metric is a step that takes one more coordinate into a total, and a function that finishes the total.

A step must leave the total alone when both coordinates are 0, which is what a tile holds past the end of K.
Gluon kernels call these too.
"""

import triton
import triton.language as tl


@triton.jit
def l1(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    return total + tl.abs(a - b)


@triton.jit
def squares(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    difference = a - b
    return tl.fma(difference, difference, total)


@triton.jit
def chebyshev(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.maximum(total, tl.abs(a - b))  # skips NaN, as scipy does


@triton.jit
def powers(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    return total + tl.exp2(p * tl.log2(tl.abs(a - b)))


@triton.jit
def powers_on_nvidia(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    """Do the step of `powers` with NVIDIA's hardware logarithm, which is accurate to 2^-22.

    On NVIDIA GPUs `tl.log2` is a polynomial of some 25 instructions.
    """
    logarithm = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [tl.abs(a - b)], tl.float32, True, 1)
    return total + tl.exp2(p * logarithm)


@triton.jit
def canberra(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    size = tl.abs(a) + tl.abs(b)
    return total + tl.abs(a - b) / tl.where(size == 0, 1.0, size)


@triton.jit
def hamming(total: tl.tensor, a: tl.tensor, b: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.where(a != b, total + 1.0, total)


@triton.jit
def as_it_is(total: tl.tensor, length: tl.tensor, p: tl.tensor) -> tl.tensor:
    return total


@triton.jit
def square_root(total: tl.tensor, length: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(total)


@triton.jit
def pth_root(total: tl.tensor, length: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.log2(total) / p)


@triton.jit
def share(total: tl.tensor, length: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.div_rn(total, length.to(tl.float32))
