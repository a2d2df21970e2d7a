"""The tensors that a case's candidates run on. They are drawn at random, or are copies of a real call's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tuner.measure.clock import Call
from tuner.measure.compare import Difference
from tuner.runtime.executable import Tensors

# Gets a run's result: tensors that are the same if the result is, and a function that says what is wrong with it.
Inspect = Callable[[Tensors, Callable[[], Difference | None]], None]
# Makes the run of this number, from the right starting values.
CheckedRun = Callable[[int, Inspect], None]


class WrongResult(Exception):
    """The candidate ran, and did something that it must not."""


class Mismatch(WrongResult):
    """The same, where nothing that later candidates rely on has changed, so that the worker can go on."""


class Inputs(ABC):
    sets = 1  # of values, which successive runs take in turn
    mismatch: type[WrongResult] = WrongResult
    reset: Call | None = None  # what must precede each timed launch, where a launch may change its own inputs

    def describe(self, fault: Difference, number: int) -> str:
        """The reason to give for a fault in the run of this number."""
        return str(fault)

    @abstractmethod
    def checked_runs(self, plan: Any) -> AbstractContextManager[CheckedRun]:
        """Leaving it raises `WrongResult` if the runs have changed memory that is not theirs."""

    @abstractmethod
    def repeat_seconds(self, plan: Any) -> float:
        """How long the runs that look for races may take."""

    @abstractmethod
    def timed_calls(self, plan: Any) -> list[Call]:
        """A launch on each copy of the tensors."""
