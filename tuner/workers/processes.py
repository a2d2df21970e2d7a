"""Watches a process that is no child of this one. A helper is none, or a program's `os.wait()` would block on it."""

import os
import signal
import time
from contextlib import suppress

_POLL_SECONDS = 0.002
_STARTED = 19  # the position of a process's start time in its /proc/PID/stat, after its name


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._started = _start_time(pid)  # which tells it from a later process with its id

    def is_alive(self) -> bool:
        return self._started is not None and _start_time(self.pid) == self._started

    def wait(self) -> None:
        while self.is_alive():
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _start_time(pid: int) -> bytes | None:
    """Return None for a process that has ended, even if nobody has collected it yet."""
    with suppress(FileNotFoundError, ProcessLookupError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] in b"ZX" else fields[_STARTED]
    return None
