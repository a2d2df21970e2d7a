"""Verifies and times the plans of one case on one device, inside the timing worker."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.measure.clock import LAUNCH_US, Call, interleave
from tuner.measure.inputs import RACE_RUNS, Inputs, verify
from tuner.runtime.executable import Resources, resources

_SLOW = 1.2  # times the best so far: a candidate whose first sample is above this gets no more
_VERY_SLOW = 10.0  # times the best so far: a candidate whose single launch is above this gets no clock
# A sample's length. Between two replays the GPU idles for a few microseconds, which must be a small part of one.
_SEARCH_SAMPLE_US = 400.0
_FINAL_SAMPLE_US = 1500.0
_FIRST_ROUNDS, _FURTHER_ROUNDS = 5, 10  # of a final
_CONTENDING = 1.03  # times the leader's slowest sample: a finalist with none below this gets no further rounds


class TrialRunner:
    def __init__(self, problem: Problem, inputs: Inputs, device: Device, location: torch.device) -> None:
        self._problem, self.inputs, self._device, self._location = problem, inputs, device, location
        self._best_us = math.inf

    def load(self, plan: Any) -> None:
        self.inputs.timed_calls(plan)

    def trial(self, plan: Any) -> tuple[float, bool, Resources]:
        """Verify and time a plan. Returns the time, whether it was dropped early as slow, and what its binaries use."""
        verify(self.inputs, plan)
        [calls] = self.inputs.comparable_calls([plan])
        return *self._time(plan, calls), resources(self._problem, plan, self._device, self._location)

    def look_for_races(self, plan: Any) -> Resources:
        verify(self.inputs, plan, RACE_RUNS)
        return resources(self._problem, plan, self._device, self._location)

    def final(self, plans: Sequence[Any]) -> list[list[float]]:
        """Return interleaved samples of each plan's time. A very slow plan gets only two plain launches."""
        inputs = self.inputs
        calls = inputs.comparable_calls(plans)  # these own the memory that the graphs use
        samples = [[inputs.time_once(launches[0]) for _ in range(2)] for launches in calls]
        limit = _VERY_SLOW * min(map(min, samples)) + LAUNCH_US
        close = [at for at, once in enumerate(samples) if min(once) <= limit]
        clocks = {at: inputs.clock(plans[at], calls[at], min(samples[at]), _FINAL_SAMPLE_US) for at in close}
        first = interleave(list(clocks.values()), _FIRST_ROUNDS if self._device.is_gpu else 3)
        for at, times in zip(close, first, strict=True):
            samples[at] = times
        slowest = _CONTENDING * min(max(samples[at]) for at in close)
        if self._device.is_gpu and len(close := [at for at in close if min(samples[at]) <= slowest]) > 1:
            for at, times in zip(close, interleave([clocks[at] for at in close], _FURTHER_ROUNDS), strict=True):
                samples[at] += times
        return samples

    def reference_time(self) -> float | None:
        return self.inputs.reference_time()

    def findings(self) -> Any:
        return self.inputs.findings()

    def take_over(self, findings: Any) -> bool:
        return self.inputs.take_over(findings)

    def _time(self, plan: Any, calls: list[Call]) -> tuple[float, bool]:
        once = self.inputs.time_once(calls[0])
        if once > _VERY_SLOW * self._best_us + LAUNCH_US:
            return once, True
        clock = self.inputs.clock(plan, calls, once, _SEARCH_SAMPLE_US)
        samples = clock.sample(1)
        if samples[0] > _SLOW * self._best_us:
            return samples[0], True
        time = statistics.median(samples + clock.sample(4 if self._device.is_gpu else 0))
        self._best_us = min(self._best_us, time)
        return time, False
