"""A case is one call to tune on. It supplies its inputs, its reference and its clock to the shared pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from tuner.core.code import Read
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem

DeviceMemory = Callable[[], tuple[int, int]]  # returns a GPU's free bytes and its total bytes


@dataclass(frozen=True, kw_only=True)
class Checks:
    """How a target's candidates are verified and timed. `Operation` and `autotune` describe the fields."""

    reference: Callable[..., Any] | None  # with none, the result that most candidates agree on is the right one
    tolerance: float | Callable[[Any], float | None] | None
    verify: bool = True
    eager_rounds: bool = False
    arithmetic: Callable[[Any], tuple[str, int]] | None = None
    multiplies: bool = False  # the code has a `tl.dot`, so it may round intermediate values to the operands' dtype
    loops: bool = False  # the code has a `while`, so it may spin on an integer that it was given
    atomics: frozenset[str] = frozenset()  # the atomics that the code uses, such as "atomic_add"
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    reset_to_zero: Sequence[str] = ()
    restored: Sequence[str] = ()  # the tensors that `restore_value` names
    do_bench: Callable[..., Any] | None = None
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # the device types and dtypes of a function's call

    def tolerance_for(self, problem: Problem) -> float | None:
        return self.tolerance(problem) if callable(self.tolerance) else self.tolerance


class CaseWorkers(Protocol):
    """The part of the workers' interface that a case uses to compile its plans and to choose its clock."""

    def compile_launches(self, plan: Any) -> list[Future[Any]]:
        """Compile the launches that a plan lists."""

    def compile_by_running(self, plan: Any) -> list[Future[Any]]:
        """Run a plan in the timing worker, and compile each launch that it turns out to make."""

    def has_binary(self, plan: Any) -> bool:
        """Return whether the binary of a plan's main launch has already been asked for."""

    def use_graphs(self, plans: Sequence[Any]) -> None:
        """Time this case by replaying CUDA graphs, if all of these plans can be captured."""


class Case(ABC):
    """One call to tune on, subclassed for each kind of target. The defaults suit plans that list their launches."""

    problem: Problem
    checks: Checks
    skip_reason: str | None = None  # why the case cannot be run
    is_left_alone = False  # it has a `skip_reason`, and that is no failure
    # The candidate that the program runs today. Another replaces it only by a clear gain, and if it loses on no call.
    incumbent: str | None = None
    # The default is a launch as its author wrote it, and gives the right result. Each other candidate changes some of
    # its options, and the search goes from one candidate to its `neighbours`.
    follows_author = False
    saved_call: str | None = None  # the call as JSON, from which `Target.stored_case` makes the case again
    values_file: Path | None = None  # holds the integer tensors of the saved call
    reads: Collection[Read] = ()  # the names in modules and classes that its code uses
    is_live = False  # the case has the values of a call that is waiting for its winner
    needs_sample = False  # a sample of the candidates must run first, to settle the right result or the clock
    allocates = True  # its candidates allocate memory, so running out of it is their failure and not the case's
    has_floor = True  # its problem's bytes are the fewest that must move, so a search can stop at the ceiling
    has_fresh_inputs = False  # each set-up draws new inputs, so the final can verify on other values

    @abstractmethod
    def inputs(self) -> Callable[[Device, torch.device], Any]:
        """Return a function that a timing worker calls to make the `Inputs`, which verify and time the plans."""

    @abstractmethod
    def check_memory(self, device: Device, memory: DeviceMemory) -> None:
        """Raise `NotEnoughMemory` if the tensors, with the copies that tuning makes, do not fit the device."""

    def compile(self, workers: CaseWorkers, plan: Any) -> list[Future[Any]]:
        """Start compiling the binaries of a plan on a GPU, and return a future for each."""
        return workers.compile_launches(plan)

    def is_compiled(self, workers: CaseWorkers, plan: Any) -> bool:
        """Return whether a plan that another problem has tried is likely to need no compile here."""
        return workers.has_binary(plan)

    def choose_clock(self, workers: CaseWorkers, plans: Sequence[Any]) -> None:  # noqa: B027
        """Settle how the candidates are timed on a GPU, given the plans of a sample that runs."""

    def neighbours(self, candidate: Instance, registers: int | None, device: Device) -> Sequence[Instance]:
        """Return the candidates to try next if this one is the fastest. `registers` is None until it has run."""
        return ()

    def call_to_store(self) -> str | None:
        """Return the saved call as the database may hold it, with none of the user's values in it."""
        return self.saved_call

    def without_data(self, reason: str) -> str:
        """Return a failure's reason as it may be stored, with none of the user's values in it."""
        return reason

    def worker_only_failure(self, device: Device) -> str:
        """Return the status with which every candidate fails if the workers lack state that the caller has."""
        return "compile_error" if device.is_gpu else "error"
