"""What a search tries first: the defaults, this problem's other winners, and the best of similar problems."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tuner.prediction.evidence import FORMAT, Outcome, atlas_of, evidence_of
from tuner.prediction.similarity import FAR, NEAR, describe_problem
from tuner.registry.family import Instance
from tuner.search.rounds import Pick
from tuner.tuning.candidates import Candidates
from tuner.tuning.final import incumbent
from tuner.tuning.task import Task

_BORROWED = 8
_NEIGHBOURS = 4
_LOOKED_AT = 16  # of each neighbour's fastest
_RECENT = 2048  # problems whose evidence is read
_OTHER_DEVICE = 1.0  # adds to a problem's distance


def known_instances(task: Task) -> list[Instance]:
    """The default, then this problem's winners, stale or from other GPUs, then the other families' defaults."""
    winners = task.database.winners(task.subject, any_device=True)
    names = [winner.instance for _, winner in sorted(winners, key=lambda row: row[0].device != task.device.name)]
    for family in task.catalogue.operation.families:
        with suppress(Exception):  # the default of a family that does not apply may never have been asked for
            names.append(family.instance(family.default(task.problem, task.device)).name)
    return list(dict.fromkeys([task.default, *filter(None, map(task.usable, names))]))


def borrowed_picks(task: Task, candidates: Candidates) -> tuple[list[Pick], bool]:
    """The candidates most like the fastest of the nearest problems, one a binary; and whether any problem is near."""
    witnesses = task.database.evidence.witnesses(task.subject.operation, FORMAT, most=_RECENT)
    if incumbent(task):  # its own trials are no news, and a forced search is to be a new one
        witnesses = [w for w in witnesses if (w.problem, w.device) != (task.subject.problem, task.device.name)]
    distances = atlas_of(task.database, witnesses).distances(describe_problem(task.problem, task.default.family))
    distances = distances + [_OTHER_DEVICE * (each.device != task.device.name) for each in witnesses]
    nearest = [witnesses[at] for at in np.argsort(distances, kind="stable")[:_NEIGHBOURS] if distances[at] <= FAR]
    rankings = (each.outcomes[:_LOOKED_AT] for each in evidence_of(task.database, nearest))
    picks: dict[tuple[str, int], Pick] = {}
    for pick in _picks(task, candidates, filter(None, itertools.chain(*itertools.zip_longest(*rankings)))):
        picks.setdefault(pick.binary, pick)
        if len(picks) == _BORROWED:
            break
    return list(picks.values()), bool(distances.min(initial=np.inf) <= NEAR)


def _picks(task: Task, candidates: Candidates, outcomes: Iterator[Outcome]) -> Iterator[Pick]:
    for outcome in outcomes:
        instance = task.catalogue.existing(outcome.instance)
        if instance and (pick := candidates.most_like(instance, outcome.programs)):
            yield pick
