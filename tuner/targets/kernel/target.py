"""A decorated kernel as a target."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import triton

from tuner.core.code import Code, read_code
from tuner.core.device import INTERPRETER, Device
from tuner.core.family import Instance
from tuner.core.plan import ConfigPlan
from tuner.core.snapshot import Snapshot
from tuner.errors import ArgumentError
from tuner.runtime.devices import current_location, running_device
from tuner.runtime.executable import load, nonempty_launches
from tuner.runtime.launches import launch_of
from tuner.runtime.stores import written_tensors
from tuner.runtime.triton_api.autotuner import Autotuner, Heuristics, triton_autotune
from tuner.runtime.triton_api.kernels import is_interpreted, is_kernel, named_arguments, positional_arguments
from tuner.runtime.triton_api.launching import preload
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.target import DecoratedTarget


class KernelTarget(DecoratedTarget):
    clock = "events, with L2 flushed"

    def __init__(self, autotuner: Autotuner, **settings: Any) -> None:
        self.jit, self.heuristics = autotuner.fn, []
        while type(self.jit) is Heuristics:
            self.jit, self.heuristics = self.jit.fn, [*self.heuristics, *self.jit.values.items()]
        if not is_kernel(self.jit):
            found = type(self.jit).__name__
            raise ArgumentError(f"autotune: expected @triton.jit or @triton.heuristics below it, got a {found}")
        super().__init__(autotuner, **settings)

    def read_code(self) -> Code:
        return read_code(self.jit, self.heuristics)

    def place(self) -> tuple[Device, torch.device]:
        """Return the device and location of a launch. Triton uses the current GPU, wherever the tensors are."""
        if is_interpreted(self.jit):
            return INTERPRETER, torch.device("cpu")
        location = current_location()
        return running_device(location), location

    def arguments(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(self.function, self.heuristics, grid, args, kwargs)

    def make_plan(self, portable: Mapping[str, Any], arguments: Arguments, instance: Instance) -> ConfigPlan:
        grid, changed = arguments.launch(config := instance.user_config)
        launch = launch_of(self.jit, grid, {**portable, **changed})
        return ConfigPlan(launches=[launch], hook=config.pre_hook, grid_is_function=callable(arguments.grid))

    def has_work(self, problem: DecoratedProblem) -> bool:
        return bool(nonempty_launches(problem.plan(next(iter(problem.candidates)))))

    def case(self, problem: DecoratedProblem, snapshot: Snapshot, **fields: Any) -> CallCase:
        return CallCase(problem=problem, checks=self.checks, snapshot=snapshot, **fields)

    def written_tensors(self, problem: DecoratedProblem, device: Device) -> Collection[str]:
        for name in problem.candidates:  # the first that compiles
            with suppress(Exception):
                return written_tensors(problem.plan(name).launches[0], problem.tensors, device)
        return ()

    def load(self, problem: DecoratedProblem, instance: Instance) -> None:
        load(problem, problem.plan(instance.name), *self.place())

    def warm_up(self, arguments: Arguments, case: CallCase, config: triton.Config) -> None:
        """Compile and load a config into the kernel's own cache, where a call that is specialised alike finds it."""
        named, positional = arguments.named(config), named_arguments(self.function, arguments.args)
        args = positional_arguments(self.function, [named.pop(name) for name in positional])
        preload(self.jit, args, named)

    def traced(self, config: triton.Config) -> Any:
        """Return the kernel under a `triton.autotune` with only this config, or None on the interpreter."""
        return None if is_interpreted(self.jit) else triton_autotune([config], [])(self.autotuner.fn)
