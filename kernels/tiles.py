"""Loads and stores of an (M, K) tile whose threads, slices and vector widths are exactly as asked.

Triton chooses a load's thread layout itself: the vector goes on the most contiguous dim, threads on
the next most contiguous, and what is left over stays in registers. So every access here has
the shape

    [K items, M items, slower cluster, faster cluster, vector]

in which the two cluster dims use up the block's threads, and that rule has one outcome. Moving the
vector dim next to its items afterwards only renames registers, so tensors that were loaded with
different widths, or along different axes, meet with no trip through shared memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .index_maps import merged_offset


class _Constants:
    def __post_init__(self) -> None:
        # Triton 3.6 does not treat a plain int attribute as a compile-time constant, so wrap each field.
        for name, value in vars(self).items():
            object.__setattr__(self, name, value if isinstance(value, tl.constexpr) else tl.constexpr(value))


@dataclass(frozen=True)
class Tile(_Constants):
    """How a block's threads share a tile of cluster x slice elements along each axis.

    A thread's slice is made of runs of adjacent elements. Neighbouring threads hold neighbouring
    runs, which keeps a warp's accesses together when a slice is longer than a vector.
    """

    m_cluster: int
    k_cluster: int
    m_slice: int
    k_slice: int
    m_run: int
    k_run: int
    k_fastest: bool  # whether adjacent lanes differ in K, not in M


@dataclass(frozen=True)
class Access(_Constants):
    """How one tensor is read. A `share` of n loads one value for n items of a broadcast slice."""

    width: int
    along_k: bool
    m_share: int = 1
    k_share: int = 1


@triton.jit
def _range_on(COUNT: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    values = tl.arange(0, COUNT)
    if DIM == 0:
        return values[:, None, None, None, None]
    elif DIM == 1:
        return values[None, :, None, None, None]
    elif DIM == 2:
        return values[None, None, :, None, None]
    elif DIM == 3:
        return values[None, None, None, :, None]
    else:
        return values[None, None, None, None, :]


@triton.jit
def m_positions(TILE: tl.constexpr, EVERY: tl.constexpr) -> tl.tensor:
    """Return the position in the tile of each `EVERY`-th item of each thread's M slice."""
    item = _range_on(TILE.m_slice // EVERY, 1) * EVERY
    thread = _range_on(TILE.m_cluster, 2 if TILE.k_fastest else 3)
    return (item // TILE.m_run * TILE.m_cluster + thread) * TILE.m_run + item % TILE.m_run


@triton.jit
def k_positions(TILE: tl.constexpr, EVERY: tl.constexpr) -> tl.tensor:
    """Return the position in the tile of each `EVERY`-th item of each thread's K slice."""
    item = _range_on(TILE.k_slice // EVERY, 0) * EVERY
    thread = _range_on(TILE.k_cluster, 3 if TILE.k_fastest else 2)
    return (item // TILE.k_run * TILE.k_cluster + thread) * TILE.k_run + item % TILE.k_run


@triton.jit
def _vectors(base: tl.tensor, offsets: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # The hints replace what the compiler inferred. The alignment allows this width and no more. The
    # contiguity only ranks the dims, since Triton versions break ties between them differently.
    BYTES: tl.constexpr = WIDTH * ((base.dtype.element_ty.primitive_bitwidth + 7) // 8)
    pointers = base + (offsets + _range_on(WIDTH, 4))
    return tl.max_contiguous(tl.multiple_of(pointers, [1, 1, 1, 1, BYTES]), [1, 1, 2, 4, 16])


@triton.jit
def load_tile(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr, OTHER: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Load the vectors that start at `offsets`, as [K slice, M slice, slower cluster, faster cluster]."""
    values = tl.load(_vectors(base, offsets, ACCESS.width), mask=mask, other=OTHER).to(DTYPE)
    K: tl.constexpr = values.shape[0] * (ACCESS.width if ACCESS.along_k else 1)
    M: tl.constexpr = values.shape[1] * (1 if ACCESS.along_k else ACCESS.width)
    SLOW: tl.constexpr = values.shape[2]
    FAST: tl.constexpr = values.shape[3]
    values = tl.permute(values, (0, 4, 1, 2, 3) if ACCESS.along_k else (0, 1, 4, 2, 3))
    values = tl.reshape(values, (K, 1, M, 1, SLOW, FAST))
    values = tl.broadcast_to(values, (K, ACCESS.k_share, M, ACCESS.m_share, SLOW, FAST))
    return tl.reshape(values, (K * ACCESS.k_share, M * ACCESS.m_share, SLOW, FAST))


@triton.jit
def load_mapped(
    base: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    walked: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tl.tensor:
    """Load the tile that starts `walked` elements along K, as fp32.

    `kept` describes M and `reduced` describes K, each as (first index, count, divisors).
    """
    m_first, m_count, m_divisors = kept
    k_first, k_count, k_divisors = reduced
    m = m_positions(TILE, ACCESS.m_share * (1 if ACCESS.along_k else ACCESS.width))
    k = walked + k_positions(TILE, ACCESS.k_share * (ACCESS.width if ACCESS.along_k else 1))
    offsets = merged_offset(m_first, m, m_divisors, strides[0], "divmod")
    offsets += merged_offset(k_first, k, k_divisors, strides[1], STRATEGY)
    return load_tile(base, offsets, (m < m_count) & (k < k_count), ACCESS, 0, tl.float32)


@triton.jit
def _locate(
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    walked: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offset and the mask of each vector of a tensor that is not broadcast."""
    m = m_positions(TILE, 1 if ACCESS.along_k else ACCESS.width)
    k = walked + k_positions(TILE, ACCESS.width if ACCESS.along_k else 1)
    offsets = merged_offset(kept[0], m, kept[2], strides[0], "divmod")
    return offsets + merged_offset(reduced[0], k, reduced[2], strides[1], STRATEGY), (m < kept[1]) & (k < reduced[1])


@triton.jit
def load_packed(
    base: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    walked: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    STRATEGY: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Load a tile as `load_mapped` does, but as vectors in the tensor's dtype. A thread waits for them in `unpack`."""
    offsets, mask = _locate(strides, kept, reduced, walked, TILE, ACCESS, STRATEGY)
    return tl.load(_vectors(base, offsets, ACCESS.width), mask, 0, eviction_policy="evict_first" if EVICT else "")


@triton.jit
def unpack(vectors: tl.tensor, TILE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tensor:
    values = tl.permute(vectors.to(tl.float32), (0, 4, 1, 2, 3) if ACCESS.along_k else (0, 1, 4, 2, 3))
    return tl.reshape(values, (TILE.k_slice, TILE.m_slice, vectors.shape[2], vectors.shape[3]))


@triton.jit
def store_mapped(
    base: tl.tensor,
    values: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    walked: tl.tensor,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    STRATEGY: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """Store a tile that is laid out as `load_mapped` returns it. With `EVICT`, L2 evicts these lines first."""
    offsets, mask = _locate(strides, kept, reduced, walked, TILE, ACCESS, STRATEGY)
    M_WIDTH: tl.constexpr = 1 if ACCESS.along_k else ACCESS.width
    K_WIDTH: tl.constexpr = ACCESS.width if ACCESS.along_k else 1
    K: tl.constexpr = TILE.k_slice // K_WIDTH
    M: tl.constexpr = TILE.m_slice // M_WIDTH
    values = values.to(base.dtype.element_ty)
    if ACCESS.along_k:
        values = tl.permute(tl.reshape(values, (K, K_WIDTH, M, values.shape[2], values.shape[3])), (0, 2, 3, 4, 1))
    else:
        values = tl.permute(tl.reshape(values, (K, M, M_WIDTH, values.shape[2], values.shape[3])), (0, 1, 3, 4, 2))
    tl.store(_vectors(base, offsets, ACCESS.width), values, mask=mask, eviction_policy="evict_first" if EVICT else "")


@triton.jit
def prefetch_mapped(
    base: tl.tensor,
    strides: tl.tuple,
    kept: tl.tuple,
    reduced: tl.tuple,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    STRATEGY: tl.constexpr,
) -> None:
    offsets, mask = _locate(strides, kept, reduced, 0, TILE, ACCESS, STRATEGY)
    prefetch(base + offsets, mask)


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Prefetch these addresses into L2, on an NVIDIA GPU. A prefetch holds no registers, and nothing waits for it."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    arguments = [pointers.to(tl.int64, bitcast=True), mask.to(tl.int32)]
    tl.inline_asm_elementwise(TEXT, "=r,l,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def load_totals(base: tl.tensor, kept: tl.tuple, group: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Load a value for each item of the M slice, from a dense row that has one for each `group` indices."""
    m = m_positions(TILE, 1)
    # The second term is always 0, which Triton cannot tell. Without it, a single row's address would become a scalar,
    # and the hints crash Triton on a scalar.
    offsets = (kept[0] + m) // group + k_positions(TILE, TILE.k_slice) // (TILE.k_cluster * TILE.k_run)
    return per_item(tl.load(_vectors(base, offsets, 1), mask=m < kept[1], other=0))


@triton.jit
def per_item(positions: tl.tensor) -> tl.tensor:
    """Drop the vector dim of `positions`, so that they broadcast against a loaded tile."""
    return tl.reshape(positions, (positions.shape[0], positions.shape[1], positions.shape[2], positions.shape[3]))


@triton.jit
def full_tile(TILE: tl.constexpr, K_ITEMS: tl.constexpr, VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return a tile of accumulators set to `VALUE`, with `K_ITEMS` for each item of each thread's M slice."""
    if TILE.k_fastest:
        return tl.full((K_ITEMS, TILE.m_slice, TILE.m_cluster, TILE.k_cluster), VALUE, DTYPE)
    else:
        return tl.full((K_ITEMS, TILE.m_slice, TILE.k_cluster, TILE.m_cluster), VALUE, DTYPE)


@triton.jit
def cluster_sum(sums: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Sum over the threads along K."""
    return tl.sum(sums, 3 if TILE.k_fastest else 2, keep_dims=True)


@triton.jit
def store_totals(
    base: tl.tensor, first: tl.tensor, length: tl.tensor, totals: tl.tensor, TILE: tl.constexpr, MOST: tl.constexpr
) -> None:
    """Write a tile that is reduced along K to a dense row from `first` on, in vectors of up to `MOST` elements."""
    WIDTH: tl.constexpr = min(MOST, 128 // base.dtype.element_ty.primitive_bitwidth)
    totals = totals.to(base.dtype.element_ty)
    totals = tl.reshape(totals, (1, TILE.m_slice // WIDTH, WIDTH, totals.shape[2], totals.shape[3]))
    m = first + m_positions(TILE, WIDTH)
    k = k_positions(TILE, TILE.k_slice)
    mask = (m < length) & (k == 0)  # all threads along K hold the total
    tl.store(_vectors(base, m + k, WIDTH), tl.permute(totals, (0, 1, 3, 4, 2)), mask=mask)
