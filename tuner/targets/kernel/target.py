"""A decorated kernel as a target."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl

from tuner.core.code import Code, read_code
from tuner.core.device import INTERPRETER, Device
from tuner.core.family import Instance
from tuner.core.plan import ConfigPlan
from tuner.errors import ArgumentError
from tuner.forks import cached_property
from tuner.runtime.arguments import leaves
from tuner.runtime.devices import current_location, running_device
from tuner.runtime.executable import load, nonempty_launches
from tuner.runtime.launches import launch_of
from tuner.runtime.stores import writes_through_addresses, written_tensors
from tuner.runtime.triton_api.autotuner import Autotuner, Heuristics, triton_autotune
from tuner.runtime.triton_api.kernels import (
    constant_names,
    is_interpreted,
    is_kernel,
    named_arguments,
    positional_arguments,
)
from tuner.runtime.triton_api.launching import preload
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.kernel.other_ranks import talks_to_other_ranks

Found = TypeVar("Found")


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

    @cached_property
    def talks_to_other_ranks(self) -> bool:
        return talks_to_other_ranks(self.code.functions)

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
        return ConfigPlan(
            name=instance.name, launches=[launch], hook=config.pre_hook, grid_is_function=callable(arguments.grid)
        )

    def has_work(self, problem: DecoratedProblem) -> bool:
        return bool(nonempty_launches(problem.plan(next(iter(problem.candidates)))))

    def written_tensors(self, problem: DecoratedProblem, device: Device) -> Collection[str]:
        return _of_first_config(written_tensors, problem, device) or ()

    def writes_through_addresses(self, problem: DecoratedProblem, device: Device) -> bool | None:
        pointers = (leaf for leaf in leaves(problem.arguments).values() if hasattr(leaf, "data_ptr"))
        return None if any(pointers) else _of_first_config(writes_through_addresses, problem, device)

    def constants(self, named: Mapping[str, Any]) -> dict[str, Any]:
        declared = constant_names(self.function)
        constants = {name: leaf for name, leaf in leaves(named).items() if leaf is None or _is_constexpr(leaf)}
        return constants | {name: value for name, value in named.items() if name in declared}

    def load(self, problem: DecoratedProblem, instance: Instance, arguments: Arguments) -> None:
        """Load a config. A live call's binary goes into the kernel's own cache, where its launch finds it."""
        plan, is_live = problem.plan(instance.name), not any(tensor.is_meta for tensor in arguments.tensors.values())
        if is_live and not is_interpreted(self.jit) and nonempty_launches(plan):
            self._preload(arguments, instance.user_config)
        else:
            load(problem, plan, *self.place())

    def warm_up(self, arguments: Arguments, case: CallCase, config: triton.Config) -> None:
        self._preload(arguments, config)

    def _preload(self, arguments: Arguments, config: triton.Config) -> None:
        """Compile and load a config into the kernel's own cache, where a call that is specialised alike finds it."""
        named, positional = arguments.named(config), named_arguments(self.function, arguments.args)
        args = positional_arguments(self.function, [named.pop(name) for name in positional])
        preload(self.jit, args, named)

    def traced(self, config: triton.Config) -> Any:
        """Return the kernel under a `triton.autotune` with only this config, or None on the interpreter."""
        return None if is_interpreted(self.jit) else triton_autotune([config], [])(self.autotuner.fn)


def _is_constexpr(leaf: Any) -> bool:
    """Return whether Triton compiles a value into the kernel even where its parameter is no `tl.constexpr`."""
    return isinstance(leaf, str | tl.constexpr | tl.dtype) or is_kernel(leaf)


def _of_first_config(analyse: Callable[..., Found], problem: DecoratedProblem, device: Device) -> Found | None:
    """Analyse the launch of the first config that compiles."""
    for name in problem.candidates:
        with suppress(Exception):
            return analyse(problem.plan(name).launches[0], problem.tensors, device)
    return None
