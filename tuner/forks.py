"""Fork safety: keeping a child usable when one thread forks while another tunes. The child has only one thread."""

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

Value = TypeVar("Value")

_locks: "weakref.WeakSet[ProcessLock]" = weakref.WeakSet()
_changed = threading.Condition()
_delaying: Counter[int] = Counter()  # how many `delaying_forks` blocks each thread is inside


class ProcessLock:
    """A reentrant lock that is reset in a forked child if another thread held it at the fork."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _free(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class cached_property(functools.cached_property[Value]):
    """A `functools.cached_property` without the lock that Python 3.11 shares between all objects of a class."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Make other threads' forks wait during short work under third-party locks: an import or an SQLite transaction."""
    thread = threading.get_ident()
    with _changed:
        _delaying[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _delaying[thread] -= 1
            if not _delaying[thread]:
                del _delaying[thread]
            _changed.notify_all()


def import_in_thread(name: str) -> ModuleType:
    """Import a module in a separate thread.

    Some modules store ImportErrors, whose tracebacks would keep the importing thread's frames and tensors alive.
    """
    if name not in sys.modules:
        with delaying_forks(), ThreadPoolExecutor(1) as importer:
            importer.submit(import_module, name).result()
    return import_module(name)


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: _delaying.keys() <= {threading.get_ident()})


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    for lock in _locks:
        lock._free()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)
