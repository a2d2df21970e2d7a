"""Doing, before the first call, all that would make a workload's calls wait."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from pathlib import Path

import torch

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.dispatch.selection import configured_database, select
from tuner.runtime.devices import current_location
from tuner.targets.operation.call import OperationCall
from tuner.targets.operation.dispatcher import Dispatcher, made
from tuner.workers.executor import default_executor
from tuner.workloads.reading import read_workload

# About what starting the workers costs. Binaries that Triton's cache holds are loaded well within it.
_ALONE_SECONDS = 5.0


def warmup(workload: str | os.PathLike[str]) -> None:
    """Choose, compile and load an instance for each problem of a workload file, on the current GPU.

    Calls with those problems then compile nothing. A miss is treated as in a call: under the
    policy `error` it raises here, and under `tune` it is tuned here.
    """
    location = current_location()
    left = [
        (dispatcher, OperationCall(dispatcher._target, request.case.problem, location))
        for request in read_workload(Path(workload))
        for dispatcher in made
        if dispatcher._target.definition is request.target.definition
    ]
    deadline = time.monotonic() + _ALONE_SECONDS
    while left and time.monotonic() < deadline:
        _load(*left.pop(0))
    if left:
        database, device = configured_database(), left[0][1].device
        choices = [
            (call.target, call.problem, select(call.target, call.problem, device, database).instance)
            for _, call in left
        ]
        compile_all(choices, device, location)
    for dispatcher, call in left:
        _load(dispatcher, call)


def _load(dispatcher: Dispatcher, call: OperationCall) -> None:
    """The dispatcher keeps to its choice, though another process may change the predictions."""
    call.load(dispatcher._choice(call).selection.instance)


def compile_all(choices: Sequence[tuple[Target, Problem, Instance]], device: Device, location: torch.device) -> None:
    """Leave the binaries in Triton's cache, on all cores. One that fails here is reported when it is loaded."""
    with default_executor().pool([location], {target for target, _, _ in choices}) as pool:
        plans = [(problem, target.try_plan(problem, instance, device)) for target, problem, instance in choices]
        wait([future for problem, plan in plans if plan for future in pool.compile(problem, plan, device)])
