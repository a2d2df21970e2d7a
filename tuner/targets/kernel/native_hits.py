"""The cache entries with which native.c launches a kernel. Each comes from a call on the Python path."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import triton

from tuner.dispatch.cache import remember
from tuner.runtime.native import CallArgument, native_launch
from tuner.runtime.triton_api.kernels import constant_names, defaults_of, parameters_of
from tuner.runtime.triton_api.launching import direct_launch_guard
from tuner.targets.decorated.keys import Key
from tuner.targets.decorated.kinds import UNSET, bucket


class _Table(NamedTuple):
    """One kernel's table for native.c, which reads the fields of `_Table`, `_Entry` and `_Launch` by position."""

    launches: dict[Hashable, Any]
    roles: bytes
    names: tuple[str, ...]
    positions: dict[str, int]
    bucket: Callable[..., Any] | None
    defaults: dict[str, Any]
    owner: Any  # native.c sets its `best_config`
    python_path: Callable[..., Any]
    tiles: bytearray | None


class _Entry(NamedTuple):
    config: triton.Config
    is_watched: Callable[[], Any]
    known: dict[str, Any]  # what heuristics see beside the call's arguments
    heuristics: tuple[tuple[str, Callable[..., Any]], ...]
    by_results: dict[Hashable, "_Launch"]


class _Launch(NamedTuple):
    launch: bytes
    compiled: Any
    supplied: dict[str, Any]  # the parameters that the call does not give


class NativeHits:
    """A kernel's native launcher. `launch` has the signature of `python_path`, which gets the unregistered calls.

    `tiles` are the `TileClasses.packed` of a decorated kernel, or None for a hard-coded one.
    """

    def __init__(
        self,
        module: Any,
        jit: Any,
        key: Key,
        tiles: bytearray | None,
        launches: dict[Hashable, Any],
        owner: Any,
        python_path: Callable[..., Any],
    ) -> None:
        self._module, self._jit = module, jit
        names, constants, keyed = tuple(parameters_of(jit.fn)), constant_names(jit.fn), () if callable(key) else key
        self._table = _Table(
            launches=launches,
            roles="".join("c" if name in constants else "k" if name in keyed else "r" for name in names).encode(),
            names=names,
            positions={name: at for at, name in enumerate(names)},
            bucket=partial(bucket, key) if callable(key) else None,
            defaults=dict.fromkeys(names, UNSET) | defaults_of(jit.fn),
            owner=owner,
            python_path=python_path,
            tiles=tiles,
        )
        self.launch = module.launcher(self._table)

    def register(
        self,
        config: triton.Config,
        is_due: Callable[[], bool] | None,
        heuristics: Sequence[tuple[str, Callable[..., Any]]],
        compiled: Any,
        added: Mapping[str, Any],
        supplied: Mapping[str, Any],
        grid: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> bool:
        """Register that calls like this one launch `compiled`. Return False if they must stay on the Python path.

        `added` are the values of the config and the heuristics, and `supplied` all parameters that the call lacks.
        """
        table = self._table
        given = dict(zip(table.names, args, strict=False)) | dict(kwargs)
        values = {name: CallArgument(table.positions.get(name, 0), type(value)) for name, value in given.items()}
        launch = native_launch(compiled, values | dict(supplied))
        if not launch:
            return False
        results = tuple(added[name] for name, _ in heuristics)
        options = {name: value for name, value in kwargs.items() if name not in table.positions}
        known = options | config.all_kwargs() | {"warmup": False} if heuristics else {}
        with suppress(TypeError):  # a value has no hash
            if key := self._module.launch_key(table, grid, *args, **kwargs):
                entry = table.launches.get(key)
                if entry is None or entry.config is not config or entry.is_watched():
                    entry = _Entry(config, self._is_watched(is_due), known, tuple(heuristics), {})
                if results in entry.by_results:  # already registered, so native.c declined for another reason
                    return False
                remember(entry.by_results, results, _Launch(launch, compiled, dict(supplied)))
                remember(table.launches, key, entry)
                return True
        return False

    def _is_watched(self, is_due: Callable[[], bool] | None) -> Callable[[], Any]:
        """Return a check that is true for a call that must take the Python path."""
        by_triton = direct_launch_guard(self._jit)
        return (lambda: is_due() or by_triton()) if is_due else by_triton
