"""Ranks candidates for a problem that was never tuned, by how they did on the nearest tuned problems."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tuner.core.family import Instance
from tuner.forks import cached_property
from tuner.history.evidence import Outcome
from tuner.history.history import History
from tuner.history.neighbours import faults, neighbours
from tuner.history.plans import binary_of, grid_of
from tuner.history.similarity import FAR, describe_problem

_NEIGHBOURS = 8
_UNTRIED = 1.2  # the slowdown that is assumed for a binary on a problem whose search did not try it
_MARGIN = 0.03  # how much faster than the default another binary must seem, since using it costs a compile
_MOST_RANKED = 16


@dataclass(frozen=True)
class Ranked:
    instance: Instance
    slowdown: float  # the expected time, over that of the best instance
    is_default: bool


class Ranking:
    """An iterable of valid instances, the most promising first. It is empty if no tuned problem is near.

    `histories` has the problem's history in each database that may hold similar problems, the user's first.
    """

    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = histories
        self._target, self._problem, self._device = histories[0].target, histories[0].problem, histories[0].device
        self.default = self._target.default(self._problem, self._device)
        features = describe_problem(self._target, self._problem, self.default.family)
        self.neighbours = neighbours(histories, features, _NEIGHBOURS, any_device=False)
        self._near = [neighbour for neighbour in self.neighbours if neighbour.distance <= FAR]
        # A parameter counts as run-time if any neighbour found it so, since one with a single valid value cannot tell.
        self._run_time: dict[str, dict[str, float]] = defaultdict(dict)
        for neighbour in reversed(self._near):
            for family, powers in neighbour.evidence.run_time.items():
                self._run_time[family] |= powers

    def is_suspect(self, instance: Instance) -> bool:
        """Return whether an instance's binary was wrong or crashed on any problem, with the same code and checks."""
        return any(
            not self._target.change(fingerprint, self._problem, instance, self._device.name, any_launches=True)
            for fingerprint in self._faults.get(binary_of(instance.name, self._run_time), ())
        )

    @cached_property
    def _faults(self) -> dict[Hashable, list[str]]:
        found = defaultdict(list)
        for name, fingerprint in (fault for history in self._histories for fault in faults(history)):
            if instance := self._target.existing(name):
                found[binary_of(instance.name, self._run_time)].append(fingerprint)
        return found

    def __iter__(self) -> Iterator[Ranked]:
        seen = set()
        for loss, outcome in self._losses():
            instance = self._adapted(outcome) if outcome else self.default
            if instance and instance not in seen and not self.is_suspect(instance):
                seen.add(instance)
                yield Ranked(instance, math.exp(loss), outcome is None)

    def _losses(self) -> list[tuple[float, Outcome | None]]:
        """Return each binary's mean log slowdown with its best outcome on the nearest problem, the lowest first.

        The default has None as its outcome.
        """
        if not self._near:
            return []
        total = sum(math.exp(-neighbour.distance) for neighbour in self._near)
        untried, free = math.log(_UNTRIED), tuple((family, tuple(powers)) for family, powers in self._run_time.items())
        losses: dict[Hashable, float] = defaultdict(lambda: untried)
        outcomes: dict[Hashable, Outcome] = {}
        default = 0.0
        for neighbour in self._near:
            weight, evidence = math.exp(-neighbour.distance) / total, neighbour.evidence
            default_slowdown = next(
                (outcome.slowdown for outcome in evidence.outcomes if outcome.instance == evidence.default), _UNTRIED
            )
            default += weight * math.log(default_slowdown)
            for binary, outcome in _best_of_each_binary(tuple(evidence.outcomes), free).items():
                losses[binary] += weight * (math.log(outcome.slowdown) - untried)
                outcomes.setdefault(binary, outcome)
        best = sorted(losses, key=losses.__getitem__)[:_MOST_RANKED]
        ranked: list[tuple[float, Outcome | None]] = [
            (default, None),
            *((losses[binary], outcomes[binary]) for binary in best),
        ]
        return sorted(ranked, key=lambda pair: pair[0] + _MARGIN * bool(pair[1]))

    def _adapted(self, outcome: Outcome) -> Instance | None:
        """Adapt a neighbour's outcome to this problem, or return None if the result is not valid.

        The instance keeps its binary, and gets run-time values that launch about as many programs here.
        """
        target = self._target
        if listed := target.listed(self._problem):
            return listed.get(outcome.instance)
        if (original := target.existing(outcome.instance)) is None:
            return None
        family = target.families[original.family]
        powers = {name: power for name, power in self._run_time[family.name].items() if name in family.parameters}
        with suppress(Exception):  # a family that does not apply here may have no default
            default_config = family.default(self._problem, self._device) if powers else {}
            instance = replace(original, config={**original.config, **{name: default_config[name] for name in powers}})
            if self._suits(instance):
                for name, power in powers.items():
                    values = self._values(instance, name, power, outcome.programs) or [original.config[name]]
                    variants = (replace(instance, config={**instance.config, name: value}) for value in values)
                    instance = next(filter(self._suits, variants), instance)
                return instance
        return None

    def _values(self, instance: Instance, name: str, power: float, programs: int) -> list[Any]:
        """Return a parameter's values, the nearest to launching `programs` first, or [] if the grid ignores it."""
        current, values = instance.config[name], self._target.families[instance.family].parameters[name]
        if not power or not current > 0:
            return []
        launched = grid_of(self._problem, self._target.plan(self._problem, instance, self._device)).programs
        positive = (value for value in values if value > 0)
        return sorted(
            positive, key=lambda value: abs(math.log(launched / programs) + power * math.log(value / current))
        )

    def _suits(self, instance: Instance) -> bool:
        """Return whether an instance meets the rules and the preferences, which match a vector width to a length."""
        problem, device = self._problem, self._device
        if self._target.refusal(problem, instance, device):
            return False
        return not any(
            preference.check(problem, instance.config, device)
            for preference in self._target.families[instance.family].preferences
        )


@functools.lru_cache(maxsize=256)
def _best_of_each_binary(
    outcomes: tuple[Outcome, ...], run_time: tuple[tuple[str, tuple[str, ...]], ...]
) -> dict[Hashable, Outcome]:
    best: dict[Hashable, Outcome] = {}
    for outcome in outcomes:
        best.setdefault(binary_of(outcome.instance, dict(run_time)), outcome)
    return best
