"""One problem on one device, ready to verify and time plans."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tuner.core.device import Device
from tuner.core.operation import Operation
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.measure.ceiling import ceiling
from tuner.measure.clock import Call, Clock, GraphClock, WallClock, copies_to_overflow_cache, interleave, time_once
from tuner.measure.guarded import Guarded
from tuner.measure.verifier import Verifier
from tuner.runtime.executable import Launches, bind

RACE_RUNS = 100
_SLOW = 1.2  # times the best so far: a candidate whose first sample is above this gets no more
_HOPELESS = 10.0  # times the best so far: a candidate whose single launch is above this gets no graph
_LAUNCH_US = 100.0  # what the host may add to a single launch
# Between two replays the GPU idles for a few microseconds, which must be a small part of one.
_SEARCH_GRAPH_US = 400.0
_FINAL_GRAPH_US = 1500.0
_FINAL_ROUNDS = 15


class BaseBench(ABC):
    """How a trial and a final go, whatever the plans are checked against and timed on."""

    ceiling: float | None = None

    def __init__(self, device: Device, location: torch.device) -> None:
        self._device, self._location = device, location
        self._best = math.inf

    def trial(self, plan: Any) -> tuple[float, bool]:
        """Verify and time. Returns the time, and whether the candidate was dropped early as slow."""
        self._verify(plan, 0)
        calls = self._calls(plan)
        once = self._time_once(calls)
        if once > _HOPELESS * self._best + _LAUNCH_US:
            return once, True
        clock = self._clock(calls, once, _SEARCH_GRAPH_US)
        samples = clock.sample(1)
        if samples[0] > _SLOW * self._best:
            return samples[0], True
        time = statistics.median(samples + clock.sample(4 if self._device.is_gpu else 0))
        self._best = min(self._best, time)
        return time, False

    def look_for_races(self, plan: Any) -> None:
        self._verify(plan, RACE_RUNS)

    def final(self, plans: Sequence[Any]) -> list[list[float]]:
        """Interleaved samples of each plan's time. A hopeless one gets two plain launches."""
        calls = [self._calls(plan) for plan in plans]  # these own the memory that the graphs use
        samples = [[self._time_once(each) for _ in range(2)] for each in calls]
        limit = _HOPELESS * min(map(min, samples)) + _LAUNCH_US
        close = [at for at, once in enumerate(samples) if min(once) <= limit]
        clocks = [self._clock(calls[at], min(samples[at]), _FINAL_GRAPH_US) for at in close]
        for at, each in zip(close, interleave(clocks, _FINAL_ROUNDS if self._device.is_gpu else 3), strict=True):
            samples[at] = each
        return samples

    def _time_once(self, calls: list[Call]) -> float:
        return time_once(calls[0]) if self._device.is_gpu else 0.0

    @abstractmethod
    def _verify(self, plan: Any, repeats: int) -> None:
        """Raise `WrongResult` at a fault in one run or in up to `repeats` more."""

    @abstractmethod
    def _calls(self, plan: Any) -> list[Call]:
        """A call on each copy of the tensors."""

    @abstractmethod
    def _clock(self, calls: list[Call], once: float, duration: float) -> Clock:
        """A clock whose samples last about `duration`, given the time of a single launch."""


class Bench(BaseBench):
    """An operation's problem, on inputs that it draws itself."""

    def __init__(self, operation: Operation, problem: Problem, device: Device, location: torch.device) -> None:
        super().__init__(device, location)
        self._problem = problem
        self.ceiling = ceiling(operation, problem, location) if device.is_gpu else None
        self._verifier = Verifier(operation, problem, location)
        torch.backends.cudnn.benchmark = True  # torch competes at its best, whatever the caller will have set
        copies = copies_to_overflow_cache(problem.min_bytes, location) if device.is_gpu else 1
        self._inputs = [list(problem.make_inputs(location).values()) for _ in range(copies)]
        self._outputs = [[Guarded(spec, location).tensor for spec in problem.outputs.values()] for _ in range(copies)]

    def _verify(self, plan: Plan | TorchPlan, repeats: int) -> None:
        self._verifier.verify(bind(self._problem, plan, self._device, self._location), repeats)

    def _calls(self, plan: Plan | TorchPlan) -> list[Call]:
        executable = bind(self._problem, plan, self._device, self._location)
        if not isinstance(executable, Launches):
            return [partial(executable, inputs) for inputs in self._inputs]
        workspace = [Guarded(spec, self._location).tensor for spec in executable.workspace.values()]
        copies = zip(self._inputs, self._outputs, strict=True)
        return [partial(executable.launch, [*inputs, *outputs, *workspace]) for inputs, outputs in copies]

    def _clock(self, calls: list[Call], once: float, duration: float) -> Clock:
        if self.ceiling is None:
            return WallClock(calls[0])
        estimate = max(1e6 * self._problem.min_bytes / self.ceiling + 3, once - _LAUNCH_US)
        # A kernel that is far from memory-bound gains little from L2, and need not visit every copy.
        calls = calls[: math.ceil(10 * duration / estimate)]
        return GraphClock(calls * math.ceil(duration / (estimate * len(calls))))
