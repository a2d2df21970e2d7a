"""A plan, compiled and bound, with nothing left to do per call but allocate and launch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuner.registry.device import Device
from tuner.registry.operation import as_tuple
from tuner.registry.plan import Buffer, Launch, Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.registry.tensors import TensorSpec
from tuner.runtime.triton_api import Binary, interpret

Tensors = Sequence[torch.Tensor]


def plan_specs(problem: Problem, plan: Plan) -> dict[str, TensorSpec]:
    """Every tensor that a plan's launches can name: inputs, then outputs, then workspace."""
    return {**problem.inputs, **problem.outputs, **plan.workspace}


def nonempty_launches(plan: Plan | TorchPlan) -> list[Launch]:
    return [launch for launch in plan.launches if math.prod(launch.grid)] if isinstance(plan, Plan) else []


def bind(problem: Problem, plan: Plan | TorchPlan, device: Device, location: torch.device) -> "Executable":
    if isinstance(plan, TorchPlan):
        return TorchCall(problem, plan)
    return (CompiledLaunches if device.is_gpu else InterpretedLaunches)(problem, plan, device, location)


class TorchCall:
    def __init__(self, problem: Problem, plan: TorchPlan) -> None:
        self._problem, self._function, self._names = problem, plan.function, tuple(problem.inputs)

    def __call__(self, inputs: Tensors) -> Tensors:
        return as_tuple(self._function(self._problem, **dict(zip(self._names, inputs, strict=True))))


class Launches:
    """Holds no state of a call, so threads and streams can share it."""

    def __init__(self, problem: Problem, plan: Plan, device: Device, location: torch.device) -> None:
        self.workspace = plan.workspace
        self._location = location
        self._specs = plan_specs(problem, plan)
        self._launches = nonempty_launches(plan)
        self._outputs = len(problem.outputs)
        allocated = (*problem.outputs.values(), *plan.workspace.values())
        self._layouts = [(spec.shape, _allocation_strides(spec), spec.dtype) for spec in allocated]

    def __call__(self, inputs: Tensors) -> Tensors:
        # torch's allocator orders memory by stream, so the workspace can be let go as soon as it is launched on.
        location = self._location
        new = [torch.empty_strided(n, strides, dtype=dtype, device=location) for n, strides, dtype in self._layouts]
        self.launch([*inputs, *new])
        return new[: self._outputs]

    def launch(self, tensors: Tensors) -> None:
        """Run on given inputs, outputs and workspace, in that order."""
        raise NotImplementedError


class InterpretedLaunches(Launches):
    def launch(self, tensors: Tensors) -> None:
        named = dict(zip(self._specs, tensors, strict=True))
        for launch in self._launches:
            interpret(launch, named)


class CompiledLaunches(Launches):
    def __init__(self, problem: Problem, plan: Plan, device: Device, location: torch.device) -> None:
        super().__init__(problem, plan, device, location)
        self._index = location.index
        with torch.cuda.device(location):
            self._steps = [self._step(launch, device) for launch in self._launches]

    def _step(self, launch: Launch, device: Device) -> tuple[Callable[..., None], list[Any], list[tuple[int, int]]]:
        run, arguments, positions = Binary(launch, self._specs, device).load(self._index, launch.grid)
        sources = [*self._specs, ""]
        buffers = {name: value.name for name, value in launch.args.items() if isinstance(value, Buffer)} | {"": ""}
        return run, arguments, [(positions[name], sources.index(buffer)) for name, buffer in buffers.items()]

    def launch(self, tensors: Tensors) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(tensors)
        # Given an address and not a tensor, the launcher skips a query of the driver.
        values = [tensor.data_ptr() for tensor in tensors]
        values.append(torch._C._cuda_getCurrentRawStream(self._index))
        for run, template, slots in self._steps:
            arguments = template.copy()
            for position, source in slots:
                arguments[position] = values[source]
            run(*arguments)


Executable = TorchCall | Launches


def _allocation_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The spec's strides, with those that it leaves open as in `torch.empty`."""
    dense = (math.prod(max(n, 1) for n in spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
    return tuple(stride or other for stride, other in zip(spec.strides, dense, strict=True))
