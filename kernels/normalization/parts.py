"""Device functions that the forward and backward kernels share."""

import triton
import triton.language as tl

from ..tiles import cluster_sum, load_mapped


@triton.jit
def program_tile(
    lengths: tl.tuple, divisors: tl.tuple, TILE: tl.constexpr, WIDE: tl.constexpr, REVERSED: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Return the `kept` and `reduced` tuples of program (i, j), which takes M tile i and the j-th split of K.

    `lengths` are those of M, of K and of one split.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    tile = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSED else tl.program_id(0)
    split = tl.num_programs(1) - 1 - tl.program_id(1) if REVERSED else tl.program_id(1)
    m_first = tile.to(INDEX) * (TILE.m_cluster * TILE.m_slice)
    k_first = split.to(INDEX) * lengths[2]
    k_count = tl.maximum(tl.minimum(lengths[2], lengths[1] - k_first), 0)
    return (m_first, lengths[0] - m_first, divisors[0]), (k_first, k_count, divisors[1])


@triton.jit
def last_step(k_count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return where a split's last tile starts. A second pass goes backwards from there, through what is still in L2."""
    STEP: tl.constexpr = TILE.k_cluster * TILE.k_slice
    return (k_count + STEP - 1) // STEP * STEP - STEP


@triton.jit
def load_affine(
    weight: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    walked: tl.tensor,
    TILE: tl.constexpr,
    AFFINE: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the weight and the bias, with 1 or 0 for one that is None. `strides` starts with their strides."""
    scale, shift = 1.0, 0.0
    if weight is not None:
        scale = load_mapped(weight, strides[0], kept, reduced, walked, TILE, AFFINE, STRATEGY)
    if bias is not None:
        shift = load_mapped(bias, strides[1], kept, reduced, walked, TILE, AFFINE, STRATEGY)
    return scale, shift


@triton.jit
def thread_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def two_cluster_sums(first: tl.tensor, second: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Sum two tensors over the threads along K in one reduction, so that the warps synchronise only once."""
    return tl.split(cluster_sum(tl.join(first, second), TILE))


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """Return sigmoid(z) in five instructions. A division would double that, and SiLU would not keep up with L2."""
    root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))
    return root * root
