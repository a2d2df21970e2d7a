"""Tunes an `Autotuner` that a library has built itself, usually from a subclass, under `patch()`.

Only `Autotuner.run` is replaced, so whatever a subclass does around it still happens.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from tuner.dispatch.policy import Choice
from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.runtime.triton_api.autotuner import Autotuner, has_own_benchmark, warn_not_patched
from tuner.targets.kernel.autotuned import Autotuned
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.options import Options

_lock = ProcessLock()


class _Kernel(Autotuned):
    """Leaves on the library's autotuner what Triton does after a tuning."""

    def _announce(self, key: Hashable, choice: Choice) -> None:
        super()._announce(key, choice)
        for name in ("configs_timings", "bench_time"):
            with suppress(AttributeError):
                setattr(self._target.autotuner, name, getattr(self, name))


class _Adopted:
    def __init__(self, autotuner: Autotuner) -> None:
        if has_own_benchmark(autotuner):
            raise ArgumentError(f"{type(autotuner).__name__} times its configs in a way of its own")
        self.kernel = _Kernel(KernelTarget(autotuner, key=autotuner.keys), Options())
        self.configs = autotuner.configs
        self.kernel.cache = autotuner.cache  # which tells the kernel that others change it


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


def run(autotuner: Autotuner, triton_run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Launch through the tuner, in place of `Autotuner.run`."""
    adopted = getattr(autotuner, "_tuner_adopted", None) or adopt(autotuner)
    if adopted is None:
        return triton_run(autotuner, *args, **kwargs)
    kernel = adopted.kernel
    if autotuner.configs is not adopted.configs:
        kernel.configs = adopted.configs = autotuner.configs
    compiled = kernel.run(*args, **kwargs)
    if not kwargs.get("warmup"):
        autotuner.best_config = kernel.best_config
    return compiled
