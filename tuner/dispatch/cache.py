"""The in-memory cache of each target's launches and choices, which makes a hit one dictionary lookup."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch

from tuner import settings
from tuner.dispatch.policy import Choice
from tuner.forks import ProcessLock
from tuner.runtime.devices import is_capturing
from tuner.runtime.preparing import prepare_launches
from tuner.workers.early_fork import start_early

MOST_LAUNCHES = 4096
_MOST_CHOICES = 100_000

Value = TypeVar("Value")

_caches: "weakref.WeakSet[LaunchCache[Any]]" = weakref.WeakSet()


class LaunchCache(Generic[Value]):
    """One target's cached launches and choices.

    `launches` is keyed by all that a launch is specialised on, and `choices` by the key that winners are stored under.
    """

    def __init__(self, name: str, on_forget: Callable[[], None] = lambda: None) -> None:
        self.name, self._on_forget = name, on_forget
        self.launches: dict[Hashable, Value] = {}
        self.choices: dict[Hashable, Choice] = {}
        self._called: dict[Hashable, object] = {}
        self._lock = ProcessLock()  # held while a choice is made. Other threads' hits go on meanwhile
        _caches.add(self)
        start_early()

    def choice(self, key: Hashable, location: torch.device, choose: Callable[[], Choice]) -> Choice:
        """Return the cached choice for a key, or call `choose` and cache its result.

        A provisional choice is reused only while a CUDA graph is captured, or until its watch is due.
        """

        def known() -> Choice | None:
            found = self.choices.get(key)
            if found and found.provisional and (not found.watch or found.watch.is_due()):
                return found if is_capturing(location) else None
            return found

        if found := known():
            return found
        prepare_launches(location)
        with self._lock:
            if found := known():
                return found
            return remember(self.choices, key, choose(), _MOST_CHOICES)

    def keep(self, key: Hashable | None, launch: Value, choice: Choice | None, *, is_watched: bool = False) -> None:
        """Cache a launch, unless its arguments are unhashable (`key` is None).

        That of a provisional choice is cached only if it asks the choice's watch on each call.
        """
        if key is not None and not (choice and choice.provisional and not (is_watched and choice.watch)):
            remember(self.launches, key, launch)

    def is_first_call(self, key: Hashable) -> bool:
        """Return True only once for a key, whatever is chosen or tuned afterwards, until `configure` is called."""
        first_marker = self._called.setdefault(key, marker := object())
        return first_marker is marker

    def forget_call(self, key: Hashable) -> None:
        """Let a key's next call count as its first."""
        self._called.pop(key, None)

    def forget(self) -> None:
        with self._lock:
            self.launches.clear()
            self.choices.clear()
            self._on_forget()


def remember(entries: dict[Any, Value], key: Hashable, value: Value, most: int = MOST_LAUNCHES) -> Value:
    """Store and return a value, evicting the oldest entry if there are already `most`."""
    if len(entries) >= most:
        with suppress(KeyError, RuntimeError, StopIteration):  # another thread is doing the same
            del entries[next(iter(entries))]
    entries[key] = value
    return value


def forget_choices(name: str | None = None) -> None:
    """Clear the cached launches and choices of the named target, or of all targets."""
    for cache in list(_caches):
        if name in (None, cache.name):
            cache.forget()
        if name is None:
            cache._called.clear()


settings.on_configure(forget_choices)
