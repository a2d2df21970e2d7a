"""The kernels between the two passes of `split`, which merge partial results, [splits, 2, row], for each group.

The GPU does nothing else meanwhile, so a tile of [GROUPS, SPLITS, CHANNELS] usually holds all of a group at once.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_SIZES = ["row", "groups", "group", "splits"]
SUMMED_CHANNELS = tl.constexpr(8)  # channels that one program sums: a 32-byte sector of fp32


@triton.jit
def _group_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit(do_not_specialize=[*_SIZES, "k_length", "walk"])
def merge_moments(
    moments: tl.tensor,
    mean: tl.tensor,
    inv_std: tl.tensor,
    eps: tl.tensor,
    row: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    k_length: tl.tensor,
    walk: tl.tensor,
    GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the partial moments into each group's mean and inverse standard deviation.

    The first pass finds the mean. The second sums the squared deviations from it, and corrects its rounding error.
    """
    group_index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None, None]
    share = 1 / tl.maximum(k_length.to(tl.float32) * group, 1)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    means = tl.zeros((GROUPS, 1, 1), tl.float32)
    for turn in tl.static_range(2):
        sums = tl.zeros((GROUPS, SPLITS, CHANNELS), tl.float32)
        squares = tl.zeros_like(sums)
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[None, :, None].to(tl.int64)
            counts = tl.maximum(tl.minimum(walk, k_length - split * walk), 0).to(tl.float32)
            for first_channel in range(0, group, CHANNELS):
                channel = first_channel + tl.arange(0, CHANNELS)[None, None, :]
                places = moments + group_index * group + 2 * split * row + channel
                inside = (group_index < groups) & (split < splits) & (channel < group)
                moved = tl.where(inside, tl.load(places, inside) - means, 0)
                sums += counts * moved
                if turn == 1:
                    squares += tl.load(places + row, inside, 0) + counts * moved * moved
        rest = _group_sums(sums) * share
        means += rest
    variances = tl.maximum(_group_sums(squares) * share - rest * rest, 0, tl.PropagateNan.ALL)
    tl.store(mean + group_index, means, group_index < groups)
    tl.store(inv_std + group_index, tl.rsqrt(variances + eps), group_index < groups)


@triton.jit(do_not_specialize=[*_SIZES, "weight_stride", "channels", "batch"])
def merge_sums(
    sums: tl.tensor,
    weight: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    share: tl.tensor,
    row: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    weight_stride: tl.tensor,
    channels: tl.tensor,
    batch: tl.tensor,
    GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the backward pass's partial sums.

    The first programs write each group's means of g * x_hat and of g. The rest write the gradients of a group norm's
    parameters.
    """
    channel_tile = tl.program_id(0) - tl.cdiv(groups, GROUPS)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    if channel_tile < 0:
        group_index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None, None]
        slopes = tl.zeros((GROUPS, SPLITS, CHANNELS), tl.float32)
        offsets = tl.zeros_like(slopes)
        for first_channel in range(0, group, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)[None, None, :]
            m, valid, scale = group_index * group + channel, (group_index < groups) & (channel < group), 1.0
            if weight is not None:
                scale = tl.load(weight + (group_index * group % channels + channel) * weight_stride, valid, 0).to(
                    tl.float32
                )
            for first_split in range(0, splits, SPLITS):
                split = first_split + tl.arange(0, SPLITS)[None, :, None].to(tl.int64)
                slopes += scale * tl.load(sums + m + 2 * split * row, valid & (split < splits), 0)
                offsets += scale * tl.load(sums + m + (2 * split + 1) * row, valid & (split < splits), 0)
        tl.store(slope + group_index, _group_sums(slopes) * share, group_index < groups)
        tl.store(offset + group_index, _group_sums(offsets) * share, group_index < groups)
    elif dgamma is not None:
        _sum_channels(sums, dgamma, dbeta, channel_tile, row, splits, channels, batch, SPLITS)


@triton.jit
def _sum_channels(
    sums: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    batch: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    SAMPLES: tl.constexpr = max(128 // SPLITS, 1)
    channel = tile.to(tl.int64) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)[:, None, None]
    gammas = tl.zeros((SUMMED_CHANNELS, SPLITS, SAMPLES), tl.float32)
    betas = tl.zeros_like(gammas)
    for first_split in range(0, splits, SPLITS):
        split = first_split + tl.arange(0, SPLITS)[None, :, None].to(tl.int64)
        for first_sample in range(0, batch, SAMPLES):
            sample = first_sample + tl.arange(0, SAMPLES)[None, None, :].to(tl.int64)
            places = sums + 2 * split * row + sample * channels + channel
            inside = (channel < channels) & (split < splits) & (sample < batch)
            gammas += tl.load(places, inside, 0)
            betas += tl.load(places + row, inside, 0)
    tl.store(dgamma + channel, _group_sums(gammas), channel < channels)
    if dbeta is not None:
        tl.store(dbeta + channel, _group_sums(betas), channel < channels)
