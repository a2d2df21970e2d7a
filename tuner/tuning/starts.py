"""What a search tries first: the defaults, this problem's other winners, and the best of similar problems."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from tuner.core.family import Instance
from tuner.prediction.evidence import FORMAT, Outcome, evidence_of, index_of
from tuner.prediction.similarity import FAR, NEAR, describe_problem
from tuner.search.rounds import Pick
from tuner.storage.database import Database
from tuner.storage.evidence import TunedCase
from tuner.storage.schema import CaseKey
from tuner.tuning.candidates import Candidates
from tuner.tuning.final import incumbent
from tuner.tuning.shipped import shipped_for
from tuner.tuning.task import Task

_BORROWED = 8
_NEIGHBOURS = 4
_LOOKED_AT = 16  # of each neighbour's fastest
_RECENT = 2048  # problems whose evidence is read
_OTHER_DEVICE = 1.0  # adds to a problem's distance


def known_instances(task: Task) -> list[Instance]:
    """The default, then this problem's winners, stale, shipped or from other GPUs, then other families' defaults."""
    winners = [row for database, subject in _sources(task) for row in database.winners(subject, any_device=True)]
    names = [winner.instance for _, winner in sorted(winners, key=lambda row: row[0].device != task.device.name)]
    for family in task.target.operation.families:
        with suppress(Exception):  # the default of a family that does not apply may never have been asked for
            names.append(family.instance(family.default(task.problem, task.device)).name)
    return list(dict.fromkeys([task.default, *filter(None, map(task.usable, names))]))


def borrowed_picks(task: Task, candidates: Candidates) -> tuple[list[Pick], bool]:
    """The candidates most like the fastest of the nearest problems, one a binary; and whether any problem is near."""
    ranked = sorted(
        (each for source in _sources(task) for each in _neighbours(task, *source)), key=lambda each: each[0]
    )
    nearest = (evidence_of(database, [tuned_case])[0] for _, database, tuned_case in ranked[:_NEIGHBOURS])
    rankings = (each.outcomes[:_LOOKED_AT] for each in nearest)
    picks: dict[tuple[str, int], Pick] = {}
    for pick in _picks(task, candidates, filter(None, itertools.chain(*itertools.zip_longest(*rankings)))):
        picks.setdefault(pick.binary, pick)
        if len(picks) == _BORROWED:
            break
    return list(picks.values()), any(distance <= NEAR for distance, _, _ in ranked)


def _sources(task: Task) -> Iterator[tuple[Database, CaseKey]]:
    yield task.database, task.subject
    if shipped := shipped_for(task.subject):
        yield shipped.database, shipped.own(task.subject)


def _neighbours(task: Task, database: Database, subject: CaseKey) -> list[tuple[float, Database, TunedCase]]:
    tuned_cases = database.evidence.tuned_cases(subject.operation, FORMAT, most=_RECENT)
    if incumbent(task):  # its own trials are no news, and a forced search is to be a new one
        tuned_cases = [w for w in tuned_cases if (w.problem, w.device) != (subject.problem, subject.device)]
    distances = index_of(database, tuned_cases).distances(describe_problem(task.problem, task.default.family))
    distances = distances + [_OTHER_DEVICE * (each.device != subject.device) for each in tuned_cases]
    return [
        (distance, database, each) for distance, each in zip(distances, tuned_cases, strict=True) if distance <= FAR
    ]


def _picks(task: Task, candidates: Candidates, outcomes: Iterator[Outcome]) -> Iterator[Pick]:
    for outcome in outcomes:
        instance = task.target.existing(outcome.instance)
        if instance and (pick := candidates.most_like(instance, outcome.programs)):
            yield pick
