"""A decorated function as a target."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import triton

from tuner.core.case import CaseWorkers
from tuner.core.code import Code, read_code
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.plan import FunctionPlan
from tuner.errors import ArgumentError
from tuner.measure.regions import build_tensors
from tuner.runtime.arguments import leaves, with_tensors
from tuner.runtime.devices import current_location, running_device
from tuner.runtime.launches import OPTIONS, call_by_name
from tuner.runtime.torch_api import autocast_state, keeping_global_state, outside_modes, under_autocast
from tuner.runtime.triton_api.errors import CannotRun
from tuner.runtime.triton_api.kernels import interpreting, parameters_of, takes_any_keyword
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.keys import key_values
from tuner.targets.decorated.kinds import argument_kind, is_flag
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.target import DecoratedTarget

GRID = (1,)  # a placeholder grid for functions, in the code that they share with kernels


def config_values(function: Any, config: triton.Config) -> dict[str, Any]:
    """Return the keywords that a config passes to a function.

    Triton's options go only to a function that has such parameters, or `**kwargs`.
    """
    if takes_any_keyword(function):
        return config.all_kwargs()
    parameters = parameters_of(function)
    options = {name: getattr(config, name) for name in OPTIONS if name in parameters}
    unset = [
        name
        for name, value in options.items()
        if value is None and parameters[name].default is not inspect.Parameter.empty
    ]
    return {name: value for name, value in options.items() if name not in unset} | config.kwargs


class FunctionArguments(Arguments):
    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        self.autocast = autocast_state()

    def values(self, config: triton.Config) -> dict[str, Any]:
        return config_values(self.function, config)

    def _is_copied(self, leaf: Any) -> bool:
        """Return whether a leaf is a tensor to copy. With a GPU in use, a CPU tensor is sent as a plain value."""
        return isinstance(leaf, torch.Tensor) and not (leaf.is_cpu and torch.cuda.is_available() and not interpreting())

    @property
    def is_on_host(self) -> bool:
        return not self.tensors and any(isinstance(value, torch.Tensor) for value in self.arguments.values())

    def bound(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments by name, with defaults and with the keywords that go to `**kwargs`."""
        return super().bound(named) | dict(named)


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionCase(CallCase):
    """A function's case. What a config launches, and whether a graph can capture it, shows only when it runs."""

    function: Callable[..., Any]
    needs_sample = allocates = True

    def inputs(self) -> Callable[[Device, torch.device], Any]:
        from tuner.measure.functions import FunctionInputs  # a process that only dispatches never needs it

        return partial(FunctionInputs, self.function, self.snapshot, self.checks)

    def compile(self, workers: CaseWorkers, plan: Any) -> list[Future[Any]]:
        return workers.compile_by_running(plan)

    def is_compiled(self, workers: CaseWorkers, plan: Any) -> bool:
        return True  # its launches are not known, and are mostly the same for each problem

    def choose_clock(self, workers: CaseWorkers, plans: Sequence[Any]) -> None:
        if not self.checks.do_bench:
            workers.use_graphs(plans)

    def worker_only_failure(self, device: Device) -> str:
        return "error"


def _texts(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)


def _specialisation(arguments: Arguments) -> tuple[Any, ...]:
    """Return what may change a call's binaries.

    A function's kernels are specialised on its integers and lengths, and it may branch on its flags.
    """
    given = leaves(arguments.arguments).values()
    values = (value for leaf in given for value in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    return tuple(
        repr(argument_kind(value) if type(value) is int else value)
        for value in values
        if type(value) in (int, bool, str)
    )


class FunctionTarget(DecoratedTarget):
    clock = "a graph's replay or the call, between events, with L2 flushed"
    owner: type | None = None  # the class, if the function is a method
    may_use_tensor_cores = True  # through torch or a library, which its code does not show
    specialisation = staticmethod(_specialisation)

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.unfit: dict[tuple[str, str], str] = {}  # by key and config: what a real call has raised

    def renamed(self, name: str) -> Self:
        other = super().renamed(name)
        other.owner = self.owner
        return other

    def refuse_unknown_values(self) -> None:
        if takes_any_keyword(self.function):
            return
        parameters, default_config = parameters_of(self.function), triton.Config({})
        keywords = {
            name
            for name, parameter in parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        for config in self.autotuner.configs:
            named = [
                *config.kwargs,
                *(name for name in OPTIONS if getattr(config, name) != getattr(default_config, name)),
            ]
            if unknown := [name for name in named if name not in keywords]:
                raise ArgumentError(
                    f"configs: one names {unknown[0]}, but {self.function.__name__} has no such parameter"
                )

    def read_code(self) -> Code:
        return read_code(self.function, members_of=self.owner)

    def place(self) -> tuple[Device, torch.device]:
        location = torch.device("cpu") if interpreting() else current_location()
        return running_device(location), location

    def arguments(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return FunctionArguments(self.function, (), grid, args, kwargs)

    def make_plan(self, portable: Mapping[str, Any], arguments: Arguments, instance: Instance) -> FunctionPlan:
        values = arguments.values(config := instance.user_config)
        try:
            inspect.signature(self.function).bind(*arguments.args, **arguments.kwargs, **values)
        except TypeError as error:
            raise TypeError(f"{self.function.__name__}() {error}") from None
        return FunctionPlan(name=instance.name, values=values, hook=config.pre_hook)

    def has_work(self, problem: DecoratedProblem) -> bool:
        """Return False if the call's first tensor is empty, since such a call is assumed to launch nothing."""
        problem.plan(next(iter(problem.candidates)))
        return not problem.tensors or bool(next(iter(problem.tensors.values())).span)

    def _case(self, **fields: Any) -> CallCase:
        return FunctionCase(function=self.function, **fields)

    def constants(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: leaf for name, leaf in leaves(named).items() if is_flag(leaf, self.code.texts)}

    def private_texts(self, arguments: Arguments) -> set[str]:
        keyed = key_values(self.keyed_by, arguments.arguments)
        return set(_texts(list(arguments.given.values()))) - self.code.texts - set(_texts(list(keyed.values())))

    def load(self, problem: DecoratedProblem, instance: Instance, arguments: Arguments) -> None:
        if reason := self.unfit.get((self.key(problem), instance.name)):
            raise CannotRun(reason)

    def warm_up(self, arguments: Arguments, case: CallCase, config: triton.Config) -> None:
        """Run the function once on generated inputs, since its launches show only when it runs."""
        if case.skip_reason:
            return self.warn(f"a recorded call is not warmed up: {case.skip_reason}", "not warmed up")
        location = self.place()[1]
        with outside_modes(), keeping_global_state(location), under_autocast(arguments.autocast):
            named = with_tensors(case.snapshot.arguments, build_tensors(case.snapshot, location)) | arguments.values(
                config
            )
            if config.pre_hook:
                config.pre_hook(dict(named))
            call_by_name(self.function, named)

    def traced(self, config: triton.Config) -> Any:
        return config_values(self.function, config)
