"""Loads the GPU code of the torch operators that a comparison uses, while the timing worker waits for compiles.

CUDA loads each on its first use, and together that takes longer than the comparison itself.
"""

import functools

import torch

from tuner.measure.compare import SAMPLED_FROM, mismatch
from tuner.measure.dummy_values import dummy_level
from tuner.measure.guarded import bits
from tuner.measure.outcomes import holds, is_constant


@functools.cache
def preload_comparisons(location: torch.device) -> None:
    values = torch.ones(2, SAMPLED_FROM, dtype=torch.bfloat16, device=location)
    other, mask = values.clone(), holds(values, 1)
    other[0] = 1.5
    torch.equal(bits(values), torch.where(mask | ~mask, bits(values), bits(other)))
    (mask > (mask & mask)).any().item()
    mask.all().item()
    is_constant(values)
    dummy_level(values)
    (values.isnan() != 0).any().item()
    for tolerance in (None, 1.0):  # a plain fault, and a difference that is admitted
        mismatch(other, values, tolerance=tolerance, among=mask)
