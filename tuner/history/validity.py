"""Decides which stored rows still hold for the code and the candidates as they are now."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.forks import cached_property
from tuner.storage.records import FAULTS, KILLED, SearchedList, StoredProblem, Trial, Winner, list_digest


class Validity(ABC):
    """Judges stored rows against the present code. A call knows all of that code, and a command what it imported."""

    toolchain: str
    listed: Collection[str] | None  # the names of a call's configs; empty for an operation, and None if not known
    remembers_wrong: bool  # see `Target.remembers_wrong`

    @abstractmethod
    def valid_name(self, row: Trial | Winner) -> str | None:
        """Return today's name of a row's candidate, or None if that is not a valid candidate now."""

    @abstractmethod
    def change(self, row: Trial | Winner) -> str | None:
        """Return what has changed since a row was stored: "source", "checks" or None."""

    @abstractmethod
    def list_change(self, searched: SearchedList) -> str | None:
        """Return what has changed since a list was searched: "source", "checks" or None."""

    @cached_property
    def list_digest(self) -> str:
        return list_digest(self.listed or ())

    def holding(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Yield the trials of valid candidates for which nothing has changed, under today's names."""
        for trial in trials:
            if (name := self.valid_name(trial)) and not self.change(trial):
                yield trial if name == trial.instance else replace(trial, instance=name)

    def wrong(self, stored: StoredProblem) -> dict[str, Trial]:
        """Return the candidates that gave a wrong result, and so are not tried again."""
        current = (trial for trial in stored.trials if trial.status == "wrong")
        return self._by_name([*(stored.wrong_before if self.remembers_wrong else ()), *current])

    def faulty(self, stored: StoredProblem) -> dict[str, Trial]:
        """Return the candidates whose failure was their own fault. A timeout or a lack of memory may not recur."""
        return self._by_name(trial for trial in stored.trials if trial.status in FAULTS) | self.wrong(stored)

    def failed(self, stored: StoredProblem) -> dict[str, Trial]:
        """Return the candidates that have failed in any way."""
        failures = (trial for trial in stored.trials if trial.reason and trial.status != KILLED)
        return self._by_name(failures) | self.wrong(stored)

    def _by_name(self, trials: Iterable[Trial]) -> dict[str, Trial]:
        return {trial.instance: trial for trial in self.holding(trials)}


class CallValidity(Validity):
    """Validity as a call sees it, for one problem and device. With `any_launches`, rows may be another problem's."""

    def __init__(
        self, target: Target, problem: Problem, device: Device, toolchain: str, *, any_launches: bool = False
    ) -> None:
        self._target, self._problem, self._device, self._any_launches = target, problem, device, any_launches
        self.toolchain, self.listed, self.remembers_wrong = toolchain, target.listed(problem), target.remembers_wrong
        self.usable = functools.cache(functools.partial(target.usable, problem=problem, device=device))
        self._changes: dict[tuple[str, str], str | None] = {}

    def valid_name(self, row: Trial | Winner) -> str | None:
        return instance.name if (instance := self.usable(row.instance)) else None

    def change(self, row: Trial | Winner) -> str | None:
        if (key := (row.instance, row.fingerprint)) not in self._changes:
            target, problem, device = self._target, self._problem, self._device.name
            if instance := self.usable(row.instance):
                change = target.change(row.fingerprint, problem, instance, device, any_launches=self._any_launches)
            else:
                change = "source" if target.is_retired(*key, problem, device) else None
            self._changes[key] = change
        return self._changes[key]

    def list_change(self, searched: SearchedList) -> str | None:
        default = self._target.default(self._problem, self._device)
        return self._target.change(searched.fingerprint, self._problem, default, self._device.name, any_launches=True)
