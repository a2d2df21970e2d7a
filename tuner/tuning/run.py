"""A tuning run: each GPU takes one problem after another, and all share the compilers and their binaries."""

import math
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.operation import TORCH, Target
from tuner.core.problem import Problem
from tuner.errors import ArgumentError, TuningError
from tuner.prediction.evidence import leave_evidence
from tuner.runtime.devices import tuning_device
from tuner.storage.database import Database
from tuner.tuning.budget import Budget, stake
from tuner.tuning.display import SearchProgress
from tuner.tuning.entries import describe
from tuner.tuning.final import hold_final, incumbent
from tuner.tuning.learning import learn
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.search import TaskSearch, run_trials
from tuner.tuning.task import Task
from tuner.workers.compilers import Compilers
from tuner.workers.crew import Crew
from tuner.workers.roster import Roster
from tuner.workers.worker import Failure

INTERPRETER_BYTES = 8 * 2**20
_COPIES = 4  # of a problem's tensors: three sets to verify on, and one at least to time on


@dataclass(frozen=True)
class Request:
    target: Target
    problem: Problem
    calls: int = 1


def tune(
    requests: Sequence[Request], locations: Sequence[torch.device], database: Database, options: Options, *, quiet: bool
) -> list[Tuned | TuningError]:
    """The outcome of each request, in order, for each GPU model. One that fails does not stop the others."""
    devices = {location: tuning_device(location) for location in locations}
    models = list(dict.fromkeys(devices.values()))
    cores = settings.workers()
    for location, device in devices.items():
        for request in requests:
            check_size(request.problem, device, location)
    subjects = [describe(each.target, each.problem, device) for device in models for each in requests]
    database.begin(subjects, force=options.force)
    with closing(Roster()) as roster, closing(SearchProgress(len(requests), quiet)) as progress:
        compilers = Compilers(roster, cores)
        crews = [Crew(device, location, roster, compilers) for location, device in devices.items()]
        runs = [
            _Run(requests, [c for c in crews if c.device == model], database, options, progress) for model in models
        ]
        _together([run.tune_all for run in runs])
    for device in models:
        for target in dict.fromkeys(request.target for request in requests):
            learn(database, target, device)
    return [job.outcome for run in runs for job in run.jobs if job.outcome]


@dataclass
class _Job:
    """A request, as the run gets on with it."""

    number: int
    request: Request
    outcome: Tuned | TuningError | None = None
    finished: bool = False
    stake: float = 1
    new_trials: int = 0
    seconds: float = 0


class _Run:
    """The requests on the GPUs of one model."""

    def __init__(
        self,
        requests: Sequence[Request],
        crews: list[Crew],
        database: Database,
        options: Options,
        progress: SearchProgress,
    ) -> None:
        self.jobs = [_Job(number, request) for number, request in enumerate(requests, 1)]
        self._crews, self._database, self._options, self._progress = crews, database, options, progress
        self._deadline = time.monotonic() + (options.seconds or math.inf)
        self._tried: dict[Target, list[Instance]] = defaultdict(list)

    def tune_all(self) -> None:
        """With a time budget: find what is at stake, share the time by that, and give the rest to the unfinished."""
        if not self._options.seconds or len(self.jobs) == 1:
            return self._share_out(self.jobs, self._visit)
        for job in self.jobs:
            task = self._task(job, self._crews[0])
            with suppress(Failure):
                task.compile(task.default)
        self._share_out(self.jobs, self._survey)
        budget = Budget(self._deadline, [job.stake for job in self._unfinished()], len(self._crews))
        self._share_out(self._unfinished(), partial(self._visit, budget=budget))
        self._share_out(self._unfinished(), lambda job, task: self._visit(job, task) if self._has_time() else None)

    def _unfinished(self) -> list[_Job]:
        return sorted((job for job in self.jobs if not job.finished), key=lambda job: -job.stake)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _task(self, job: _Job, crew: Crew) -> Task:
        return Task(job.request.target, job.request.problem, self._database, crew, self._options.timeout, job.seconds)

    def _share_out(self, jobs: Sequence[_Job], work: Callable[[_Job, Task], None]) -> None:
        waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        for job in (*jobs, *[None] * len(self._crews)):
            waiting.put(job)

        def serve(crew: Crew) -> None:
            while not crew.roster.closed and (job := waiting.get()):
                task = self._task(job, crew)
                try:
                    work(job, task)
                except TuningError as error:
                    job.outcome, job.finished = error, True
                job.seconds = task.elapsed

        _together([partial(serve, crew) for crew in self._crews])

    def _survey(self, job: _Job, task: Task) -> None:
        if not task.searched and task.default != TORCH and task.default.name not in task.history.wrong:
            job.new_trials += len(list(run_trials(task, [task.default])))
        job.stake = stake(job.request.calls, task.best_us, task.floor_us())

    def _visit(self, job: _Job, task: Task, budget: Budget | None = None) -> None:
        claim, before = job.stake, len(task.searched)
        until = time.monotonic() + budget.grant(claim) if budget else self._deadline
        search = TaskSearch(task, self._options, list(self._tried[task.target]))
        with self._progress.showing(job.number, task.problem.label, task.searched, before + search.remaining) as update:
            task.on_trial = lambda: update(task.searched)
            job.finished = search.run(until, self._deadline)
            self._tried[task.target] += search.tried
            job.new_trials += len(task.searched) - before
            searched = task.elapsed
            job.outcome = conclude(task, job.new_trials, changed=len(task.searched) > before)
        job.stake = stake(job.request.calls, job.outcome.time_us, task.floor_us())
        if budget:
            budget.settle(claim, finished=job.finished, final_seconds=task.elapsed - searched)


def conclude(task: Task, new_trials: int, *, changed: bool) -> Tuned:
    stored = incumbent(task)
    if changed or not (task.history.settled and stored and stored.instance):
        hold_final(task)
        stored = incumbent(task)
    if stored is None or stored.instance is None:
        raise TuningError(f"{task.problem.label}: another run has just found the winner to be wrong")
    trials = task.history.trials
    leave_evidence(task.database, task.subject, task.target, task.problem, task.device, trials, stored.instance.name)
    return Tuned(
        instance=stored.instance,
        trials=trials,
        new_trials=new_trials,
        seconds=task.elapsed,
        _subject=task.subject,
        _winner=stored.winner,
    )


def _together(functions: Sequence[Callable[[], None]]) -> None:
    """An error or Ctrl-C is raised at once. The other threads then end with the roster."""
    if len(functions) == 1:
        return functions[0]()
    threads = ThreadPoolExecutor(len(functions), "tuner-run")
    futures = [threads.submit(function) for function in functions]
    threads.shutdown(wait=False)
    for future in as_completed(futures):
        future.result()


def check_size(problem: Problem, device: Device, location: torch.device) -> None:
    size = sum(spec.span * spec.dtype.itemsize for spec in (*problem.inputs.values(), *problem.outputs.values()))
    if device.is_gpu:
        limit = torch.cuda.get_device_properties(location).total_memory // _COPIES
        where = "on this GPU"
    else:
        limit, where = INTERPRETER_BYTES, "without a GPU"
    if size > limit:
        raise ArgumentError(
            f"{problem.label}: its tensors take {size >> 20:,} MiB, and tuning {where} is limited to {limit >> 20:,}"
        )
