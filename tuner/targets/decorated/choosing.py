"""Chooses one of a decorated target's configs for a call's live arguments."""

import functools
import math
import weakref
from dataclasses import replace

import triton

from tuner import settings
from tuner.core.listed import ListedInstance
from tuner.core.names import LISTED, listed_name
from tuner.core.traits import Traits
from tuner.dispatch import policy
from tuner.dispatch.call import tune_call
from tuner.dispatch.checking import WinnerChecks
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection, configured_database, select
from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.history.history import History
from tuner.runtime.devices import is_capturing
from tuner.runtime.torch_api import outside_modes
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.call import DecoratedCall, SavedCall
from tuner.targets.decorated.problem import DecoratedProblem
from tuner.targets.decorated.target import DecoratedTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.workers.jobs import in_timing_thread


class ConfigChooser:
    """Prunes a call's configs, and hands it to the shared `select`, miss policy or `tune_call`."""

    def __init__(self, target: DecoratedTarget, options: Options) -> None:
        self.target, self.options = target, options
        self.pinned: Selection | None = None  # what runs in the place of any choice
        self._timed: History | None = None
        self._lock = ProcessLock()  # a call's pruning may add to the target's configs

    def pruned(self, arguments: Arguments) -> list[triton.Config]:
        with self._lock:
            configs = self.target.pruned(arguments)
        arguments.refuse_conflicts(configs)
        return configs

    def problem(self, arguments: Arguments, variant: str = "") -> DecoratedProblem:
        with self._lock:
            return self.target.problem(arguments, self.target.candidates(self.pruned(arguments)), variant)

    def select(self, arguments: Arguments) -> Selection:
        return self._stored_selection(arguments)[0]

    def first_valid(self, arguments: Arguments) -> Selection:
        """Return the first config that loads and is not known to be wrong. Nothing is tuned."""
        with self._lock:
            only = self._only_choice(arguments, configs := self.pruned(arguments))
            return only or policy.first_valid(self._call(arguments, configs, self.options, self.variant(arguments)))

    def variant(self, arguments: Arguments) -> str:
        """Return the variant of its key that the stored checks assign a call to. For most calls it is empty."""
        return self._stored_selection(arguments)[1]

    def _stored_selection(self, arguments: Arguments) -> tuple[Selection, str]:
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return only, ""
            variant = ""
            while True:
                call = self._call(arguments, configs, self.options, variant)
                selection = select(call.target, call.problem, call.device)
                checks = WinnerChecks.of(call, selection)
                if not (other := checks and checks.variant(self.target.call_traits(arguments, selection.config))):
                    return selection, variant
                variant = other

    def choose(self, arguments: Arguments, saved: SavedCall | None = None, variant: str = "") -> Choice:
        """Apply the miss policy to a live call, or to the `saved` call that has these arguments."""
        with self._lock:
            if only := self._only_choice(arguments, configs := self.pruned(arguments)):
                return Choice(only)
            choice = policy.choose(call := saved or self._call(arguments, configs, self.options, variant))
            if choice.selection.stale and not choice.provisional:
                self.target.warn(f"a stale winner runs, until it is tuned again: {choice.selection.reason}", "stale")
            if choice.selection.source == "tuned":
                self._timed = call.history
            if choice.watch:  # its tuning goes on in the background, and until then it runs as under `predict`
                return choice
            with outside_modes():
                return choice._replace(checks=WinnerChecks.of(call, choice.selection), seconds=call.seconds)

    @outside_modes()
    def review(self, choice: Choice, traits: Traits, arguments: Arguments, variant: str) -> Choice | None:
        """Check a chosen winner on a call if it needs that. Return None if the call must be assigned again."""
        checks = choice.checks
        assert checks is not None
        if checks.is_replaced:
            return None
        is_unchecked = checks.is_unchecked(traits)
        if not is_unchecked and not (doubts := checks.doubts(traits)):
            return choice
        if is_capturing(self.target.place()[1]) or in_timing_thread():
            return choice._replace(provisional=True)
        if is_unchecked or (doubts and checks.has_new_values(doubts, arguments.tensors, arguments.arguments)):
            with self._lock:
                configs, winner = self.pruned(arguments), choice.selection
                if winner.instance.name not in self.target.candidates(configs):  # as in Triton, a key is pruned once
                    configs = [*configs, winner.config]
                call_of = functools.partial(self._call, arguments, configs, self.options)
                if not (call := call_of(variant)).can_be_tuned():
                    return choice._replace(provisional=True)
                if not checks.check(call, traits, call_of):
                    return None
        return choice._replace(watch=checks.watch if checks.doubts(traits) else None)

    def tune(self, arguments: Arguments, trials: int | None, force: bool) -> Tuned:
        if self.pinned:
            raise ArgumentError(f"{self.target.name} cannot be tuned while a config is pinned")
        options = replace(self.options, trials=self.options.trials if trials is None else trials, force=force)
        with self._lock:
            call = self._call(arguments, self.pruned(arguments), options, self.variant(arguments))
            if not call.can_be_tuned():
                raise ArgumentError("grid: expected one that launches at least one program")
            tuned = tune_call(call, options)
            self._timed = History(self.target, call.problem, call.device, configured_database())
            return tuned

    def timings(self) -> dict[triton.Config, list[float]] | None:
        """Return the times of the last key that had a winner of its own, in Triton's form."""
        if (history := self._timed) is None:
            return None
        best, candidates = history.best, self.target.listed(history.problem)
        times = {best.name: best.time_us} if best else {}
        trials, least = (history.trials_on(best.row.call_id), best.time_us) if best else (history.trials, 0)
        # The final has ruled on the winner, whatever a short sample of another config said.
        times |= {
            trial.instance: max(trial.time_us or math.inf, least) for trial in trials if trial.instance not in times
        }
        return {candidates[name].user_config: [time / 1000] * 3 for name, time in times.items()}

    def _call(
        self, arguments: Arguments, configs: list[triton.Config], options: Options, variant: str
    ) -> DecoratedCall:
        """Describe a call. Its problem outlives it and must not keep its tensors alive, so that gets a weak proxy."""
        problem = self.target.problem(weakref.proxy(arguments), self.target.candidates(configs), variant)
        return DecoratedCall(self.target, arguments, problem, options)

    def _only_choice(self, arguments: Arguments, configs: list[triton.Config]) -> Selection | None:
        """Select the first config where there is nothing to tune. That reads no database."""
        if self.target.place()[0].backend == "cpu":
            reason = "there is no GPU, and TRITON_INTERPRET is not set"
        elif arguments.is_on_host:
            reason = "its tensors are on the CPU"
        elif len(configs) == 1 and not self.target.has_reference:
            reason = "it is the only config"
        elif settings.is_exact() and (self.target.talks_to_other_ranks or not self.target.checks.verify):
            reason = "exact mode is on, and the results of its configs cannot be compared"
        else:
            return None
        return fixed_selection(configs[0], reason)


def fixed_selection(config: triton.Config, reason: str) -> Selection:
    """Select a config that is not for the tuner to choose."""
    values = config.all_kwargs()
    name = listed_name(LISTED, values)
    instance = ListedInstance(family=LISTED, config=values, _name=name, _values=values, _triton_config=config)
    return Selection(instance=instance, source="default", stale=False, reason=reason)
