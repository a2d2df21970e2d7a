"""A decorated kernel's `.cache`, which libraries read, fill, clear and replace as they do Triton's."""

from collections.abc import Callable, Hashable
from typing import Any

import triton

from tuner.forks import ProcessLock


class TritonCache:
    """Writes the tuner's choices into an autotuner's `cache`, and tells them from the configs that others put there.

    A library may have assigned any mapping, so it gets only what Triton asks of it: `in`, and getting and setting.
    """

    def __init__(self, autotuner: Any) -> None:
        self._autotuner = autotuner
        self._own: dict[Hashable, triton.Config] = {}
        self._lock = ProcessLock()  # or another thread could take a half-written choice for the program's
        self.is_shared = False  # whether anyone else has had the mapping. Until then no cached launch looks at it

    def given(self, key: Hashable) -> triton.Config | None:
        """Return the config that someone else has provided for a key, if any."""
        cache = self._autotuner.cache
        with self._lock:
            return config if key in cache and (config := cache[key]) is not self._own.get(key) else None

    def was_removed(self, key: Hashable) -> bool:
        """Return True, once, after someone has removed the tuner's choice for a key."""
        with self._lock:
            return key not in self._autotuner.cache and self._own.pop(key, None) is not None

    def put(self, key: Hashable, config: triton.Config) -> bool:
        """Write a choice, and return whether the key had none."""
        with self._lock:
            is_new = key not in self._own
            self._autotuner.cache[key] = self._own[key] = config
        return is_new

    def change_of(self, key: Hashable) -> Callable[[], bool] | None:
        """Return a check that is true once someone has changed a key's entry, or None while nobody can."""
        if not self.is_shared:
            return None
        autotuner, was_there, given = self._autotuner, key in self._autotuner.cache, self.given(key)
        return lambda: (key in autotuner.cache) != was_there or self.given(key) is not given

    def forget(self) -> None:
        """Remove the tuner's own choices, from a mapping that can remove them."""
        cache = self._autotuner.cache
        with self._lock:
            for key, config in list(self._own.items()) if isinstance(cache, dict) else ():
                if dict.get(cache, key) is config:
                    del cache[key], self._own[key]
