"""Checking a call's arguments and describing them as a problem. A hit never comes here."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner.core.operation import Operation
from tuner.core.problem import Problem
from tuner.errors import ArgumentError
from tuner.targets.operation.destinations import refuse_self_overlap


@dataclass(frozen=True)
class Call:
    problem: Problem
    location: torch.device
    given: tuple[str, ...]  # the outputs that the caller supplies
    order: tuple[int, ...]  # where the problem's inputs, then those outputs, are among the call's tensors


def parse_call(operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    signature = inspect.signature(operation.problem.from_call)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{operation.name}() {error}") from None
    named = dict(zip(signature.parameters, args, strict=False)) | dict(kwargs)
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.device.type not in ("cuda", "cpu"):
            raise ArgumentError(f"{name}: expected a tensor on a GPU or the CPU, got one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentError(f"{name}: expected a plain strided tensor, got a sparse or nested one")
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise ArgumentError(f"{name}: expected a plain tensor, got one inside a transform of torch.func")
        if tensor.is_neg():
            raise ArgumentError(f"{name}: its negation is lazy, so call resolve_neg() on it first")
    problem = operation.problem.from_call(*args, **kwargs)
    given = tuple(name for name in problem.outputs if name in tensors)
    if unexpected := [name for name in tensors if name not in (*problem.inputs, *given)]:
        raise ArgumentError(f"{unexpected[0]}: expected a plain value, got a tensor")
    devices = [tensor.device for tensor in tensors.values()]
    location = max(devices, key=devices.count)
    for name, tensor in tensors.items():
        if tensor.device != location:
            raise ArgumentError(f"{name}: expected device {location}, like the other tensors, got {tensor.device}")
    for name in given:
        refuse_self_overlap(name, problem.outputs[name])
    return Call(problem, location, given, tuple(list(tensors).index(name) for name in (*problem.inputs, *given)))
