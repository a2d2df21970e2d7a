"""The process that imports torch and Triton once, and then forks workers in milliseconds.

The caller cannot fork them itself, since it has usually started CUDA, and `multiprocessing` would
run its script again. The helper never touches the GPU, stays for the life of the caller, and kills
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

_START = "import sys; sys.path[:] = sys.argv[3:]; from tuner.workers.server import serve; serve(*sys.argv[1:3])"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Helper:
    """The caller's end of a helper process. Threads may share it."""

    def __init__(self, interpret: bool) -> None:
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *import_path()],
                env={**os.environ, "TRITON_INTERPRET": str(int(interpret))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the caller
            )
        self._used = False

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
        raise TuningError(f"the helper process that starts workers ended with exit code {self._process.wait()}")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if not self._used:  # it has no workers, and may still be importing
            self._process.kill()
        self._process.wait()


_helpers: dict[tuple[Any, ...], Helper] = {}
_helpers_lock = ProcessLock()


def helper(interpret: bool) -> Helper:
    """This process's helper for compiled or for interpreted kernels. Starting one does not wait for it."""
    key = os.getpid(), interpret
    with _helpers_lock:
        if key not in _helpers or not _helpers[key].alive:
            _helpers[key] = Helper(interpret)
        return _helpers[key]


@atexit.register
def _close_helpers() -> None:
    for (owner, _), each in _helpers.items():
        if owner == os.getpid():
            each.close()
