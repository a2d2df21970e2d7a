"""Decides whether two plans give the very same bits, on enough values that another order of a sum would show."""

import math
import time
from typing import Any

import torch

from tuner.measure.guarded import bits
from tuner.measure.inputs import Inputs

_MOST_DRAWS, _MOST_SECONDS = 256, 2.0
_EXPECTED_CHANGES = 16  # among the compared values, if each fp32 value before the last rounding differs by one unit
_LEAST_VALUES = 64


def same_bits(inputs: Inputs, plan: Any, other: Any) -> bool | None:
    """Compare two plans on the case's own values, and then on drawn ones. Return None if those are too few to tell.

    A value counts as compared only if it has changed since the last draw, which shows that the draws reach it.
    """
    deadline, previous = time.monotonic() + _MOST_SECONDS, dict[str, torch.Tensor]()
    counts, needed = dict[str, int](), dict[str, int]()
    for draw in range(_MOST_DRAWS):
        results, others = inputs.results([plan, other], draw)
        if results.keys() != others.keys() or not all(_are_equal(results[name], others[name]) for name in results):
            return False
        for name, (values, written) in results.items():
            changed = int(((bits(values) != previous[name]) & written).sum()) if name in previous else 0
            counts[name], previous[name] = counts.get(name, 0) + changed, bits(values)
            if changed or values.is_floating_point():  # other integers do not depend on any rounding
                needed[name] = _needed_values(values.dtype)
        share = min((counts[name] / count for name, count in needed.items()), default=math.inf if results else 0)
        if draw and share >= 1:
            return True
        if draw > 2 and (share * _MOST_DRAWS < draw or time.monotonic() > deadline):
            break
    return None


def _are_equal(one: tuple[torch.Tensor, ...], other: tuple[torch.Tensor, ...]) -> bool:
    return torch.equal(bits(one[0]), bits(other[0]))


def _needed_values(dtype: torch.dtype) -> int:
    """Return how many values to compare. Rounding to 16 bits hides all but one in thousands of fp32's differences."""
    epsilon = torch.finfo(dtype if dtype.is_floating_point else torch.bfloat16).eps
    return max(round(_EXPECTED_CHANGES * epsilon / torch.finfo(torch.float32).eps), _LEAST_VALUES)
