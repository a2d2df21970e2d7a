"""A decorated kernel or function as a target, with one family whose instances are its configs."""

import copy
import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import triton
import triton.language as tl

from tuner.core.case import Checks
from tuner.core.code import Code, code_digest, digest
from tuner.core.device import Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.fingerprint import Fingerprint
from tuner.core.listed import ListedFamily, ListedInstance
from tuner.core.names import LISTED, Namer, listed_name
from tuner.core.plan import Plan
from tuner.core.snapshot import Snapshot
from tuner.core.target import Target
from tuner.core.tensors import TensorSpec
from tuner.core.traits import Traits, tiles_of
from tuner.errors import ArgumentError
from tuner.forks import cached_property
from tuner.runtime.arguments import leaves
from tuner.runtime.torch_api import outside_modes
from tuner.runtime.triton_api.autotuner import (
    Autotuner,
    benchmark_options,
    given_benchmark,
    pruned_configs,
    triton_cache_key,
    user_hooks,
)
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.kernels import constant_names, takes_any_keyword
from tuner.targets.decorated.arguments import Arguments, Heuristics
from tuner.targets.decorated.configs import refuse_too_many
from tuner.targets.decorated.host_state import HostState
from tuner.targets.decorated.keys import PREFIX, VARIANT, Key, key_values, stored_lengths
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.rates import counted_flops, on_fp32_units, on_tensor_cores
from tuner.targets.decorated.saved_calls import has_grid, restored_call
from tuner.targets.decorated.saved_values import check_values
from tuner.text import one_line

_KEPT_IN_KEY = (int, float, str, type(None), torch.dtype, tl.dtype, tl.constexpr)


class DecoratedTarget(Target):
    """The base class of the targets for decorated kernels and functions.

    `autotuner` is Triton's own. It never runs: it holds the arguments that both decorators have, and prunes.
    `function` is the Python function under all decorators of Triton.
    """

    miss_policy = "tune"
    remembers_wrong = False  # its verdicts rest on one call's values
    clock: str  # another way of timing must have another name, which makes the stored times stale
    heuristics: Heuristics = ()
    # Gives what else may change a call's binaries, beyond what its entry in the launch cache holds.
    specialisation: Callable[[Arguments], tuple[Any, ...]] | None = None

    def __init__(
        self,
        autotuner: Autotuner,
        *,
        key: Key,
        name: str | None = None,
        table: Path | None = None,
        reference: Any = None,
        tolerance: float | None = None,
        verify: bool = True,
        flops: Callable[[dict[str, Any]], float] | None = None,
    ) -> None:
        self.autotuner, self.keyed_by, self.table, self._flops = autotuner, key, table, flops
        self.function = function = autotuner.base_fn
        default_name = f"{function.__module__}.{function.__qualname__}".replace(".<locals>", "")
        super().__init__(name or default_name, function.__code__)
        self.families = {}
        self._instances: dict[str, Instance] = {}  # by name: all configs that any call has had
        self._asked: dict[str, Any] = {"reference": reference, "tolerance": tolerance, "verify": verify}
        self.has_reference = reference is not None
        self._namer = Namer()
        self._tiles: tuple[Hashable, list[int]] = None, []  # with the list of configs that they are of
        self.named: dict[str, Any] = {}  # the classes and functions in its saved calls that no import gives
        self._saved_candidates: dict[Any, dict[str, Instance]] = {}  # most saved calls have the same, and share them

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this target from its `autotuner`."""
        return {"key": self.keyed_by, "name": self.name, "table": self.table, "flops": self._flops, **self._asked}

    def renamed(self, name: str) -> Self:
        """Return a copy of this target that stores its results under another name."""
        settings: dict[str, Any] = {**self.settings, "name": name}
        return type(self)(self.autotuner, **settings)

    # What kernels and functions implement differently

    @abstractmethod
    def read_code(self) -> Code: ...

    @abstractmethod
    def place(self) -> tuple[Device, torch.device]:
        """Return the device and the torch location on which a call would run now."""

    @abstractmethod
    def arguments(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments: ...

    @abstractmethod
    def make_plan(self, portable: Mapping[str, Any], arguments: Arguments, instance: Instance) -> Plan:
        """Evaluate a config's heuristics and grid on a call, whose `portable` arguments have `Buffer`s for tensors."""

    @abstractmethod
    def has_work(self, problem: DecoratedProblem) -> bool:
        """Return whether a call launches anything, and so can tell configs apart. Raise if the call has a mistake."""

    @cached_property
    def talks_to_other_ranks(self) -> bool:
        return False

    def _case(self, **fields: Any) -> CallCase:
        return CallCase(**fields)

    def written_tensors(self, problem: DecoratedProblem, device: Device) -> Collection[str]:
        """Return the tensors that a call is known to write before anything runs."""
        return ()

    def writes_through_addresses(self, problem: DecoratedProblem, device: Device) -> bool | None:
        """Return whether a call writes memory that it has only the address of, or None if that is not known."""
        return None

    @abstractmethod
    def constants(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of a call's arguments that choose which code runs."""

    def private_texts(self, arguments: Arguments) -> set[str]:
        """Return the strings in a call that are the user's data, and not names that the code knows."""
        return set()

    @abstractmethod
    def load(self, problem: DecoratedProblem, instance: Instance, arguments: Arguments) -> None:
        """Raise why a config cannot run, as far as that is known without running it."""

    @abstractmethod
    def warm_up(self, arguments: Arguments, case: CallCase, config: triton.Config) -> None:
        """Compile and load all that a real call like this saved one launches."""

    @abstractmethod
    def traced(self, config: triton.Config) -> Any:
        """Return what represents a config in a `torch.compile` graph, or None if no graph can hold it."""

    @cached_property
    def code(self) -> Code:
        """The target's code. It is read at the first call, when everything that it calls is defined."""
        return self.read_code()

    @cached_property
    def checks(self) -> Checks:
        """The settings for verifying and timing configs. `restore_value` is not needed, since trials run on copies."""
        autotuner, code = self.autotuner, self.code
        pre_hook, post_hook = user_hooks(autotuner)
        return Checks(
            **self._asked,
            multiplies=self._multiplies,
            atomics=frozenset(name for name in code.triton_names if name.startswith("atomic_")),
            loops=code.has_while,
            pre_hook=pre_hook,
            post_hook=post_hook,
            reset_to_zero=() if pre_hook else autotuner.reset_to_zero,  # as in Triton
            restored=autotuner.restore_value,
            do_bench=given_benchmark(autotuner),
            arithmetic=self._flops and (on_tensor_cores if self.may_use_tensor_cores else on_fp32_units),
        )

    @property
    def _multiplies(self) -> bool:
        return any(name.startswith("dot") or "mma" in name for name in self.code.triton_names)

    @property
    def may_use_tensor_cores(self) -> bool:
        return self._multiplies

    # From a call to a problem

    def key_values(self, arguments: Arguments) -> dict[str, Any]:
        """Return the values of the decorator's `key` for a call, as they are stored."""
        return {name: self.plain(value) for name, value in self._key_values(arguments).items()}

    def _key_values(self, arguments: Arguments) -> dict[str, Any]:
        return key_values(self.keyed_by, arguments.arguments)

    def plain(self, value: Any) -> Any:
        """Return the form that a value takes in stored keys and names."""
        return self._namer.plain(value)

    def pruned(self, arguments: Arguments) -> list[triton.Config]:
        if len(self.autotuner.configs) == 1:
            return list(self.autotuner.configs)
        if configs := pruned_configs(self.autotuner, arguments.grid, arguments.args, arguments.kwargs):
            return configs
        raise ArgumentError(f"prune_configs_by: it leaves {self.name} no config")

    def triton_cache_key(self, arguments: Arguments) -> Hashable:
        """Return Triton's cache key for this call. Unlike the tuner's key, it ignores layout and alignment."""
        key = triton_cache_key(self.autotuner, arguments.args, arguments.kwargs)
        buckets = self.key_values(arguments).values() if callable(self.keyed_by) else ()
        return *buckets, *map(self._in_triton_key, key)

    def _in_triton_key(self, value: Any) -> Hashable:
        """Replace what Triton would keep alive, or could not hash."""
        if isinstance(value, torch.Tensor):
            return tuple(value.shape)
        return value if isinstance(value, _KEPT_IN_KEY) else self.plain(value)

    @outside_modes()
    def reset(self, named: dict[str, Any]) -> None:
        """Reset the caller's tensors as Triton does after its benchmarks, since programs rely on that."""
        if self.checks.pre_hook:
            self.checks.pre_hook(named, reset_only=True)
        for name in self.checks.reset_to_zero:
            if named.get(name) is not None:
                named[name].zero_()

    def warn_of_unknown_names(self) -> None:
        autotuner = self.autotuner
        if takes_any_keyword(self.function):
            return
        for option, names in (
            ("key", autotuner.keys),
            ("reset_to_zero", autotuner.reset_to_zero),
            ("restore_value", autotuner.restore_value),
        ):
            if unknown := [name for name in names if name not in autotuner.arg_names]:
                self.warn(f"{option} names {', '.join(map(repr, unknown))}, but it has no such parameter")

    def candidates(self, configs: Sequence[triton.Config]) -> dict[str, Instance]:
        """Return these configs as candidates, by name. The family gets them too, even those that pruning has made."""
        refuse_too_many(configs)
        named = {instance.name: instance for instance in map(self._instance, configs)}
        if not self.families or not named.keys() <= self._instances.keys():
            listed = {instance.name: instance for instance in map(self._instance, self.autotuner.configs)}
            self._instances = self._instances | listed | named
            self.families = {LISTED: self._make_family()}
        return named

    def _instance(self, config: triton.Config) -> Instance:
        name, settings, values = self._namer.named(config)
        if (known := self._instances.get(name)) and known.user_config is config:
            return known
        return ListedInstance(family=LISTED, config=settings, _name=name, _values=values, _triton_config=config)

    def _make_family(self) -> ListedFamily:
        return ListedFamily.of(
            LISTED,
            self._instances.values(),
            rules=[Rule(name="pruned", check=_is_candidate)],
            default=lambda problem, device: next(iter(problem.candidates.values())).config,
            plan=lambda problem, config, device: problem.plan(listed_name(LISTED, config)),
        )

    def problem(self, arguments: Arguments, candidates: Mapping[str, Instance], variant: str = "") -> DecoratedProblem:
        """Describe a call. A candidate is planned when it is first needed, since a search plans few of a long list."""
        values = self._key_values(arguments)
        key = {name: self.plain(value) for name, value in values.items()}
        portable, plans = arguments.portable(arguments.arguments), dict[str, Plan]()

        def plan(name: str) -> Plan:
            if name not in plans:
                plans[name] = self.make_plan(portable, arguments, candidates[name])
            return plans[name]

        return DecoratedProblem(
            key_values=values,
            key=key,
            title=self._title(values, key),
            tensor_kinds=arguments.tensor_kinds(),
            tensors={name: TensorSpec.of(tensor) for name, tensor in arguments.tensors.items()},
            arguments=portable,
            candidates=candidates,
            plan=plan,
            traits=lambda instance, of_all_configs: self.call_traits(arguments, instance.user_config, of_all_configs),
            counted_flops=counted_flops(self._flops, arguments.arguments) if self._flops else 0,
            autocast=arguments.autocast,
            variant=variant,
        )

    def _title(self, values: Mapping[str, Any], key: Mapping[str, Any]) -> str:
        """Describe a key for people, given its values as they are and as they are stored."""
        return " ".join(f"{name}={_shown(values[name], plain)}" for name, plain in key.items())

    def call_traits(self, arguments: Arguments, config: triton.Config, of_all_configs: bool = False) -> Traits:
        """Describe what, beside its key, may make a config wrong on a call."""
        values = arguments.values(config)
        named = arguments.bound(arguments.named(config)) if self.heuristics else arguments.arguments
        given = {name: value for name, value in named.items() if name not in values}
        constants = {name: self.plain(value) for name, value in self.constants(given).items()}
        variables = leaves({name: value for name, value in given.items() if name not in constants})
        constants |= {f"autocast {kind}": str(dtype) for kind, dtype in arguments.autocast}
        return Traits.of(constants, variables, self.all_tiles() if of_all_configs else tiles_of(config.kwargs.values()))

    def all_tiles(self) -> list[int]:
        """Return the sizes that any of the configs may cut a length into."""
        configs = self.autotuner.configs
        if self._tiles[0] != (shape := (id(configs), len(configs))):
            self._tiles = shape, sorted({tile for config in configs for tile in tiles_of(config.kwargs.values())})
        return self._tiles[1]

    @cached_property
    def host_state(self) -> HostState:
        checks, hooks = self.checks, {config.pre_hook for config in self.autotuner.configs}
        return HostState(self.code, [checks.reference, checks.pre_hook, checks.post_hook, checks.do_bench, *hooks])

    def case(self, problem: DecoratedProblem, snapshot: Snapshot, **fields: Any) -> CallCase:
        checks = replace(self.checks, autocast=problem.autocast)
        return self._case(problem=problem, checks=checks, snapshot=snapshot, reads=self.host_state.reads, **fields)

    # From a saved call to a case

    def restored(self, call: str) -> tuple[Arguments, Snapshot]:
        """Restore a saved call. The pruning, the heuristics and the key see tensors that hold no memory."""
        return restored_call(call, self.function, self.arguments, self.plain, self.named)

    def stored_case(self, key: str, saved_call: str | None, values: Path | None = None) -> CallCase | None:
        return self.saved_case(saved_call, values, str(json.loads(key).get(VARIANT, ""))) if saved_call else None

    def saved_case(self, call: str, values: Path | None, variant: str = "") -> CallCase:
        """Make a case from a saved call and the file with its integer tensors. Raises `ArgumentError` for a bad one."""
        arguments, snapshot = self.restored(call)
        try:
            candidates = self._candidates_with_grids(arguments)
            problem = self.problem(arguments, candidates or self.candidates(self.pruned(arguments)), variant)
        except ArgumentError:
            raise
        except Exception as error:
            raise ArgumentError(f"call: the key or pruning of {self.name} raised {error_summary(error)}") from None
        specs = {name: view.spec for name, view in snapshot.views.items()}
        integers = [name for name, spec in specs.items() if spec.span and not spec.dtype.is_floating_point]
        if values:
            check_values(values, specs, integers)
        notes = json.loads(call)  # `tuner optimize` adds what it has seen in the program
        skip_reason = left_alone = one_line(str(notes["left_alone"])) if "left_alone" in notes else None
        if not candidates and not left_alone:
            skip_reason = "its grid was saved for none of the present configs, so record it again"
        elif integers and not values and not left_alone:
            skip_reason = f"it needs the values of {', '.join(integers)}, which only a recorded workload can give"
        return self.case(
            problem,
            replace(snapshot, arguments=problem.arguments, values=str(values) if values else None),
            saved_call=call,
            skip_reason=skip_reason,
            is_left_alone=bool(left_alone),
            incumbent=str(notes["incumbent"]) if "incumbent" in notes else None,
        )

    def _candidates_with_grids(self, arguments: Arguments) -> dict[str, Instance]:
        """Return the configs that pruning leaves of a saved call, and for which its grid is known."""
        configs, grid, known = self.autotuner.configs, arguments.grid, self._saved_candidates
        shape = (id(configs), len(configs), *((grid.reads, *grid.rows) if callable(grid) else ()))
        is_fixed = not self._prunes and not self.heuristics
        if is_fixed and shape in known:
            return known[shape]
        named = self.candidates(self.pruned(arguments))
        names = tuple(name for name, instance in named.items() if has_grid(arguments, instance.user_config))
        if len(names) < len(named):
            text = "some configs are left out, since a call was saved before they were added and its grid is not known"
            self.warn(f"{text} for them; record it again")
        if names not in known:
            known[names] = {name: named[name] if is_fixed else _frozen(named[name]) for name in names}
        if is_fixed:
            known[shape] = known[names]
        return known[names]

    @property
    def _prunes(self) -> bool:
        """Whether the configs may differ between calls. A library's subclass may prune in a way of its own."""
        autotuner = self.autotuner
        has_own_pruning = type(autotuner).prune_configs is not Autotuner.prune_configs
        return bool(autotuner.early_config_prune or autotuner.perf_model or has_own_pruning)

    # What the pipeline asks

    def key_fields(self, problem: Any) -> dict[str, Any]:
        fields = {"tensors": problem.tensor_kinds, **{PREFIX + name: value for name, value in problem.key.items()}}
        return fields | {VARIANT: problem.variant} if problem.variant else fields

    def traits(self, problem: Any, instance: Instance, *, of_all_configs: bool = False) -> Traits | None:
        return problem.traits(instance, of_all_configs)

    def split_key(self, key: str) -> tuple[Any, list[int]]:
        fields, constants, lengths = json.loads(key), constant_names(self.function), []
        for name, value in fields.items():
            if name.removeprefix(PREFIX) not in constants and (field_lengths := stored_lengths(value)):
                fields[name] = [None] * len(field_lengths)
                lengths += field_lengths
        return fields, lengths

    def call_id(self, problem: Any) -> str:
        """Hash what decides the amount of work, as far as that shows without reading a tensor."""
        numbers = {name: leaf for name, leaf in leaves(problem.arguments).items() if type(leaf) in (int, bool)}
        return digest(repr((numbers, {name: spec.shape for name, spec in problem.tensors.items()})))

    def listed(self, problem: Any) -> Mapping[str, Instance]:
        return problem.candidates

    def known_configs(self) -> Mapping[str, Instance]:
        if not self.families:
            self.candidates(self.autotuner.configs)
        return self._instances

    def stored_listed(self, saved_call: Callable[[], str | None]) -> Collection[str] | None:
        configs = self.autotuner.configs
        if not self._prunes:
            if (shape := (id(configs), len(configs))) not in self._saved_candidates:
                self._saved_candidates[shape] = self.candidates(configs)
            return self._saved_candidates[shape]
        try:
            return self.candidates(self.pruned(self.restored(call)[0])) if (call := saved_call()) else None
        except Exception:  # its parameters may have changed, or its pruning may read a tensor
            return None

    def existing(self, name: str) -> Instance | None:
        return self.known_configs().get(name)

    def usable(self, name: str, problem: Any, device: Device) -> Instance | None:
        return problem.candidates.get(name)

    def default(self, problem: Any, device: Device) -> Instance:
        return next(iter(problem.candidates.values()))

    def family_defaults(self, problem: Any, device: Device) -> Iterator[Instance]:
        yield self.default(problem, device)

    @property
    def definition(self) -> Hashable:
        return self.version

    def fingerprint(self, problem: Any, instance: Instance, device: Device) -> Fingerprint:
        """Fingerprint a config by its name and the target's code, which includes the heuristics.

        Grids and arguments are left out, since they differ between calls with one key.

        A config's name holds the digests of its hook, of the functions among its values and of the files that it names.
        """
        code, checks = self.version
        return Fingerprint(code=code, checks=checks, launches=digest(instance.name), device=device)

    @cached_property
    def version(self) -> tuple[str, str]:
        checks = self.checks
        clock = self.clock, checks.do_bench, benchmark_options(self.autotuner)
        parts = (
            checks.reference,
            checks.tolerance,
            checks.verify,
            checks.pre_hook,
            checks.post_hook,
            checks.reset_to_zero,
        )
        sources = self.host_state.sources_digest
        return digest(self.code.digest + sources) if sources else self.code.digest, code_digest(parts, clock)

    @property
    def python_digest(self) -> str | None:
        return self.code.digest if self.host_state.sources_digest else None


def _is_candidate(problem: DecoratedProblem, config: Config, device: Device) -> str | None:
    return None if listed_name(LISTED, config) in problem.candidates else "configs: it is not among this call's"


def _shown(value: Any, plain: Any) -> str:
    """Write a key's value for a label. A shape, and a text that is not ASCII, are clearer than their stored forms."""
    if isinstance(value, tuple) and stored_lengths(plain):
        return "x".join(map(str, value))
    return one_line(value[:60]) if isinstance(value, str) and not value.isascii() else str(plain)


def _frozen(instance: Any) -> Instance:
    """Copy a candidate's `triton.Config`, since pruning may change the original for the next call."""
    config = copy.copy(instance.user_config)
    config.kwargs = dict(config.kwargs)
    return replace(instance, _triton_config=config)
