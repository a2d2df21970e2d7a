"""Shares the seconds of `tuner tune --seconds` between a workload's problems."""

import math
import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial

from tuner.core.target import TORCH
from tuner.tuning.scheduler import Job, Scheduler
from tuner.tuning.task import Task
from tuner.tuning.trials import run_trials

_LEAST_HEADROOM = 0.01  # the share of its time that a problem can always save, since the ceiling is not exact
_DEFAULTS_SHARE = 1 / 3  # the share of the remaining seconds for timing defaults before the searches begin


def tune_within_budget(scheduler: Scheduler) -> None:
    """Time some defaults, share the time by possible saving, and repeat while time is left."""

    def has_time() -> bool:
        return time.monotonic() < scheduler.deadline

    def may_start() -> bool:  # however short the budget, at least one job gets an outcome
        return has_time() or not scheduler.has_outcome

    # Jobs with no winner come first, so that the same command goes on where the last one ended.
    waiting = sorted(
        scheduler.jobs,
        key=lambda job: (scheduler.has_winner(job), -job.request.calls * job.request.case.problem.min_bytes),
    )
    while waiting and may_start():
        timed = _time_defaults(scheduler, waiting)
        waiting, batch = waiting[timed:], _unfinished(waiting[:timed])
        budget = Budget(scheduler.deadline, [job.weight for job in batch], len(scheduler.places))
        scheduler.for_each(batch, partial(_tune_share, scheduler, budget), may_start)
    scheduler.for_each(_unfinished(scheduler.jobs), partial(scheduler.tune, until=scheduler.deadline), has_time)


def _time_defaults(scheduler: Scheduler, jobs: Sequence[Job]) -> int:
    """Time the defaults of the first jobs, as many as fit their share of the time, and return their number.

    The share is counted from the end of the first job, which also starts the workers.
    """
    until, timed, cores = math.inf, 0, scheduler.pool.cores
    while timed < len(jobs) and (not timed or time.monotonic() < until):
        part = jobs[timed : timed + max(cores, len(scheduler.places)) if timed else 1]
        scheduler.compile_ahead(jobs[timed : timed + 2 * cores])
        scheduler.for_each(part, _time_default, lambda: time.monotonic() < until)  # noqa: B023
        timed += sum(job.key is not None for job in part)
        if until == math.inf:
            until = time.monotonic() + _DEFAULTS_SHARE * (scheduler.deadline - time.monotonic())
    return timed


def _time_default(job: Job, task: Task) -> None:
    if not task.history.searched and task.default != TORCH and task.default.name not in task.history.wrong:
        job.new_trials += len(run_trials(task, [task.default]))
    job.weight = possible_saving(job.request.calls, task.best_us, task.floor_us())


def _tune_share(scheduler: Scheduler, budget: "Budget", job: Job, task: Task) -> None:
    weight = job.weight
    final_seconds = scheduler.tune(job, task, time.monotonic() + budget.grant(weight))
    job.weight = possible_saving(job.request.calls, getattr(job.outcome, "time_us", None), task.floor_us())
    budget.report(weight, finished=job.finished, final_seconds=final_seconds)


def _unfinished(jobs: Sequence[Job]) -> list[Job]:
    return sorted((job for job in jobs if job.key and not job.finished), key=lambda job: -job.weight)


def possible_saving(calls: int, best_us: float | None, floor_us: float) -> float:
    """Return the most microseconds that tuning one problem can still save the workload."""
    return calls * max(best_us - floor_us, _LEAST_HEADROOM * best_us) if best_us else 0


class Budget:
    """Gives each problem, as its turn comes, a part of the time left in proportion to its possible saving."""

    def __init__(self, deadline: float, weights: Iterable[float], gpus: int) -> None:
        self._deadline, self._gpus = deadline, gpus
        self._open = list(weights)  # the weights of the problems that can still use time
        self._waiting = len(self._open)
        self._finals: list[float] = []
        self._lock = threading.Lock()

    def grant(self, weight: float) -> float:
        """Return the seconds that a problem may search, after setting time aside for the finals still to come."""
        with self._lock:
            left = self._deadline - time.monotonic()
            finals = self._waiting * sum(self._finals) / max(len(self._finals), 1)
            self._waiting -= 1
            return min(left, (left * self._gpus - finals) * (weight / sum(self._open) if weight else 0))

    def report(self, weight: float, *, finished: bool, final_seconds: float) -> None:
        """Note the end of a problem's turn. An unfinished one keeps its weight, to get time that others leave."""
        with self._lock:
            self._finals.append(final_seconds)
            if finished:
                self._open.remove(weight)
