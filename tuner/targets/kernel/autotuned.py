"""The object that `tuner.autotune` returns for a kernel."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from torch.compiler import is_dynamo_compiling

from tuner.dispatch.checking import Watch
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection
from tuner.forks import cached_property
from tuner.runtime.native import native_module
from tuner.runtime.triton_api.kernels import KernelInterface, is_interpreted
from tuner.runtime.triton_api.launching import through_triton
from tuner.targets.decorated.base import Decorated
from tuner.targets.decorated.recording import LaunchRecorder
from tuner.targets.decorated.tracing import Traceable, traced_launch
from tuner.targets.kernel.launcher import Describer, Entry, Register, describer, entry_for, hooked_entry
from tuner.targets.kernel.native_hits import NativeHits
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.result import Tuned


class Autotuned(Decorated[Entry], KernelInterface):
    """A tuned kernel, launched as `kernel[grid](...)`.

    It does not subclass `Autotuner`, or `torch.compile` would take the configs out of it and let Inductor choose.
    """

    _target: KernelTarget
    _native_launch: Callable[..., Any] | None = None  # set once a call has been repeated on a GPU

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
    def __wrapped__(self) -> Callable[[], Any]:
        """A function through which `torch.library.triton_op` finds the kernel, to put its source in its cache key."""
        kernel = self._target.jit

        def source_of_kernel() -> Any:
            return kernel

        return source_of_kernel

    @cached_property
    def _describe(self) -> Describer:
        return describer(self._target.jit, self._target.keyed_by, self._classes)

    def _wrapped(self, torch_wrap_triton: Callable[[Any], Any]) -> Any:
        """Return the result of `torch.library.wrap_triton` for this kernel, under `patch()`.

        torch's `wrap_triton` returns its argument while nothing is traced, and this then returns the kernel itself.
        """
        if (
            is_dynamo_compiling()
            or is_interpreted(self._target.jit)
            or torch_wrap_triton(self._target.jit) is self._target.jit
        ):
            return self
        return Traceable(self._traced, torch_wrap_triton)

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
        return self._native_hits.register(choice.selection.config, choice.watch, self._target.heuristics, *call)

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
        recorder, choice = self._recorder(arguments), self._choice(arguments)
        register = None if recorder or choice.provisional else functools.partial(self._register, choice)
        compiled, entry = self._first_launch(choice, register, grid, args, kwargs, values, named)
        entry = _recording(entry, recorder) if recorder else entry
        key = key and self._describe(*args, **kwargs)[0]  # the choice may have brought new tiles
        self._cache.keep(
            key, (choice.selection.config, self._watched(entry, choice.watch, key)), choice, is_watched=True
        )
        return compiled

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

    def _watched(self, entry: Entry, watch: Watch | None, key: Hashable) -> Entry:
        """Return an entry that treats a call as a miss whenever the watch is due."""
        if watch is None:
            return entry
        return lambda *call: self._miss(key, *call) if watch.is_due() else entry(*call)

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
