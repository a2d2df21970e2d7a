"""Read the decorator's arguments back from Triton's own `Autotuner`."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton import knobs
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.autotuner import autotune as triton_autotune

__all__ = ["Autotuner", "Heuristics", "triton_autotune"]


def under_heuristics(value: Any) -> Any:
    """Return what any number of `triton.heuristics` decorate, or else the value itself."""
    while type(value) is Heuristics:
        value = value.fn
    return value


def given_benchmark(autotuner: Autotuner) -> Callable[..., Any] | None:
    """Return the user's `do_bench`, or the one that Triton builds from `warmup`, `rep` and `use_cuda_graph`."""
    return autotuner._do_bench


def benchmark_options(autotuner: Autotuner) -> tuple[Any, ...]:
    return autotuner.num_warmups, autotuner.num_reps, autotuner.use_cuda_graph


def pruned_configs(autotuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    clone = copy.copy(autotuner)  # an autotuner stores a call's arguments on itself
    clone.nargs = dict(zip(clone.arg_names, args, strict=False))
    if isinstance(share := clone.configs_top_k, float) and share <= 1:
        clone.configs_top_k = max(int(len(clone.configs) * share), 1)
    return list(clone.prune_configs({**kwargs, "grid": grid, "warmup": False}))


def triton_cache_key(autotuner: Autotuner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return Triton's cache key for this call."""
    names = autotuner.arg_names
    named = dict(zip(names, args, strict=False)) | {name: value for name, value in kwargs.items() if name in names}
    dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return *(named[name] for name in autotuner.keys if name in named), *dtypes


def autotuning_listener() -> Callable[..., None] | None:
    """Return the function that a tool wants called after each tuning. Triton 3.6 has no such setting."""
    return getattr(knobs.autotuning, "listener", None)


def change_setting(autotuner: Autotuner, name: str, value: Any) -> None:
    """Assign an attribute, so that the functions here take it for an argument of the decorator."""
    setattr(autotuner, name, value)
    if name == "do_bench":
        autotuner._do_bench = value
    if name in ("pre_hook", "post_hook"):
        setattr(autotuner, f"user_defined_{name}", True)


def warn_not_patched(autotuner: Autotuner, cause: str) -> None:
    if not getattr(autotuner, "_tuner_warned", False):
        autotuner._tuner_warned = True
        warnings.warn(f"{autotuner.base_fn.__name__} is left to Triton's autotuner: {cause}", stacklevel=3)


def triton_run(autotuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Tune and launch with Triton's own code, even where its `run` has been replaced."""
    return inspect.unwrap(Autotuner.run)(autotuner, *args, grid=grid, warmup=False, **kwargs)


def has_own_benchmark(autotuner: Autotuner) -> bool:
    return type(autotuner)._bench is not Autotuner._bench or type(autotuner).do_bench is not Autotuner.do_bench


def user_hooks(autotuner: Autotuner) -> list[Any]:
    """Return the user's or subclass's `pre_hook` and `post_hook`, with None for one that only resets or restores."""
    resets = autotuner.reset_to_zero or autotuner.restore_value
    hooks = [
        (autotuner.pre_hook, autotuner.user_defined_pre_hook),
        (autotuner.post_hook, autotuner.user_defined_post_hook),
    ]
    return [
        hook if given or not (resets or getattr(hook, "__module__", None) == Autotuner.__module__) else None
        for hook, given in hooks
    ]


def watch_autotuners(run: Callable[..., Any], benchmark: Callable[..., Any]) -> None:
    """Wrap each launch of Triton's autotuners, and each timing of a config.

    A wrapper gets the original method, the autotuner, the args and the kwargs.
    """

    def wrapped(wrapper: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda self, /, *args, **kwargs: wrapper(method, self, args, kwargs))

    Autotuner.run, Autotuner._bench = wrapped(run, Autotuner.run), wrapped(benchmark, Autotuner._bench)


def without_calls(autotuner: Autotuner) -> Autotuner:
    """Return a copy of an autotuner that holds nothing of the calls that it has had."""
    clone = copy.copy(autotuner)
    clone.nargs, clone.cache, clone.configs_timings = None, {}, {}
    return clone
