"""Reads the state of a process from /proc, which works even if it is not a child of this one."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.002
START_TIME = 19  # its position in `stat_fields`


def stat_fields(file: Path) -> list[bytes]:
    """Return the fields of a /proc/PID/stat file that follow the process's name, beginning with its state."""
    return file.read_bytes().rpartition(b")")[2].split()


class Process:
    """A running process that can be watched and killed with no `waitpid`."""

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
    with suppress(FileNotFoundError, ProcessLookupError, IndexError):
        fields = stat_fields(Path(f"/proc/{pid}/stat"))
        return None if fields[0] in b"ZX" else fields[START_TIME]
    return None
