"""Runs a tuning: submits its cases to the workers that all runs share, and waits for their outcomes."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from tuner import settings
from tuner.core.case import DeviceMemory
from tuner.core.device import Device
from tuner.errors import CopiesDoNotFit, LeftAlone, NotReached, Paused, TuningError
from tuner.forks import delaying_forks
from tuner.history.evidence import add_missing_evidence
from tuner.history.history import problem_key
from tuner.storage.database import Database
from tuner.tuning.budget import tune_within_budget
from tuner.tuning.by_traffic import tune_by_traffic
from tuner.tuning.options import Options
from tuner.tuning.progress import SearchProgress
from tuner.tuning.result import Tuned
from tuner.tuning.scheduler import Job, Scheduler, run_together
from tuner.tuning.task import Place, Request
from tuner.workers.executor import Executor


def tune(
    requests: Sequence[Request],
    executor: Executor,
    locations: Sequence[torch.device],
    database: Database,
    options: Options,
    *,
    quiet: bool,
) -> list[Tuned | TuningError]:
    """Return the outcome of each request, in order, for each GPU model. One that fails does not stop the others."""
    settings.workers()  # a bad setting is refused before anything is stored
    places: dict[Device, list[Place]] = {}
    for location in locations:
        places.setdefault(device := executor.device(location), []).append((device, location))
    jobs = {}
    for device, [(_, location), *_] in places.items():
        memory = functools.cache(functools.partial(executor.memory, location))
        jobs[device] = [
            Job(number, request, _refusal(request, device, memory)) for number, request in enumerate(requests, 1)
        ]
    forced = [
        problem_key(request.target, request.case.problem, device)
        for device in places
        for request in requests
        if options.force
    ]
    database.begin(forced, force=options.force)
    examples = {request.target: request.case.problem for request in requests}
    with executor.pool(examples) as pool, closing(SearchProgress() if quiet else _bar(len(requests))) as progress:
        schedulers = [Scheduler(jobs[device], pool, places[device], database, options, progress) for device in places]
        policy = _policy(requests, options)
        try:
            run_together([functools.partial(policy, scheduler) for scheduler in schedulers])
        except BaseException:
            for scheduler in schedulers:
                scheduler.stop()
            raise
    every_job = [job for device in places for job in jobs[device]]
    ended = [job for job in every_job if not isinstance(job.outcome, Paused)]
    if unsettled := [job.key for job in ended if job.key and (options.force or not isinstance(job.outcome, Tuned))]:
        database.finish(unsettled)
    for target, problem in examples.items():
        for device in places if target.restore(target.key(problem)) else ():
            add_missing_evidence(database, target, device)
    return [job.outcome or NotReached(job.request.case.problem.label) for job in every_job]


def _bar(problems: int) -> SearchProgress:
    with delaying_forks():
        from tuner.tuning.progress_bar import ProgressBar
    return ProgressBar(problems)


def _policy(requests: Sequence[Request], options: Options) -> Callable[[Scheduler], None]:
    if any(request.case.incumbent and not request.recheck for request in requests):
        return tune_by_traffic
    return tune_within_budget if options.seconds and len(requests) > 1 else Scheduler.tune_in_order


def _refusal(request: Request, device: Device, memory: DeviceMemory) -> TuningError | None:
    """Return an error that stops only this request, or None. A problem over the size limit is bad input and raises."""
    if request.case.is_left_alone:
        return LeftAlone(request.case.skip_reason)
    if request.case.skip_reason:
        return TuningError(f"{request.target.name}: {request.case.problem.label}: {request.case.skip_reason}")
    try:
        request.case.check_memory(device, memory)
    except CopiesDoNotFit as error:
        return CopiesDoNotFit(f"{request.target.name}: {error}")
    return None
