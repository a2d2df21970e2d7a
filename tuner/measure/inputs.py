"""The tensors that a case's candidates run on, with their right results and their clock, and the loop that verifies."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tuner.core.problem import Problem
from tuner.measure.clock import Call, Clock
from tuner.measure.compare import Difference
from tuner.runtime.executable import Tensors

RACE_RUNS = 100  # further runs of a finalist

# Gets a run's result: tensors that are equal if the results are, and a function that says what is wrong with it.
Inspect = Callable[[Tensors, Callable[[], Difference | None]], None]
# Makes the run with this number, from the right starting values.
CheckedRun = Callable[[int, Inspect], None]
# Each result of a run by name: its flat values, and a mask of those that were written.
Results = dict[str, tuple[torch.Tensor, torch.Tensor]]


class WrongResult(Exception):
    """The candidate ran, and did something that it must not."""


class Mismatch(WrongResult):
    """A wrong result that has changed nothing that later candidates rely on, so the worker can go on."""


class Inputs(ABC):
    """What a case supplies to the timing worker."""

    sets = 1  # of values, which successive runs take in turn
    mismatch: type[WrongResult] = WrongResult
    has_large_tensors = False

    @abstractmethod
    def checked_runs(self, plan: Any) -> AbstractContextManager[CheckedRun]:
        """Provide a plan's runs. Leaving the context raises `WrongResult` if they changed memory that is not theirs."""

    @abstractmethod
    def results(self, plans: Sequence[Any], draw: int) -> list[Results]:
        """Run each plan on the same values. Draw 0 has the case's own, and any other has random floats of all sizes."""

    @abstractmethod
    def repeat_seconds(self, plan: Any) -> float:
        """Return how long the runs that look for races may take."""

    @abstractmethod
    def timed_calls(self, plan: Any) -> list[Call]:
        """Load a plan, and return a launch of it on each copy of the tensors."""

    @abstractmethod
    def time_once(self, call: Call) -> float:
        """Return the time of a single launch, or 0 if the clock needs no such estimate."""

    @abstractmethod
    def clock(self, plan: Any, calls: list[Call], once: float, duration: float) -> Clock:
        """Return a clock whose samples last about `duration` microseconds, given the time of a single launch."""

    def comparable_calls(self, plans: Sequence[Any]) -> list[list[Call]]:
        """Return the calls to time for each plan, all made in the same way."""
        return [self.timed_calls(plan) for plan in plans]

    def ceiling(self, problem: Problem) -> float | None:
        """Return the most bytes a second that the GPU could reach on the problem, if that is known."""
        return None

    def reference_time(self) -> float | None:
        """Time the reference, if it is the user's own way to compute the result."""
        return None

    def findings(self) -> Any:
        """Return what a paused tuning keeps of these inputs: a digest of their values, and a user's clock's times."""
        return None

    def take_over(self, findings: Any) -> bool:
        """Adopt an earlier call's `findings`. Return False if this call's values do not match their digest."""
        return True

    def end_job(self) -> None:  # noqa: B027
        """Undo what a job has changed in memory that belongs to the program."""

    def describe(self, fault: Difference, number: int) -> str:
        """Return the reason to give for a fault in the run with this number."""
        return str(fault)


def verify(inputs: Inputs, plan: Any, repeats: int = 0) -> None:
    """Raise `WrongResult` at the first fault. A result that equals one that has passed is not compared again."""
    passed: dict[int, Tensors] = {}

    def inspect(number: int, results: Tensors, find_fault: Callable[[], Difference | None]) -> None:
        known = passed.get(number % inputs.sets)
        if known is None or len(known) != len(results) or not all(map(torch.equal, results, known)):
            if fault := find_fault():
                raise inputs.mismatch(inputs.describe(fault, number) + f", in run {number + 1}" * (known is not None))
            passed[number % inputs.sets] = [result.clone() for result in results] if repeats else []

    deadline = math.inf
    with inputs.checked_runs(plan) as run:
        for number in range(inputs.sets + repeats):
            if number == inputs.sets:
                deadline = time.monotonic() + inputs.repeat_seconds(plan)
            if time.monotonic() >= deadline:
                break
            run(number, partial(inspect, number))
