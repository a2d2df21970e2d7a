"""What works for one GPU in a run: its own worker that verifies and times, and the compilers that all share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from tuner.core.device import Device
from tuner.core.operation import Operation
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.errors import TuningError
from tuner.measure.bench import BaseBench, Bench
from tuner.workers import jobs
from tuner.workers.compilers import Compilers
from tuner.workers.roster import TIMING_THREAD, Roster
from tuner.workers.worker import Failure, LocalWorker, Result, Worker

PREPARE_SECONDS = 600.0


class NoBench(TuningError):
    """A problem's bench could not be made."""

    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__(message)
        self.failure = failure

    def __reduce__(self) -> Any:
        return TuningError, self.args


class Crew:
    """Every method returns at once, with a future."""

    def __init__(self, device: Device, location: torch.device, roster: Roster, compilers: Compilers) -> None:
        self.device, self.roster, self.compilers = device, roster, compilers
        self._location = location if device.is_gpu else torch.device("cpu")
        self._timing_thread = roster.threads(1, TIMING_THREAD)
        # Only the timing thread touches these.
        self._subject: tuple[str, jobs.MakeBench] | None = None
        self._timer: Worker | LocalWorker | None = None
        self._prepared = False
        self.ceiling: float | None = None

    def prepare(self, operation: Operation, problem: Problem) -> Future[None]:
        """Draw fresh inputs for the jobs that follow."""
        return self.set_up(problem.label, partial(Bench, operation, problem))

    def set_up(self, label: str, make_bench: jobs.MakeBench, *, made: bool = False) -> Future[None]:
        """The jobs that follow are for this bench. If the worker's is as good as `made`, only a new worker makes it."""

        def switch() -> None:
            self._subject, self._prepared = (label, make_bench), self._prepared and made
            self._ready_timer()

        return self._timing_thread.submit(switch)

    def clear(self) -> Future[None]:
        """Give the bench's memory back."""

        def clear() -> None:
            self._subject = None
            if self._timer is not None and not self._timer.stopped:
                self._timer.call(PREPARE_SECONDS, jobs.clear)

        return self._timing_thread.submit(clear)

    def trial(self, plan: Plan | TorchPlan, timeout: float) -> Future[tuple[float, bool]]:
        return self.ask(timeout, BaseBench.trial, plan)

    def look_for_races(self, plan: Plan | TorchPlan, timeout: float) -> Future[None]:
        return self.ask(timeout, BaseBench.look_for_races, plan)

    def final(self, plans: Sequence[Plan | TorchPlan], timeout: float) -> Future[list[list[float]]]:
        return self.ask(timeout, BaseBench.final, plans)

    def ask(self, timeout: float, method: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Call the bench's method of this name. The name alone travels, which is quicker."""
        return self._timing_thread.submit(self._ask, timeout, method.__name__, *arguments)

    def _ready_timer(self) -> Worker | LocalWorker:
        assert self._subject is not None
        label, make_bench = self._subject
        try:
            if self._timer is None or self._timer.stopped:
                self._timer, self._prepared = self.roster.start_worker(interpret=not self.device.is_gpu), False
                self._timer.call(PREPARE_SECONDS, jobs.attach, self._location)
            if not self._prepared:
                self.ceiling = self._timer.call(PREPARE_SECONDS, jobs.prepare, make_bench, self.device)
                self._prepared = True
        except Failure as failure:
            self._stop_timer()
            raise NoBench(f"{label}: its inputs and reference could not be made: {failure.reason}", failure) from None
        return self._timer

    def _ask(self, timeout: float, *arguments: Any) -> Any:
        try:
            return self._ready_timer().call(timeout, jobs.on_bench, *arguments)
        except Failure as failure:
            # A candidate that ran and failed may have damaged the context, the inputs or the references.
            if not failure.harmless:
                self._stop_timer()
            raise

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.stop()
