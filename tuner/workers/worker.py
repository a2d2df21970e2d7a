"""The caller's end of a worker process."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

from tuner import settings
from tuner.errors import CannotOpen, CannotSend, TuningError
from tuner.runtime.triton_api.compiler import triton_hash
from tuner.storage.records import KILLED
from tuner.text import one_line, printable
from tuner.workers.helper import Helper, import_path
from tuner.workers.jobs import UNSENT, UNSHARED, WorkerState
from tuner.workers.transport import dumps

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # a faulty candidate never causes these


class Failure(Exception):
    """A job failed. `status` and `reason` are those of the trial that it was for."""

    def __init__(self, status: str, reason: str, harmless: bool = False, traceback: str = "") -> None:
        self.status, self.reason, self.harmless, self.traceback = (
            status,
            one_line(reason),
            harmless,
            printable(traceback),
        )
        super().__init__(self.reason)


def worker_environment() -> dict[str, str]:
    """Return a worker's environment. It has the caller's database and mode, for tuned code that a job may call."""
    return {**os.environ, "TUNER_DB": settings.named_database(), "TUNER_EXACT": str(settings.is_exact())}


def once_more_if_killed(attempt: Callable[[], Result]) -> Result:
    """Call `attempt`, and retry once if its worker was killed. `attempt` must replace a worker that has stopped."""
    try:
        return attempt()
    except Failure as failure:
        if failure.status != KILLED:
            raise
    return attempt()


class Worker:
    """A process that does one job at a time. One thread calls it, and any thread may stop it."""

    def __init__(self, helper: Helper, state: type[WorkerState] = WorkerState, *, interprets: bool = False) -> None:
        self._helper = helper
        self._lock = threading.Lock()
        self._exit_code: int | None = None
        self._connection, worker_end = Pipe()
        # What a worker prints is noise, unless it is the last thing before a crash.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with worker_end:
            self._pid = helper.fork([worker_end.fileno(), self._log.fileno()])
        self._connection.send((import_path(), worker_environment(), None if interprets else triton_hash(), state))

    @property
    def stopped(self) -> bool:
        return self._exit_code is not None

    def call(
        self,
        timeout: float,
        job: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Do a job, or raise `Failure`. Waiting for the GPU's lock does not count towards `timeout`."""
        try:
            message = dumps((job, arguments))
        except Exception as error:
            raise CannotSend(f"it cannot be sent to a worker: {error}") from error
        try:
            status, *details = self._exchange(self._connection, message, timeout)
        except (EOFError, OSError):
            code = self.stop()
            raise Failure(KILLED if -code in _FROM_OUTSIDE else "crash", self._exit_reason(code)) from None
        if status == UNSENT:
            self.replace_if_copy(details[0])
        if status in (UNSENT, UNSHARED):
            raise (CannotSend if status == UNSENT else CannotOpen)(details[0])
        if status != "ok":
            raise Failure(status, *details)
        return details[0]

    def replace_if_copy(self, reason: str) -> None:
        """If the helper is a fork of the caller, retire it and raise `Failure`, so that a new Python gets the retry.

        State inherited from the caller may be what caused the failure.
        """
        if self._helper.is_copy:
            self._helper.retire()
            self.stop()
            raise Failure(KILLED, reason)

    def _exchange(self, connection: Connection, message: bytes, timeout: float) -> tuple[Any, ...]:
        connection.send_bytes(message)
        if (answer := connection.recv())[0] != "started":
            return answer
        if not connection.poll(timeout):
            self.stop()
            return "timeout", f"no answer within {timeout:g} s"
        return connection.recv()

    def stop(self) -> int:
        """Kill the process, wait until it is gone, and return its exit code."""
        with self._lock:
            if self._exit_code is None:
                self._exit_code = -signal.SIGKILL
                with suppress(TuningError):  # workers die with their helper
                    self._exit_code = self._helper.kill(self._pid)
            return self._exit_code

    def _exit_reason(self, code: int) -> str:
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - 300, 0))
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"the worker ended with {cause}", *last_line])

    def __del__(self) -> None:
        self._log.close()


class InProcessWorker:
    """A worker that runs jobs in the calling thread, for cases that cannot be sent. It has no timeout or isolation."""

    stopped = False

    def __init__(self, state: type[WorkerState]) -> None:
        self._state = state()

    def call(self, timeout: float, job: Callable[..., Result], *arguments: Any) -> Result:
        try:
            with self._state.exclusive(), self._state.keeping_global_state():
                return job(self._state, *arguments)
        except Exception as error:
            raise Failure(*self._state.classify(error)) from error

    def stop(self) -> None:
        self.stopped = True
