"""Locks among all threads and processes of this host: one user of a GPU at a time, and one tuner of a kernel."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

_SHARED_FOLDER, _MEMORY_FOLDER = "/tmp", "/dev/shm"

_open: set[int] = set()


@contextmanager
def host_lock(name: str) -> Iterator[None]:
    """Wait for the lock and hold it. Linux lets go of it when the holder dies."""
    if (file := _lock_file(f"instance-tuner-{name}.lock")) is None:  # another tuning may then disturb the timings
        yield
        return
    with file:
        _open.add(file.fileno())
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            _open.discard(file.fileno())
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked


def _lock_file(name: str) -> BinaryIO | None:
    """Open a lock's file in the first folder that allows it. TMPDIR is second, as it often differs between jobs."""
    for folder in filter(None, (_SHARED_FOLDER, os.environ.get("TMPDIR"), _MEMORY_FOLDER)):
        path = os.path.join(folder, name)
        # In two steps, since Linux refuses O_CREAT on another user's file in /tmp.
        with suppress(OSError):
            created = os.open(path, os.O_CREAT | os.O_EXCL)
            os.fchmod(created, 0o444)
            os.close(created)
        with suppress(OSError):
            return open(path, "rb")
    return None


def _leave_to_parent() -> None:
    """Drop a forked child's copies of the locks. Otherwise it would keep a dead parent's lock, and then wait for it."""
    for descriptor in _open:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_leave_to_parent)
