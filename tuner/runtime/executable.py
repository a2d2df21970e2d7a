"""A plan, compiled and bound, with nothing left to do per call but allocate and launch."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tuner.core.device import Device
from tuner.core.operation import as_tuple
from tuner.core.plan import Buffer, Launch, Plan, TorchPlan
from tuner.core.problem import Problem, destinations
from tuner.core.tensors import TensorSpec
from tuner.runtime.arguments import with_tensors
from tuner.runtime.native import CallArgument, native_launch, native_module
from tuner.runtime.torch_api import current_device, current_stream, empty_on_current_device
from tuner.runtime.triton_api.binary import Binary
from tuner.runtime.triton_api.interpreter import check_static_asserts, interpret
from tuner.runtime.triton_api.kernels import defaults_of

Tensors = Sequence[torch.Tensor]
Run = Callable[[Tensors], Tensors]


def plan_specs(problem: Problem, plan: Plan) -> dict[str, TensorSpec]:
    """Return the spec of every tensor that a plan's launches can name: inputs, then outputs, then workspace."""
    return {**problem.inputs, **problem.outputs, **plan.workspace}


def nonempty_launches(plan: Plan | TorchPlan) -> list[Launch]:
    return [launch for launch in plan.launches if math.prod(launch.grid)] if isinstance(plan, Plan) else []


def load(problem: Problem, plan: Plan | TorchPlan, device: Device, location: torch.device) -> None:
    """Compile and load a plan's binaries, or raise why that fails. Only a binary shows whether it fits the GPU."""
    specs = plan_specs(problem, plan) if isinstance(plan, Plan) else {}
    for launch in nonempty_launches(plan):
        if device.is_gpu:
            with torch.cuda.device(location):
                Binary(launch, specs, device).load(location.index, launch.grid)
        else:
            check_static_asserts(launch, specs)


class Resources(NamedTuple):
    """The most registers, spills and shared memory that any of a plan's binaries uses, named as in `Trial`."""

    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None


def resources(problem: Problem, plan: Plan | TorchPlan, device: Device, location: torch.device) -> Resources:
    if not (device.is_gpu and isinstance(plan, Plan)):
        return Resources()
    binaries = (Binary(launch, plan_specs(problem, plan), device) for launch in nonempty_launches(plan))
    return Resources(*map(max, zip(*(binary.resources(location.index) for binary in binaries), strict=True)))


def bind(
    problem: Problem, plan: Plan | TorchPlan, device: Device, location: torch.device, given: Sequence[str] = ()
) -> "Executable":
    """Build the executable of a plan. `given` names the outputs that each call supplies after its inputs."""
    if isinstance(plan, TorchPlan):
        return TorchCall(problem, plan, location, given)
    return (CompiledLaunches if device.is_gpu else InterpretedLaunches)(problem, plan, device, location, given)


class Executable:
    """A plan that is ready to call. It keeps no per-call state, so threads and streams can share it."""

    def __init__(self, supplied: Sequence[str], allocated: Mapping[str, TensorSpec], location: torch.device) -> None:
        self._names = [*supplied, *allocated]
        self._location = location
        self._layouts = [(spec.shape, _allocation_strides(spec), spec.dtype) for spec in allocated.values()]

    def _complete(self, tensors: Tensors) -> list[torch.Tensor]:
        """Return the supplied tensors followed by newly allocated ones, in the order of `_names`."""
        complete = list(tensors)
        for shape, strides, dtype in self._layouts:
            complete.append(torch.empty_strided(shape, strides, dtype=dtype, device=self._location))
        return complete

    def __call__(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError


class TorchCall(Executable):
    def __init__(self, problem: Problem, plan: TorchPlan, location: torch.device, given: Sequence[str]) -> None:
        allocated = {name: problem.outputs[name] for name in destinations(problem) if name not in given}
        super().__init__([*problem.inputs, *given], allocated, location)
        self._problem, self._function = problem, plan.function

    def __call__(self, tensors: Tensors) -> Tensors:
        return as_tuple(self._function(self._problem, **dict(zip(self._names, self._complete(tensors), strict=True))))


class Launches(Executable):
    def __init__(
        self, problem: Problem, plan: Plan, device: Device, location: torch.device, given: Sequence[str]
    ) -> None:
        self.workspace = {name: spec for name, spec in plan.workspace.items() if spec.span}
        allocated = {name: spec for name, spec in problem.outputs.items() if name not in given} | self.workspace
        super().__init__([*problem.inputs, *given], allocated, location)
        self._outputs = [self._names.index(name) for name in problem.outputs]
        self._specs = plan_specs(problem, plan)
        self._steps = [self._step(launch, device) for launch in nonempty_launches(plan)]

    def _step(self, launch: Launch, device: Device) -> Any:
        raise NotImplementedError

    def launch(self, tensors: Tensors) -> None:
        """Run on the inputs, the outputs (the given ones first) and the workspace, in that order."""
        raise NotImplementedError


class InterpretedLaunches(Launches):
    def _step(self, launch: Launch, device: Device) -> Launch:
        return launch

    def __call__(self, tensors: Tensors) -> Tensors:
        complete = self._complete(tensors)
        self.launch(complete)
        return [complete[at] for at in self._outputs]

    def launch(self, tensors: Tensors) -> None:
        empty = {name: torch.empty(0, dtype=spec.dtype) for name, spec in self._specs.items()}
        for launch in self._steps:
            interpret(launch, empty | dict(zip(self._names, tensors, strict=True)))


class CompiledLaunches(Launches):
    def __init__(
        self, problem: Problem, plan: Plan, device: Device, location: torch.device, given: Sequence[str]
    ) -> None:
        super().__init__(problem, plan, device, location, given)
        native = (self._native_step(launch, device) for launch in nonempty_launches(plan))
        self._native_steps = tuple(itertools.takewhile(bool, native)) if native_module() else ()
        self._launch_all = native_module().launch_all if self._native_steps else lambda *_: 0

    def _native_step(self, launch: Launch, device: Device) -> bytes | None:
        def source(buffer: Buffer) -> CallArgument | int:
            return CallArgument(self._names.index(buffer.name), torch.Tensor) if buffer.name in self._names else 0

        values = {name: source(value) if isinstance(value, Buffer) else value for name, value in launch.args.items()}
        compiled = Binary(launch, self._specs, device).loaded(self._location.index)
        return native_launch(compiled, defaults_of(launch.kernel.fn) | values, launch.grid)

    def _step(self, launch: Launch, device: Device) -> tuple[Callable[..., None], list[Any], list[tuple[int, int]]]:
        """Return a launcher, its arguments, and the (position, source) slots for a call's addresses and stream."""
        with torch.cuda.device(self._location):
            run, arguments, positions = Binary(launch, self._specs, device).load(self._location.index, launch.grid)
        slots = [(positions[""], len(self._names))]
        for name, value in launch.args.items():
            if isinstance(value, Buffer):
                arguments[positions[name]] = 0  # an empty workspace stays a null pointer
                if value.name in self._names:
                    slots.append((positions[name], self._names.index(value.name)))
        return run, arguments, slots

    def __call__(self, tensors: Tensors) -> Tensors:
        if current_device() != self._location.index:
            with torch.cuda.device(self._location):
                return self(tensors)
        # torch's allocator orders memory by stream, so the workspace can be freed right after the launch.
        complete = list(tensors)
        for layout in self._layouts:
            complete.append(empty_on_current_device(*layout))
        self.launch(complete)
        return [complete[at] for at in self._outputs]

    def launch(self, tensors: Tensors) -> None:
        """Launch every step on these tensors, whose device must be the current one."""
        stream = current_stream(self._location.index)
        done = self._launch_all(self._native_steps, tensors if type(tensors) is list else list(tensors), stream)
        if done == len(self._steps):
            return
        # Given an address and not a tensor, the launcher skips a query of the driver.
        values = [*map(torch.Tensor.data_ptr, tensors), stream]
        for run, template, slots in self._steps[done:]:
            arguments = template.copy()
            for position, source in slots:
                arguments[position] = values[source]
            run(*arguments)


def bind_launch(
    launch: Launch, tensors: Mapping[str, torch.Tensor], device: Device, location: torch.device
) -> Callable[[], None]:
    """Return a function that runs one launch on these tensors, which may be nested in tuples and descriptors."""
    if not device.is_gpu:
        return lambda: interpret(launch, tensors)
    specs = {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}
    run, arguments, positions = Binary(launch, specs, device).load(location.index, launch.grid)
    for name, value in with_tensors(launch.args, tensors).items():
        arguments[positions[name]] = value

    def call() -> None:
        arguments[positions[""]] = current_stream(location.index)
        run(*arguments)

    return call


def _allocation_strides(spec: TensorSpec) -> tuple[int, ...]:
    """Return the spec's strides, with each zero stride replaced by the one that `torch.empty` would give."""
    dense = (math.prod(max(n, 1) for n in spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
    return tuple(stride or other for stride, other in zip(spec.strides, dense, strict=True))
