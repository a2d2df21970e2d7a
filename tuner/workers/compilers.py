"""The compile workers, which all the problems and GPUs of a run share."""

import threading
from concurrent.futures import Future
from typing import Any

from tuner.core.device import Device
from tuner.core.plan import Launch, Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api import Binary
from tuner.workers import jobs
from tuner.workers.roster import Roster
from tuner.workers.worker import Failure

_COMPILE_SECONDS = 120.0


class Compilers:
    def __init__(self, roster: Roster, count: int) -> None:
        self.count, self._roster = count, roster
        self._threads = roster.threads(count, "tuner-compile")
        self._binaries: dict[Any, Future[None]] = {}
        self._lock = threading.Lock()
        self._own = threading.local()

    def compile(self, problem: Problem, plan: Plan | TorchPlan, device: Device) -> list[Future[None]]:
        """A future for each binary that the plan needs. No binary is compiled twice in a run."""
        if not device.is_gpu or not isinstance(plan, Plan):
            return []
        specs, futures = plan_specs(problem, plan), []
        for launch in nonempty_launches(plan):
            key = device, Binary(launch, specs, device).key
            with self._lock:
                if key not in self._binaries:
                    self._binaries[key] = self._threads.submit(self._compile, launch, specs, device)
            futures.append(self._binaries[key])
        return futures

    def has(self, problem: Problem, plan: Plan, launch: Launch, device: Device) -> bool:
        """Whether this run has already asked for a launch's binary."""
        return (device, Binary(launch, plan_specs(problem, plan), device).key) in self._binaries

    def _compile(self, *arguments: Any) -> None:
        worker = getattr(self._own, "worker", None)
        if worker is None or worker.stopped:
            worker = self._own.worker = self._roster.start_worker(interpret=False)
        try:
            worker.call(_COMPILE_SECONDS, jobs.compile_launch, *arguments)
        except Failure as failure:
            raise Failure("compile_error", failure.reason) from None
