"""After a run: evidence for the problems that another release tuned, and a new predictor."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from tuner.prediction.evidence import FORMAT, leave_evidence
from tuner.prediction.fitting import refit
from tuner.prediction.similarity import describe_problem
from tuner.registry.device import Device
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.storage.database import Database
from tuner.storage.schema import Subject
from tuner.tuning.entries import restored

_MOST_RESTORED = 64  # in one run


def learn(database: Database, catalogue: Catalogue, device: Device) -> None:
    for subject, problem in itertools.islice(_without_evidence(database, catalogue, device), _MOST_RESTORED):
        winner = next((winner for stored, winner in database.winners(subject) if stored == subject), None)
        if winner:
            trials = database.history(subject, [winner.fingerprint, *catalogue.fingerprints.values()]).trials
            leave_evidence(database, subject, catalogue, problem, device, trials, winner.instance)
    refit(database, catalogue, device)


def _without_evidence(database: Database, catalogue: Catalogue, device: Device) -> Iterator[tuple[Subject, Problem]]:
    """Those that their keys give back. The others have to be tuned again."""
    for subject in database.evidence.lacking(catalogue.operation.name, device.name, FORMAT):
        if problem := restored(catalogue, subject):
            with suppress(Exception):  # it may make no sense to the code as it is now
                describe_problem(problem, catalogue.default(problem, device).family)
                yield subject, problem
