"""The caller's end of one GPU's timing worker. Cases take turns on it, and a worker that may be damaged is replaced."""

import queue
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from tuner.core.case import Case
from tuner.core.device import Device
from tuner.core.plan import FunctionPlan, Plan, TorchPlan
from tuner.errors import IN_PROCESS, CopiesDoNotFit, TuningError
from tuner.measure.consensus import Consensus
from tuner.measure.copies import InputCopies
from tuner.measure.functions import FunctionInputs, Known
from tuner.measure.runner import TrialRunner
from tuner.measure.same_bits import same_bits
from tuner.runtime.devices import gpu_id
from tuner.runtime.executable import Resources
from tuner.storage.records import KILLED
from tuner.workers import timing_jobs
from tuner.workers.jobs import TIMING_THREAD
from tuner.workers.transport import WithModuleValues
from tuner.workers.worker import Failure, InProcessWorker, Result, Worker, once_more_if_killed

_SET_UP_SECONDS = 600.0
_LOAD_SECONDS = 10.0  # the time that a function may spend on loading its binaries, beyond its timeout
_OUT_OF_MEMORY = ("OutOfMemoryError:", "AcceleratorError: CUDA error: out of memory")  # torch's errors

AnyPlan = Plan | TorchPlan
AnyWorker = Worker | InProcessWorker


class TimingWorker:
    """One GPU's worker, and the thread that serves one case after another on it, in the order in which they came."""

    def __init__(
        self, device: Device, location: torch.device, start_worker: Callable[[bool, bool], AnyWorker], isolated: bool
    ) -> None:
        self.device, self.thread, self.isolated = device, ThreadPoolExecutor(1, TIMING_THREAD), isolated
        self._gpu, self._start_worker = gpu_id(location) if device.is_gpu else None, start_worker
        self._worker: AnyWorker | None = None

    def running(self) -> AnyWorker:
        """Return the worker, after starting a new one if the last has stopped. Only the thread calls this."""
        if self._worker is None or self._worker.stopped:
            self._worker = self._new_worker()
        return self._worker

    def prepare(self) -> None:
        """Start the worker ahead of a case. A failure shows again when a case needs it."""
        if self._gpu and (self._worker is None or self._worker.stopped):
            self.running().call(_SET_UP_SECONDS, timing_jobs.preload)

    def _new_worker(self) -> AnyWorker:
        """Start a worker. It is a thread of this process if no other can open the GPU, as in exclusive compute mode."""
        worker = self._start_worker(not self.device.is_gpu, self.isolated)
        try:
            if self._gpu:
                worker.call(_SET_UP_SECONDS, timing_jobs.attach, self._gpu)
        except Failure as failure:
            worker.stop()
            if not isinstance(worker, Worker) or failure.status == KILLED:
                raise
            worker.replace_if_copy(failure.reason)
            self.isolated = False
            warnings.warn(f"{IN_PROCESS}, because a worker cannot open the GPU: {failure.reason}", stacklevel=1)
            return self._new_worker()
        return worker


class CaseTimer:
    """One case's jobs on a timing worker. They wait in a queue until it is the case's turn, which lasts until `close`.

    Each method returns at once, with a future. Most that take a plan run the `TrialRunner` method of that name.
    """

    def __init__(self, timing: TimingWorker, case: Case) -> None:
        self._timing, self._case = timing, case
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._turn: Future[None] | None = None
        self._lock, self._is_closed, self.is_aborted = threading.RLock(), False, False
        # Only the timing worker's thread changes these.
        self._worker: AnyWorker | None = None  # the one that has this case's inputs
        self._consensus: tuple[Sequence[AnyPlan], Consensus] | None = None
        self._uses_graphs = self._is_set_up = False
        self.ceiling: float | None = None

    @property
    def isolated(self) -> bool:
        return self._timing.isolated

    def set_up(self) -> Future[Any]:
        """Make the inputs for the jobs that follow."""

        def make_inputs() -> None:
            self._is_set_up = False
            self._ready_worker()

        return self._submit(make_inputs)

    def close(self) -> None:
        """End the case's turn once its jobs are done, and wait until the worker has given its memory back."""
        if self._end_turn():
            assert self._turn is not None
            self._turn.result()

    def abort(self) -> None:
        """End the case's turn now, by stopping the worker that has its inputs. Any thread may call this."""
        self.is_aborted = True
        if worker := self._worker:
            worker.stop()
        self._end_turn()

    def _end_turn(self) -> bool:
        """Accept no more jobs, and return whether the turn had begun."""
        with self._lock:
            self._is_closed = True
            self._jobs.put(None)
        return bool(self._turn and not self._turn.cancel())

    def preload(self) -> Future[None]:
        """Have the worker load what it will compare results with, for the time in which it has nothing to run."""
        return self._submit(partial(self._call, _SET_UP_SECONDS, timing_jobs.preload))

    def load(self, plan: AnyPlan) -> Future[None]:
        """Load a plan. The first load builds Triton's launcher, which must not count towards a candidate's timeout."""
        return self._on_runner(_SET_UP_SECONDS, TrialRunner.load, plan)

    def missing_binary(self, plan: FunctionPlan, known: Known, timeout: float) -> Future[Any]:
        """Find the first binary that a function's config lacks. The result is None once the case is closed."""

        def find() -> Any:
            if self._is_closed:
                return None
            self._ready_worker()  # starting the worker settles `self.isolated`
            return self._call(timeout + _LOAD_SECONDS, timing_jobs.missing_binary, plan, known, self.isolated)

        return self._submit(find)

    def use_graphs(self, sample: Sequence[AnyPlan], timeout: float) -> Future[None]:
        """Time a function with CUDA graphs if possible. A failed capture damages its process, so threads never try."""

        def capture() -> None:
            with suppress(Failure):
                job = timing_jobs.on_inputs, FunctionInputs.use_graphs, sample
                self._uses_graphs = self.isolated and self._call(timeout, *job)

        return self._submit(capture)

    def verify(self, plan: AnyPlan, timeout: float) -> Future[None]:
        """Run a plan once before it joins a sample, whatever an earlier sample has agreed on."""

        def run_once() -> None:
            self._consensus = None
            self._call(timeout, timing_jobs.on_inputs, InputCopies.run_once, plan)

        return self._submit(run_once)

    def find_consensus(self, sample: Sequence[AnyPlan], probed: Sequence[str], timeout: float) -> Future[Consensus]:
        def find() -> Consensus:
            self._consensus = None
            self._consensus = (
                sample,
                self._call(timeout, timing_jobs.on_inputs, InputCopies.find_consensus, sample, probed),
            )
            return self._consensus[1]

        return self._submit(find)

    def findings(self) -> Future[Any]:
        return self._on_runner(_SET_UP_SECONDS, TrialRunner.findings)

    def take_over(
        self, findings: Any, sample: Sequence[AnyPlan], consensus: Consensus | None, timeout: float
    ) -> Future[bool]:
        """Go on from what was found on an earlier call. The result is False if that does not hold on this one."""

        def adopt() -> bool:
            if consensus:
                self._call(timeout, timing_jobs.on_inputs, InputCopies.expect, sample, consensus)
                self._consensus = sample, consensus
            return self._call(timeout, timing_jobs.on_runner, TrialRunner.take_over, findings)

        return self._submit(adopt)

    def compare_clocks(self, timeout: float) -> Future[bool]:
        return self._submit(partial(self._call, timeout, timing_jobs.on_inputs, InputCopies.compare_clocks))

    def trial(self, plan: AnyPlan, timeout: float) -> Future[tuple[float, bool, Resources]]:
        return self._on_runner(timeout, TrialRunner.trial, plan)

    def look_for_races(self, plan: AnyPlan, timeout: float) -> Future[Resources]:
        return self._on_runner(timeout, TrialRunner.look_for_races, plan)

    def same_bits(self, plan: AnyPlan, other: AnyPlan, timeout: float) -> Future[bool | None]:
        return self._submit(partial(self._call, timeout, timing_jobs.on_inputs, same_bits, plan, other))

    def final(self, plans: Sequence[AnyPlan], timeout: float) -> Future[list[list[float]]]:
        return self._on_runner(timeout, TrialRunner.final, plans)

    def reference_time(self, timeout: float) -> Future[float | None]:
        return self._on_runner(timeout, TrialRunner.reference_time)

    def _on_runner(self, timeout: float, method: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._submit(partial(self._call, timeout, timing_jobs.on_runner, method, *arguments))

    def _submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._is_closed:
                raise TuningError("the run has ended")
            self._jobs.put((future, job))
            if self._turn is None:
                self._turn = self._timing.thread.submit(self._serve)
                self._turn.add_done_callback(self._fail_waiting_jobs)
        return future

    def _fail_waiting_jobs(self, turn: Future[None]) -> None:
        """Fail the jobs of a case whose turn never came, so that nobody waits for them."""
        with self._lock:
            self._is_closed = True
        while not self._jobs.empty():
            if waiting := self._jobs.get():
                waiting[0].set_exception(TuningError("the run has ended"))

    # In the timing worker's thread

    def _serve(self) -> None:
        while waiting := self._jobs.get():
            try:
                waiting[0].set_result(waiting[1]())
            except BaseException as error:
                waiting[0].set_exception(error)
        worker, self._worker, self._consensus = self._worker, None, None
        if worker is not None and not worker.stopped:
            try:
                worker.call(_SET_UP_SECONDS, timing_jobs.clear)
            except Failure:
                worker.stop()

    def _call(self, timeout: float, job: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return once_more_if_killed(lambda: self._ready_worker().call(timeout, job, *arguments))
        except Failure as failure:
            # A candidate that ran and failed may have damaged the context, the inputs or the references.
            if not failure.harmless:
                self._stop_worker()
            if not self._case.allocates:
                self._refuse_lack_of_memory(failure)
            raise

    def _ready_worker(self) -> AnyWorker:
        try:
            return once_more_if_killed(self._set_up_worker)
        except Failure as failure:
            self._stop_worker()
            self._refuse_lack_of_memory(failure)
            label = self._case.problem.label
            raise TuningError(f"{label}: its inputs and reference could not be made: {failure.reason}") from None

    def _set_up_worker(self) -> AnyWorker:
        if self.is_aborted:
            raise TuningError("the run has ended")
        if (worker := self._timing.running()) is not self._worker or not self._is_set_up:
            case, self._worker, self._is_set_up = self._case, worker, False
            self.ceiling = worker.call(
                _SET_UP_SECONDS,
                timing_jobs.set_up,
                case.problem,
                WithModuleValues(case.inputs(), case.reads),
                self._timing.device,
            )
            if self._consensus:
                worker.call(_SET_UP_SECONDS, timing_jobs.on_inputs, InputCopies.expect, *self._consensus)
            if self._uses_graphs:
                worker.call(_SET_UP_SECONDS, timing_jobs.on_inputs, FunctionInputs.use_graphs, ())
            self._is_set_up = True
        return worker

    def _refuse_lack_of_memory(self, failure: Failure) -> None:
        if failure.reason.startswith(_OUT_OF_MEMORY):
            raise CopiesDoNotFit(f"{self._case.problem.label}: the worker ran out of memory ({failure.reason[:120]})")

    def _stop_worker(self) -> None:
        if self._worker is not None:
            self._worker.stop()
