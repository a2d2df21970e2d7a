"""Chooses one of a decorated target's configs for a call's live arguments."""

import math
import weakref
from dataclasses import replace

import triton

from tuner.core.device import Device
from tuner.core.listed import ListedInstance
from tuner.core.names import LISTED, listed_name
from tuner.dispatch import policy
from tuner.dispatch.call import tune_call
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection, configured_database, select
from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.history.history import History
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.call import DecoratedCall, SavedCall
from tuner.targets.decorated.problem import DecoratedProblem
from tuner.targets.decorated.target import DecoratedTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned


class ConfigChooser:
    """Prunes a call's configs, and hands it to the shared `select`, miss policy or `tune_call`."""

    def __init__(self, target: DecoratedTarget, options: Options) -> None:
        self.target, self.options = target, options
        self._timed: tuple[DecoratedProblem, Device] | None = None
        self._lock = ProcessLock()  # a call's pruning may add to the target's configs

    def pruned(self, arguments: Arguments) -> list[triton.Config]:
        with self._lock:
            configs = self.target.pruned(arguments)
        arguments.refuse_conflicts(configs)
        return configs

    def problem(self, arguments: Arguments) -> DecoratedProblem:
        with self._lock:
            return self.target.problem(arguments, self.target.candidates(self.pruned(arguments)))

    def select(self, arguments: Arguments) -> Selection:
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return only
            call = self._call(arguments, configs, self.options)
            return select(call.target, call.problem, call.device, configured_database())

    def choose(self, arguments: Arguments, saved: SavedCall | None = None) -> Choice:
        """Apply the miss policy to a live call, or to the `saved` call that has these arguments."""
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return Choice(only)
            choice = policy.choose(call := saved or self._call(arguments, configs, self.options))
            if choice.selection.stale and not choice.provisional:
                self.target.warn(f"a stale winner runs, until it is tuned again: {choice.selection.reason}", "stale")
            if choice.selection.source == "tuned":
                self._timed = call.problem, call.device
            return choice

    def tune(self, arguments: Arguments, trials: int | None, force: bool) -> Tuned:
        options = replace(self.options, trials=self.options.trials if trials is None else trials, force=force)
        with self._lock:
            call = self._call(arguments, self.pruned(arguments), options)
            if not call.can_be_tuned():
                raise ArgumentError("grid: expected one that launches at least one program")
            tuned = tune_call(call, options)
            self._timed = call.problem, call.device
            return tuned

    def timings(self) -> dict[triton.Config, list[float]] | None:
        """Return the times of the last key that had a winner of its own, in Triton's form."""
        if self._timed is None:
            return None
        history = History(self.target, *self._timed, configured_database())
        best, candidates = history.best, self._timed[0].candidates
        times = {best.name: best.time_us} if best else {}
        trials, least = (history.trials_on(best.row.call_id), best.time_us) if best else (history.trials, 0)
        # The final has ruled on the winner, whatever a short sample of another config said.
        times |= {
            trial.instance: max(trial.time_us or math.inf, least) for trial in trials if trial.instance not in times
        }
        return {candidates[name].user_config: [time / 1000] * 3 for name, time in times.items()}

    def _call(self, arguments: Arguments, configs: list[triton.Config], options: Options) -> DecoratedCall:
        """Describe a call. Its problem outlives it and must not keep its tensors alive, so that gets a weak proxy."""
        problem = self.target.problem(weakref.proxy(arguments), self.target.candidates(configs))
        return DecoratedCall(self.target, arguments, problem, options)

    def _only_choice(self, arguments: Arguments, configs: list[triton.Config]) -> Selection | None:
        """Select the first config where there is nothing to tune. That reads no code and no database."""
        if self.target.place()[0].backend == "cpu":
            reason = "there is no GPU, and TRITON_INTERPRET is not set"
        elif arguments.is_on_host:
            reason = "its tensors are on the CPU"
        elif len(configs) == 1 and not self.target.has_reference:
            reason = "it is the only config"
        else:
            return None
        values = configs[0].all_kwargs()
        name = listed_name(LISTED, values)
        instance = ListedInstance(family=LISTED, config=values, _name=name, _values=values, _triton_config=configs[0])
        return Selection(instance=instance, source="default", stale=False, reason=reason)
