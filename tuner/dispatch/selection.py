"""Which instance runs a problem. This reads the database, and never times or writes."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.prediction.evidence import FORMAT, predictor_of
from tuner.prediction.ranking import Ranker, Ranking
from tuner.storage.database import Database, Found
from tuner.storage.schema import CaseKey
from tuner.storage.table import one_line, title
from tuner.tuning.entries import Entry, as_entries, describe
from tuner.tuning.shipped import shipped_for

_opened = functools.lru_cache(maxsize=8)(Database)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What `.select()` returns."""

    instance: Instance
    source: str  # "tuned", "shipped", "predicted" or "default"
    stale: bool  # tuned under another toolchain
    reason: str


class _Source(NamedTuple):
    """A place that was asked about a problem."""

    kind: str  # "tuned" or "shipped"
    database: Database
    subject: CaseKey
    found: Found


def configured_database() -> Database:
    """The one that the settings name. It is kept, since an exported table is read when it is first used."""
    return _opened(settings.database())


class Selector:
    """One operation's choices. It keeps each device's predictors, but only as long as their databases have the same."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._rankers: dict[tuple[str, str], tuple[str | None, Ranker | None]] = {}

    def select(self, problem: Problem, device: Device, database: Database) -> Selection:
        """The stored winner; the shipped one; the prediction, if the policy allows and there is one; or the default."""
        target = self._target
        if device.backend == "cpu":
            return _default(target.default(problem, device), "CPU tensors run on torch unless TRITON_INTERPRET=1")
        sources: list[_Source] = []
        miss = ""
        for source in self._sources(problem, device, database):
            entries = as_entries(source.found.winners, target, problem, device)
            for entry in entries:
                failed_here = any(entry.winner.instance in each.found.failed for each in sources)
                if entry.same_source and entry.instance and not failed_here:
                    where = f" on {source.subject.device}" if source.kind == "shipped" else ""
                    reason = f"it won with {entry.winner.time_us:.1f} us{where} under {entry.toolchain}"
                    stale = not entry.same_toolchain
                    return Selection(instance=entry.instance, source=source.kind, stale=stale, reason=reason)
            miss = miss or _miss(source, entries)
            sources.append(source)
        if not any(each.found.predictor for each in sources) or settings.on_miss() not in ("predict", "tune"):
            return _default(target.default(problem, device), miss)
        ranking = self._ranking(problem, device, sources)
        if ranking is None:
            unusable = "its predictor is damaged or another release's, until the next tuning"
            return _default(target.default(problem, device), f"{miss}, and {unusable}")
        [nearest], best = ranking.neighbours(1), next(iter(ranking), None)
        if best is None:
            lack = "is too far" if ranking.is_far else "suggests nothing that is valid here"
            reason = f"{miss}, and the nearest {ranking.origin} problem, {nearest.problem}, {lack}"
            return _default(ranking.default, reason)
        evidence = f"the trials of {ranking.origin} problems, of which the nearest is {nearest.problem}"
        reason = f"{miss}, and it ranks first by {evidence}"
        return Selection(instance=best.instance, source="predicted", stale=False, reason=reason)

    def ranking(self, problem: Problem, device: Device, database: Database) -> Ranking | None:
        """What a prediction rests on, or None with no usable predictor."""
        return self._ranking(problem, device, list(self._sources(problem, device, database)))

    def _sources(self, problem: Problem, device: Device, database: Database) -> Iterator[_Source]:
        """A hit in the database never opens the shipped table."""
        subject = describe(self._target, problem, device)
        yield _Source("tuned", database, subject, database.find(subject))
        if shipped := shipped_for(subject):
            subject = shipped.own(subject)
            yield _Source("shipped", shipped.database, subject, shipped.database.find(subject))

    def _ranking(self, problem: Problem, device: Device, sources: Sequence[_Source]) -> Ranking | None:
        rankers = list(filter(None, map(self._ranker, sources)))
        failed = {name for each in sources for name in each.found.failed}
        return Ranking(rankers, problem, device, failed) if rankers else None

    def _ranker(self, source: _Source) -> Ranker | None:
        key = source.kind, source.subject.device
        known, ranker = self._rankers.get(key, (None, None))
        if known != source.found.predictor:
            stored = source.database.evidence.predictor(source.subject.operation, source.subject.device)
            predictor = predictor_of(stored)
            ranker = Ranker(self._target, predictor, source.kind) if predictor else None
            if stored is None or stored.is_sound(FORMAT):  # a damaged one can be mended under the same digest
                self._rankers[key] = stored.digest if stored else None, ranker
        return ranker


def _miss(source: _Source, entries: Sequence[Entry]) -> str:
    if not entries:
        return f"{source.database.name} has no winner for this problem on {source.subject.device}"
    if not entries[0].same_source:
        return "the stored winner is stale, since the source of its family has changed"
    reason = f"the stored winner is no longer a valid instance: {one_line(entries[0].winner.instance)}"
    if source.database.read_only:  # an import would have refused it
        warnings.warn(f"table {source.database.name}, {title(source.subject)}: {reason}", stacklevel=2)
    return reason


def _default(instance: Instance, reason: str) -> Selection:
    return Selection(instance=instance, source="default", stale=False, reason=reason)
