"""Applies the stored changes to hard-coded launches under `tuner.patch()`. Nothing here tunes, times or writes."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.dispatch.cache import remember
from tuner.forks import cached_property
from tuner.runtime.native import native_module
from tuner.runtime.preparing import prepare_launches
from tuner.runtime.torch_api import outside_modes
from tuner.runtime.triton_api.interception import (
    SHORTCUT,
    has_plain_run,
    is_intercepting,
    skip_in_dynamo,
    triton_launch,
)
from tuner.runtime.triton_api.kernels import named_arguments, positional_arguments
from tuner.runtime.triton_api.launching import preload, through_triton
from tuner.targets.hard_coded.buckets import Described, LaunchDescriber
from tuner.targets.hard_coded.changes import Change, config_of
from tuner.targets.hard_coded.stored import StoredChanges, stored_changes
from tuner.targets.hard_coded.target import HardCodedTarget
from tuner.targets.kernel.launcher import Entry, entry_for
from tuner.targets.kernel.native_hits import NativeHits

_ATTRIBUTE = "_tuner_launches"  # of a kernel that has been launched: its `ChangedLaunches`

_all_launches: "weakref.WeakSet[ChangedLaunches]" = weakref.WeakSet()


def launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any], is_tuned: bool) -> Any:
    """Handle an intercepted launch. A kernel with no stored change stays Triton's."""
    if is_tuned or not (launches := _launches_of(kernel)).has_changes:
        return triton_launch(kernel, grid, args, kwargs)
    return launches.launch(grid, *args, **kwargs)


def warm_up(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Compile and load what a launch with these arguments runs, with its stored change if launches get those."""
    if is_intercepting() and (launches := _launches_of(kernel)).has_changes:
        args, kwargs = launches.loadable(launches.change_of(grid, args, kwargs)[0], args, kwargs)
    preload(kernel, args, kwargs)


def _launches_of(kernel: Any) -> "ChangedLaunches":
    if _ATTRIBUTE not in kernel.__dict__:
        setattr(kernel, _ATTRIBUTE, ChangedLaunches(kernel))
    return kernel.__dict__[_ATTRIBUTE]


class ChangedLaunches:
    """The cached launches of one kernel. Those of a key with no change have the author's options."""

    def __init__(self, jit: Any) -> None:
        self._jit, self._target = jit, HardCodedTarget(jit)
        self._changes: dict[tuple[Device, bool], StoredChanges] = {}  # by device and exact mode
        self._launches: dict[Hashable, Any] = {}
        self._by_sizes: dict[Hashable, dict[Hashable, Callable[..., Any]]] = {}  # for keys that vary a constexpr
        self.launch: Callable[..., Any] = self._launch
        self.has_changes = bool(self._stored())
        _all_launches.add(self)
        if self.has_changes:
            self._describe = LaunchDescriber(jit)
            prepare_launches(self._target.place()[1])
            self._use(self._launch)

    def forget(self) -> None:
        for name in (_ATTRIBUTE, SHORTCUT):
            self._jit.__dict__.pop(name, None)

    def _use(self, launch: Callable[..., Any]) -> None:
        self.launch = launch
        if has_plain_run(self._jit):
            setattr(self._jit, SHORTCUT, launch)

    @outside_modes()
    def _stored(self) -> StoredChanges:
        if (place := (self._target.place()[0], settings.is_exact())) not in self._changes:
            self._changes[place] = {} if place[0].backend == "cpu" else stored_changes(self._target)
        return self._changes[place]

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        call: Described | None
        try:
            call = self._describe(grid, args, kwargs)
            entry = self._launches.get(call.key)
        except Exception:  # the call has a mistake, which Triton reports, or an argument with no hash
            call = entry = None
        if call is None:
            return triton_launch(self._jit, grid, args, kwargs)
        if entry:
            return entry(call.grid, args, kwargs, call.values, call.named)
        if (by_sizes := self._by_sizes.get(call.key)) and (sized := by_sizes.get(LaunchDescriber.sizes(call))):
            return sized(grid, args, kwargs)
        return self._miss(call, grid, args, kwargs)

    def _miss(self, call: Described, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        change, depends_on_sizes = self.change_of(call.grid, args, kwargs)
        changed_args, changed_kwargs = self.loadable(change, args, kwargs)
        change = change if changed_kwargs is not kwargs else {}
        compiled = through_triton(self._jit, grid if depends_on_sizes else call.grid, changed_args, changed_kwargs)
        if depends_on_sizes:
            named = self._describe(grid, changed_args, changed_kwargs).named
            sized: Callable[..., Any] = functools.partial(
                self._launch_changed, change, entry_for(self._jit, compiled, {}, named, None)
            )
            remember(self._by_sizes.setdefault(call.key, {}), LaunchDescriber.sizes(call), sized)
        else:
            register = functools.partial(self._register, config_of(change))
            remember(self._launches, call.key, entry_for(self._jit, compiled, change, call.named, register))
        return compiled

    def _launch_changed(
        self, change: Change, entry: Entry, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = self._changed(change, args, kwargs)
        call = self._describe(grid, args, kwargs)
        return entry(call.grid, args, kwargs, call.values, call.named)

    def change_of(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Change, bool]:
        """Return a call's change, and whether its key has others for calls of other sizes."""
        target = self._target
        problem = target.problem(arguments := target.arguments(grid, args, kwargs), {})
        changes = self._stored().get(target.key(problem), {})
        return changes.get(target.variant(problem, arguments), changes.get("", {})), any(changes)

    def loadable(
        self, change: Change, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the changed arguments, or the author's if this call's binary does not compile or fit with them."""
        try:
            if change:
                preload(self._jit, *(changed := self._changed(change, args, kwargs)))
                return changed
        except Exception:  # calls that Triton specialises otherwise may need more shared memory than the recorded ones
            pass
        return args, kwargs

    def _changed(self, change: Change, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        positional = named_arguments(self._jit.fn, args)
        values = [change.get(name, value) for name, value in positional.items()]
        keywords = {name: value for name, value in change.items() if name not in positional}
        return positional_arguments(self._jit.fn, values), kwargs | keywords

    def _register(self, config: Any, *call: Any) -> bool:
        if self._native_hits is None:
            return False
        self._use(self._native_hits.launch)
        return self._native_hits.register(config, None, (), *call)

    @cached_property
    def _native_hits(self) -> NativeHits | None:
        module = native_module()
        return module and NativeHits(module, self._jit, (), None, self._launches, self, self._launch)


def _forget_all() -> None:
    for launches in list(_all_launches):
        launches.forget()


settings.on_configure(_forget_all)
skip_in_dynamo(torch, ChangedLaunches._launch)
