"""Finds the tuned problems nearest to a given one, with their evidence. Reads are cached until the data changes."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tuner.history.evidence import FORMAT, Evidence, parse_features
from tuner.history.history import History
from tuner.history.loading import translated_candidate, translated_name
from tuner.history.similarity import Features, NeighbourIndex
from tuner.storage.database import Database
from tuner.storage.evidence import TunedProblem

Value = TypeVar("Value")

_RECENT = 2048  # only this many of the newest problems are read
_OTHER_DEVICE = 1.0  # added to the distance of a problem that was tuned on another device

_kept: weakref.WeakKeyDictionary[Database, dict[Hashable, tuple[Hashable, Any]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Neighbour:
    distance: float
    tuned: TunedProblem
    evidence: Evidence
    history: History  # of the given problem, in the database that has this neighbour


class TunedProblems:
    """An index of an operation's tuned problems, with the newest evidence of each."""

    def __init__(self, database: Database, operation: str, device: str | None, most: int = _RECENT) -> None:
        newest = {
            (tuned.problem, tuned.device): tuned
            for tuned in reversed(database.evidence.tuned_problems(operation, FORMAT, device, most))
        }
        described = [
            (tuned, features) for _, tuned in sorted(newest.items()) if (features := parse_features(tuned.features))
        ]
        self.problems = [tuned for tuned, _ in described]
        self.index = NeighbourIndex.of([features for _, features in described])
        self._devices = np.array([tuned.device for tuned in self.problems], dtype=object)
        self._evidence: dict[int, Evidence | None] = {}

    def nearest(self, history: History, features: Features, most: int) -> list[Neighbour]:
        distances = self.index.distances(features) + _OTHER_DEVICE * (self._devices != history.key.device)
        found = [
            (float(distances[at]), self.problems[at]) for at in np.argsort(distances, kind="stable")[:most].tolist()
        ]
        if unread := [tuned for _, tuned in found if tuned.id not in self._evidence]:
            texts = history.database.evidence.trials(unread)
            self._evidence |= {tuned.id: Evidence.parse(text) for tuned, text in zip(unread, texts, strict=True)}
        return [
            Neighbour(distance, tuned, _with_todays_names(evidence, history), history)
            for distance, tuned in found
            if (evidence := self._evidence[tuned.id]) and evidence.outcomes
        ]


def _with_todays_names(evidence: Evidence, history: History) -> Evidence:
    if not any("@" in outcome.instance for outcome in evidence.outcomes):
        return evidence
    renamed = [row._replace(instance=translated_name(row.instance, history.target)) for row in evidence.outcomes]
    return replace(evidence, default=translated_name(evidence.default, history.target), outcomes=renamed)


def neighbours(histories: Sequence[History], features: Features, most: int, *, any_device: bool) -> list[Neighbour]:
    """Return the nearest tuned problems in these databases, however far they are. The first database wins a tie."""
    found = []
    for history in histories:
        arguments = history.database, history.key.operation, None if any_device else history.key.device
        found += _cached(history.revisions[0], TunedProblems, *arguments).nearest(history, features, most)
    return sorted(found, key=lambda neighbour: neighbour.distance)[:most]


def faults(history: History) -> list[tuple[str, str]]:
    """Return the name and fingerprint of each instance that was faulty on any problem of this operation and device."""
    stored = _cached(history.revisions[1], _read_faults, history.database, history.key.operation, history.key.device)
    return [translated_candidate(name, fingerprint, history.target) for name, fingerprint in stored]


def _read_faults(database: Database, operation: str, device: str) -> list[tuple[str, str]]:
    return database.faults(operation, device)


def _cached(revision: Hashable, read: Callable[..., Value], database: Database, *arguments: Hashable) -> Value:
    cache = _kept.setdefault(database, {})
    if cache.get(key := (read, *arguments), (None, None))[0] != revision:
        cache[key] = revision, read(database, *arguments)
    return cache[key][1]
