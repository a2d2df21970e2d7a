"""What a process remembers of one target, so that a hit is one dictionary lookup."""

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
    """`launches` is by all that a launch is specialised on, and `choices` by the key that winners are stored under."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.launches: dict[Hashable, Value] = {}
        self.choices: dict[Hashable, Choice] = {}
        self._called: dict[Hashable, object] = {}
        self._lock = ProcessLock()  # held while a choice is made. Other threads' hits go on meanwhile
        _caches.add(self)
        start_early()

    def choice(self, key: Hashable, location: torch.device, choose: Callable[[], Choice]) -> Choice:
        """Made once. A provisional one serves only while a graph is captured, and the next call chooses again."""

        def known() -> Choice | None:
            found = self.choices.get(key)
            return found if found and (not found.provisional or is_capturing(location)) else None

        if found := known():
            return found
        prepare_launches(location)
        with self._lock:
            if found := known():
                return found
            return remember(self.choices, key, choose(), _MOST_CHOICES)

    def keep(self, key: Hashable | None, launch: Value, choice: Choice | None) -> None:
        """`key` is None for arguments that have no hash."""
        if key is not None and not (choice and choice.provisional):
            remember(self.launches, key, launch)

    def is_first_call(self, key: Hashable) -> bool:
        """True once for a key, whatever is chosen or tuned afterwards, until `configure` is called."""
        known = self._called.setdefault(key, mine := object())
        return known is mine

    def forget(self) -> None:
        with self._lock:
            self.launches.clear()
            self.choices.clear()


def remember(entries: dict[Any, Value], key: Hashable, value: Value, most: int = MOST_LAUNCHES) -> Value:
    """The oldest entry makes way."""
    if len(entries) >= most:
        with suppress(KeyError, RuntimeError, StopIteration):  # another thread is doing the same
            del entries[next(iter(entries))]
    entries[key] = value
    return value


def forget_choices(name: str | None = None) -> None:
    """Those of the target with this name, or of all."""
    for cache in list(_caches):
        if name in (None, cache.name):
            cache.forget()
        if name is None:
            cache._called.clear()


settings.on_configure(forget_choices)
