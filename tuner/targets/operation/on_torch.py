"""Runs an operation's torch implementation, as an instance or for tensors that no kernel can read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.core.device import CPU
from tuner.core.family import Instance
from tuner.core.operation import as_tuple
from tuner.core.plan import TorchPlan
from tuner.core.problem import destinations
from tuner.core.target import TORCH
from tuner.errors import ArgumentError
from tuner.runtime.executable import Run, Tensors
from tuner.runtime.torch_api import has_storage, outside_modes
from tuner.targets.operation.call import given_outputs, named_tensors
from tuner.targets.operation.target import OperationTarget


def run_on_torch(
    target: OperationTarget, args: Sequence[Any], kwargs: Mapping[str, Any], forced: Instance | str | None
) -> Tensors:
    """Run a call on torch, because one of its tensors has no storage of its own for a kernel to read."""
    tensors = named_tensors(target, args, kwargs)
    name, wrapper = next((name, tensor) for name, tensor in tensors.items() if not has_storage(tensor))
    with outside_modes():
        problem = target.operation.problem.from_call(
            *map(_on_meta, args), **{n: _on_meta(v) for n, v in kwargs.items()}
        )
    given = given_outputs(problem, tensors)
    refusal = target.refusal(problem, TORCH, CPU)
    if refusal or (forced is not None and target.resolve(forced) != TORCH):
        cause = refusal or "another instance was asked for"
        raise ArgumentError(f"{name}: it has no storage of its own, so only torch can take it, but {cause}")
    for output in destinations(problem):
        if output not in given:
            tensors[output] = wrapper.new_empty(problem.outputs[output].shape, dtype=problem.outputs[output].dtype)
    plan = target.plan(problem, TORCH, CPU)
    assert isinstance(plan, TorchPlan)
    return without_autocast(lambda _: as_tuple(plan.function(problem, **tensors)), wrapper.device.type)(())


def without_autocast(run: Run, device_type: str) -> Run:
    """Wrap `run` to turn autocast off, which would change the dtypes of torch's instance and of no other."""

    def plain(tensors: Tensors) -> Tensors:
        if not torch.is_autocast_enabled(device_type):
            return run(tensors)
        with torch.autocast(device_type, enabled=False):
            return run(tensors)

    return plain


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
