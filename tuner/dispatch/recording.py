"""Counts calls in memory, and adds the counts to a workload file from a background thread."""

import ctypes
import fcntl
import itertools
import json
import multiprocessing
import os
import select
import signal
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from tuner import settings
from tuner.dispatch.records import COMMENT, Record, is_record, parse_record
from tuner.errors import ArgumentError
from tuner.files import open_private, replace_file

SAVE_SECONDS = 5.0
_PAUSE = 50  # wait at least this many times as long as the last save took, since saving a long file holds the GIL

Identity = tuple[str, str, str]
Counts = Counter[Identity]


class _Tally:
    """A counter that threads increment without a lock. Reading increments it too, which `take` corrects for."""

    def __init__(self) -> None:
        self.add, self._taken = itertools.count().__next__, 0

    def take(self) -> int:
        before, self._taken = self._taken, self.add() + 1
        return self._taken - before - 1


class _Recorder:
    def __init__(self) -> None:
        self._tallies: dict[Path, dict[Identity, _Tally]] = {}
        self._records: dict[Path, dict[Identity, Record]] = {}  # includes those already in the file
        self._reset()

    def _reset(self) -> None:
        """Start with no counts and no thread. A forked child does this too, or it would save its parent's counts."""
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._unsaved: dict[Path, Counts] = {}
        self._started = False
        for tallies in self._tallies.values():
            for tally in tallies.values():
                tally.take()

    def known(self, path: Path, identity: Identity) -> Record | None:
        """Return the record with this identity, if any. A bad or unwritable file raises now, before counts are lost."""
        if path not in self._records:
            self._records.setdefault(path, checked_records(path))
        return self._records[path].get(identity)

    def counter(self, path: Path, record: Record) -> Callable[[], None]:
        """Register a record, and return a function that counts one call of it."""
        self.known(path, record.identity)
        with self._lock:
            _keep(self._records[path], record, path)
            add = self._tallies.setdefault(path, {}).setdefault(record.identity, _Tally()).add

        def count() -> None:
            if not self._started:
                self._start()
            add()

        return count

    def _start(self) -> None:
        with self._lock:
            if self._started:
                return
            self._started = True
        threading.Thread(target=self._keep_saving, args=[_terminations()], name="tuner-record", daemon=True).start()
        Finalize(None, self.save, exitpriority=0)  # unlike `atexit`, it also runs in multiprocessing's children

    def _keep_saving(self, terminations: list[int]) -> None:
        waiting = select.poll()
        for descriptor in terminations:
            waiting.register(descriptor, select.POLLIN)
        took = 0.0
        while True:
            signals = b"".join(
                os.read(descriptor, 4096) for descriptor, _ in waiting.poll(1000 * max(SAVE_SECONDS, _PAUSE * took))
            )
            if signal.SIGTERM in signals and _handles_termination():
                break
            start = time.thread_time()
            self.save()
            took = time.thread_time() - start
        try:
            self.save()
        finally:
            if get_worker_info():  # as torch's own handler does, or the loader would report a crash
                os._exit(0)
            ctypes.CDLL(None).signal(signal.SIGTERM, None)  # SIG_DFL, which Python sets only in the main thread
            os.kill(os.getpid(), signal.SIGTERM)

    def save(self) -> None:
        """Add the new counts to their files. Counts that cannot be written are kept for the next save."""
        with self._saving:
            with self._lock:
                files = {path: dict(tallies) for path, tallies in self._tallies.items()}
            for path, tallies in files.items():
                counts = self._unsaved.setdefault(path, Counter())
                counts += {name: tally.take() for name, tally in tallies.items()}
                try:
                    if counts:
                        _add(path, counts, self._records[path])
                    counts.clear()
                except (OSError, ArgumentError) as error:
                    warnings.warn(f"the recorded calls are not saved: {error}", stacklevel=1)


def _terminations() -> list[int]:
    """Catch SIGTERM in a pool's worker, and return the pipe that receives signal numbers. Elsewhere return [].

    A pool ends its workers with SIGTERM, and the counts must be saved first. A handler alone is not enough: it waits
    for the main thread, which may have just blocked for good.
    """
    in_pool = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    if not in_pool or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return []
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    if (before := signal.set_wakeup_fd(write_end)) != -1:  # an event loop already uses the wakeup descriptor
        signal.set_wakeup_fd(before)
        return []

    def terminated(number: int, frame: Any) -> None:
        os.write(write_end, bytes([number]))  # in case an event loop has taken the descriptor's place since

    def release() -> None:
        if _handles_termination():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, terminated)
    os.register_at_fork(after_in_child=release)
    return [read_end]


def _handles_termination() -> bool:
    """Return whether this module's SIGTERM handler is installed. The program may have replaced it."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__


def checked_records(path: Path) -> dict[Identity, Record]:
    """Return the records in a workload file, or raise `ArgumentError` if no more can be added to it."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"TUNER_RECORD: {path.parent} is not a folder that can be written to")
    if not path.exists():
        return {}
    if not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
        raise ArgumentError(f"TUNER_RECORD: {path} is not a file that can be written to")
    return _parse(path, path.read_bytes())[2]


def _keep(records: dict[Identity, Record], record: Record, path: Path) -> None:
    """Add a record if its identity is new, or if it has saved values and the earlier record has none on disk."""
    values = records.setdefault(record.identity, record).values
    if record.values not in (None, values) and not (values and (path.parent / values).exists()):
        records[record.identity] = record


def _parse(path: Path, content: bytes) -> tuple[list[str], Counts, dict[Identity, Record]]:
    """Parse a workload into the lines to keep unchanged (comments and rows of flags), the counts and the records."""
    others: list[str] = []
    counts: Counts = Counter()
    records: dict[Identity, Record] = {}
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                if not text.startswith(COMMENT) and is_record(row := json.loads(text)):
                    record, calls = parse_record(row)
                    counts[record.identity] += calls
                    _keep(records, record, path)
                else:
                    others.append(text)
        except (ValueError, AttributeError, RecursionError) as error:
            cause = error if isinstance(error, ArgumentError) else "expected a workload in JSON Lines"
            raise ArgumentError(f"TUNER_RECORD: {path}, line {number}: {cause}") from None
    return others, counts, records


def add_records(path: Path, calls: Mapping[Record, int]) -> None:
    """Add records, each with its number of calls, to a workload file."""
    counts = Counter({record.identity: count for record, count in calls.items()})
    _add(path, counts, {record.identity: record for record in calls})


def _add(path: Path, counts: Counts, known_records: dict[Identity, Record]) -> None:
    """Add counts to a workload file. It is replaced atomically, so no reader or crash sees half of it."""
    with _locked(path) as content:
        lines, stored, records = _parse(path, content)
        for identity in counts:
            _keep(records, known_records[identity], path)
        ranked = sorted((stored + counts).items(), key=lambda item: (-item[1], item[0]))
        lines += [records[identity].line(calls) for identity, calls in ranked]
        replace_file(path, (f"{line}\n".encode() for line in lines))


@contextmanager
def _locked(path: Path) -> Iterator[bytes]:
    while True:
        with open(path, "a+b", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else the last holder replaced it
                    file.seek(0)
                    yield file.read()
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it while a forked child has the file


recorder = _Recorder()
settings.on_configure(recorder.save)
os.register_at_fork(after_in_child=recorder._reset)
