"""A tuning run: problems one after another, sharing workers and binaries."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from tuner import settings
from tuner.errors import ArgumentError, TuningError
from tuner.registry.device import Device
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.runtime.devices import tuning_device
from tuner.storage.database import Database
from tuner.tuning.display import SearchProgress
from tuner.tuning.entries import describe
from tuner.tuning.final import hold_final, incumbent
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.search import Search
from tuner.tuning.task import Task
from tuner.workers.crew import Crew

INTERPRETER_BYTES = 8 * 2**20
_COPIES = 4  # of a problem's tensors: three sets to verify on, and one at least to time on


@dataclass(frozen=True)
class Request:
    catalogue: Catalogue
    problem: Problem
    calls: int = 1


def tune(
    requests: Sequence[Request], location: torch.device, database: Database, options: Options, *, quiet: bool
) -> Iterator[Tuned | TuningError]:
    """The outcome of each request, in order. One that fails does not stop the others."""
    device = tuning_device(location)
    compilers = settings.workers()
    for request in requests:
        _check_size(request.problem, device, location)
    database.begin([describe(each.catalogue, each.problem, device) for each in requests], force=options.force)
    deadline = time.monotonic() + (options.seconds or math.inf)
    calls_left = sum(request.calls for request in requests)
    with closing(Crew(device, location, compilers)) as crew, closing(SearchProgress(len(requests), quiet)) as progress:
        for request in requests:
            seconds = (deadline - time.monotonic()) * request.calls / calls_left
            calls_left -= request.calls
            task = Task(request.catalogue, request.problem, device, database, crew, options.timeout)
            try:
                yield _tune(task, options, seconds, progress)
            except TuningError as error:
                yield error


def _tune(task: Task, options: Options, seconds: float, progress: SearchProgress) -> Tuned:
    before = len(task.searched)
    search = Search(task, options)
    total = before + search.remaining
    task.on_trial = lambda: progress.update(task.searched)
    progress.start(task.problem.label, total, task.searched)
    search.run(seconds)
    stored = incumbent(task)
    if len(task.searched) > before or not (task.history.settled and stored and stored.instance):
        hold_final(task)
        stored = incumbent(task)
    if stored is None or stored.instance is None:
        raise TuningError(f"{task.problem.label}: another run has just found the winner to be wrong")
    return Tuned(
        instance=stored.instance,
        trials=task.history.trials,
        new_trials=len(task.searched) - before,
        seconds=task.elapsed,
        _subject=task.subject,
        _winner=stored.winner,
    )


def _check_size(problem: Problem, device: Device, location: torch.device) -> None:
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
