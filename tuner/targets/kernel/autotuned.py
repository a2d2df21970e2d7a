"""The decorator, and the kernel that it returns."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch
import triton
from torch.compiler import is_dynamo_compiling

from tuner import settings
from tuner.core.case import Case
from tuner.core.device import Device
from tuner.dispatch.cache import LaunchCache, forget_choices
from tuner.errors import ArgumentError
from tuner.forks import cached_property
from tuner.runtime.triton_api import KernelInterface, is_interpreted, through_triton, triton_autotune
from tuner.storage.table import is_table
from tuner.targets.kernel.arguments import Arguments
from tuner.targets.kernel.call import SavedCall
from tuner.targets.kernel.choosing import ConfigChooser, ConfigSelection, TunedConfig, config_of
from tuner.targets.kernel.keys import Key
from tuner.targets.kernel.launcher import Describer, Entry, describer, entry_for, hooked_entry
from tuner.targets.kernel.recording import LaunchRecorder
from tuner.targets.kernel.target import KernelTarget
from tuner.targets.kernel.tracing import Traceable, TracedConfigs, traced_launch
from tuner.tuning.options import TIMEOUT_SECONDS, Options

_LONGEST_NAME = 200

made: "weakref.WeakValueDictionary[int, Autotuned]" = weakref.WeakValueDictionary()  # in this process, in order
_numbers = itertools.count()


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
    reference: Callable[[dict[str, Any]], Mapping[str, torch.Tensor]] | None = None,
    tolerance: float | None = None,
    verify: bool = True,
    trials: int | None = None,
    timeout: float = TIMEOUT_SECONDS,
    name: str | None = None,
    table: str | os.PathLike[str] | None = None,
) -> Callable[[Any], "Autotuned"]:
    """`triton.autotune`, with a search, verification on copies in other processes, a database and a faster launch.

    key: names of arguments, or a function from the arguments by name to a dict of values, for buckets.
    reference: the kernel's arguments by name -> the expected tensors by name. Without it the majority decides.
    tolerance: the RMS error allowed, relative to the expected values' RMS, where the dtype's own bound is too tight.
    verify: False skips the comparison, for configs that are meant to differ.
    trials: how many configs to time. By default all of up to 32, and of more until the search stops gaining.
    timeout: the seconds that one config may run.
    name: what its results are stored under, in place of its module and its own name.
    table: an exported table of winners, which is read after the database.
    """
    options = Options(trials=trials, timeout=timeout)
    if name is not None and not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _LONGEST_NAME
    ):
        raise ArgumentError(f"name: expected printable text of 1 to {_LONGEST_NAME} characters, got {name!r:.60}")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ArgumentError(f"tolerance: expected a number from 0 up, got {tolerance!r}")
    if reference is not None and not callable(reference):
        raise ArgumentError(f"reference: expected a function of the kernel's arguments, got {type(reference).__name__}")
    if not verify and (reference is not None or tolerance is not None):
        raise ArgumentError("verify: False leaves nothing for reference or tolerance to do")
    if table is not None and not (isinstance(table, str | os.PathLike) and is_table(Path(table))):
        raise ArgumentError(f"table: expected the path of an exported table, which ends in .json, got {table!r:.100}")
    path = None if table is None else Path(table).absolute()
    hooks = reset_to_zero, restore_value, pre_hook, post_hook
    theirs = triton_autotune(
        configs,
        [] if callable(key) else key,
        prune_configs_by,
        *hooks,
        warmup,
        rep,
        use_cuda_graph,
        do_bench,
        cache_results,
    )

    def decorator(fn: Any) -> Autotuned:
        if not hasattr(fn, "arg_names"):
            raise ArgumentError(f"autotune: expected @triton.jit below it, got a {type(fn).__name__}")
        target = KernelTarget(
            theirs(fn), key=key, name=name, table=path, reference=reference, tolerance=tolerance, verify=verify
        )
        return Autotuned(target, options)

    return decorator


class Autotuned(KernelInterface):
    """It is no `Autotuner`, or `torch.compile` would take the configs out of it and let Inductor choose."""

    best_config: triton.Config

    def __init__(self, target: KernelTarget, options: Options) -> None:
        own = target.autotuner
        self.fn, self.base_fn, self.arg_names, self.keys = own.fn, own.base_fn, own.arg_names, own.keys
        self._target, self._chooser = target, ConfigChooser(target, options)
        self._traced = TracedConfigs(self._chooser, self)
        self._cache: LaunchCache[tuple[triton.Config, Entry]] = LaunchCache(target.name)
        self._launches = self._cache.launches
        made[next(_numbers)] = self

    @property
    def cache(self) -> dict[Hashable, triton.Config]:
        return {key: config_of(each) for key, each in list(self._cache.choices.items()) if not each.provisional}

    @property
    def configs(self) -> list[triton.Config]:
        return self._target.autotuner.configs

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        self._target.autotuner.configs = configs
        self._cache.forget()

    @property
    def configs_timings(self) -> dict[triton.Config, list[float]]:
        if (timings := self._chooser.timings()) is None:
            raise AttributeError(f"{self._target.name} has no configs_timings until a call has found a tuned key")
        return timings

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return functools.partial(traced_launch, self._traced, self._launch, grid)
        return functools.partial(self._launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """What `triton.heuristics` calls from above."""
        return self.warmup(*args, grid=grid, **kwargs)[0] if warmup else self[grid](*args, **kwargs)

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile each config that pruning leaves, and launch nothing."""
        configs = self._target.pruned(self._target.arguments(grid, args, kwargs))
        return [self.fn.warmup(*args, grid=grid, **kwargs, **config.all_kwargs()) for config in configs]

    def select(self, /, *args: Any, grid: Any, **kwargs: Any) -> ConfigSelection:
        """What the database now says for these arguments. Nothing is tuned or launched."""
        arguments = self._target.arguments(grid, args, kwargs)
        self._launches.clear()  # any number of them may have this key
        self._cache.choices.pop(self._key(arguments, self._target.place()[0]), None)
        return self._chooser.select(arguments)

    def tune(
        self, /, *args: Any, grid: Any, trials: int | None = None, force: bool = False, **kwargs: Any
    ) -> TunedConfig:
        """Search for the fastest config, store it, and use it from now on. The arguments stay as they are."""
        try:
            return self._chooser.tune(self._target.arguments(grid, args, kwargs), trials, force)
        finally:
            forget_choices(self._target.name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.base_fn.__name__} is a kernel, so launch it with a grid: kernel[grid](...)")

    @cached_property
    def __wrapped__(self) -> Callable[[], Any]:
        """`torch.library.triton_op` finds the kernel through this, and puts its source into its cache key."""
        kernel = self._target.jit

        def source_of_kernel() -> Any:
            return kernel

        return source_of_kernel

    def __repr__(self) -> str:
        return f"<Autotuned {self._target.name}>"

    @cached_property
    def _describe(self) -> Describer:
        return describer(self._target.jit, self._target.keyed_by)

    def _wrapped(self, wrap_triton: Callable[[Any], Any]) -> Any:
        """What `torch.library.wrap_triton` gives under `patch()`. It returns its argument while nothing is traced."""
        if (
            is_dynamo_compiling()
            or is_interpreted(self._target.jit)
            or wrap_triton(self._target.jit) is self._target.jit
        ):
            return self
        return Traceable(self._traced, wrap_triton)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, values, named = self._describe(*args, **kwargs)
        try:
            hit = self._launches.get(key)
        except TypeError:  # an argument has no hash
            key = hit = None
        if hit is None:
            return self._miss(key, grid, args, kwargs, values, named)
        self.best_config, entry = hit
        return entry(grid, args, kwargs, values, named)

    def _miss(
        self,
        key: Hashable,
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: list[Any],
        named: dict[str, Any],
    ) -> Any:
        target, arguments = self._target, self._target.arguments(grid, args, kwargs)
        device, location = target.place()
        target.warn_of_unknown_names()
        own_key = self._key(arguments, device)
        if recorder := (path := settings.record()) and LaunchRecorder(self._chooser, path, arguments):
            recorder.count(grid, args, kwargs)
        choice = self._cache.choice(own_key, location, lambda: self._chooser.choose(arguments))
        config = self.best_config = config_of(choice)
        added = config.all_kwargs()
        if len(self.configs) > 1 and self._cache.is_first_call(target.tritons_key(arguments)):
            target.reset(arguments.given | added | {"grid": grid, "warmup": False})
        if config.pre_hook or target.heuristics:
            entry = hooked_entry(target.jit, config, target.heuristics, kwargs, named)
            compiled = entry(grid, args, kwargs, values, named)
        else:
            compiled = through_triton(target.jit, grid, args, dict(kwargs, **added))
            entry = entry_for(target.jit, compiled, added, named)
        self._cache.keep(key, (config, recorder.recording(entry) if recorder else entry), choice)
        return compiled

    def _warm_up(self, case: Case) -> None:
        """Choose for a saved call of this kernel, and load the binary that a real call like it launches."""
        call = SavedCall(self._target, case, self._chooser.options)
        if call.device.backend != "cpu":
            key = self._key(call.arguments, call.device)
            choice = self._cache.choice(key, call.location, lambda: self._chooser.choose_saved(call))
            call.arguments.compile(config_of(choice))

    def _key(self, arguments: Arguments, device: Device) -> Hashable:
        return *self._target.key_values(arguments).values(), *arguments.tensor_kinds(), device.name
