"""The workers that all runs share: one for each core that compiles, and one for each GPU that verifies and times.

Each has a thread that waits for it, so that a run only submits work and gets futures. They start when first needed.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from tuner import settings
from tuner.core.case import Case
from tuner.core.device import Device
from tuner.core.family import Family, Instance
from tuner.core.plan import FunctionPlan, Launch, Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.errors import TuningError
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api.binary import Binary
from tuner.runtime.triton_api.shared_memory import TooLarge
from tuner.storage.records import KILLED
from tuner.workers.helper import compile_helper, helper
from tuner.workers.jobs import Sent, WorkerState, build_launcher, compile_in_process, compile_in_thread, use_idle_cores
from tuner.workers.timing import CaseTimer, TimingWorker
from tuner.workers.timing_jobs import MissingBinary, TimingState
from tuner.workers.worker import Failure, InProcessWorker, Worker, once_more_if_killed

_COMPILE_SECONDS = 120.0
_MOST_BINARIES = 256  # per config of a function. Any more are compiled by the process that launches them

Compiling = Future[TooLarge | None]


class WorkerPool:
    """The compile and timing workers. Unless `isolated`, they are threads, with no protection from crashes or hangs."""

    def __init__(self, cores: int, *, isolated: bool) -> None:
        self.cores, self._isolated, self.closed = cores, isolated, False
        # The instances tried on any problem so far, whose binaries the next problem may reuse.
        self.tried: dict[Family, dict[Instance, None]] = defaultdict(dict)
        self._workers: list[Worker | InProcessWorker] = []
        self._timers: dict[torch.device, TimingWorker] = {}
        self._compile_threads, self._thread_local = ThreadPoolExecutor(cores, "tuner-compile"), threading.local()
        self._binaries: dict[Hashable, list[Compiling]] = {}
        self._launchers: dict[Hashable, Compiling] = {}
        self._known: dict[Device, dict[str, TooLarge | None]] = defaultdict(dict)  # the binaries of functions
        self._lock = threading.RLock()

    def timer(self, case: Case, device: Device, location: torch.device) -> CaseTimer:
        """Submit a case to a GPU. It takes its turn with its first job, and its caller must close or abort it."""
        return CaseTimer(self._timing(device, location), case)

    def start_timing_worker(self, device: Device, location: torch.device) -> None:
        """Have a GPU's timing worker get ready for a case that comes later. This does not wait."""
        (timing := self._timing(device, location)).thread.submit(timing.prepare)

    def _timing(self, device: Device, location: torch.device) -> TimingWorker:
        with self._lock:
            if location not in self._timers:
                self._timers[location] = TimingWorker(device, location, self._timing_worker, self._isolated)
            return self._timers[location]

    def compile(self, problem: Problem, plan: Plan | TorchPlan, device: Device) -> list[Compiling]:
        """Start building each binary and launcher that a plan needs, once only, and return their futures."""
        if not device.is_gpu or not isinstance(plan, Plan):
            return []
        specs, futures = plan_specs(problem, plan), []
        for launch in nonempty_launches(plan):
            binary = Binary(launch, specs, device)
            with self._lock:
                if (key := (device, binary.key)) not in self._binaries:
                    self._binaries[key] = self._start_compile(source := binary.source, source.launcher_key)
                futures += self._binaries[key]
        return futures

    def compile_function(self, timer: CaseTimer, device: Device, plan: FunctionPlan, timeout: float) -> Compiling:
        """Compile the binaries that a function's config launches, one after another.

        The timing worker runs the config up to a launch with no binary, a compile worker builds that, and so on.
        A compile that fails is left to fail again in the function, which may expect that.
        """
        done: Compiling = Future()
        known, steps = self._known[device], itertools.count()

        def then(future: Future[Any], step: Callable[[Any], None]) -> None:
            def guarded(ended: Future[Any]) -> None:
                try:
                    step(ended)
                except BaseException as error:
                    done.set_exception(error)

            future.add_done_callback(guarded)

        def find() -> None:
            then(timer.missing_binary(plan, dict(known), timeout), start)

        def start(found: Future[MissingBinary | None]) -> None:
            if (needed := found.result()) is None or next(steps) == _MOST_BINARIES:
                return done.set_result(None)
            with self._lock:
                if (key := (device, needed.name)) not in self._binaries:
                    self._binaries[key] = self._start_compile(needed.source, needed.launcher_key)
                binary, *launcher = self._binaries[key]
            then(binary, lambda _: then([binary, *launcher][-1], lambda _: note(needed.name, binary)))

        def note(name: str, binary: Compiling) -> None:
            known[name] = None if binary.exception() else binary.result()
            find()

        find()
        return done

    def _start_compile(self, source: Sent | None, launcher_key: Hashable) -> list[Compiling]:
        """Start compiling a binary, and in parallel the launcher that its first launch would otherwise wait for."""
        submit, job = self._compile_threads.submit, compile_in_process if self._isolated else compile_in_thread
        if launcher_key is not None and launcher_key not in self._launchers:
            self._launchers[launcher_key] = submit(self._compile, build_launcher, source)
        binary = submit(self._compile, job, source)
        return [binary, *([] if launcher_key is None else [self._launchers[launcher_key]])]

    def has_binary(self, problem: Problem, plan: Plan, launch: Launch, device: Device) -> bool:
        """Return whether a launch's binary has already been requested."""
        return (device, Binary(launch, plan_specs(problem, plan), device).key) in self._binaries

    def forget_failures(self) -> None:
        """Let a compile that has failed be tried again by a later run."""
        with self._lock:
            failed = [
                key for key, jobs in self._binaries.items() if any(job.done() and job.exception() for job in jobs)
            ]
            for key in failed:
                del self._binaries[key]
            if failed:
                self._launchers.clear()

    def close(self) -> None:
        with self._lock:
            self.closed = True
        thread_pools = [self._compile_threads, *(timer.thread for timer in self._timers.values())]
        for thread_pool in thread_pools:
            thread_pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        for thread_pool in thread_pools:
            thread_pool.shutdown()

    def _timing_worker(self, interpret: bool, isolated: bool) -> Worker | InProcessWorker:
        return self._register_worker(
            Worker(helper(interpret), TimingState, interprets=interpret) if isolated else InProcessWorker(TimingState)
        )

    def _register_worker(self, worker: Worker | InProcessWorker) -> Worker | InProcessWorker:
        with self._lock:
            if not self.closed:
                self._workers = [*(other for other in self._workers if not other.stopped), worker]
                return worker
        worker.stop()
        raise TuningError("the run has ended")

    def _compile(self, job: Callable[..., TooLarge | None], source: Sent | None) -> TooLarge | None:
        def attempt() -> TooLarge | None:
            worker = getattr(self._thread_local, "worker", None)
            if worker is None or worker.stopped:
                worker = Worker(compile_helper()) if self._isolated else InProcessWorker(WorkerState)
                self._thread_local.worker = self._register_worker(worker)
                if self._isolated and settings.is_background():
                    worker.call(_COMPILE_SECONDS, use_idle_cores)
            return worker.call(_COMPILE_SECONDS, job, source)

        try:
            return None if source is None else once_more_if_killed(attempt)
        except Failure as failure:
            status = KILLED if failure.status == KILLED else "compile_error"
            raise Failure(status, failure.reason, traceback=failure.traceback) from None
