"""The three index strategies, on the host and in a kernel."""

import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LOCATION

from tuner import IndexMap
from tuner.language import merged_offset


@triton.jit
def walk_kernel(out, first, length, walk, divisors, strides, STRATEGY: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * walk
    step = tl.arange(0, BLOCK).to(tl.int64)
    offsets = merged_offset(first + start, step, divisors, strides, STRATEGY)
    tl.store(out + start + step, offsets, (step < walk) & (start + step < length))


def device_offsets(index_map, strategy, walk, first=0):
    length = index_map.length - first
    out = torch.full((length,), -1, device=LOCATION)
    divisors, strides = index_map.divisors(strategy), index_map.strides["t"]
    walk_kernel[(triton.cdiv(length, walk),)](out, first, length, walk, divisors, strides, strategy, 1024)
    return out.tolist()


@st.composite
def walks(draw):
    shape = [*draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)), draw(st.sampled_from([1, 4, 6, 7, 8]))]
    dense = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    strides = [draw(st.sampled_from([stride, stride, 0, 3 * stride + 1])) for stride in dense]
    index_map = IndexMap.merge(shape=shape, dims=range(len(shape)), strides={"t": strides})
    expected = torch.arange(10**4).as_strided(shape, strides).flatten().tolist()
    last = index_map.lengths[-1]
    walk = draw(st.sampled_from([n for n in range(1, last + 1) if last % n == 0]) | st.integers(1, len(expected)))
    return index_map, max(walk, len(expected) // 40), expected


@settings(max_examples=40)
@given(walks())
def test_the_strategies_agree_wherever_they_are_accepted(case):
    index_map, walk, expected = case
    accepted = [strategy for strategy in IndexMap.STRATEGIES if not index_map.refusal(strategy, walk=walk)]
    assert accepted[:2] == ["divmod", "magic"]
    for strategy in accepted:
        assert device_offsets(index_map, strategy, walk) == expected


@settings(max_examples=300)
@given(walks())
def test_no_carry_is_refused_exactly_where_a_walk_would_carry(case):
    index_map, walk, _ = case
    length, last = index_map.length, index_map.lengths[-1]
    carries = any(start // last != (min(start + walk, length) - 1) // last for start in range(0, length, walk))
    assert bool(index_map.refusal("no_carry", walk=walk)) == carries


def test_a_refused_no_carry_walk_really_goes_wrong():
    index_map = IndexMap.merge(shape=(3, 6), dims=(0, 1), strides={"t": (10, 1)})
    assert "last length 6" in index_map.refusal("no_carry", walk=4)
    assert device_offsets(index_map, "no_carry", 4) != device_offsets(index_map, "divmod", 4)


@pytest.mark.parametrize("divisor", [3, 7, 641, 2**16, 2**16 + 1, 2**30 - 1, 2**30])
def test_magic_holds_up_to_its_limit_and_is_refused_past_it(divisor):
    rows = 2**31 // divisor
    index_map = IndexMap.merge(shape=(rows, divisor), dims=(0, 1), strides={"t": (2**31, 1)})
    assert index_map.refusal("magic", walk=1) is None
    first = index_map.length - 1000
    expected = [n // divisor * 2**31 + n % divisor for n in range(first, index_map.length)]
    assert device_offsets(index_map, "magic", 1000, first) == expected
    larger = IndexMap.merge(shape=(rows + 1, divisor), dims=(0, 1), strides={"t": (2**31, 1)})
    assert "2^31" in larger.refusal("magic", walk=1)


def test_dims_collapse_only_where_every_tensor_allows():
    strides = {"x": (24, 12, 99, 4, 1), "stats": (1, 0, 99, 0, 0)}
    merged = IndexMap.merge(shape=(5, 2, 1, 3, 4), dims=range(5), strides=strides)
    assert (merged.lengths, merged.strides) == ((5, 24), {"x": (24, 1), "stats": (1, 0)})
