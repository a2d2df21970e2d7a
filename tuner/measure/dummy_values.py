"""Recognises the values of a warm-up, which cannot tell a wrong config from a right one."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from tuner.core.code import digest
from tuner.core.tensors import TensorSpec, stored_shape
from tuner.measure.guarded import bits
from tuner.measure.outcomes import Runs, is_constant
from tuner.runtime.arguments import leaves

UNIFORM = -1  # the level of a floating tensor with dummy values
_MOST_SEARCHED = 2**27  # elements. A larger floating tensor is a dummy only if it is constant
_MOST_HASHED = 2**20  # elements of one tensor


def dummy_level(tensor: torch.Tensor) -> int | None:
    """Return None for real values, `UNIFORM` for dummy floats, and for constant integers the bits that they need."""
    tensor = _stored(tensor)
    if not tensor.numel():
        return UNIFORM
    if tensor.is_floating_point():
        is_dummy = is_constant(tensor) if tensor.numel() > _MOST_SEARCHED else is_uniform(tensor)
        return UNIFORM if is_dummy else None
    least, most = torch.stack(bits(tensor).aminmax()).tolist() if not tensor.is_complex() else (0, 1)
    return max(most, 0).bit_length() if least == most and (tensor.numel() > 1 or most <= 1) else None


def is_uniform(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds floats, and has a NaN, or is the same at both ends of a dim, or is a single 0."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    values = bits(tensor).squeeze()
    if not values.dim():
        return not values.item()
    repeats = (torch.equal(values.select(dim, 0), values.select(dim, -1)) for dim in range(values.dim()))
    return any(repeats) or bool(tensor.isnan().any())


def uniform_floats(runs: Runs, probed: Collection[str]) -> list[str]:
    """Return the small tensors whose values may be replaced by drawn ones, and are of no use as they are."""
    memory, cleared = runs.memory, runs.execution.checks.reset_to_zero
    return [name for name in probed if name in memory.small and name not in cleared and is_uniform(memory.start[name])]


def work_digest(tensors: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]) -> str:
    """Hash what may decide whether a call has work: its numbers, shapes and integer tensors, or else its floats."""
    filled = {name: _stored(tensor) for name, tensor in tensors.items() if tensor.numel() and not tensor.is_complex()}
    deciding = {name: tensor for name, tensor in filled.items() if not tensor.is_floating_point()} or filled
    sums = {name: _weighted_sum(tensor) for name, tensor in deciding.items() if tensor.numel() <= _MOST_HASHED}
    numbers = {name: leaf for name, leaf in leaves(arguments).items() if type(leaf) in (int, float, bool)}
    return digest(repr([sorted(part.items()) for part in (sums, numbers, {n: t.shape for n, t in filled.items()})]))


def _weighted_sum(tensor: torch.Tensor) -> int:
    values = bits(tensor).reshape(-1).long()
    return int((values * torch.arange(1, len(values) + 1, device=values.device)).sum())


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view in which each broadcast dim counts once."""
    return tensor.detach().as_strided(stored_shape(TensorSpec.of(tensor)), tensor.stride())
