"""Counting calls in memory, and adding the counts to a workload file from a thread of their own."""

import ctypes
import fcntl
import itertools
import json
import multiprocessing
import os
import select
import signal
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from tuner import settings
from tuner.dispatch.records import COMMENT, is_record, parse_record, record_line
from tuner.errors import ArgumentError
from tuner.files import replace_file
from tuner.runtime.executable import Run, Tensors

SAVE_SECONDS = 5.0

Counts = Counter[tuple[str, str]]  # by operation and key


class _Tally:
    """A count that threads raise with no lock. Reading it raises it too."""

    def __init__(self) -> None:
        self.add, self._taken = itertools.count().__next__, 0

    def take(self) -> int:
        before, self._taken = self._taken, self.add() + 1
        return self._taken - before - 1


class _Recorder:
    def __init__(self) -> None:
        self._tallies: dict[Path, dict[tuple[str, str], _Tally]] = {}
        self._reset()

    def _reset(self) -> None:
        """Also in a forked child, which has neither its parent's thread nor a right to its parent's counts."""
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._unsaved: dict[Path, Counts] = {}
        self._started = False
        for tallies in self._tallies.values():
            for tally in tallies.values():
                tally.take()

    def counted(self, run: Run, path: Path, operation: str, key: str) -> Run:
        """`run`, counting its calls. A file that could not take the counts is refused now, not when they are lost."""
        if path not in self._tallies:
            _check(path)
        with self._lock:
            add = self._tallies.setdefault(path, {}).setdefault((operation, key), _Tally()).add

        def counting(tensors: Tensors) -> Tensors:
            if not self._started:
                self._start()
            add()
            return run(tensors)

        return counting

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
        while True:
            heard = b"".join(os.read(each, 4096) for each, _ in waiting.poll(1000 * SAVE_SECONDS))
            if signal.SIGTERM in heard and _handles_termination():
                break
            self.save()
        try:
            self.save()
        finally:
            if get_worker_info():  # as torch's own handler does, or the loader would report a crash
                os._exit(0)
            ctypes.CDLL(None).signal(signal.SIGTERM, None)  # its default action, which Python sets in one thread only
            os.kill(os.getpid(), signal.SIGTERM)

    def save(self) -> None:
        """Counts that cannot be written are kept for the next time."""
        with self._saving:
            with self._lock:
                files = {path: dict(tallies) for path, tallies in self._tallies.items()}
            for path, tallies in files.items():
                counts = self._unsaved.setdefault(path, Counter())
                counts += {name: tally.take() for name, tally in tallies.items()}
                try:
                    if counts:
                        _add(path, counts)
                    counts.clear()
                except (OSError, ArgumentError) as error:
                    warnings.warn(f"the recorded calls are not saved: {error}", stacklevel=1)


def _terminations() -> list[int]:
    """In a pool's worker, which ends by SIGTERM, a pipe that gets the numbers of signals in place of that end.

    A handler alone is not enough: it waits for the main thread, which may have just blocked for good.
    """
    in_pool = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    if not in_pool or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return []
    heard, told = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    if (before := signal.set_wakeup_fd(told)) != -1:  # an event loop has it
        signal.set_wakeup_fd(before)
        return []

    def terminated(number: int, frame: Any) -> None:
        os.write(told, bytes([number]))  # in case an event loop has taken the descriptor's place since

    def release() -> None:
        if _handles_termination():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, terminated)
    os.register_at_fork(after_in_child=release)
    return [heard]


def _handles_termination() -> bool:
    """False once the program has set a handler of its own."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__


def _check(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"TUNER_RECORD: {path.parent} is not a folder that can be written to")
    if path.exists():
        if not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
            raise ArgumentError(f"TUNER_RECORD: {path} is not a file that can be written to")
        _parse(path, path.read_bytes())


def _parse(path: Path, content: bytes) -> tuple[list[str], Counts]:
    """The comments and the rows of flags, which stay as they are, and the recorded counts."""
    others: list[str] = []
    counts: Counts = Counter()
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                if not text.startswith(COMMENT) and is_record(row := json.loads(text)):
                    operation, key, calls = parse_record(row)
                    counts[operation, key] += calls
                else:
                    others.append(text)
        except (ValueError, AttributeError, RecursionError) as error:
            cause = error if isinstance(error, ArgumentError) else "expected a workload in JSON Lines"
            raise ArgumentError(f"TUNER_RECORD: {path}, line {number}: {cause}") from None
    return others, counts


def _add(path: Path, counts: Counts) -> None:
    """The file is replaced in one step, so a reader or a crash never meets half of it."""
    with _locked(path) as content:
        lines, stored = _parse(path, content)
        ranked = sorted((stored + counts).items(), key=lambda item: (-item[1], item[0]))
        lines += [record_line(*name, calls) for name, calls in ranked]
        replace_file(path, (f"{line}\n".encode() for line in lines))


@contextmanager
def _locked(path: Path) -> Iterator[bytes]:
    while True:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or the holder before us replaced it
                    file.seek(0)
                    yield file.read()
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it while a forked child has the file


recorder = _Recorder()
settings.on_configure(recorder.save)
os.register_at_fork(after_in_child=recorder._reset)
