"""Choosing, compiling and loading a workload's kernels ahead of time, so that its first calls do not wait."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.dispatch.selection import select
from tuner.errors import ArgumentError
from tuner.registry import kernels
from tuner.runtime.devices import current_location, running_device
from tuner.targets.decorated.base import Decorated
from tuner.targets.decorated.problem import CallCase
from tuner.targets.hard_coded.launching import warm_up
from tuner.targets.hard_coded.target import HardCodedTarget
from tuner.targets.operation.call import OperationCall
from tuner.targets.operation.dispatcher import Dispatcher, all_dispatchers
from tuner.tuning.task import Request
from tuner.workers.executor import default_executor
from tuner.workloads.reading import read_rows

# How long this process loads binaries alone before it starts compile workers, which costs about as much.
# Binaries that are already in Triton's cache load well within this time.
_ALONE_SECONDS = 5.0


class _Step(NamedTuple):
    target: Target
    problem: Problem
    load: Callable[[], None]


def warmup(workload: str | os.PathLike[str]) -> None:
    """Choose, compile and load what each call of a workload file launches, on the current GPU.

    Such calls then compile nothing. A miss is treated as in a call: under the policy `error` it
    raises here, and under `tune` it is tuned here. Import the modules of its decorated kernels first.
    """
    location, by_name = current_location(), defaultdict(list)
    for kernel in kernels():
        by_name[kernel._target.name].append(kernel)
    # A key is tuned on its first row, so the rows that can be tuned come first.
    rows = sorted(read_rows(Path(workload)), key=lambda row: bool(row.case.skip_reason))
    left = deque(step for row in rows for step in _steps(row, by_name[row.target.name], location))
    deadline, device = time.monotonic() + _ALONE_SECONDS, running_device(location)
    while left and time.monotonic() < deadline:
        left.popleft().load()
    if left and device.is_gpu and not settings.is_disabled():
        choices = [(target, problem, select(target, problem, device).instance) for target, problem, _ in left]
        compile_all(choices, device)
    for step in left:
        step.load()


def _steps(request: Request, named: Sequence[Decorated[Any]], location: torch.device) -> Iterator[_Step]:
    """Yield a load step for each kernel or dispatcher that may receive the request's call.

    Each of them then keeps the config that it chose, even if the predictions change later.
    """
    case = request.case
    if isinstance(target := request.target, HardCodedTarget) and case.saved_call:
        launch = target.restored(case.saved_call)[0]
        yield _Step(target, case.problem, partial(warm_up, target.jit, launch.grid, launch.args, dict(launch.kwargs)))
    elif isinstance(case, CallCase) and case.saved_call:
        for kernel in named:
            with suppress(ArgumentError):  # another kernel of the same name
                own = kernel._target
                saved = case if own is target else own.saved_case(case.saved_call, case.values_file)
                yield _Step(own, saved.problem, partial(kernel._warm_up, saved))
    for dispatcher in all_dispatchers:
        if dispatcher._target.definition is request.target.definition:
            call = OperationCall(dispatcher._target, case.problem, location)
            yield _Step(call.target, call.problem, partial(_load, dispatcher, call))


def _load(dispatcher: Dispatcher, call: OperationCall) -> None:
    call.load(dispatcher._choice(call).selection.instance)


def compile_all(choices: Sequence[tuple[Target, Problem, Instance]], device: Device) -> None:
    """Compile the choices into Triton's cache, on all cores. A failure is reported later, when the binary is loaded."""
    with default_executor().pool({target for target, _, _ in choices}) as pool:
        plans = [(problem, target.try_plan(problem, instance, device)) for target, problem, instance in choices]
        wait([future for problem, plan in plans if plan for future in pool.compile(problem, plan, device)])
