"""The passes before and after the product. Each reads its input once and is bound by memory traffic."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..index_maps import merged_offset
from ..vectors import load_vectors, store_vectors


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def pack(
    source: tl.tensor,
    target: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tuple,
    divisors: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy images of any layout into dense channels-last ones, with zeros around them and after each group.

    `channels` is (a group's in the source, a group's in the target, all in the target). `divisors`
    unravel the target's pixels, and `strides` are the source's, as (image, row, column, channel).
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    given, padded, total = channels
    channel_tiles = tl.cdiv(total, CHANNELS)
    first = (tl.program_id(0) // channel_tiles).to(INDEX) * PIXELS
    pixel = tl.arange(0, PIXELS)[:, None]
    channel = (tl.program_id(0) % channel_tiles).to(INDEX) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    image = merged_offset(first, pixel, divisors, (1, 0, 0), STRATEGY)
    row = merged_offset(first, pixel, divisors, (0, 1, 0), STRATEGY) - padding[0]
    column = merged_offset(first, pixel, divisors, (0, 0, 1), STRATEGY) - padding[1]
    inside = (first + pixel < pixels) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    offsets = image * strides[0] + row * strides[1] + column * strides[2]
    offsets += (channel // padded * given + channel % padded) * strides[3]
    if OVERLAP:
        gdc_wait()
    values = load_vectors(source, offsets, inside, (channel < total) & (channel % padded < given), SOURCE)
    if OVERLAP:
        gdc_launch_dependents()
    store_vectors(target, (first + pixel) * total + channel, first + pixel < pixels, channel < total, values, TARGET)


@triton.jit(do_not_specialize=["size", "splits", "split_stride"])
def add_splits(
    partials: tl.tensor,
    dw: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    split_stride: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTIALS: tl.constexpr,
    DW: tl.constexpr,
    STRATEGY: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add up the splits of `BLOCK` weights in a fixed order. `strides` map a weight into `partials` and into `dw`."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    first = tl.program_id(0).to(INDEX) * BLOCK
    weight = tl.arange(0, BLOCK)[None, :]
    source = merged_offset(first, weight, divisors, strides[0], STRATEGY)
    target = merged_offset(first, weight, divisors, strides[1], STRATEGY)
    split = tl.arange(0, SPLITS).to(INDEX)[:, None]
    if OVERLAP:
        gdc_wait()
    totals = tl.zeros((SPLITS, BLOCK), tl.float32)
    for done in range(0, splits, SPLITS):
        offsets = (done + split) * split_stride + source
        totals += load_vectors(partials, offsets, done + split < splits, first + weight < size, PARTIALS)
    if OVERLAP:
        gdc_launch_dependents()
    store_vectors(dw, target, True, first + weight < size, tl.sum(totals, 0, keep_dims=True), DW)
