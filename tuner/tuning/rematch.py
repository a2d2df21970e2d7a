"""A final among instances that are already known, with no search. It is held in a database that is then thrown away."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.errors import TuningError
from tuner.storage.database import Database
from tuner.storage.schema import CaseKey, Trial, Winner
from tuner.tuning.final import hold_final, incumbent
from tuner.tuning.task import Task
from tuner.workers.compilers import Compilers
from tuner.workers.crew import Crew
from tuner.workers.roster import Roster
from tuner.workers.worker import Failure


@dataclass(frozen=True)
class Rematch:
    target: Target
    problem: Problem
    holder: Winner  # it stays the winner, unless another leads by more than the noise
    rivals: Mapping[str, float]  # with their earlier times. The fastest take part, beside the default and torch
    barred: Collection[str] = ()


@dataclass(frozen=True)
class Result:
    subject: CaseKey
    trials: Sequence[Trial]
    winner: Winner | None
    error: TuningError | None  # why there is no winner

    @property
    def times(self) -> dict[str, float]:
        return {trial.instance: trial.time_us for trial in self.trials if trial.time_us}


def hold_rematches(
    rematches: Sequence[Rematch], device: Device, location: torch.device, timeout: float
) -> Iterator[Result]:
    """One after another, while the compilers work ahead."""
    with tempfile.TemporaryDirectory() as folder, closing(Roster()) as roster:
        database = Database(f"{folder}/rematch.db")
        crew = Crew(device, location, roster, Compilers(roster, settings.workers()))
        tasks = [_seeded(each, Task(each.target, each.problem, database, crew, timeout)) for each in rematches]
        for task in tasks:
            error = None
            try:
                hold_final(task)
            except TuningError as raised:
                error = raised
            stored = None if error else incumbent(task)
            trials = [trial for trial in task.history.trials if trial.stage == "final"]
            yield Result(task.subject, trials, stored.winner if stored else None, error)


def _seeded(rematch: Rematch, task: Task) -> Task:
    """As if a search had just found these instances."""
    task.database.begin([task.subject])
    task.history.wrong.update(rematch.barred)
    holder, fingerprints = rematch.holder, task.target.fingerprints
    if instance := task.usable(holder.instance):
        holder = replace(holder, instance=instance.name, fingerprint=fingerprints[instance.family])
        task.database.settle(task.subject, holder, task.fingerprints, replacing=None)
    times = {task.usable(name): time for name, time in {**rematch.rivals, holder.instance: holder.time_us}.items()}
    for instance, time in times.items():
        if instance:
            code = fingerprints[instance.family]
            found = Trial(stage="search", instance=instance.name, fingerprint=code, status="ok", time_us=time)
            task.history.trials.append(found)
            with suppress(Failure):  # the final records it
                task.compile(instance)
    return task
