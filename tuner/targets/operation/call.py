"""Checks a call's arguments and describes them as a problem. A hit in the launch cache skips this."""

import inspect
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tuner.core.case import Case, DeviceMemory
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.dispatch.call import Call
from tuner.errors import ArgumentError
from tuner.runtime.devices import running_device
from tuner.runtime.executable import load
from tuner.runtime.torch_api import has_storage
from tuner.targets.operation.destinations import refuse_self_overlap
from tuner.targets.operation.target import OperationTarget


class OperationCall(Call):
    """One call of an operation. `given` names the outputs that the caller supplies.

    `order` says where the problem's inputs, and then those outputs, are among the call's tensors.
    """

    target: OperationTarget

    def __init__(
        self,
        target: OperationTarget,
        problem: Problem,
        location: torch.device,
        given: tuple[str, ...] = (),
        order: tuple[int, ...] = (),
    ) -> None:
        self.target, self.problem, self.location, self.given, self.order = target, problem, location, given, order
        self.device = running_device(location)

    @property
    def key(self) -> Hashable:
        return self.target.key(self.problem), self.device

    def load(self, instance: Instance) -> None:
        load(self.problem, self.target.plan(self.problem, instance, self.device), self.device, self.location)

    def case(self, memory: DeviceMemory) -> AbstractContextManager[Case]:
        return nullcontext(self.target.case(self.problem))


def named_tensors(target: OperationTarget, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return a call's tensors by name, after checking that they are strided and on a GPU or the CPU."""
    signature = inspect.signature(target.operation.problem.from_call)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{target.name}() {error}") from None
    named = dict(zip(signature.parameters, args, strict=False)) | dict(kwargs)
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.device.type not in ("cuda", "cpu"):
            raise ArgumentError(f"{name}: expected a tensor on a GPU or the CPU, got one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentError(f"{name}: expected a plain strided tensor, got a sparse or nested one")
    return tensors


def parse_call(target: OperationTarget, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OperationCall:
    tensors = named_tensors(target, args, kwargs)
    for name, tensor in tensors.items():
        if not has_storage(tensor):
            raise ArgumentError(f"{name}: it has no storage of its own, so its calls run on torch and are not tuned")
        if tensor.is_neg():
            raise ArgumentError(f"{name}: its negation is lazy, so call resolve_neg() on it first")
    problem = target.operation.problem.from_call(*args, **kwargs)
    given = given_outputs(problem, tensors)
    devices = [tensor.device for tensor in tensors.values()]
    location = max(devices, key=devices.count)
    for name, tensor in tensors.items():
        if tensor.device != location:
            raise ArgumentError(f"{name}: expected device {location}, like the other tensors, got {tensor.device}")
    for name in given:
        refuse_self_overlap(name, problem.outputs[name])
    order = tuple(list(tensors).index(name) for name in (*problem.inputs, *given))
    return OperationCall(target, problem, location, given, order)


def given_outputs(problem: Problem, tensors: Collection[str]) -> tuple[str, ...]:
    """Return the names of the outputs that the caller supplies. Raise for a tensor that is no input or output."""
    given = tuple(name for name in problem.outputs if name in tensors)
    if unexpected := [name for name in tensors if name not in (*problem.inputs, *given)]:
        raise ArgumentError(f"{unexpected[0]}: expected a plain value, got a tensor")
    return given
