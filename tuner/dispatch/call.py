"""Checking a call's arguments and describing them as a problem. A hit never comes here."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner.errors import ArgumentError
from tuner.registry.operation import Operation
from tuner.registry.problem import Problem


@dataclass(frozen=True)
class Call:
    problem: Problem
    location: torch.device
    order: tuple[int, ...]  # where each of the problem's inputs is among the call's tensors


def parse_call(operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    signature = inspect.signature(operation.problem.from_call)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{operation.name}() {error}") from None
    given = dict(zip(signature.parameters, args, strict=False)) | dict(kwargs)
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.device.type not in ("cuda", "cpu"):
            raise ArgumentError(f"{name}: expected a tensor on a GPU or the CPU, got one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentError(f"{name}: expected a plain strided tensor, got a sparse or nested one")
        if tensor.is_neg():
            raise ArgumentError(f"{name}: its negation is lazy, so call resolve_neg() on it first")
    problem = operation.problem.from_call(*args, **kwargs)
    if unexpected := [name for name in tensors if name not in problem.inputs]:
        raise ArgumentError(f"{unexpected[0]}: expected a plain value, got a tensor")
    devices = [tensor.device for tensor in tensors.values()]
    location = max(devices, key=devices.count)
    for name, tensor in tensors.items():
        if tensor.device != location:
            raise ArgumentError(f"{name}: expected device {location}, like the other tensors, got {tensor.device}")
    return Call(problem, location, tuple(list(tensors).index(name) for name in problem.inputs))
