"""Tunes an `Autotuner` that a library has built itself, usually from a subclass, under `patch()`.

Only `Autotuner.run` is replaced, so whatever a subclass does around it still happens.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.runtime.triton_api.autotuner import Autotuner, has_own_benchmark, triton_cache_key
from tuner.targets.kernel.autotuned import Autotuned
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.options import Options

_lock = ProcessLock()


class _Adopted:
    def __init__(self, autotuner: Autotuner) -> None:
        if has_own_benchmark(autotuner):
            raise ArgumentError(f"{type(autotuner).__name__} times its configs in a way of its own")
        self.kernel = Autotuned(KernelTarget(autotuner, key=autotuner.keys), Options())
        self.configs = autotuner.configs
        self.cached: dict[Any, Any] = {}  # the entries that `run` has put into the autotuner's cache


def adopt(autotuner: Autotuner) -> _Adopted | None:
    """Take over an autotuner on first use, and return its wrapper, or None if it is left to Triton."""
    with _lock:
        if not hasattr(autotuner, "_tuner_adopted"):
            try:
                autotuner._tuner_adopted = _Adopted(autotuner)
            except ArgumentError as error:
                autotuner._tuner_adopted = None
                warn_not_patched(autotuner, str(error))
    return autotuner._tuner_adopted


def warn_not_patched(autotuner: Autotuner, cause: str) -> None:
    if not getattr(autotuner, "_tuner_warned", False):
        autotuner._tuner_warned = True
        warnings.warn(f"{autotuner.base_fn.__name__} is left to Triton's autotuner: {cause}", stacklevel=3)


def run(autotuner: Autotuner, triton_run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Launch through the tuner, in place of `Autotuner.run`.

    A config that the subclass itself has put into the cache is left to `triton_run`, which then times nothing.
    """
    adopted = getattr(autotuner, "_tuner_adopted", None) or adopt(autotuner)
    if adopted is None:
        return triton_run(autotuner, *args, **kwargs)
    key, kernel = triton_cache_key(autotuner, args, kwargs), adopted.kernel
    if (known := autotuner.cache.get(key)) is not None and known is not adopted.cached.get(key):
        return triton_run(autotuner, *args, **kwargs)
    if autotuner.configs is not adopted.configs:
        kernel.configs = adopted.configs = autotuner.configs
    compiled = kernel.run(*args, **kwargs)
    if not kwargs.get("warmup"):
        autotuner.cache[key] = adopted.cached[key] = autotuner.best_config = kernel.best_config
        if known is None:
            with suppress(AttributeError):
                autotuner.configs_timings = kernel.configs_timings
    return compiled
