"""Finds the outputs in which right configs may differ: scratch memory, and partial sums that the caller adds up."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch

from tuner.measure.compare import norm, scale_randomly
from tuner.measure.comparer import Comparer
from tuner.measure.dummy_values import uniform_floats
from tuner.measure.outcomes import Written

_MOST_COMPARED = 6  # of the configs that differ in a tensor


def is_scratch(
    comparer: Comparer, name: str, writers: Sequence[Any], distinct: Sequence[Any], probed: Collection[str]
) -> bool:
    """Return whether most of the plans that write an output read back what they wrote there last.

    A tensor that is written after it has been read is a result. So is one that a plan fills, and in which another of
    the `distinct` plans differs only here and there: that is how a fault looks, and not another use of the memory.
    """
    if name not in comparer.roles.outputs:
        return False
    if 2 * sum(name in comparer.execution.read_back(plan) for plan in writers) <= len(writers):
        return False
    comparer = _with_real_values(comparer, probed)
    results = [comparer.outcome(plan).tensors[name] for plan in distinct[:_MOST_COMPARED]]
    full = next((result for result in results if result.mask.all()), None)
    return not full or not any(_differs_in_places(comparer, full, result) for result in results if result is not full)


def _differs_in_places(comparer: Comparer, full: Written, other: Written) -> bool:
    """Return whether a result has most of the values of a full one, but not all. Zeros say nothing either way."""
    tolerance = comparer.bound(full.values.dtype)[0] if full.values.is_floating_point() else 0
    values = full.values.float()
    is_equal = other.mask & torch.isclose(other.values.float(), values, tolerance, 0)
    return 2 * int((is_equal & (values != 0)).sum()) > int(other.mask.sum()) and bool((~is_equal & (values != 0)).any())


def _with_real_values(comparer: Comparer, probed: Collection[str]) -> Comparer:
    uniform = [name for name in uniform_floats(comparer, probed) if name not in comparer.roles.outputs]
    return comparer.with_drawn(uniform, signed=False).with_roles(comparer.roles) if uniform else comparer


def summed_dim(comparer: Comparer, name: str, plans: Sequence[Any], probed: Collection[str]) -> int | None:
    """Return the dim of an output along which two of the plans leave different numbers of terms with equal sums."""
    memory, roles = comparer.memory, comparer.roles
    if name not in roles.outputs or name not in memory.small or memory.start[name].itemsize == 1:
        return None
    comparer = _with_real_values(comparer, probed)
    shape = memory.start[name].shape
    masks = [(plan, comparer.outcome(plan).tensors[name].mask.view(shape)) for plan in plans[:_MOST_COMPARED]]
    for (plan, mask), (other_plan, other_mask) in combinations(masks, 2):
        for dim in range(len(shape)):
            if not torch.equal(mask.any(dim), other_mask.any(dim)) or not mask.any():
                continue
            summing = comparer.with_roles(replace(roles, summed={**roles.summed, name: dim}))
            pair = plan, other_plan
            if summing.agree(name, *(summing.run(plan).tensors[name] for plan in pair)) and (
                _count_tiles(comparer, pair, [int(written.sum(dim).max()) for written in (mask, other_mask)])
                or (
                    _have_other_terms(comparer, name, dim, pair, mask & other_mask)
                    and _depend_on_inputs(summing, name, plan)
                )
            ):
                return dim
    return None


def _count_tiles(comparer: Comparer, plans: Sequence[Any], extents: Sequence[int]) -> bool:
    """Return whether two plans write one term for each of their tiles of some length. That shows even on zeros."""
    one, other = (plan.launches[0].args if plan.launches else plan.values for plan in plans)
    tiles = [(one[name], other[name]) for name in one if type(one[name]) is type(other.get(name)) is int]
    lengths = comparer.execution.whole_numbers() | {
        n for tensor in comparer.memory.tensors.values() for n in tensor.shape
    }
    return extents[0] != extents[1] and any(
        [-(-length // tile) for tile in pair] == list(extents) for pair in tiles if min(pair) > 1 for length in lengths
    )


def _have_other_terms(comparer: Comparer, name: str, dim: int, plans: Sequence[Any], common: torch.Tensor) -> bool:
    """Return whether two plans split their sums differently.

    A config that drops a tail leaves the same terms, or as in a softmax, the same ones times a factor.
    """
    like = comparer.memory.start[name]
    one, other = (comparer.values_after(plan, name, _shake)[-1].view(like.shape).where(common, 0) for plan in plans)
    if not like.is_floating_point():
        return not torch.equal(one, other)
    if common.sum(dim).max() > 1:
        other *= (one.norm(dim=dim, keepdim=True) / other.norm(dim=dim, keepdim=True)).nan_to_num(1, 1)
    return norm(one - other) > comparer.bound(like.dtype)[0] * norm(one)


def _depend_on_inputs(summing: Comparer, name: str, plan: Any) -> bool:
    """Return whether the sums say anything. Those of normalised values are 1 or 0 whatever a config has read."""
    if not summing.memory.start[name].is_floating_point():
        return True
    shaken = summing.values_after(plan, name, _shake)[-1]
    sums, terms = summing.run(plan).tensors[name].values, summing.execution.read(name)
    return norm(shaken - sums) > summing.bound(terms.dtype)[0] * (norm(terms) + norm(sums))


# Makes each floating input up to a half larger, so that no regularity of the call's values is left.
_shake = partial(scale_randomly, factors=lambda noise, _: 1.25 + noise / 4, seed=0)


def stops_short(comparer: Comparer, name: str, written: Written) -> bool:
    """Return whether a run has left the end of an output unwritten, from a place that no argument of the call names."""
    if not written.complete or written.mask.all() or name not in comparer.memory.small or name in comparer.roles.summed:
        return False
    mask = written.mask.view(comparer.memory.start[name].shape or (1,))
    extents = [int(mask.movedim(dim, 0).reshape(length, -1).any(1).sum()) for dim, length in enumerate(mask.shape)]
    if not mask[tuple(map(slice, extents))].all():
        return False
    numbers = comparer.execution.whole_numbers()
    named = numbers | {one * other for one in numbers for other in numbers}
    return all(extent not in named for extent, length in zip(extents, mask.shape, strict=True) if extent < length)
