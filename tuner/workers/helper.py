"""The processes that import what workers need once, and then fork workers in milliseconds.

The caller cannot fork them itself, since it has usually started CUDA, and `multiprocessing` would
run its script again. A helper never touches the GPU, stays for the life of the caller, and kills
all its workers when the caller ends, however that happens.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tuner.errors import TuningError
from tuner.forks import ProcessLock
from tuner.processes import Process
from tuner.startup.sitecustomize import VARIABLE

_START = "import sys; sys.path[:] = sys.argv[4:]; from tuner.workers.server import serve; serve(*sys.argv[1:4])"
_DETACH = '"$@" >/dev/null & echo $!'  # the shell ends at once, and leaves the helper to the system

TIMING_JOBS, _COMPILE_JOBS = "tuner.workers.timing_jobs", "tuner.workers.jobs"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def may_have_gpu() -> bool:
    """Return whether this host has a GPU driver, without importing torch or starting CUDA."""
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")


class Helper:
    """The caller's end of a helper process. Threads may share it."""

    is_copy = False  # whether the process is a fork of the caller rather than a new Python

    def __init__(self, process: Process, connection: socket.socket) -> None:
        self._process, self._socket, self._lock = process, connection, threading.Lock()
        self._used = False

    def start(self) -> bool:
        """Have the helper import what it lacks, without waiting. Return False if it can no longer serve."""
        return self._process.is_alive()

    def retire(self) -> None:
        """Stop using this helper for new workers."""
        with _helpers_lock:
            for key in [key for key, registered in _helpers.items() if registered is self]:
                del _helpers[key]

    def fork(self, descriptors: Sequence[int]) -> int:
        """Start a worker on a connection and a log file. Returns its process id."""
        return self._request("fork", descriptors)

    def kill(self, pid: int) -> int:
        """Kill a worker and all that it started. Returns its exit code, negative for a signal."""
        return self._request(pid, ())

    def _request(self, message: Any, descriptors: Sequence[int]) -> int:
        with self._lock, suppress(OSError):
            self._used = True
            socket.send_fds(self._socket, [json.dumps(message).encode()], descriptors)
            if reply := self._socket.recv(64):
                return int(reply)
        raise TuningError("the helper process that starts workers has ended")

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if not self._used:  # it has no workers, and may still be importing
            self._process.kill()
        self._process.wait()


_helpers: dict[tuple[int, bool, str], Helper] = {}  # by the caller, whether they interpret, and their jobs
_started: list[tuple[int, Helper]] = []  # every helper started, with its caller's process id
_helpers_lock = ProcessLock()


def helper(interpret: bool, jobs: str = TIMING_JOBS) -> Helper:
    """Return this process's helper for a module of jobs, interpreted or not. Start one if needed, without waiting."""
    key = os.getpid(), interpret, jobs
    with _helpers_lock:
        if key not in _helpers or not _helpers[key].start():
            _helpers[key] = _new_python(interpret, jobs)
            _started.append((os.getpid(), _helpers[key]))
        return _helpers[key]


def compile_helper() -> Helper:
    """Return the helper for compile workers. It does not import torch, so the first compiles start sooner."""
    return helper(False, _COMPILE_JOBS)


def start_helpers(interpret: bool) -> None:
    helper(interpret)
    if not interpret:
        compile_helper()


def has_helper() -> bool:
    return any(owner == os.getpid() for owner, _ in _started)


def use_helper(given: Helper, interpret: bool) -> None:
    """Register a running helper for both timing and compile jobs."""
    _helpers.update({(os.getpid(), interpret, jobs): given for jobs in (TIMING_JOBS, _COMPILE_JOBS)})
    _started.append((os.getpid(), given))


def _new_python(interpret: bool, jobs: str) -> Helper:
    caller_end, helper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with helper_end:
        command = [sys.executable, "-c", _START, str(helper_end.fileno()), str(os.getpid()), jobs, *import_path()]
        shell = subprocess.run(
            ["/bin/sh", "-c", _DETACH, "sh", *command],
            env={**os.environ, "TRITON_INTERPRET": str(int(interpret)), "TUNER_ON_MISS": "predict", VARIABLE: ""},
            pass_fds=[helper_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the caller
        )
    return Helper(Process(int(shell.stdout)), caller_end)


@atexit.register
def _close_helpers() -> None:
    for owner, started in _started:
        if owner == os.getpid():
            started.close()
