"""The object that `tuner.autotune` returns for a function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import triton
from torch.compiler import is_dynamo_compiling

from tuner.dispatch.selection import Selection
from tuner.forks import cached_property
from tuner.runtime.arguments import TunedMethod
from tuner.runtime.launches import watched_launch
from tuner.runtime.stores import written_tensors
from tuner.runtime.torch_api import has_storage, version_of
from tuner.runtime.triton_api.errors import error_summary, is_unfit
from tuner.runtime.triton_api.launching import watching_launches
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.base import Decorated
from tuner.targets.decorated.recording import LaunchRecorder
from tuner.targets.decorated.tracing import traced_call
from tuner.targets.function.describing import describer
from tuner.targets.function.target import GRID, FunctionTarget, config_values
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned

Run = Callable[..., Any]  # takes the call's arguments, and adds the config's


class TunedFunction(Decorated[Run], TunedMethod):
    _target: FunctionTarget

    def __init__(self, target: FunctionTarget, options: Options) -> None:
        super().__init__(target, options)
        functools.update_wrapper(self, target.function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return traced_call(self._traced, self.__call__, self.fn, *args, **kwargs)
        try:
            hit = self._launches.get(key := self._describe(*args, **kwargs))
        except (TypeError, RuntimeError):  # an argument has no hash or no storage, or the call is wrong
            key = hit = None
        if hit is None:
            return self._miss(key, args, kwargs)
        self.best_config, run = hit
        return run(*args, **kwargs)

    def select(self, /, *args: Any, **kwargs: Any) -> Selection:
        """Look these arguments up in the database again, and return the selection. Nothing is tuned or run."""
        return self._select(self._target.arguments(GRID, args, kwargs))

    def tune(self, /, *args: Any, trials: int | None = None, force: bool = False, **kwargs: Any) -> Tuned:
        """Search for the fastest config, store it, and use it from now on. The arguments stay as they are."""
        return self._tune(self._target.arguments(GRID, args, kwargs), trials, force)

    def __set_name__(self, owner: type, name: str) -> None:
        self._target.owner = owner

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    def __getitem__(self, grid: Any) -> Any:
        raise TypeError(f"{self.fn.__name__} is a function and takes no grid; a kernel needs @triton.jit")

    @cached_property
    def _describe(self) -> Callable[..., Hashable]:
        configured = {name for config in self.configs for name in config_values(self.fn, config)}
        return describer(self.fn, self._target.keyed_by, configured, self._classes)

    def _miss(self, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Choose a config, run the call with it and cache it.

        If the config turns out not to compile or fit, try the next, provided that no argument has changed yet.
        """
        target, arguments = self._target, self._target.arguments(GRID, args, kwargs)
        if not all(has_storage(tensor) and not tensor.is_meta for tensor in arguments.tensors.values()):
            pinned = self._chooser.pinned
            return self._run_of(pinned.config if pinned else self._chooser.pruned(arguments)[0])(*args, **kwargs)
        recorder = self._recorder(arguments)
        while True:
            choice, writes = self._choice(arguments), _Writes(target, arguments)
            run = self._run_of(config := choice.selection.config)
            try:
                with watching_launches(writes.note):
                    result = run(*args, **kwargs)
            except Exception as error:
                if self._given(target.triton_cache_key(arguments)):
                    raise
                problem = self._chooser.problem(arguments, self._chooser.variant(arguments))
                failed = target.key(problem), choice.selection.instance.name
                if not is_unfit(error) or failed in target.unfit or len(self.configs) == 1 or writes.any_before_last():
                    raise
                target.unfit[failed] = error_summary(error)
                self._forget_choice(arguments)
                continue
            run = _recording(run, recorder) if recorder else run
            key = key and self._describe(*args, **kwargs)  # the choice may have brought new tiles
            self._cache.keep(key, (config, self._watched(run, choice.is_due, key)), choice, is_watched=True)
            return result

    def _watched(self, run: Run, is_due: Callable[[], bool] | None, key: Hashable) -> Run:
        """Return a run that treats a call as a miss whenever `is_due` says so."""
        if is_due is None:
            return run
        return lambda *args, **kwargs: self._miss(key, args, kwargs) if is_due() else run(*args, **kwargs)

    def _run_of(self, config: triton.Config) -> Run:
        run = functools.partial(self.fn, **(values := config_values(self.fn, config)))

        def hooked(*args: Any, **kwargs: Any) -> Any:
            config.pre_hook(self._target.arguments(GRID, args, kwargs).arguments | values)
            return run(*args, **kwargs)

        return hooked if config.pre_hook else run


class BoundMethod:
    def __init__(self, function: TunedFunction, instance: Any) -> None:
        self._parts = function, instance  # torch 2.11's Dynamo would bind an attribute that has `__get__` again

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, instance = self._parts
        return function(instance, *args, **kwargs)

    def select(self, /, *args: Any, **kwargs: Any) -> Selection:
        return self._parts[0].select(self._parts[1], *args, **kwargs)

    def tune(self, /, *args: Any, **kwargs: Any) -> Tuned:
        return self._parts[0].tune(self._parts[1], *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_parts")[0], name)


class _Writes:
    """Tracks whether a run has changed its call's tensors, through torch or by a launch."""

    def __init__(self, target: FunctionTarget, arguments: Arguments) -> None:
        self._device, self._tensors = target.place()[0], list(arguments.tensors.values())
        self._versions, self._launches = list(map(version_of, self._tensors)), list[Any]()

    def note(self, *call: Any) -> None:
        launch, specs, tensors = watched_launch(*call)
        storages = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        self._launches.append((launch, specs, storages))

    def any_before_last(self) -> bool:
        call_storages = {tensor.untyped_storage().data_ptr() for tensor in self._tensors}
        return self._versions != list(map(version_of, self._tensors)) or any(
            storages[name] in call_storages
            for launch, specs, storages in self._launches[:-1]
            for name in written_tensors(launch, specs, self._device)
        )


def _recording(run: Run, recorder: LaunchRecorder) -> Run:
    def record_and_run(*args: Any, **kwargs: Any) -> Any:
        recorder.count(GRID, args, kwargs)
        return run(*args, **kwargs)

    return record_and_run
