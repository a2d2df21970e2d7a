"""The decorator, and the kernel that it returns."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
import triton
from torch.compiler import is_dynamo_compiling

from tuner import settings
from tuner.errors import ArgumentError
from tuner.runtime.triton_api import KernelInterface, is_interpreted, through_triton, triton_autotune
from tuner.targets.kernel.choosing import Choice, choose
from tuner.targets.kernel.kernel import Kernel
from tuner.targets.kernel.launcher import Describer, Entry, describer, entry_for, hooked_entry, remember
from tuner.targets.kernel.tracing import Pins, Traceable, traced_launch
from tuner.tuning.options import TIMEOUT_SECONDS, Options

_everyone: "weakref.WeakSet[Autotuned]" = weakref.WeakSet()


def autotune(
    configs: Sequence[triton.Config],
    key: Sequence[str],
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
) -> Callable[[Any], "Autotuned"]:
    """`triton.autotune`, with a search, verification on copies in other processes, a database and a faster launch.

    reference: the kernel's arguments by name -> the expected tensors by name. Without it the majority decides.
    tolerance: the RMS error allowed, relative to the expected values' RMS, where the dtype's own bound is too tight.
    verify: False skips the comparison, for configs that are meant to differ.
    trials: how many configs to time. By default all of up to 32, and of more until the search stops gaining.
    timeout: the seconds that one config may run.
    """
    Options(trials=trials, timeout=timeout)
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ArgumentError(f"tolerance: expected a number from 0 up, got {tolerance!r}")
    if reference is not None and not callable(reference):
        raise ArgumentError(f"reference: expected a function of the kernel's arguments, got {type(reference).__name__}")
    if not verify and (reference is not None or tolerance is not None):
        raise ArgumentError("verify: False leaves nothing for reference or tolerance to do")
    hooks = reset_to_zero, restore_value, pre_hook, post_hook
    theirs = triton_autotune(
        configs, key, prune_configs_by, *hooks, warmup, rep, use_cuda_graph, do_bench, cache_results
    )

    def decorator(fn: Any) -> Autotuned:
        if not hasattr(fn, "arg_names"):
            raise ArgumentError(f"autotune: expected @triton.jit below it, got a {type(fn).__name__}")
        return Autotuned(
            Kernel(theirs(fn), reference=reference, tolerance=tolerance, verify=verify, trials=trials, timeout=timeout)
        )

    return decorator


class Autotuned(KernelInterface):
    """It is no `Autotuner`, or `torch.compile` would take the configs out of it and let Inductor choose."""

    best_config: triton.Config

    def __init__(self, kernel: Kernel) -> None:
        own = kernel.autotuner
        self.fn, self.base_fn, self.arg_names, self.keys = own.fn, own.base_fn, own.arg_names, own.keys
        self.cache: dict[Hashable, triton.Config] = {}
        self._kernel, self._pins = kernel, Pins(kernel, self)
        self._entries: dict[Hashable, tuple[triton.Config, Entry]] = {}
        self._provisional: dict[Hashable, Choice] = {}
        _everyone.add(self)

    @property
    def configs(self) -> list[triton.Config]:
        return self._kernel.autotuner.configs

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        self._kernel.autotuner.configs = configs
        self._forget()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return functools.partial(traced_launch, self._pins, self._launch, grid)
        return functools.partial(self._launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """What `triton.heuristics` calls from above."""
        return self.warmup(*args, grid=grid, **kwargs)[0] if warmup else self[grid](*args, **kwargs)

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile each config that pruning leaves, and launch nothing."""
        configs = self._kernel.pruned(self._kernel.call(grid, args, kwargs))
        return [self.fn.warmup(*args, grid=grid, **kwargs, **config.all_kwargs()) for config in configs]

    def __repr__(self) -> str:
        return f"<Autotuned {self._kernel.name}>"

    @functools.cached_property
    def _describe(self) -> Describer:
        return describer(self._kernel.jit, self.keys)

    def _wrapped(self, wrap_triton: Callable[[Any], Any]) -> Any:
        """What `torch.library.wrap_triton` gives under `patch()`. It returns its argument while nothing is traced."""
        if (
            is_dynamo_compiling()
            or is_interpreted(self._kernel.jit)
            or wrap_triton(self._kernel.jit) is self._kernel.jit
        ):
            return self
        return Traceable(self._pins, wrap_triton)

    def _forget(self) -> None:
        for cache in (self._entries, self.cache, self._provisional):
            cache.clear()

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, values, named = self._describe(*args, **kwargs)
        try:
            hit = self._entries.get(key)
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
        kernel, choice = self._kernel, self._choice(grid, args, kwargs)
        config = self.best_config = choice.config
        added = config.all_kwargs()
        if choice.tuned_now:  # as in Triton, which has the caller's own tensors to clean up at this point
            everything = dict(zip(self.arg_names, args, strict=False)) | kwargs | added
            if kernel.setup.pre_hook:
                kernel.setup.pre_hook(everything, reset_only=True)
            for name in kernel.setup.reset_to_zero:
                if everything.get(name) is not None:
                    everything[name].zero_()
        if config.pre_hook or kernel.heuristics:
            entry = hooked_entry(kernel.jit, config, kernel.heuristics, kwargs, named)
            compiled = entry(grid, args, kwargs, values, named)
        else:
            compiled = through_triton(kernel.jit, grid, args, dict(kwargs, **added))
            entry = entry_for(kernel.jit, compiled, added, named)
        if key is not None and not choice.provisional:
            remember(self._entries, key, (config, entry))
        return compiled

    def _choice(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Choice:
        kernel = self._kernel
        call, (device, _) = kernel.call(grid, args, kwargs), kernel.place()
        key = (*kernel.key_values(call).values(), *call.tensor_kinds(), device.name)
        try:
            if key not in self.cache:
                with kernel.lock:  # other threads' hits go on meanwhile
                    if key in self._provisional and device.is_gpu and torch.cuda.is_current_stream_capturing():
                        return self._provisional[key]
                    if key not in self.cache:
                        choice = choose(kernel, call)
                        if choice.provisional:
                            self._provisional[key] = choice
                        else:
                            self.cache[key] = choice.config
                        return choice
            return Choice(self.cache[key])
        finally:
            call.release()


def _forget_all() -> None:
    for each in list(_everyone):
        each._forget()


settings.on_configure(_forget_all)
