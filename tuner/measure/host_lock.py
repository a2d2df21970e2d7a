"""Locks among all threads and processes of this host: one user of a GPU at a time, and one tuner of a kernel."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_open: set[int] = set()


@contextmanager
def host_lock(name: str) -> Iterator[None]:
    """Wait for the lock and hold it. Linux lets go of it when the holder dies."""
    # Not TMPDIR, which often differs between the jobs and users of one host.
    path = f"/tmp/instance-tuner-{name}.lock"
    # In two steps, since Linux refuses O_CREAT on another user's file in /tmp.
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    with open(path, "rb") as file:
        _open.add(file.fileno())
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            _open.discard(file.fileno())
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked


def _leave_to_parent() -> None:
    """Drop a forked child's copies of the locks. Otherwise it would keep a dead parent's lock, and then wait for it."""
    for descriptor in _open:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_leave_to_parent)
