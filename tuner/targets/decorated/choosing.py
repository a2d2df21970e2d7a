"""From a call's live arguments to one of its configs."""

import math
import weakref
from dataclasses import dataclass, replace

import triton

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.dispatch import policy
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection, configured_database, select
from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.history.history import History
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.call import DecoratedCall, SavedCall
from tuner.targets.decorated.problem import DecoratedProblem
from tuner.targets.decorated.target import FAMILY, DecoratedTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned


@dataclass(frozen=True, kw_only=True)
class ConfigSelection(Selection):
    """What a decorated target's `.select()` returns."""

    config: triton.Config


@dataclass(frozen=True, kw_only=True, repr=False)
class TunedConfig(Tuned):
    """What a decorated target's `.tune()` returns."""

    config: triton.Config


class ConfigChooser:
    """The shared `select`, miss policy and `tune`, with their instances turned back into the user's configs."""

    def __init__(self, target: DecoratedTarget, options: Options) -> None:
        self.target, self.options = target, options
        self._timed: tuple[DecoratedProblem, Device] | None = None
        self._lock = ProcessLock()  # a call's pruning may add to the target's configs

    def pruned(self, arguments: Arguments) -> list[triton.Config]:
        with self._lock:
            configs = self.target.pruned(arguments)
        arguments.refuse_conflicts(configs)
        return configs

    def problem(self, arguments: Arguments) -> tuple[DecoratedProblem, list[triton.Config]]:
        """And its candidates."""
        with self._lock:
            configs = self.pruned(arguments)
            return self.target.problem(arguments, self.target.candidates(configs)), configs

    def select(self, arguments: Arguments) -> ConfigSelection:
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return only
            call = self._call(arguments, configs, self.options)
            return self._with_config(select(call.target, call.problem, call.device, configured_database()))

    def choose(self, arguments: Arguments) -> Choice:
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return Choice(only)
            return self._choose(self._call(arguments, configs, self.options))

    def choose_saved(self, call: SavedCall) -> Choice:
        with self._lock:
            only = self._only_choice(call.arguments, self.pruned(call.arguments))
            return Choice(only) if only else self._choose(call)

    def tune(self, arguments: Arguments, trials: int | None, force: bool) -> TunedConfig:
        options = replace(self.options, trials=self.options.trials if trials is None else trials, force=force)
        with self._lock:
            call = self._call(arguments, self.pruned(arguments), options)
            if not call.can_be_tuned():
                raise ArgumentError("grid: expected one that launches at least one program")
            tuned = policy.tune(call, options)
            self._timed = call.problem, call.device
            return TunedConfig(**vars(tuned), config=self.target.configs[tuned.instance.name])

    def timings(self) -> dict[triton.Config, list[float]] | None:
        """Those of the last key that had a winner of its own, in Triton's form."""
        if self._timed is None:
            return None
        history = History(self.target, *self._timed, configured_database())
        best = history.best
        least = best.time_us if best else 0
        times = {best.instance.name: least} if best else {}
        # The final has ruled on the winner, whatever a short sample of another config said.
        times |= {
            each.instance: max(each.time_us or math.inf, least) for each in history.trials if each.instance not in times
        }
        return {self.target.configs[name]: [time / 1000] * 3 for name, time in times.items()}

    def _call(self, arguments: Arguments, configs: list[triton.Config], options: Options) -> DecoratedCall:
        """The problem outlives the call, and must not keep its tensors alive."""
        problem = self.target.problem(weakref.proxy(arguments), self.target.candidates(configs))
        return DecoratedCall(self.target, arguments, problem, options)

    def _choose(self, call: DecoratedCall) -> Choice:
        choice = policy.choose(call)
        if choice.selection.stale and not choice.provisional:
            self.target.warn(f"a stale winner runs, until it is tuned again: {choice.selection.reason}", "stale")
        if choice.selection.source == "tuned":
            self._timed = call.problem, call.device
        return choice._replace(selection=self._with_config(choice.selection))

    def _only_choice(self, arguments: Arguments, configs: list[triton.Config]) -> ConfigSelection | None:
        if self.target.place()[0].backend == "cpu":
            reason = "there is no GPU, and TRITON_INTERPRET is not set"
        elif arguments.is_on_host:
            reason = "its tensors are on the CPU"
        elif len(configs) == 1 and not self.target.has_reference:
            reason = "it is the only config"
        else:
            return None
        instance = Instance(family=FAMILY, config=configs[0].all_kwargs())
        return ConfigSelection(instance=instance, config=configs[0], source="default", stale=False, reason=reason)

    def _with_config(self, selection: Selection) -> ConfigSelection:
        return ConfigSelection(**vars(selection), config=self.target.configs[selection.instance.name])


def config_of(choice: Choice) -> triton.Config:
    assert isinstance(choice.selection, ConfigSelection)
    return choice.selection.config
