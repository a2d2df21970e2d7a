"""Verifying a candidate: once on each set of values, and for a finalist many more times, to find races."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tuner.measure.compare import Difference
from tuner.measure.inputs import Inputs
from tuner.runtime.executable import Tensors

RACE_RUNS = 100


def verify(inputs: Inputs, plan: Any, repeats: int = 0) -> None:
    """Raise `WrongResult` at the first fault. A result that equals one that has passed is not compared again."""
    passed: dict[int, Tensors] = {}

    def inspect(number: int, results: Tensors, find_fault: Callable[[], Difference | None]) -> None:
        known = passed.get(number % inputs.sets)
        if known is None or len(known) != len(results) or not all(map(torch.equal, results, known)):
            if fault := find_fault():
                raise inputs.mismatch(inputs.describe(fault, number) + f", in run {number + 1}" * (known is not None))
            passed[number % inputs.sets] = [each.clone() for each in results] if repeats else []

    deadline = math.inf
    with inputs.checked_runs(plan) as run:
        for number in range(inputs.sets + repeats):
            if number == inputs.sets:
                deadline = time.monotonic() + inputs.repeat_seconds(plan)
            if time.monotonic() >= deadline:
                break
            run(number, partial(inspect, number))
