"""Doing, before the first call, all that would make a workload's calls wait."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.prediction.plans import try_plan
from tuner.runtime.devices import current_location, running_device
from tuner.targets.operation.call import Call
from tuner.targets.operation.dispatcher import made
from tuner.workers.compilers import Compilers
from tuner.workers.roster import Roster
from tuner.workloads.reading import read_workload

# About what starting the workers costs. Binaries that Triton's cache holds are loaded well within it.
ALONE_SECONDS = 5.0


def warmup(workload: str | os.PathLike[str]) -> None:
    """Choose, compile and load an instance for each problem of a workload file, on the current GPU.

    Calls with those problems then compile nothing. A miss is treated as in a call: under the
    policy `error` it raises here, and under `tune` it is tuned here.
    """
    location = current_location()
    device = running_device(location)
    calls = [
        (dispatcher, Call(request.problem, location, (), ()))
        for request in read_workload(Path(workload))
        for dispatcher in made
        if dispatcher.operation is request.target.operation
    ]
    left = [(dispatcher, call, dispatcher._choose(call)) for dispatcher, call in calls]
    deadline = time.monotonic() + ALONE_SECONDS
    while left and time.monotonic() < deadline:
        dispatcher, call, selection = left.pop()
        dispatcher._warm(call, selection)
    compile_all([(each._target, call.problem, selection.instance) for each, call, selection in left], device)
    for dispatcher, call, selection in left:
        dispatcher._warm(call, selection)


def compile_all(choices: Sequence[tuple[Target, Problem, Instance]], device: Device) -> None:
    """Leave the binaries in Triton's cache, on all cores. One that fails here is reported when it is loaded."""
    with closing(Roster()) as roster:
        compilers = Compilers(roster, settings.workers())
        plans = [(problem, try_plan(target, problem, instance, device)) for target, problem, instance in choices]
        wait([future for problem, plan in plans if plan for future in compilers.compile(problem, plan, device)])
