"""A decorated kernel as a target, with one family whose instances are its configs."""

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import triton

from tuner.compat import aliases
from tuner.core.case import Case, Checks
from tuner.core.code import code_digest, device_code, digest
from tuner.core.device import INTERPRETER, Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.fingerprint import Fingerprint
from tuner.core.listed import ListedFamily, listed_name
from tuner.core.plan import ConfigPlan, Launch
from tuner.core.problem import key_text
from tuner.core.target import Target
from tuner.core.tensors import TensorSpec
from tuner.errors import ArgumentError
from tuner.forks import cached_property
from tuner.runtime import triton_api
from tuner.runtime.devices import current_location, running_device
from tuner.runtime.torch_api import outside_modes
from tuner.targets.kernel.arguments import Arguments, Launches
from tuner.targets.kernel.configs import OPTIONS, Namer, refuse_too_many
from tuner.targets.kernel.keys import PREFIX, Key, key_values, stored_lengths
from tuner.targets.kernel.problem import KernelProblem
from tuner.targets.kernel.restoring import Restorer
from tuner.text import one_line

FAMILY = "config"
_CLOCK = "events, with L2 flushed"  # another way of timing must have another name, which makes the stored times stale


class KernelTarget(Target):
    """`autotuner` is Triton's own. It never runs: it holds the arguments that both decorators have, and prunes."""

    miss_policy = "tune"
    draws_inputs = False

    def __init__(
        self,
        autotuner: triton_api.Autotuner,
        *,
        key: Key,
        name: str | None = None,
        table: Path | None = None,
        reference: Any = None,
        tolerance: float | None = None,
        verify: bool = True,
    ) -> None:
        self.autotuner, self.jit, self.keyed_by, self.table = autotuner, autotuner.fn, key, table
        self.heuristics: list[tuple[str, Any]] = []
        while type(self.jit) is triton_api.Heuristics:
            self.jit, self.heuristics = self.jit.fn, [*self.heuristics, *self.jit.values.items()]
        if not triton_api.is_kernel(self.jit):
            found = type(self.jit).__name__
            raise ArgumentError(f"autotune: expected @triton.jit or @triton.heuristics below it, got a {found}")
        function = self.jit.fn
        super().__init__(
            name or f"{function.__module__}.{function.__qualname__}".replace(".<locals>", ""), function.__code__
        )
        self.families = {}
        self.configs: dict[str, triton.Config] = {}  # by name: all that any call has had
        self._asked: dict[str, Any] = {"reference": reference, "tolerance": tolerance, "verify": verify}
        self.has_reference = reference is not None
        self._namer, self._released_namer = Namer(), Namer(aliases.config_value_digest, files=False)
        self._settings: dict[str, Config] = {}
        self._key_values: dict[str, Any] = {}  # what each text with a digest in it stands for
        self._released_names: dict[str, str] = {}

    def renamed(self, name: str) -> Self:
        """The same kernel, with its results under another name."""
        return type(self)(self.autotuner, key=self.keyed_by, name=name, table=self.table, **self._asked)

    @cached_property
    def checks(self) -> Checks:
        """Read at the first call, when all that the kernel calls is defined. Copies make `restore_value` needless."""
        own, code = self.autotuner, device_code(self.jit)
        pre_hook, post_hook = triton_api.own_hooks(own)
        return Checks(
            **self._asked,
            multiplies=any(name.startswith("dot") or "mma" in name for name in code.triton_names),
            atomics=frozenset(name for name in code.triton_names if name.startswith("atomic_")),
            loops=code.has_while,
            pre_hook=pre_hook,
            post_hook=post_hook,
            reset_to_zero=() if pre_hook else own.reset_to_zero,  # as in Triton
            do_bench=triton_api.given_benchmark(own),
        )

    # From a call to a problem

    def place(self) -> tuple[Device, torch.device]:
        """Triton launches on the current GPU, wherever the tensors are."""
        if triton_api.is_interpreted(self.jit):
            return INTERPRETER, torch.device("cpu")
        location = current_location()
        return running_device(location), location

    def arguments(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(self.jit, self.heuristics, grid, args, kwargs)

    def key_values(self, arguments: Arguments) -> dict[str, Any]:
        values = key_values(self.keyed_by, arguments.arguments)
        plain = {name: self.plain(value) for name, value in values.items()}
        self._key_values |= {plain[name]: value for name, value in values.items() if "@" in str(plain[name])}
        return plain

    def plain(self, value: Any) -> Any:
        """What stands for a value in stored keys and names."""
        return self._namer.plain(value)

    def pruned(self, arguments: Arguments) -> list[triton.Config]:
        if len(self.autotuner.configs) == 1:
            return list(self.autotuner.configs)
        if configs := triton_api.pruned_configs(self.autotuner, arguments.grid, arguments.args, arguments.kwargs):
            return configs
        raise ArgumentError(f"prune_configs_by: it leaves {self.name} no config")

    def tritons_key(self, arguments: Arguments) -> Hashable:
        """It tells fewer calls apart than ours: neither layout nor alignment counts."""
        dtypes = (str(each.dtype) for each in arguments.arguments.values() if hasattr(each, "dtype"))
        return *self.key_values(arguments).values(), *dtypes

    @outside_modes()
    def reset(self, named: dict[str, Any]) -> None:
        """What Triton does to the caller's tensors after its benchmarks. Programs have come to rely on it."""
        if self.checks.pre_hook:
            self.checks.pre_hook(named, reset_only=True)
        for name in self.checks.reset_to_zero:
            if named.get(name) is not None:
                named[name].zero_()

    def warn_of_unknown_names(self) -> None:
        own = self.autotuner
        for option, names in (
            ("key", own.keys),
            ("reset_to_zero", own.reset_to_zero),
            ("restore_value", own.restore_value),
        ):
            if unknown := [name for name in names if name not in own.arg_names]:
                self.warn(f"{option} names {', '.join(map(repr, unknown))}, but it has no such parameter")

    def candidates(self, configs: Sequence[triton.Config]) -> dict[str, triton.Config]:
        """By name. From now on the family has these configs, even those that pruning has made itself."""
        refuse_too_many(configs)
        names = self._add(configs)
        if FAMILY not in self.families or not self._settings.keys() <= self._family.listed.keys():
            self._add(self.autotuner.configs)
            self.families = {FAMILY: self._make_family()}
            self._released_names = {}
        self.configs |= (named := dict(zip(names, configs, strict=True)))
        return named

    def problem(self, arguments: Arguments, candidates: Mapping[str, triton.Config]) -> KernelProblem:
        key = self.key_values(arguments)
        return KernelProblem(
            key=key,
            shown={name: self._shown(each) for name, each in key.items()},
            tensor_kinds=arguments.tensor_kinds(),
            tensors={name: TensorSpec.of(tensor) for name, tensor in arguments.tensors.items()},
            arguments=arguments.portable(arguments.arguments),
            candidates=candidates.keys(),
            launches=Launches(arguments, candidates),
        )

    def _shown(self, plain: Any) -> str:
        """A text in a label is the user's own, since its form in the key keeps only ASCII letters."""
        value = self._key_values.get(plain)
        return one_line(value[:60]) if isinstance(value, str) and not value.isascii() else str(plain)

    def _add(self, configs: Sequence[triton.Config]) -> list[str]:
        named = [self._namer.named(FAMILY, each) for each in configs]
        names = [name for name, _ in named]
        self._settings |= named
        self.configs = dict(zip(names, configs, strict=True)) | self.configs
        return names

    def _make_family(self) -> ListedFamily:
        self._family = ListedFamily.of(
            FAMILY,
            self._settings.values(),
            rules=[Rule(name="pruned", check=_is_candidate)],
            default=lambda problem, device: self._settings[next(iter(problem.candidates))],
            plan=self._plan,
        )
        return self._family

    def _plan(self, problem: KernelProblem, config: Config, device: Device) -> ConfigPlan:
        own = problem.launches(listed_name(FAMILY, config))
        parameters, named = triton_api.parameters_of(self.jit.fn), {**problem.arguments, **own.values}
        options = {name: each for name, each in own.values.items() if name not in parameters or name in OPTIONS}
        args, options = {name: named[name] for name in parameters}, triton_api.own_options(self.jit) | options
        launch = Launch(kernel=self.jit, grid=own.grid, args=args, options=options)
        return ConfigPlan(launches=[launch], hook=own.hook, grid_is_function=own.grid_is_function)

    # What the pipeline asks

    def key_fields(self, problem: Any) -> dict[str, Any]:
        return {"tensors": problem.tensor_kinds, **{PREFIX + name: value for name, value in problem.key.items()}}

    def split_key(self, key: str) -> tuple[Any, list[int]]:
        fields, constants, lengths = json.loads(key), triton_api.constant_names(self.jit.fn), []
        for name, value in fields.items():
            if name.removeprefix(PREFIX) not in constants and (own := stored_lengths(value)):
                fields[name] = [None] * len(own)
                lengths += own
        return fields, lengths

    def saved_case(self, call: str, values: Path | None) -> Case:
        return self.restorer.case(call, values)

    @cached_property
    def restorer(self) -> Restorer:
        return Restorer(self)

    def listed(self, problem: Any) -> Collection[str]:
        return problem.candidates

    def existing(self, name: str) -> Instance | None:
        if FAMILY not in self.families:
            self.candidates(self.autotuner.configs)
        found = super().existing(name)
        return found if found or name not in self._released else super().existing(self._released[name])

    @property
    def definition(self) -> Hashable:
        return self.version

    def fingerprint(self, problem: Any, instance: Instance, device: Device) -> Fingerprint:
        """Calls with one key differ in their grids and arguments, so the config and the heuristics stand for those.

        A config's name holds the digests of its hook, of the functions among its values and of the files that it names.
        """
        code, checks = self.version
        return Fingerprint(code=code, checks=checks, launches=digest(instance.name), device=device)

    @cached_property
    def version(self) -> tuple[str, str]:
        own = self.checks
        clock = _CLOCK, own.do_bench, triton_api.benchmark_options(self.autotuner)
        checks = own.reference, own.tolerance, own.verify, own.pre_hook, own.post_hook, own.reset_to_zero
        return code_digest(self.jit, self.heuristics), code_digest(checks, clock)

    @cached_property
    def released_fingerprints(self) -> Collection[str]:
        return {aliases.kernel_fingerprint(self.jit, self.heuristics, self.checks)}

    def released_key(self, problem: Any) -> str:
        values = {name: self._key_values[each] for name, each in problem.key.items() if each in self._key_values}
        return key_text(
            self.key_fields(problem) | {PREFIX + n: self._released_namer.plain(v) for n, v in values.items()}
        )

    def released_name(self, name: str) -> str:
        return listed_name(FAMILY, self._released_namer.settings(self.configs[name]))

    @property
    def _released(self) -> dict[str, str]:
        """Today's name of each config, by the one that earlier releases stored."""
        self._released_names = self._released_names or {self.released_name(name): name for name in list(self.configs)}
        return self._released_names


def _is_candidate(problem: KernelProblem, config: Config, device: Device) -> str | None:
    return None if listed_name(FAMILY, config) in problem.candidates else "configs: it is not among this call's"
