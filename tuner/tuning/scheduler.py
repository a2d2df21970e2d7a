"""Gives the cases of a run to the GPUs of one model. Each GPU takes the next case when it is free."""

import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from tuner.errors import TuningError
from tuner.forks import cached_property
from tuner.runtime.devices import toolchain
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey
from tuner.tuning.exact import choose_exact
from tuner.tuning.finalists import FINALISTS
from tuner.tuning.options import SHORT_LIST, Options
from tuner.tuning.progress import SearchProgress
from tuner.tuning.result import Tuned
from tuner.tuning.steps import finish, start_search
from tuner.tuning.task import Place, Request, Task
from tuner.workers.pool import Compiling, WorkerPool


@dataclass
class Job:
    """A request, with how far the run has got with it."""

    number: int
    request: Request
    refusal: TuningError | None = None  # why it cannot be run
    key: ProblemKey | None = None  # set once the job has started
    outcome: Tuned | TuningError | None = None
    is_compiling: bool = False
    awaited: Sequence[Compiling] = ()  # the compiles that it has given up its GPU for
    finished: bool = False
    weight: float = 1  # its share of a time budget
    new_trials: int = 0
    seconds: float = 0

    @property
    def has_incumbent(self) -> bool:
        return self.request.case.incumbent is not None

    @property
    def title(self) -> str:
        label = self.request.case.problem.label
        return f"{self.request.target.name.rpartition('.')[2]} {label}" if self.has_incumbent else label


class Scheduler:
    def __init__(
        self,
        jobs: Sequence[Job],
        pool: WorkerPool,
        places: Sequence[Place],
        database: Database,
        options: Options,
        progress: SearchProgress,
    ) -> None:
        self.jobs, self.pool, self.places, self.options = jobs, pool, places, options
        self._database, self._progress = database, progress
        self.deadline = time.monotonic() + (options.seconds or math.inf)
        self.has_outcome = self.is_stopped = False
        self._tasks: dict[Place, Task] = {}

    def tune_in_order(self) -> None:
        """Tune each job to its end."""
        self.compile_ahead([job for job in self.jobs if job.request.recheck or job.request.to_time])

        def tune(job: Job, task: Task) -> None:
            if len(self.jobs) > 1:
                for ahead in self.jobs[job.number - 1 :][: self.pool.cores]:
                    self.compile_first_trials(ahead)
            self.tune(job, task, self.deadline)

        self.for_each(self.jobs, tune)

    def for_each(
        self, jobs: Sequence[Job], work: Callable[[Job, Task], object], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Do `work` on each job, for as long as `go_on` holds. A job's `TuningError` becomes its outcome."""
        waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        for job in (*jobs, *[None] * len(self.places)):
            waiting.put(job)

        def serve(place: Place) -> None:
            while not self.is_stopped and go_on() and (job := waiting.get()):
                task = self._tasks[place] = Task(
                    job.request, self._database, self.pool, place, self.options.timeout, job.seconds
                )
                job.key = task.history.key
                try:
                    with task:
                        if job.refusal:
                            raise job.refusal
                        work(job, task)
                except TuningError as error:
                    job.outcome, job.finished = error, True
                job.seconds, self.has_outcome = task.elapsed, self.has_outcome or job.finished

        run_together([partial(serve, place) for place in self.places])

    def tune(self, job: Job, task: Task, until: float) -> float:
        """Search until the time `until`, and hold the final unless the search waits. Returns the final's seconds."""
        sample, search = start_search(task, replace(self.options, seconds=None) if job.has_incumbent else self.options)
        stored = task.history.searched
        total = len(stored) + (search.remaining if search else 0)
        with self._progress.showing(job.number, job.title, stored, total) as update:
            task.on_trial = lambda: update(task.history.searched)
            job.finished = search.run(until, self.deadline) if search else True
            job.new_trials += sum(trial.stage == "search" for trial in task.recorded)
            job.awaited, searched = search.awaited if search else (), task.elapsed
            if not job.awaited:
                job.outcome, self.has_outcome = finish(task, sample, job.new_trials), True
                if self.options.exact and task.case.checks.verify and not task.case.follows_author:
                    choose_exact(task)
        return task.elapsed - searched

    def stop(self) -> None:
        """End the cases that are under way, and start no more. Any thread may call this."""
        self.is_stopped = True
        for task in list(self._tasks.values()):
            task.timer.abort()

    def is_stored(self, tuned: Tuned) -> bool:
        return any(winner.instance == tuned.instance.name for _, winner in self._database.winners(tuned._key))

    def has_winner(self, job: Job) -> bool:
        target = job.request.target
        return bool(self._won) and (target.name, target.key(job.request.case.problem)) in self._won

    @cached_property
    def _won(self) -> set[tuple[str, str]]:
        device = self.places[0][0]
        here, names = (device.name, toolchain(device)), {job.request.target.name for job in self.jobs}
        keys = (key for name in names for key, _ in self._database.winners_of(name))
        return {(key.operation, key.problem) for key in keys if (key.device, key.toolchain) == here}

    def compile_ahead(self, jobs: Sequence[Job]) -> None:
        """Start compiling what these jobs are known to need: the default, and the candidates that they name."""
        for job in jobs:
            self._compile(job, [*job.request.recheck[:FINALISTS], *job.request.to_time])

    def compile_first_trials(self, job: Job) -> list[Compiling]:
        """Start compiling, once, the candidates that a job will try whatever their times, such as a short list."""
        request, is_new, job.is_compiling = job.request, not job.is_compiling, True
        if not is_new or request.recheck or job.refusal or (not self.options.force and self.has_winner(job)):
            return []
        target, case, device = request.target, request.case, self.places[0][0]
        listed = target.listed(case.problem)
        neighbours = case.neighbours(target.default(case.problem, device), None, device)
        names = [instance.name for instance in neighbours] or (listed if len(listed) <= SHORT_LIST else ())
        return self._compile(job, () if self.options.trials else names)

    def _compile(self, job: Job, names: Iterable[str]) -> list[Compiling]:
        target, problem, device = job.request.target, job.request.case.problem, self.places[0][0]
        compiling = []
        if device.is_gpu and not job.refusal:
            named = (target.usable(name, problem, device) for name in names)
            for instance in filter(None, [target.default(problem, device), *named]):
                with suppress(Exception):  # its trial says what its plan raises
                    compiling += self.pool.compile(problem, target.plan(problem, instance, device), device)
        return compiling


def run_together(functions: Sequence[Callable[[], None]]) -> None:
    """Run each function in a thread. An error or Ctrl-C is raised at once, while the others still run."""
    if len(functions) == 1:
        return functions[0]()
    threads = ThreadPoolExecutor(len(functions), "tuner-run")
    futures = [threads.submit(function) for function in functions]
    threads.shutdown(wait=False)
    for future in as_completed(futures):
        future.result()
