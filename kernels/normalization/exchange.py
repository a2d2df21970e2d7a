"""The forward pass of rows or groups that span many programs, in one launch, so that the second read of x hits L2.

A *piece* is one M tile and one walk along K. Program i finds the moments of piece i, and writes them to its *slots*: a
64-bit word for each group that the tile overlaps. It then polls the slots of all pieces that share a group with piece
i - `lag`, merges them, and normalises that piece. With a lag those slots are usually filled already, and the reads of
some programs overlap the writes of others.

A GPU does not promise to run programs at the same time or in order. So a program that has polled `POLLS` times
computes the missing pieces itself. It runs the same instructions on them, and the slots get the same bits.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..tiles import _Constants, m_positions, per_item
from .forward import walk_moments, walk_outputs
from .parts import load_affine

CLEARED_SLOTS = tl.constexpr(512)  # slots that one program of `clear_slots` clears
_EMPTY = tl.constexpr(-1)  # a filled slot has a sum of squares in its upper half, so it is never negative
_NO_PIECE = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class Peers(_Constants):
    """The slots that a program polls: for each of its tile's groups, the tiles that overlap it, and their splits.

    Each is a power of two. There must be a slot for each thread, or warps that read the same one could disagree on it.
    """

    groups: int
    tiles: int
    splits: int


@triton.jit(do_not_specialize=["count"])
def clear_slots(slots: tl.tensor, count: tl.tensor, OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    offsets = tl.program_id(0) * CLEARED_SLOTS + tl.arange(0, CLEARED_SLOTS)
    tl.store(slots + offsets, _EMPTY, offsets < count)


@triton.jit
def _bounds(
    piece: tl.tensor, splits: tl.tensor, lengths: tl.tuple, divisors: tl.tuple, TILE: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Return a piece's `kept` and `reduced` tuples, as `program_tile` does for a program.

    The pieces of one M tile are numbered consecutively, so they run at about the same time.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    m_first = (piece // splits).to(INDEX) * (TILE.m_cluster * TILE.m_slice)
    k_first = (piece % splits).to(INDEX) * lengths[2]
    return (m_first, lengths[0] - m_first, divisors[0]), (k_first, _walk_length(k_first, lengths), divisors[1])


@triton.jit
def _walk_length(k_first: tl.tensor, lengths: tl.tuple) -> tl.tensor:
    return tl.maximum(tl.minimum(lengths[2], lengths[1] - k_first), 0)


@triton.jit
def _unfused_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return a * b in a form that the compiler cannot fuse into a later sum.

    A plain product would be fused into a sum across threads, and each thread would round that sum differently.
    """
    return tl.fma(a, b, 0.0)


@triton.jit
def _merge(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge the moments of each column's parts into those of its `total` elements. A second sum corrects the mean."""
    share = 1 / tl.maximum(total, 1)
    mean = tl.sum(_unfused_product(counts, means), 0, keep_dims=True) * share
    moved = means - mean
    weighted = _unfused_product(counts, moved)
    rest, squares = tl.split(tl.sum(tl.join(weighted, squares + weighted * moved), 0, keep_dims=True))
    return mean + rest * share, tl.maximum(squares - rest * (rest * share), 0, tl.PropagateNan.ALL)


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Gather `values[index]` from any threads. Unlike a masked sum, this leaves the two layouts independent."""
    picked = tl.gather(tl.reshape(values, (values.numel,)), tl.reshape(index, (index.numel,)), 0)
    return tl.reshape(picked, index.shape)


@triton.jit
def _fill_slots(
    slots: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    kept: tl.tuple,
    k_count: tl.tensor,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Merge the moments of the tile's M indices by group, and write each group's to its slot."""
    LENGTH: tl.constexpr = TILE.m_cluster * TILE.m_slice
    group = tl.arange(0, GROUPS)[None, :]
    if LENGTH == 1:
        means, squares = tl.reshape(means, (1, 1)), tl.reshape(squares, (1, 1))
    else:
        start = group * GROUP - (kept[0] % GROUP).to(tl.int32)
        first, end = tl.maximum(start, 0), tl.minimum(start + GROUP, tl.minimum(kept[1], LENGTH))
        m = first + tl.arange(0, min(triton.next_power_of_2(GROUP), LENGTH))[:, None]
        run = m % LENGTH // TILE.m_run  # what follows is the inverse of `m_positions`
        index = (run // TILE.m_cluster * TILE.m_run + m % TILE.m_run) * TILE.m_cluster + run % TILE.m_cluster
        inside, count = m < end, k_count.to(tl.float32)
        means, squares = tl.where(inside, _pick(means, index), 0), tl.where(inside, _pick(squares, index), 0)
        means, squares = _merge(tl.where(inside, count, 0), means, squares, (end - first) * count)
    upper = (squares.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64)  # a NaN may have a sign
    tl.atomic_xchg(slots + group, upper << 32 | means.to(tl.uint32, bitcast=True).to(tl.int64), sem="relaxed")


@triton.jit
def _peers(
    m_first: tl.tensor,
    splits: tl.tensor,
    lengths: tl.tuple,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    PEERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the pieces that overlap each group of a tile, whether they exist, their slots and their element counts.

    Each result has one column per group.
    """
    LENGTH: tl.constexpr = TILE.m_cluster * TILE.m_slice
    group = m_first // GROUP + tl.arange(0, PEERS.groups)[None, :]
    peer = tl.arange(0, PEERS.tiles * PEERS.splits)[:, None]
    tile, split = group * GROUP // LENGTH + peer // PEERS.splits, peer % PEERS.splits
    overlap = tl.minimum((tile + 1) * LENGTH, (group + 1) * GROUP) - tl.maximum(tile * LENGTH, group * GROUP)
    exists = (group * GROUP < tl.minimum(m_first + LENGTH, lengths[0])) & (overlap > 0) & (split < splits)
    pieces = tile * splits + split
    counts = overlap.to(tl.float32) * _walk_length(split.to(m_first.dtype) * lengths[2], lengths).to(tl.float32)
    slots = pieces * PEERS.groups + group - tile * LENGTH // GROUP
    return pieces.to(tl.int32), exists, slots, tl.where(exists, counts, 0)


@triton.jit(do_not_specialize=["m_length", "k_length", "walk", "splits", "lag"])
def normalize_by_exchange(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    splits: tl.tensor,
    lag: tl.tensor,
    m_length: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    AFFINE: tl.constexpr,
    GROUP: tl.constexpr,
    PEERS: tl.constexpr,
    POLLS: tl.constexpr,
    CENTERED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    SILU: tl.constexpr,
    EVICT: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Normalise x in one launch, in which the programs exchange their moments through `slots`.

    The grid has a program for each piece, and `lag` more. `slots` is [pieces, PEERS.groups].
    """
    lengths, program = (m_length, k_length, walk), tl.program_id(0)
    output_piece = program - lag
    kept, reduced = _bounds(tl.maximum(output_piece, 0), splits, lengths, divisors, TILE, WIDE)
    if OVERLAP:
        gdc_wait()

    words = tl.zeros((PEERS.tiles * PEERS.splits, PEERS.groups), tl.int64)
    piece, polls = program, 0
    while piece != _NO_PIECE:
        if piece < tl.num_programs(0) - lag:
            piece_kept, piece_reduced = _bounds(piece, splits, lengths, divisors, TILE, WIDE)
            piece_means, piece_squares = walk_moments(
                x, strides[2], piece_kept, piece_reduced, TILE, X, CENTERED, STRATEGY
            )
            _fill_slots(
                slots + piece * PEERS.groups,
                piece_means,
                piece_squares,
                piece_kept,
                piece_reduced[1],
                TILE,
                GROUP,
                PEERS.groups,
            )
        pieces, exists, peer_slots, _ = _peers(kept[0], splits, lengths, TILE, GROUP, PEERS)
        waits = True
        while waits:
            words = tl.load(slots + peer_slots, exists & (output_piece >= 0), 0, volatile=True)
            # The XOR makes programs that wait for the same pieces choose different ones.
            nearest = tl.min(tl.where(words < 0, pieces ^ program, _NO_PIECE))
            piece = tl.where(nearest == _NO_PIECE, _NO_PIECE, nearest ^ program)
            polls += 1
            waits = (piece != _NO_PIECE) & (polls < POLLS)

    if output_piece >= 0:
        affine = load_affine(weight, bias, strides, kept, reduced, 0, TILE, AFFINE, STRATEGY) if PER_CHANNEL else None
        _, _, _, counts = _peers(kept[0], splits, lengths, TILE, GROUP, PEERS)
        means = words.to(tl.int32).to(tl.float32, bitcast=True)
        squares = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        total = k_length.to(tl.float32) * GROUP
        means, squares = _merge(counts, means, squares, total)
        inv_stds = tl.rsqrt(squares / tl.maximum(total, 1) + eps)

        group = kept[0] // GROUP + tl.arange(0, PEERS.groups)[None, :]
        m = group * GROUP - kept[0]
        starts_here = (m >= 0) & (m < tl.minimum(kept[1], TILE.m_cluster * TILE.m_slice)) & (reduced[0] == 0)
        tl.store(mean + group, means, starts_here)
        tl.store(inv_std + group, inv_stds, starts_here)

        if PEERS.groups == 1:
            means, inv_stds = tl.sum(means), tl.sum(inv_stds)
        else:
            column = ((kept[0] % GROUP).to(tl.int32) + per_item(m_positions(TILE, 1))) // GROUP
            means, inv_stds = _pick(means, column), _pick(inv_stds, column)
        walk_outputs(
            x,
            weight,
            bias,
            y,
            means,
            inv_stds,
            affine,
            strides,
            kept,
            reduced,
            TILE,
            X,
            Y,
            AFFINE,
            SILU,
            STRATEGY,
            EVICT,
        )
