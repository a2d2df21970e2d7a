"""The tuned problems that are nearest to a given one, with their evidence. What is read is kept while it holds."""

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

_RECENT = 2048  # problems whose evidence is read
_OTHER_DEVICE = 1.0  # adds to a problem's distance

_kept: weakref.WeakKeyDictionary[Database, dict[Hashable, tuple[Hashable, Any]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Neighbour:
    distance: float
    tuned: TunedProblem
    evidence: Evidence
    history: History  # of the given problem, in the database that has this neighbour


class TunedProblems:
    """An operation's problems that have evidence, each by its newest."""

    def __init__(self, database: Database, operation: str, device: str | None, most: int = _RECENT) -> None:
        newest = {
            (each.problem, each.device): each
            for each in reversed(database.evidence.tuned_problems(operation, FORMAT, device, most))
        }
        described = [(each, own) for _, each in sorted(newest.items()) if (own := parse_features(each.features))]
        self.problems = [each for each, _ in described]
        self.index = NeighbourIndex.of([features for _, features in described])
        self._devices = np.array([each.device for each in self.problems], dtype=object)
        self._evidence: dict[int, Evidence | None] = {}

    def nearest(self, history: History, features: Features, most: int) -> list[Neighbour]:
        distances = self.index.distances(features) + _OTHER_DEVICE * (self._devices != history.key.device)
        found = [
            (float(distances[at]), self.problems[at]) for at in np.argsort(distances, kind="stable")[:most].tolist()
        ]
        if unread := [each for _, each in found if each.id not in self._evidence]:
            texts = history.database.evidence.trials(unread)
            self._evidence |= {each.id: Evidence.parse(text) for each, text in zip(unread, texts, strict=True)}
        return [
            Neighbour(distance, each, _with_todays_names(evidence, history), history)
            for distance, each in found
            if (evidence := self._evidence[each.id]) and evidence.outcomes
        ]


def _with_todays_names(evidence: Evidence, history: History) -> Evidence:
    if not any("@" in outcome.instance for outcome in evidence.outcomes):
        return evidence
    renamed = [row._replace(instance=translated_name(row.instance, history.target)) for row in evidence.outcomes]
    return replace(evidence, default=translated_name(evidence.default, history.target), outcomes=renamed)


def neighbours(histories: Sequence[History], features: Features, most: int, *, any_device: bool) -> list[Neighbour]:
    """The nearest in all these databases, however far. The first database wins a tie."""
    found = []
    for history in histories:
        arguments = history.database, history.key.operation, None if any_device else history.key.device
        found += _cached(history.revisions[0], TunedProblems, *arguments).nearest(history, features, most)
    return sorted(found, key=lambda each: each.distance)[:most]


def faults(history: History) -> list[tuple[str, str]]:
    """The instances that were faulty on any problem of this operation and device, with their fingerprints."""
    stored = _cached(history.revisions[1], _read_faults, history.database, history.key.operation, history.key.device)
    return [translated_candidate(name, fingerprint, history.target) for name, fingerprint in stored]


def _read_faults(database: Database, operation: str, device: str) -> list[tuple[str, str]]:
    return database.faults(operation, device)


def _cached(revision: Hashable, read: Callable[..., Value], database: Database, *arguments: Hashable) -> Value:
    own = _kept.setdefault(database, {})
    if own.get(key := (read, *arguments), (None, None))[0] != revision:
        own[key] = revision, read(database, *arguments)
    return own[key][1]
