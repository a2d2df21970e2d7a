"""One user of a GPU at a time, among all tuning runs on this host."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def gpu_lock(uuid: str) -> Iterator[None]:
    """Wait for the GPU's lock and hold it. The kernel lets go of it when the holder dies."""
    # Not TMPDIR, which often differs between the jobs and users of one host.
    path = f"/tmp/instance-tuner-{uuid}.lock"
    # In two steps, since Linux refuses O_CREAT on another user's file in /tmp.
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
