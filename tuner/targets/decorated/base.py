"""The base class of the tuned kernels and functions that users hold."""

import functools
import pkgutil
import sys
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import triton

from tuner import settings
from tuner.core.traits import tiles_of
from tuner.dispatch.cache import LaunchCache, forget_choices
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection, pinned
from tuner.runtime.triton_api.autotuner import without_calls
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.call import SavedCall
from tuner.targets.decorated.choosing import ConfigChooser, fixed_selection
from tuner.targets.decorated.configs import as_config
from tuner.targets.decorated.kinds import TileClasses
from tuner.targets.decorated.problem import CallCase
from tuner.targets.decorated.recording import LaunchRecorder
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.decorated.tracing import TracedConfigs
from tuner.targets.decorated.triton_cache import TritonCache
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned

Entry = TypeVar("Entry")

# The decorated kernels and functions of this process, in order.
all_decorated: "weakref.WeakValueDictionary[int, Decorated[Any]]" = weakref.WeakValueDictionary()


class Decorated(Generic[Entry]):
    """A tuned kernel or function. Each `Entry` in its launch cache runs the calls that are like an earlier one."""

    best_config: triton.Config

    def __init__(self, target: DecoratedTarget, options: Options) -> None:
        autotuner = target.autotuner
        self.fn, self.base_fn, self.arg_names = autotuner.fn, autotuner.base_fn, autotuner.arg_names
        self._target, self._chooser = target, ConfigChooser(target, options)
        self._traced = TracedConfigs(self._chooser, self)
        self._triton_cache = TritonCache(autotuner)
        self._cache: LaunchCache[tuple[triton.Config, Entry]] = LaunchCache(target.name, self._on_forget)
        self._launches, self._classes = self._cache.launches, TileClasses()
        self._variants: dict[Hashable, set[Hashable]] = {}  # the keys of the choices for each key's variants and traits
        all_decorated[id(self)] = self

    @property
    def cache(self) -> Any:
        """The config of each of Triton's keys. One that the program puts here runs as it is."""
        self._share_cache()
        return self._target.autotuner.cache

    @cache.setter
    def cache(self, cache: Any) -> None:
        self._share_cache()
        self._target.autotuner.cache = cache

    def _share_cache(self) -> None:
        if not self._triton_cache.is_shared:
            self._triton_cache.is_shared = True
            self._launches.clear()

    @property
    def keys(self) -> Sequence[str]:
        return self._target.autotuner.keys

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

    @contextmanager
    def pin(self, config: triton.Config | Mapping[str, Any]) -> Iterator[None]:
        """Run this config, listed or not, in every call inside the block. Nothing is verified, tuned or stored.

        It holds for all threads, so that it reaches a backward pass. A dict has the config's values and options.
        """
        chooser, outer = self._chooser, self._chooser.pinned
        try:
            self._use_pinned(chooser, pinned(fixed_selection(as_config(config), "").instance))
            yield
        finally:
            self._use_pinned(chooser, outer)

    def _use_pinned(self, chooser: ConfigChooser, selection: Selection | None) -> None:
        chooser.pinned = selection
        self._launches.clear()
        self._traced.note_overrides()

    def _on_forget(self) -> None:
        self._triton_cache.forget()
        self._traced.note_overrides()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._target.name}>"

    def __reduce__(self) -> Any:
        """Pickle by name if that finds this object, as for a function. Otherwise rebuild it, with no choices yet."""
        function, target = self._target.function, self._target
        name, module = f"{function.__module__}:{function.__qualname__}", sys.modules.get(function.__module__)
        if function.__module__ != "__main__" and getattr(module, "__spec__", None):
            found: Any = module
            for part in function.__qualname__.split("."):
                found = getattr(found, part, None)
            if found is self:
                return pkgutil.resolve_name, (name,)
        return (
            object.__new__,
            (type(self),),
            (type(target), without_calls(target.autotuner), target.settings, self._chooser.options),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        kind, autotuner, settings, options = state
        type(self).__init__(self, kind(autotuner, **settings), options)

    def _select(self, arguments: Arguments) -> Selection:
        self._launches.clear()  # any number of launches may have this key
        self._forget_choice(arguments)
        return self._given(self._target.triton_cache_key(arguments)) or self._chooser.select(arguments)

    def _forget_choice(self, arguments: Arguments) -> None:
        key = self._key(arguments)
        for forgotten in (key, *self._variants.pop(key, ())):
            self._cache.choices.pop(forgotten, None)

    def _tune(self, arguments: Arguments, trials: int | None, force: bool) -> Tuned:
        try:
            return self._chooser.tune(arguments, trials, force)
        finally:
            forget_choices(self._target.name)

    def _recorder(self, arguments: Arguments) -> LaunchRecorder | None:
        """Count this call and return its recorder, if recording is on."""
        if not (path := settings.record()) or self._given(self._target.triton_cache_key(arguments)):
            return None
        recorder = LaunchRecorder(self._chooser, path, arguments)
        recorder.count(arguments.grid, arguments.args, arguments.kwargs)
        return recorder

    def _choice(self, arguments: Arguments) -> Choice:
        """Choose the config for a call that is about to run, and on a key's first call reset tensors as Triton does."""
        target = self._target
        target.warn_of_unknown_names()
        if self._triton_cache.was_removed(key := target.triton_cache_key(arguments)):
            self._forget_choice(arguments)
            self._cache.forget_call(key)
        choice = Choice(given) if (given := self._given(key)) else self._verified_choice(arguments)
        arguments.refuse_conflicts([config := choice.selection.config])
        self.best_config = config
        if len(self.configs) > 1 and given in (None, self._chooser.pinned) and self._cache.is_first_call(key):
            target.reset(arguments.given | arguments.values(config) | {"grid": arguments.grid, "warmup": False})
        self._publish(key, choice)
        return choice._replace(is_overruled=self._triton_cache.change_of(key))

    def _given(self, key: Hashable) -> Selection | None:
        """Return the config that the program has chosen itself, if any."""
        if self._chooser.pinned:
            return self._chooser.pinned
        config = self._triton_cache.given(key) if len(self.configs) > 1 else None
        return config and fixed_selection(config, "the program has put it into .cache")

    def _publish(self, key: Hashable, choice: Choice) -> None:
        """Put a lasting choice into `.cache`, unless the program has a config of its own there."""
        if len(self.configs) == 1 or choice.provisional or self._given(key):
            return
        if self._triton_cache.put(key, choice.selection.config) and choice.selection.source != "default":
            self._announce(key, choice)

    def _announce(self, key: Hashable, choice: Choice) -> None:
        """Tell those who watch Triton's autotuner of a key's first choice."""

    def _verified_choice(self, arguments: Arguments) -> Choice:
        """Return the choice for a call's key, or for the variant of it that the call belongs to, after any check."""
        target, variant = self._target, ""
        while True:
            choose = functools.partial(self._chooser.choose, arguments, variant=variant)
            choice = self._cache.choice(choice_key := self._choice_key(arguments, variant), target.place()[1], choose)
            if not choice.checks:
                return choice
            config = choice.selection.config
            self._sort_calls_by(tiles_of(config.kwargs.values()))
            traits = target.call_traits(arguments, config)
            if other := choice.checks.variant(traits):
                variant = other
            elif settled := self._chooser.review(choice, traits, arguments, variant):
                return settled
            elif choice.checks.is_replaced:
                self._launches.clear()
                self._cache.choices.pop(choice_key, None)

    def _choice_key(self, arguments: Arguments, variant: str = "") -> Hashable:
        """Return the key of a call's choice. In exact mode, a choice holds only for calls with the same traits."""
        key, target, traits = self._key(arguments), self._target, ""
        if settings.is_exact():
            self._sort_calls_by(target.all_tiles())
            traits = repr(target.call_traits(arguments, self._chooser.pruned(arguments)[0], of_all_configs=True))
        if not (variant or traits):
            return key
        self._variants.setdefault(key, set()).add(choice_key := (key, variant, traits))
        return choice_key

    def _sort_calls_by(self, tiles: Sequence[int]) -> None:
        """Give calls different launches in the cache if these tiles cut their lengths differently."""
        if self._classes.add(tiles, self._target.code.texts):
            self._launches.clear()

    def _warm_up(self, case: CallCase) -> None:
        """Choose for a saved call, and load what a real call like it launches."""
        call = SavedCall(self._target, case, self._chooser.options)
        if call.device.backend != "cpu":
            choice = self._cache.choice(
                self._choice_key(call.arguments), call.location, lambda: self._chooser.choose(call.arguments, call)
            )
            self._target.warm_up(call.arguments, case, choice.selection.config)
            self._publish(self._target.triton_cache_key(call.arguments), choice)

    def _key(self, arguments: Arguments) -> Hashable:
        return *self._target.key_values(arguments).values(), *arguments.tensor_kinds(), self._target.place()[0].name
