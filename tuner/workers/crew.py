"""The workers of one tuning run: many that compile, and one that verifies and times."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from tuner.errors import TuningError
from tuner.registry.device import Device
from tuner.registry.operation import Operation
from tuner.registry.plan import Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api import Binary
from tuner.workers import jobs
from tuner.workers.helper import helper
from tuner.workers.worker import Failure, Worker

Result = TypeVar("Result")

_COMPILE_SECONDS = 120.0
_PREPARE_SECONDS = 600.0


class Crew:
    """Each worker has a thread that waits for it, so every method returns at once, with futures.

    Workers start when they are first needed, and last for one run: a later run sees edited code.
    """

    def __init__(self, device: Device, location: torch.device, compilers: int) -> None:
        self._device = device
        self._location = location if device.is_gpu else torch.device("cpu")
        self.compilers = compilers
        self._compile_threads = ThreadPoolExecutor(compilers, "tuner-compile")
        self._timing_thread = ThreadPoolExecutor(1, "tuner-time")
        self._binaries: dict[Any, Future[None]] = {}
        self._workers: list[Worker] = []
        self._lock = threading.Lock()
        self._closed = False
        self._own = threading.local()
        # Only the timing thread touches these.
        self._subject: tuple[Operation, Problem] | None = None
        self._timer: Worker | None = None
        self._prepared = False
        self.ceiling: float | None = None

    def compile(self, problem: Problem, plan: Plan | TorchPlan) -> list[Future[None]]:
        """A future for each binary that the plan needs. No binary is compiled twice in a run."""
        if not self._device.is_gpu or not isinstance(plan, Plan):
            return []
        specs, futures = plan_specs(problem, plan), []
        for launch in nonempty_launches(plan):
            key = Binary(launch, specs, self._device).key
            if key not in self._binaries:
                self._binaries[key] = self._compile_threads.submit(self._compile, launch, specs, self._device)
            futures.append(self._binaries[key])
        return futures

    @property
    def compiling(self) -> list[Future[None]]:
        return [future for future in self._binaries.values() if not future.done()]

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

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for threads in (self._compile_threads, self._timing_thread):
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        for threads in (self._compile_threads, self._timing_thread):
            threads.shutdown()

    def _start_worker(self) -> Worker:
        worker = Worker(helper(interpret=not self._device.is_gpu))
        with self._lock:
            if not self._closed:
                self._workers = [*(each for each in self._workers if not each.stopped), worker]
                return worker
        worker.stop()
        raise TuningError("the run has ended")

    def _compile(self, *arguments: Any) -> None:
        worker = getattr(self._own, "worker", None)
        if worker is None or worker.stopped:
            worker = self._own.worker = self._start_worker()
        try:
            worker.call(_COMPILE_SECONDS, jobs.compile_launch, *arguments)
        except Failure as failure:
            raise Failure("compile_error", failure.reason) from None

    def _ready_timer(self) -> Worker:
        assert self._subject is not None
        try:
            if self._timer is None or self._timer.stopped:
                self._timer, self._prepared = self._start_worker(), False
                self._timer.call(_PREPARE_SECONDS, jobs.attach, self._location)
            if not self._prepared:
                self.ceiling = self._timer.call(_PREPARE_SECONDS, jobs.prepare, *self._subject, self._device)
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
