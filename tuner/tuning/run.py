"""A tuning run: each GPU takes one case after another, and all share the compile workers and their binaries."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.core.target import TORCH
from tuner.errors import TuningError
from tuner.history.evidence import add_missing_evidence
from tuner.history.history import case_key
from tuner.storage.database import Database
from tuner.tuning.budget import Budget, possible_saving
from tuner.tuning.display import SearchProgress
from tuner.tuning.final import FINALISTS
from tuner.tuning.memory import check_drawn_size
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.steps import Steps
from tuner.tuning.task import Request, Task
from tuner.tuning.trials import run_trials
from tuner.workers.executor import Executor
from tuner.workers.pool import WorkerPool

Place = tuple[Device, torch.device]


def tune(
    requests: Sequence[Request],
    executor: Executor,
    locations: Sequence[torch.device],
    database: Database,
    options: Options,
    *,
    quiet: bool,
) -> list[Tuned | TuningError]:
    """The outcome of each request, in order, for each GPU model. One that fails does not stop the others."""
    settings.workers()  # a bad setting is refused before anything is stored
    places = [(executor.device(location), location) for location in locations]
    models = list(dict.fromkeys(device for device, _ in places))
    for location in locations:
        for request in requests:
            if request.case.snapshot is None:
                check_drawn_size(request.case.problem, executor, location)
    targets = list(dict.fromkeys(request.target for request in requests))
    keys = [case_key(each.target, each.case.problem, device) for device in models for each in requests]
    database.begin(keys, force=options.force)
    with executor.pool(locations, targets) as pool, closing(SearchProgress(len(requests), quiet)) as progress:
        runs = [
            _Run(requests, pool, [place for place in places if place[0] == model], database, options, progress)
            for model in models
        ]
        _together([run.tune_all for run in runs])
    database.finish(keys)
    for device in models:
        for target in targets:
            add_missing_evidence(database, target, device)
    return [job.outcome for run in runs for job in run.jobs if job.outcome]


@dataclass
class _Job:
    """A request, as the run gets on with it."""

    number: int
    request: Request
    outcome: Tuned | TuningError | None = None
    finished: bool = False
    weight: float = 1
    new_trials: int = 0
    seconds: float = 0


class _Run:
    """The requests on the GPUs of one model."""

    def __init__(
        self,
        requests: Sequence[Request],
        pool: WorkerPool,
        places: Sequence[Place],
        database: Database,
        options: Options,
        progress: SearchProgress,
    ) -> None:
        self.jobs = [_Job(number, request) for number, request in enumerate(requests, 1)]
        self._pool, self._places, self._database, self._options, self._progress = (
            pool,
            places,
            database,
            options,
            progress,
        )
        self._deadline = time.monotonic() + (options.seconds or math.inf)

    def tune_all(self) -> None:
        """With a budget: time the defaults, share the time by possible saving, and give the rest to the unfinished."""
        shares_time = self._options.seconds and len(self.jobs) > 1
        for job in self.jobs:  # the compile workers can start on what is known to be needed
            if shares_time or job.request.recheck:
                task = self._task(job, self._places[0])
                for instance in filter(
                    None, [task.default, *map(task.history.usable, job.request.recheck[:FINALISTS])]
                ):
                    task.compile(instance)
        if not shares_time:
            return self._for_each(self.jobs, self._tune)
        self._for_each(self.jobs, self._time_default)
        budget = Budget(self._deadline, [job.weight for job in self._unfinished()], len(self._places))
        self._for_each(self._unfinished(), partial(self._tune, budget=budget))
        self._for_each(self._unfinished(), lambda job, task: self._tune(job, task) if self._has_time() else None)

    def _unfinished(self) -> list[_Job]:
        return sorted((job for job in self.jobs if not job.finished), key=lambda job: -job.weight)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _task(self, job: _Job, place: Place) -> Task:
        return Task(job.request, self._database, self._pool, place, self._options.timeout, job.seconds)

    def _for_each(self, jobs: Sequence[_Job], work: Callable[[_Job, Task], None]) -> None:
        """Each GPU takes the next job when it is free."""
        waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        for job in (*jobs, *[None] * len(self._places)):
            waiting.put(job)

        def serve(place: Place) -> None:
            while not self._pool.closed and (job := waiting.get()):
                task = self._task(job, place)
                try:
                    work(job, task)
                except TuningError as error:
                    job.outcome, job.finished = error, True
                job.seconds = task.elapsed

        _together([partial(serve, place) for place in self._places])

    def _time_default(self, job: _Job, task: Task) -> None:
        if not task.history.searched and task.default != TORCH and task.default.name not in task.history.wrong:
            job.new_trials += len(run_trials(task, [task.default]))
        job.weight = possible_saving(job.request.calls, task.best_us, task.floor_us())

    def _tune(self, job: _Job, task: Task, budget: Budget | None = None) -> None:
        weight = job.weight
        until = time.monotonic() + budget.grant(weight) if budget else self._deadline
        steps = Steps(task, self._options)
        stored = task.history.searched
        with self._progress.showing(job.number, task.problem.label, stored, len(stored) + steps.remaining) as update:
            task.on_trial = lambda: update(task.history.searched)
            job.finished = steps.search(until, self._deadline)
            job.new_trials += sum(trial.stage == "search" for trial in task.recorded)
            searched = task.elapsed
            job.outcome = steps.finish(job.new_trials)
        job.weight = possible_saving(job.request.calls, job.outcome.time_us, task.floor_us())
        if budget:
            budget.report(weight, finished=job.finished, final_seconds=task.elapsed - searched)


def _together(functions: Sequence[Callable[[], None]]) -> None:
    """An error or Ctrl-C is raised at once. The other threads then end with the pool."""
    if len(functions) == 1:
        return functions[0]()
    threads = ThreadPoolExecutor(len(functions), "tuner-run")
    futures = [threads.submit(function) for function in functions]
    threads.shutdown(wait=False)
    for future in as_completed(futures):
        future.result()
