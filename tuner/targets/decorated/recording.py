"""Records a decorated target's calls: one saved call and a count for each key and specialisation."""

import json
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import triton

from tuner.core.code import digest
from tuner.dispatch.cache import remember
from tuner.dispatch.recording import recorder
from tuner.dispatch.records import Record
from tuner.runtime.devices import is_capturing
from tuner.runtime.torch_api import outside_modes
from tuner.runtime.triton_api.kernels import constant_names, parameters_of
from tuner.targets.decorated.addresses import foreign_memory
from tuner.targets.decorated.argument_json import CannotSave, encode
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.choosing import ConfigChooser
from tuner.targets.decorated.kinds import argument_kind
from tuner.targets.decorated.saved_calls import Watched, saved_call
from tuner.targets.decorated.saved_values import add_ranges, float_samples, integer_tensors, save_values


class LaunchRecorder:
    """Records the calls that share one entry of the launch cache. `arguments` are those of the first call."""

    def __init__(self, chooser: ConfigChooser, path: Path, arguments: Arguments) -> None:
        self._chooser, self._target, self._path = chooser, chooser.target, path
        self._counters: dict[Hashable, Callable[[], None]] = {}  # by what else may change the binaries
        self._probes = self._distinct_to_heuristics(arguments) if self._target.heuristics else []
        self._describe = self._heuristics if self._probes else self._target.specialisation

    def count(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        results = self._describe(self._target.arguments(grid, args, kwargs)) if self._describe else ()
        if count := self._counters.get(results) or self._save(self._target.arguments(grid, args, kwargs), results):
            count()

    def _distinct_to_heuristics(self, arguments: Arguments) -> list[triton.Config]:
        """Return one config for each set of values that the heuristics read.

        Heuristics may change the binary of a config that wins later, so they are followed for all configs.
        """
        read: set[str] = set()
        configs = []
        for config in self._chooser.pruned(arguments):
            try:
                arguments.named(config, partial(Watched, read))
            except Exception:
                continue
            configs.append(config)
        names = sorted(read)
        return list({repr([config.all_kwargs().get(name) for name in names]): config for config in configs}.values())

    def _heuristics(self, arguments: Arguments) -> tuple[Any, ...]:
        target = self._target
        constants = constant_names(target.function)
        return tuple(
            target.plain(named[name] if name in constants else argument_kind(named[name]))
            for named in map(arguments.named, self._probes)
            for name, _ in target.heuristics
        )

    @outside_modes()
    def _save(self, arguments: Arguments, results: tuple[Any, ...]) -> Callable[[], None] | None:
        """Record a call and return its counter, which is cached unless a later call may be a better example."""
        target = self._target
        problem = self._chooser.problem(arguments)
        pruned = (instance.user_config for instance in problem.candidates.values())
        try:
            call = saved_call(arguments, [*pruned, *target.autotuner.configs], target.plain)
        except CannotSave as error:
            target.warn(f"a call is not recorded, because of its argument {error}", "not recorded")
            return remember(self._counters, results, lambda: None)
        grids = [grid for _, grid in call["grid"]["rows"]] if callable(arguments.grid) else [call["grid"]]
        if not any(map(math.prod, grids)):
            return None
        record = Record(target.name, target.key(problem), self._variant(arguments, call, results))
        known, integers = recorder.known(self._path, record.identity), integer_tensors(arguments.tensors)
        if known and (not integers or (known.values and (self._path.parent / known.values).exists())):
            return remember(self._counters, results, recorder.counter(self._path, known))
        values, capturing = None, is_capturing(target.place()[1])
        try:
            if not capturing:
                if cause := foreign_memory(arguments.arguments):
                    target.warn(f"a call is not recorded, because {cause}", "not recorded")
                    return remember(self._counters, results, lambda: None)
                add_ranges(call, float_samples(arguments.tensors))
                values = save_values(integers, self._path) if integers else None
            elif integers:
                raise CannotSave("they cannot be read while a CUDA graph is captured")
        except CannotSave as error:
            text = (
                f"a call is recorded without the values of {', '.join(integers)}, so it can be warmed up but not tuned"
            )
            target.warn(f"{text}: {error}", "no values")
        count = recorder.counter(self._path, record._replace(call=json.dumps(call), values=values))
        return count if capturing and integers else remember(self._counters, results, count)

    def _variant(self, arguments: Arguments, call: dict[str, Any], results: tuple[Any, ...]) -> str:
        """Hash what Triton specialises on beyond the key, and the configs for which the grid is known."""
        function = self._target.function
        variables = parameters_of(function).keys() - constant_names(function)
        given = {name: encode(value) for name, value in sorted(arguments.portable(arguments.given).items())}
        kinds = {name: _specialised(value) if name in variables else value for name, value in given.items()}
        rows = sorted(repr(values) for values, _ in call["grid"]["rows"]) if callable(arguments.grid) else []
        return digest(json.dumps([kinds, results, rows]))


def _specialised(value: Any) -> Any:
    """Reduce a JSON-encoded run-time argument to what Triton specialises on."""
    if type(value) in (int, float, bool):
        return repr(argument_kind(value))
    if type(value) is dict:
        return {
            name: field if name in ("block_shape", "constexpr") else _specialised(field)
            for name, field in value.items()
        }
    return list(map(_specialised, value)) if type(value) is list else value
