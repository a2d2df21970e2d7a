"""A kernel with hard-coded launches as a target. Its candidates are changes of the author's launch."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import triton

from tuner.core.code import digest
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.names import AUTHORS
from tuner.core.snapshot import Snapshot
from tuner.core.tensors import dtype_name
from tuner.errors import ArgumentError
from tuner.forks import cached_property
from tuner.runtime.arguments import leaves
from tuner.runtime.triton_api.autotuner import Autotuner
from tuner.runtime.triton_api.compiler import compiler_settings
from tuner.runtime.triton_api.kernels import constant_names, parameters_of
from tuner.targets.decorated.argument_json import main_module
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.hard_coded.buckets import bucket, grid_buckets
from tuner.targets.hard_coded.changes import (
    MOST_VARIED,
    OPTION_VALUES,
    Choices,
    all_changes,
    config_of,
    neighbouring_changes,
    option_choices,
)
from tuner.targets.hard_coded.hazards import hazard
from tuner.targets.kernel.target import KernelTarget

GRID = "grid"  # the value of a key that has the grid's buckets. No kernel can have a parameter of this name

_SHOWN_LENGTHS = 4  # in a label


class LaunchArguments(Arguments):
    """The arguments of a hard-coded launch. `varied` has the values to try of the constexprs that the user names."""

    varied: Choices = MappingProxyType({})

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that are Triton's options, and not parameters of the kernel."""
        return {name: value for name, value in self.kwargs.items() if name not in self._parameters}

    @property
    def lengths(self) -> tuple[int, ...]:
        """The grid of the launch as its author wrote it."""
        return self.launch(config_of({}))[0]

    def tensor_kinds(self) -> tuple[str, ...]:
        return tuple(f"{name} {dtype_name(tensor.dtype)}" for name, tensor in self.tensors.items())


@dataclass(frozen=True, kw_only=True, eq=False)
class LaunchCase(CallCase):
    """A hard-coded launch's case. The author's launch gives the right result, and the time to beat."""

    choices: Choices
    follows_author = True

    def neighbours(self, candidate: Instance, registers: int | None, device: Device) -> Sequence[Instance]:
        listed = {_identity(instance.values): instance for instance in self.problem.candidates.values()}
        # The interpreter ignores options, so only noise could choose one.
        choices = {name: values for name, values in self.choices.items() if device.is_gpu or name not in OPTION_VALUES}
        changes = map(_identity, neighbouring_changes(choices, candidate.values, registers))
        return [listed[change] for change in changes if change in listed]


def _identity(change: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(sorted(change.items()))


def kernel_name(jit: Any) -> str:
    """Return the name under which a hard-coded kernel's results are stored."""
    return f"{main_module(jit.fn.__module__)}.{jit.fn.__qualname__}".replace(".<locals>", "")


class HardCodedTarget(KernelTarget):
    """A key has the constexprs, the dtypes, the author's options, and the buckets of the grid and the integers.

    A change of a constexpr may be wrong for any other size, so it is stored under a variant of the key that has one
    call's exact sizes.
    """

    miss_policy = "default"

    def __init__(self, jit: Any, name: str | None = None) -> None:
        autotuner = Autotuner(jit, jit.arg_names, [config_of({})], [], None, None)
        super().__init__(autotuner, key=(), name=name or kernel_name(jit))
        self._lists: dict[str, list[triton.Config]] = {}

    def renamed(self, name: str) -> "HardCodedTarget":
        return HardCodedTarget(self.jit, name)

    def arguments(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LaunchArguments:
        return LaunchArguments(self.function, (), grid, args, kwargs)

    @cached_property
    def version(self) -> tuple[str, str]:
        """The code's digest covers the compiler too, since whether an option is right or faster depends on it."""
        compiler = triton.__version__, sorted(compiler_settings().items())
        return digest(repr((self.code.digest, compiler))), digest(self.clock)

    def hazard(self, arguments: Any) -> str | None:
        """Return why a launch must stay as its author wrote it, or None."""
        return hazard(self.jit, self.code, arguments.options)

    # The key

    def _key_values(self, arguments: Any) -> dict[str, Any]:
        constants = self.constants(arguments.arguments)
        variables = leaves({name: value for name, value in arguments.arguments.items() if name not in constants})
        lengths = {name: bucket(value) for name, value in variables.items() if type(value) is int}
        flags = {name: value for name, value in variables.items() if type(value) is bool}
        return {GRID: grid_buckets(arguments.lengths), **lengths, **flags, **constants, **arguments.options}

    def _title(self, values: Mapping[str, Any], key: Mapping[str, Any]) -> str:
        """Show the grid and the first lengths. A digest stands for the rest, which may be dozens of values."""
        grid = "x".join(map(str, values[GRID])).removesuffix("x1").removesuffix("x1")
        hidden = {*constant_names(self.function), *OPTION_VALUES}
        names = [name for name in values if type(values[name]) is int and name not in hidden and "stride" not in name]
        lengths = (f"{name}={values[name]}" for name in names[:_SHOWN_LENGTHS])
        return " ".join([f"grid={grid}", *lengths, f"#{digest(repr(sorted(key.items())))[:4]}"])

    def problem(self, arguments: Any, candidates: Mapping[str, Instance], variant: str = "") -> DecoratedProblem:
        problem = super().problem(arguments, candidates)
        return replace(problem, variant=self.variant(problem, arguments)) if arguments.varied else problem

    def variant(self, problem: DecoratedProblem, arguments: LaunchArguments) -> str:
        """Return the variant of its key that holds the changes of constexprs for a call of these very sizes."""
        return digest(repr((self.call_id(problem), (*arguments.lengths, 1, 1)[:3])))[:8]

    # The candidates

    def choices(self, arguments: LaunchArguments) -> Choices:
        """Return the values to search. An option that is also a parameter of the kernel counts as a constexpr."""
        names = self.code.triton_names
        pipelines = self.checks.multiplies or any("descriptor" in name for name in names) or _has_descriptor(arguments)
        options = option_choices(arguments.options, is_amd=bool(torch.version.hip), pipelines=pipelines)
        given = {
            name: getattr(arguments.arguments[name], "value", arguments.arguments[name]) for name in arguments.varied
        }
        return {name: values for name, values in options.items() if name not in parameters_of(self.function)} | {
            name: list(dict.fromkeys([given[name], *values])) for name, values in arguments.varied.items()
        }

    def pruned(self, arguments: Any) -> list[triton.Config]:
        choices = self.choices(arguments)
        if (text := repr(choices)) not in self._lists:
            self._lists[text] = list(map(config_of, all_changes(choices)))
        return self._lists[text]

    def grid_configs(self, arguments: LaunchArguments) -> list[triton.Config]:
        """Return the configs that a callable grid can tell apart."""
        choices = {name: values for name, values in self.choices(arguments).items() if name in arguments.varied}
        return list(map(config_of, all_changes(choices)))

    @property
    def _prunes(self) -> bool:
        return True

    def stored_listed(self, saved_call: Callable[[], str | None]) -> Collection[str] | None:
        return None

    def still_listed(self, names: Collection[str]) -> Collection[str]:
        return names

    def has_choice(self, problem: Any) -> bool:
        return True

    # From a saved call to a case

    def restored(self, call: str) -> tuple[Arguments, Snapshot]:
        arguments, snapshot = super().restored(call)
        assert isinstance(arguments, LaunchArguments)
        arguments.varied = self.checked_varied(json.loads(call).get("varied", {}))
        return arguments, snapshot

    def checked_varied(self, varied: Any) -> Choices:
        """Raise `ArgumentError` unless these are lists of plain values for constexprs of the kernel."""
        for name, values in varied.items() if isinstance(varied, dict) else [(varied, None)]:
            is_plain = isinstance(values, list) and all(type(value) in (int, float, bool, str) for value in values)
            if not is_plain or name not in constant_names(self.function):
                raise ArgumentError(f"varied: expected values for a constexpr of {self.name}, got {name!r:.60}")
        if math.prod(map(len, varied.values())) > MOST_VARIED:
            raise ArgumentError(f"varied: the values of {self.name} have over {MOST_VARIED} combinations")
        return varied

    def saved_case(self, call: str, values: Path | None, variant: str = "") -> CallCase:
        case, arguments = super().saved_case(call, values), self.restored(call)[0]
        assert isinstance(arguments, LaunchArguments)
        case = LaunchCase(**vars(replace(case, incumbent=AUTHORS)), choices=self.choices(arguments))
        return replace(case, skip_reason=reason, is_left_alone=True) if (reason := self.hazard(arguments)) else case


def _has_descriptor(arguments: Arguments) -> bool:
    return any(hasattr(value, "block_shape") for value in arguments.arguments.values())
