"""After a run: evidence for the problems that another release tuned, and a new predictor."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from tuner.core.device import Device
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.prediction.evidence import FORMAT, leave_evidence
from tuner.prediction.fitting import refit
from tuner.prediction.similarity import describe_problem
from tuner.storage.database import Database
from tuner.storage.schema import CaseKey
from tuner.tuning.entries import restored

_MOST_RESTORED = 64  # in one run


def learn(database: Database, target: Target, device: Device) -> None:
    for subject, problem in itertools.islice(_without_evidence(database, target, device), _MOST_RESTORED):
        winner = next((winner for stored, winner in database.winners(subject) if stored == subject), None)
        if winner:
            trials = database.history(subject, [winner.fingerprint, *target.fingerprints.values()]).trials
            leave_evidence(database, subject, target, problem, device, trials, winner.instance)
    refit(database, target, device)


def _without_evidence(database: Database, target: Target, device: Device) -> Iterator[tuple[CaseKey, Problem]]:
    """Those that their keys give back. The others have to be tuned again."""
    for subject in database.evidence.lacking(target.operation.name, device.name, FORMAT):
        if problem := restored(target, subject):
            with suppress(Exception):  # it may make no sense to the code as it is now
                describe_problem(problem, target.default(problem, device).family)
                yield subject, problem
