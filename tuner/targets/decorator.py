"""The `tuner.autotune` decorator."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import triton

from tuner.errors import ArgumentError
from tuner.runtime.triton_api.autotuner import Autotuner
from tuner.runtime.triton_api.kernels import parameters_of
from tuner.storage.table import is_table
from tuner.targets.decorated.keys import Key
from tuner.targets.function.target import FunctionTarget
from tuner.targets.function.tuned import TunedFunction
from tuner.targets.kernel.autotuned import Autotuned
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.options import TIMEOUT_SECONDS, Options

_LONGEST_NAME = 200


def autotune(
    configs: Sequence[triton.Config],
    key: Key,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    reference: Callable[[dict[str, Any]], Any] | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    trials: int | None = None,
    timeout: float = TIMEOUT_SECONDS,
    name: str | None = None,
    table: str | os.PathLike[str] | None = None,
    flops: Callable[[dict[str, Any]], float] | None = None,
) -> Callable[[Any], Any]:
    """Tune a kernel as `triton.autotune` does, with a search, verification, a database and a faster launch.

    Configs are verified on copies of the arguments, in other processes. The decorator also works on a plain function,
    which gets each config's values as keywords.

    key: names of arguments, or a function from the arguments by name to a dict of values, for buckets.
    reference: a function from the arguments by name to the expected tensors by name, or to a tuned function's expected
        result. Without it, the majority of the configs decides what is correct. It is also timed beside the winner.
    tolerance: the RMS error allowed, relative to the expected values' RMS, where the dtype's own bound is too tight.
    verify: False skips the comparison, for configs that are meant to differ.
    trials: how many configs to time. By default all if there are at most 32, else until the search stops gaining.
    timeout: the seconds that one config may run.
    name: what its results are stored under, in place of its module and its own name.
    table: an exported table of winners, which is read after the database.
    flops: a function from the arguments by name to the call's floating-point operations, for its rate and ceiling.
    """
    options = Options(trials=trials, timeout=timeout)
    if name is not None and not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _LONGEST_NAME
    ):
        raise ArgumentError(f"name: expected printable text of 1 to {_LONGEST_NAME} characters, got {name!r:.60}")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ArgumentError(f"tolerance: expected a number from 0 up, got {tolerance!r}")
    for option, given in (("reference", reference), ("flops", flops)):
        if given is not None and not callable(given):
            raise ArgumentError(f"{option}: expected a function of the call's arguments, got {type(given).__name__}")
    if not verify and (reference is not None or tolerance is not None):
        raise ArgumentError("verify: False leaves nothing for reference or tolerance to do")
    if table is not None and not (isinstance(table, str | os.PathLike) and is_table(Path(table))):
        raise ArgumentError(f"table: expected the path of an exported table, which ends in .json, got {table!r:.100}")
    path = None if table is None else Path(table).absolute()
    target_settings: dict[str, Any] = {
        "key": key,
        "name": name,
        "table": path,
        "reference": reference,
        "tolerance": tolerance,
        "verify": verify,
        "flops": flops,
    }
    triton_options: dict[str, Any] = {
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "prune_configs_by": prune_configs_by,
        "warmup": warmup,
    }
    triton_options |= {
        "rep": rep,
        "use_cuda_graph": use_cuda_graph,
        "do_bench": do_bench,
        "cache_results": cache_results,
    }

    def decorator(fn: Any) -> Any:
        is_kernel = hasattr(fn, "arg_names") and not isinstance(fn, TunedFunction)
        if not is_kernel and not inspect.isfunction(fn):
            raise ArgumentError(f"autotune: expected @triton.jit or a function below it, got a {type(fn).__name__}")
        names = fn.arg_names if is_kernel else list(parameters_of(fn))
        autotuner = Autotuner(
            fn, names, configs, [] if callable(key) else key, reset_to_zero, restore_value, **triton_options
        )
        if is_kernel:
            return Autotuned(KernelTarget(autotuner, **target_settings), options)
        (target := FunctionTarget(autotuner, **target_settings)).refuse_unknown_values()
        return TunedFunction(target, options)

    return decorator
