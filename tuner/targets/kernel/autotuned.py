"""The object that `tuner.autotune` returns for a kernel."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from torch.compiler import is_dynamo_compiling

from tuner import settings
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import MEASURED, TUNING, Selection
from tuner.forks import cached_property
from tuner.runtime.native import native_module
from tuner.runtime.torch_api import accept_in_wrap_triton, job_store
from tuner.runtime.triton_api.autotuner import (
    Autotuner,
    autotuning_listener,
    change_setting,
    pruned_configs,
    triton_run,
    warn_not_patched,
)
from tuner.runtime.triton_api.kernels import KernelInterface, is_interpreted
from tuner.runtime.triton_api.launching import through_triton
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.base import Decorated
from tuner.targets.decorated.recording import LaunchRecorder
from tuner.targets.decorated.tracing import Traceable, traced_launch
from tuner.targets.kernel.launcher import Describer, Entry, Register, describer, entry_for, hooked_entry
from tuner.targets.kernel.native_hits import NativeHits
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned


class _Setting:
    """An attribute of Triton's `Autotuner`, which libraries read and sometimes assign."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, kernel: "Autotuned | None", owner: type | None = None) -> Any:
        return self if kernel is None else getattr(kernel._target.autotuner, self._name)

    def __set__(self, kernel: "Autotuned", value: Any) -> None:
        kernel._change_setting(self._name, value)


class Autotuned(Decorated[Entry], KernelInterface):
    """A tuned kernel, launched as `kernel[grid](...)`."""

    keys, early_config_prune, perf_model, configs_top_k, cache_results = (_Setting() for _ in range(5))
    pre_hook, post_hook, user_defined_pre_hook, user_defined_post_hook = (_Setting() for _ in range(4))
    reset_to_zero, restore_value, do_bench, num_warmups, num_reps, use_cuda_graph = (_Setting() for _ in range(6))
    nargs: Any = None

    _target: KernelTarget
    _native_launch: Callable[..., Any] | None = None  # set once a call has been repeated on a GPU

    def __init__(self, target: KernelTarget, options: Options) -> None:
        super().__init__(target, options)
        accept_in_wrap_triton(Autotuned, Autotuned._wrapped)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries find tuned kernels with `isinstance`, so to them this is an `Autotuner`.

        Dynamo would take the configs out of one and let Inductor choose among them, so it is told the real class.
        """
        is_dynamo = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch._dynamo.")
        return type(self) if is_dynamo else Autotuner

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        """Return the configs that pruning leaves of a call, whose positional arguments are in `nargs`."""
        return pruned_configs(self._target.autotuner, kwargs.get("grid"), list((self.nargs or {}).values()), kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return functools.partial(traced_launch, self._traced, self._launch, grid)
        return functools.partial(self._native_launch or self._launch, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Launch the kernel, or only compile it if `warmup`. A `triton.heuristics` above the decorator calls this."""
        return self.warmup(*args, grid=grid, **kwargs)[0] if warmup else self[grid](*args, **kwargs)

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile each config that pruning leaves, and launch nothing."""
        configs = self._target.pruned(self._target.arguments(grid, args, kwargs))
        return [self.fn.warmup(*args, grid=grid, **kwargs, **config.all_kwargs()) for config in configs]

    def select(self, /, *args: Any, grid: Any, **kwargs: Any) -> Selection:
        """Look these arguments up in the database again, and return the selection. Nothing is tuned or launched."""
        return self._select(self._target.arguments(grid, args, kwargs))

    def tune(self, /, *args: Any, grid: Any, trials: int | None = None, force: bool = False, **kwargs: Any) -> Tuned:
        """Search for the fastest config, store it, and use it from now on. The arguments stay as they are."""
        return self._tune(self._target.arguments(grid, args, kwargs), trials, force)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.base_fn.__name__} is a kernel, so launch it with a grid: kernel[grid](...)")

    @cached_property
    def _describe(self) -> Describer:
        return describer(self._target.jit, self._target.keyed_by, self._classes)

    def _wrapped(self) -> Any:
        """Return the result of `torch.library.wrap_triton` for this kernel."""
        return self if is_interpreted(self._target.jit) else Traceable(self._traced, self)

    def _announce(self, key: Hashable, choice: Choice) -> None:
        if choice.seconds is not None:
            self.bench_time = choice.seconds
        if listener := autotuning_listener():
            listener(
                fn=self._target.jit,
                key=key,
                best_config=choice.selection.config,
                configs_timings=self._chooser.timings() if choice.selection.source == "tuned" else {},
                duration=choice.seconds,
                cache_hit=choice.seconds is None,
            )

    def _change_setting(self, name: str, value: Any) -> None:
        """Change one of the arguments that the decorator was given, and forget all that has followed from them."""
        target, is_shared = self._target, self._triton_cache.is_shared
        self._cache.forget()
        change_setting(target.autotuner, name, value)
        for derived in ("_describe", "_native_hits", "_native_launch"):
            self.__dict__.pop(derived, None)
        changed = target.settings | ({"key": value} if name == "keys" else {})
        self.__setstate__((KernelTarget, target.autotuner, changed, self._chooser.options))
        self._triton_cache.is_shared = is_shared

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

    def _register(self, choice: Choice, *call: Any) -> bool:
        if self._native_hits is None:
            return False
        self._native_launch = self._native_hits.launch
        return self._native_hits.register(choice.selection.config, choice.is_due, self._target.heuristics, *call)

    @cached_property
    def _native_hits(self) -> NativeHits | None:
        module, target = native_module(), self._target
        return module and NativeHits(
            module, target.jit, target.keyed_by, self._classes.packed, self._launches, self, self._launch
        )

    def _miss(
        self,
        key: Hashable,
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: list[Any],
        named: dict[str, Any],
    ) -> Any:
        arguments = self._target.arguments(grid, args, kwargs)
        if self._is_for_triton(arguments):
            warn_not_patched(self._target.autotuner, "it talks to other ranks, so all of them must time it together")
            compiled = triton_run(self._target.autotuner, grid, args, kwargs)
            self.best_config = self._target.autotuner.best_config
            return compiled
        recorder, choice = self._recorder(arguments), self._choice(arguments)
        register = None if recorder or choice.provisional else functools.partial(self._register, choice)
        compiled, entry = self._first_launch(choice, register, grid, args, kwargs, values, named)
        entry = _recording(entry, recorder) if recorder else entry
        key = key and self._describe(*args, **kwargs)[0]  # the choice may have brought new tiles
        self._cache.keep(
            key, (choice.selection.config, self._watched(entry, choice.is_due, key)), choice, is_watched=True
        )
        return compiled

    def _is_for_triton(self, arguments: Arguments) -> bool:
        """Return whether Triton must tune a call. Its pick goes into `.cache`, from which later calls take it."""
        target = self._target
        return (
            job_store() is not None
            and len(self.configs) > 1
            and settings.on_miss(target.miss_policy) in TUNING
            and not (settings.is_disabled() or settings.is_exact() or self._chooser.pinned)
            and target.triton_cache_key(arguments) not in target.autotuner.cache
            and target.talks_to_other_ranks
            and self._chooser.select(arguments).source not in MEASURED
        )

    def _first_launch(
        self,
        choice: Choice,
        register: Register | None,
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: list[Any],
        named: dict[str, Any],
    ) -> tuple[Any, Entry]:
        """Launch the chosen config. Return the compiled kernel, and the entry for later calls like this one."""
        target, config = self._target, choice.selection.config
        if config.pre_hook or target.heuristics:
            reroute = functools.partial(self._reroute, choice)
            entry = hooked_entry(target.jit, config, target.heuristics, kwargs, named, register, reroute)
            return entry(grid, args, kwargs, values, named), entry
        compiled = through_triton(target.jit, grid, args, dict(kwargs, **config.all_kwargs()))
        return compiled, entry_for(target.jit, compiled, config.all_kwargs(), named, register)

    def _watched(self, entry: Entry, is_due: Callable[[], bool] | None, key: Hashable) -> Entry:
        """Return an entry that treats a call as a miss whenever `is_due` says so."""
        if is_due is None:
            return entry
        return lambda *call: self._miss(key, *call) if is_due() else entry(*call)

    def _reroute(
        self, usual: Choice, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Entry | None, bool]:
        """Choose again for a call whose heuristics give other constexprs than those of its cache entry's first call."""
        choice, entry = self._choice(self._target.arguments(grid, args, kwargs)), None
        lasts = not choice.provisional and choice.watch in (None, usual.watch)

        def launch(grid: Any, args: Sequence[Any], kwargs: dict[str, Any], *_: Any) -> Any:
            nonlocal entry
            self.best_config, call = choice.selection.config, (grid, args, kwargs, *self._describe(*args, **kwargs)[1:])
            if entry:
                return entry(*call)
            compiled, entry = self._first_launch(choice, None, *call)
            return compiled

        return None if choice.selection.config is usual.selection.config else launch, lasts


def _recording(entry: Entry, recorder: LaunchRecorder) -> Entry:
    def record_and_launch(grid: Any, args: Sequence[Any], kwargs: dict[str, Any], *described: Any) -> Any:
        recorder.count(grid, args, kwargs)
        return entry(grid, args, kwargs, *described)

    return record_and_launch
