"""Lists the candidates that may run a problem, best first. It reads the database, and never times or writes."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.forks import cached_property
from tuner.history.exact import ExactConfigs
from tuner.history.history import History
from tuner.history.ranking import Ranking
from tuner.history.reuse import reusable
from tuner.history.shipped import shipped_history
from tuner.history.similarity import FAR
from tuner.history.winner import Result
from tuner.storage.database import Database
from tuner.storage.table_entry import title
from tuner.text import one_line

_opened = functools.lru_cache(maxsize=8)(Database)
_default_opened = functools.cache(functools.partial(Database, is_default=True))


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The instance chosen for a call, with its source and the reason. `.select()` returns it."""

    instance: Instance
    source: str  # "tuned", "shipped", "reused", "predicted", "default" or "pinned"
    stale: bool  # tuned under another toolchain, or with other checks
    reason: str
    # For a reused winner, the fields of the `ProblemKey` that it won for.
    _origin: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def config(self) -> Any:
        """The config that would run. For decorated code it is the user's own `triton.Config`."""
        return self.instance.user_config


MEASURED = ("tuned", "shipped")  # the sources that count as a hit
TUNING = ("tune", "reuse", "background")  # the policies that tune


def configured_database() -> Database:
    """Return the database that the settings name. It is cached, so that an exported table is read only once."""
    return (_opened if settings.named_database() else _default_opened)(settings.database())


def select(target: Target, problem: Problem, device: Device, database: Database | None = None) -> Selection:
    """Return the selection for a problem, without tuning or compiling. The database is by default the configured one.

    The order is: the stored winner, the shipped one, another key's or a prediction if the policy allows, the default.
    """
    if device.backend == "cpu":
        return _default(target.default(problem, device), "CPU tensors run on torch unless TRITON_INTERPRET=1")
    if settings.is_disabled():
        return next(when_disabled(target, problem, device))
    first = next(Lookup(target, problem, device, database or configured_database()).selections(), None)
    return first or _default(target.default(problem, device), "every config that could run has failed")


def when_disabled(target: Target, problem: Problem, device: Device) -> Iterator[Selection]:
    return (_default(instance, "TUNER_DISABLE is set") for instance in target.in_default_order(problem, device))


def pinned(instance: Instance) -> Selection:
    return Selection(instance=instance, source="pinned", stale=False, reason="the call is inside `with pin(...)`")


class Lookup:
    """Finds one problem's candidates lazily, so a hit in the database opens no shipped table and ranks nothing."""

    def __init__(
        self, target: Target, problem: Problem, device: Device, database: Database, *, any_call: bool = False
    ) -> None:
        """With `any_call`, the selection will also run calls with other lengths, as it does in a compiled graph."""
        self._target, self._problem, self._device, self._any_call = target, problem, device, any_call
        self.policy = settings.on_miss(target.miss_policy)
        self.history = history = History(target, problem, device, database)
        self.exact = ExactConfigs(history) if settings.is_exact() else None
        if database.read_only and not history.validity.listed:  # a list of configs may leave any winner out
            for key, winner in history.stored_winners:  # an import would have refused an invalid one
                if not history.usable(winner.instance) and history.validity.change(winner) != "source":
                    invalid = f"the stored winner is no longer a valid instance: {one_line(winner.instance)}"
                    warnings.warn(f"table {database.name}, {title(key)}: {invalid}", stacklevel=2)

    @cached_property
    def _shipped(self) -> History | None:
        return shipped_history(self.history)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self._histories)

    @property
    def _histories(self) -> list[History]:
        return [self.history, *filter(None, [self._shipped])]

    @property
    def needs_tuning(self) -> bool:
        """Whether to tune. The user's own winner must be up to date. Outside exact mode, another one will do."""
        if self.history.best:
            return not self.history.is_final
        return bool(self.exact) or (next(self.measured(), None) is None and not self._reused)

    def selections(self, *, only_measured: bool = False) -> Iterator[Selection]:
        """Yield the candidates that may run, in order. None has given a wrong result or crashed on this problem."""
        seen: set[Instance] = set()
        found: Iterator[Selection] = itertools.chain(self.measured(), () if only_measured else self._unmeasured())
        if self.exact and not (only_measured and next(self.measured(), None) is None):
            found = self._with_exact_bits(self.exact)
        for selection in found:
            if selection.instance not in seen:
                seen.add(selection.instance)
                yield selection

    def _with_exact_bits(self, configs: ExactConfigs) -> Iterator[Selection]:
        if not self._any_call and (chosen := configs.chosen) and chosen != configs.first:
            reason = "exact mode is on, and it is the fastest config with the bits of the first valid one"
            yield Selection(instance=chosen, source="tuned", stale=False, reason=reason)
        for instance in configs.valid():
            source = "tuned" if self.history.best and instance.name in configs.timed else "default"
            reason = "exact mode is on, and no faster config is known to give the bits of this first valid one"
            yield Selection(instance=instance, source=source, stale=False, reason=reason)

    def measured(self) -> Iterator[Selection]:
        """Yield the results of finals on this problem: the user's own, and then the shipped ones."""
        for result in self.history.results():
            yield _measured(self.history.instance(result), result, "tuned", "")
        for result in self._shipped.results() if self._shipped else ():
            if result.name not in self.history.faulty:
                yield _measured(self.history.instance(result), result, "shipped", f" on {result.stored.key.device}")

    @cached_property
    def _reused(self) -> Selection | None:
        for result in reusable(self._histories) if self.policy == "reuse" else ():
            instance = self._target.unmeasured(self._problem, self.history.instance(result), self._device)
            if instance.name not in self.history.failed and not self.ranking.is_suspect(instance):
                label = result.stored.key.label
                reason = f"{self.miss}, and it won for {label}, whose lengths are within a factor of two"
                return Selection(
                    instance=instance, source="reused", stale=False, reason=reason, _origin=vars(result.stored.key)
                )
        return None

    def _unmeasured(self) -> Iterator[Selection]:
        """Yield the reused, predicted and default candidates.

        A prediction or default that has failed here, or has been faulty on another problem, comes last.
        """
        failed, faulty, postponed = self.history.failed, self.history.faulty, []
        if self._reused:
            yield self._reused
        for guess in self._guesses():
            selection = replace(guess, instance=self._target.unmeasured(self._problem, guess.instance, self._device))
            if selection.instance.name in failed or self.ranking.is_suspect(selection.instance):
                postponed.append(selection)
            else:
                yield selection
        yield from (selection for selection in postponed if selection.instance.name not in faulty)

    def _guesses(self) -> Iterator[Selection]:
        target, history, reason = self._target, self.history, self.miss
        if self.policy in ("predict", *TUNING):
            for _, name in sorted((trial.time_us, trial.instance) for trial in history.last_searched if trial.time_us):
                yield _predicted(
                    cast(Instance, history.usable(name)), f"{reason}, and it is the fastest of a search with no final"
                )
            if neighbours := self.ranking.neighbours:
                origin, nearest = self.origin, neighbours[0]
                evidence = f"the trials of {origin} problems, of which the nearest is {nearest.tuned.label}"
                for ranked in self.ranking:
                    yield _predicted(ranked.instance, f"{reason}, and it ranks first by {evidence}")
                lack = "is too far" if nearest.distance > FAR else "suggests nothing that is valid here"
                reason = f"{reason}, and the nearest {origin} problem, {nearest.tuned.label}, {lack}"
        for instance in target.in_default_order(self._problem, self._device):
            yield _default(instance, reason)

    @property
    def origin(self) -> str:
        """Where the nearest tuned problem comes from: "tuned" for the user's database, or "shipped"."""
        return "tuned" if self.ranking.neighbours[0].history is self.history else "shipped"

    @cached_property
    def miss(self) -> str:
        """The reason why the database has no winner that may run."""
        history = self.history
        if not history.stored_winners:
            return f"{history.database.name} has no winner for this problem on {self._device.name}"
        _, winner = history.stored_winners[0]
        if not history.usable(winner.instance):
            return f"the stored winner is no longer a valid instance: {one_line(winner.instance)}"
        if history.validity.change(winner) == "source":
            return "the stored winner is stale, since the source of its kernel has changed"
        return f"the stored winner has failed since: {one_line(winner.instance)}"


def _measured(instance: Instance, result: Result, source: str, where: str) -> Selection:
    how = "it won with" if result.won else "it is the fastest finalist that is left, with"
    checks = ", before its reference, tolerance or clock changed" if result.stale == "checks" else ""
    reason = f"{how} {result.time_us:.1f} us{where} under {result.stored.key.toolchain}{checks}"
    return Selection(instance=instance, source=source, stale=bool(result.stale), reason=reason)


def _predicted(instance: Instance, reason: str) -> Selection:
    return Selection(instance=instance, source="predicted", stale=False, reason=reason)


def _default(instance: Instance, reason: str) -> Selection:
    return Selection(instance=instance, source="default", stale=False, reason=reason)
