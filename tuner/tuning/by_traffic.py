"""Schedules the keys of a recorded program: those with the most GPU time first, a few at a time.

While one key waits for the compiles of its next round, the GPU times another.
"""

import time
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial

from tuner.tuning.result import Tuned
from tuner.tuning.scheduler import Job, Scheduler
from tuner.tuning.task import Task

_OPEN_JOBS = 12  # that are compiled and searched side by side
_FINAL_SECONDS = 1.0  # that are kept back for the final of each job that has begun


def tune_by_traffic(scheduler: Scheduler) -> None:
    """Tune until all jobs have an outcome or the time is over. Those with no stored winner come first."""

    def order(job: Job) -> tuple[object, ...]:
        request = job.request
        return scheduler.has_winner(job), -request.gpu_us, -request.calls * request.case.problem.min_bytes

    jobs = sorted(scheduler.jobs, key=order)
    for number, job in enumerate(jobs, 1):
        job.number, job.outcome = number, job.refusal
    _run(scheduler, jobs)
    # A fault on a later key withdraws the winners that change the same option.
    withdrawn = [job for job in jobs if isinstance(job.outcome, Tuned) and not scheduler.is_stored(job.outcome)]
    for job in withdrawn:
        job.outcome = None
    _run(scheduler, withdrawn)


def _run(scheduler: Scheduler, jobs: list[Job]) -> None:
    def begun() -> list[Job]:
        return [job for job in jobs if job.outcome is None and job.key]

    def until() -> float:
        return scheduler.deadline - _FINAL_SECONDS * len(begun()) / len(scheduler.places)

    def has_time() -> bool:  # however short the budget, at least one job gets an outcome
        return time.monotonic() < until() or not (scheduler.has_outcome or begun())

    def search(job: Job, task: Task) -> None:
        scheduler.tune(job, task, until())

    while has_time() and not scheduler.is_stopped and (left := [job for job in jobs if job.outcome is None]):
        for job in left[:_OPEN_JOBS]:
            job.awaited = [
                binary for binary in (*job.awaited, *scheduler.compile_first_trials(job)) if not binary.done()
            ]
        if ready := [job for job in left[:_OPEN_JOBS] if not job.awaited]:
            scheduler.for_each(ready[: len(scheduler.places)], search)
        else:
            wait([job.awaited[0] for job in left[:_OPEN_JOBS]], 1, FIRST_COMPLETED)
    while not scheduler.is_stopped and (left := begun()):
        wait([binary for job in left if not job.new_trials for binary in job.awaited])
        scheduler.for_each(left, partial(scheduler.tune, until=0))
