"""Hypothesis strategies for tensors with awkward layouts."""

import math

import torch
from hypothesis import strategies as st
from support import LOCATION

from tuner.instances import common

FLOATS, DTYPES = st.sampled_from(common.FLOATS), st.sampled_from(common.ALL_DTYPES)


def shapes(least_rank, most_elements):
    lengths = st.sampled_from([1, 2, 2, 3, 3, 4, 4, 8, 8, 16, 37, 0])
    return st.lists(lengths, min_size=least_rank, max_size=6).filter(
        lambda s: math.prod(filter(None, s)) <= most_elements
    )


@st.composite
def views(draw, shape, dtype, broadcast=True):
    """Small whole numbers in a tensor whose dims are permuted, padded, stepped or broadcast, at any offset."""
    plain = draw(st.booleans())
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if plain else draw(st.permutations(range(len(shape)))):
        kind = (
            "dense"
            if plain
            else draw(st.sampled_from(["dense"] * 4 + ["padded", "stepped"] + ["broadcast"] * broadcast))
        )
        if kind != "broadcast":
            strides[dim] = stride * (2 if kind == "stepped" else 1)
            stride = strides[dim] * max(shape[dim], 1) + (kind == "padded") * draw(st.sampled_from([1, 8]))
    offset = draw(st.sampled_from([0, 0, 0, 1, 2, 4]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    storage = torch.randint(0 if dtype == torch.uint8 else -3, 4, (stride + offset,), generator=generator).to(
        LOCATION, dtype
    )
    return storage.as_strided(shape, strides, offset)
