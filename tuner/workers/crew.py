"""What works for one GPU in a run: its own worker that verifies and times, and the compilers that all share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from tuner.errors import TuningError
from tuner.registry.device import Device
from tuner.registry.operation import Operation
from tuner.registry.plan import Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.workers import jobs
from tuner.workers.compilers import Compilers
from tuner.workers.roster import Roster
from tuner.workers.worker import Failure, Worker

Result = TypeVar("Result")

_PREPARE_SECONDS = 600.0


class Crew:
    """Every method returns at once, with a future."""

    def __init__(self, device: Device, location: torch.device, roster: Roster, compilers: Compilers) -> None:
        self.device, self.roster, self.compilers = device, roster, compilers
        self._location = location if device.is_gpu else torch.device("cpu")
        self._timing_thread = roster.threads(1, "tuner-time")
        # Only the timing thread touches these.
        self._subject: tuple[Operation, Problem] | None = None
        self._timer: Worker | None = None
        self._prepared = False
        self.ceiling: float | None = None

    def prepare(self, operation: Operation, problem: Problem) -> Future[None]:
        """Draw fresh inputs for the jobs that follow."""

        def switch() -> None:
            self._subject, self._prepared = (operation, problem), False
            self._ready_timer()

        return self._timing_thread.submit(switch)

    def trial(self, plan: Plan | TorchPlan, timeout: float) -> Future[tuple[float, bool]]:
        return self._timing_thread.submit(self._time, timeout, jobs.trial, plan)

    def look_for_races(self, plan: Plan | TorchPlan, timeout: float) -> Future[None]:
        return self._timing_thread.submit(self._time, timeout, jobs.look_for_races, plan)

    def final(self, plans: Sequence[Plan | TorchPlan], timeout: float) -> Future[list[list[float]]]:
        return self._timing_thread.submit(self._time, timeout, jobs.final, plans)

    def _ready_timer(self) -> Worker:
        assert self._subject is not None
        try:
            if self._timer is None or self._timer.stopped:
                self._timer, self._prepared = self.roster.start_worker(interpret=not self.device.is_gpu), False
                self._timer.call(_PREPARE_SECONDS, jobs.attach, self._location)
            if not self._prepared:
                self.ceiling = self._timer.call(_PREPARE_SECONDS, jobs.prepare, *self._subject, self.device)
                self._prepared = True
        except Failure as failure:
            self._stop_timer()
            label = self._subject[1].label
            raise TuningError(f"{label}: its inputs and reference could not be made: {failure.reason}") from None
        return self._timer

    def _time(self, timeout: float, job: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._ready_timer().call(timeout, job, *arguments)
        except Failure as failure:
            # A candidate that ran and failed may have damaged the context, the inputs or the references.
            if failure.status != "resources":
                self._stop_timer()
            raise

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.stop()
