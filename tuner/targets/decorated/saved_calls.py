"""Saves a call of a decorated kernel or function as JSON, and restores it.

Saved data may be anyone's, so all that decides an address is checked. A callable grid is a closure, and is saved as a
table over the values of a config that it reads.
"""

import functools
import json
import math
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import triton

from tuner.core.snapshot import ALIGNMENT, Region, Snapshot, View
from tuner.core.tensors import WIDEST_ACCESS, TensorSpec, dtype_name, dtype_named
from tuner.errors import ArgumentError
from tuner.measure.snapshot import CallTensors
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.kernels import constant_names, defaults_of, positional_arguments
from tuner.targets.decorated.argument_json import CannotSave, decode, encode, imported
from tuner.targets.decorated.arguments import Arguments

_MOST_DIMS = 64
_NUMBERS = (int, float, bool, type(None))

Plain = Callable[[Any], Any]  # gives what stands for a config's value in stored data

# Saving


def saved_call(
    arguments: Arguments, configs: Iterable[triton.Config], plain: Plain, named: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Describe a call as JSON, with its grid for each of these configs, or raise `CannotSave`. No tensor is read.

    `named` collects the classes and functions among the arguments.
    """
    configs = {id(config): config for config in configs}.values()
    layout, given = CallTensors(arguments.tensors, {}).layout, {}
    for name, value in arguments.portable(arguments.given).items():
        try:
            given[name] = encode(value, named)
        except CannotSave as error:
            raise CannotSave(f"{name}: {error}") from None
    tensors = {
        name: {
            "dtype": dtype_name(spec.dtype),
            "shape": spec.shape,
            "strides": strides,
            "region": region,
            "offset": offset,
        }
        for name, (spec, strides, region, offset) in layout.views.items()
    }
    return {
        "args": [given[name] for name in given if name not in arguments.kwargs],
        "kwargs": {name: given[name] for name in arguments.kwargs},
        "grid": grid_table(arguments, configs, plain),
        "tensors": tensors,
        "regions": [[region.size, region.misalignment] for region in layout.regions],
    } | _context(arguments, configs, plain)


def _context(arguments: Arguments, configs: Iterable[triton.Config], plain: Plain) -> dict[str, Any]:
    """Return a call's autocast, and the constexprs and defaults that an exported module cannot look up."""
    declared, configured = constant_names(arguments.function), {name for config in configs for name in config.kwargs}
    defaults = defaults_of(arguments.function).items()
    parts = {
        "constants": {name: value for name, value in arguments.arguments.items() if name in declared},
        "defaults": {name: value for name, value in defaults if name in declared or type(value) in _NUMBERS},
    }
    found = {part: {name: plain(own[name]) for name in own if name not in configured} for part, own in parts.items()}
    found["autocast"] = {kind: dtype_name(dtype) for kind, dtype in arguments.autocast}
    return {part: own for part, own in found.items() if own}


# Grids


class Watched(UserDict[str, Any]):
    """A dict that adds each name that is read to the set `read`."""

    def __init__(self, read: set[str], values: Mapping[str, Any]) -> None:
        self.data, self._read = dict(values), read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return dict(self) | other


def grid_table(arguments: Arguments, configs: Iterable[triton.Config], plain: Callable[[Any], Any]) -> Any:
    """Return a call's grid as JSON, a table if it is callable. A config whose heuristics or grid raise gets no row."""
    if not callable(arguments.grid):
        return list(map(operator.index, arguments.grid))
    read, fixed, found = set[str](), set(arguments.given), []
    for config in configs:
        fixed -= config.kwargs.keys()
        with suppress(Exception):
            bound = arguments.bound(arguments.named(config))
            found.append((bound, list(map(operator.index, arguments.grid(Watched(read, bound))))))
    names = sorted(read - fixed)
    rows = {tuple(plain(bound.get(name)) for name in names): grid for bound, grid in found}
    return {"reads": names, "rows": [[list(values), grid] for values, grid in rows.items()]}


class SavedGrid:
    def __init__(self, table: Mapping[str, Any], plain: Callable[[Any], Any]) -> None:
        self.reads, self._plain = tuple(map(str, table["reads"])), plain
        self.rows = {tuple(values): checked_grid(grid) for values, grid in table["rows"]}

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        return self.rows[self._row(meta)]

    def covers(self, meta: Mapping[str, Any]) -> bool:
        return self._row(meta) in self.rows

    def _row(self, meta: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(self._plain(meta.get(name)) for name in self.reads)


def checked_grid(grid: Sequence[Any]) -> tuple[int, ...]:
    if not 0 < len(grid) <= 3 or not all(type(length) is int and 0 <= length < 2**31 for length in grid):
        raise ValueError(f"expected a grid of up to three lengths, got {grid!r:.60}")
    return tuple(grid)


# Restoring


def restored_call(
    call: str, function: Any, make_arguments: Callable[..., Arguments], plain: Plain, named: Mapping[str, Any]
) -> tuple[Arguments, Snapshot]:
    """Restore a saved call of a function, with tensors that hold no memory. Raises `ArgumentError` for a bad one.

    The classes and functions among its arguments are taken from `named`, or else from the imported modules.
    """

    def find(name: str) -> Any:
        return named[name] if name in named else imported(name, function.__module__)

    try:
        fields = json.loads(call)
        regions = [Region(_number(size), _number(misalignment, ALIGNMENT)) for size, misalignment in fields["regions"]]
        views = {name: _view(tensor, regions) for name, tensor in fields["tensors"].items()}
        ranges = {name: _range(*tensor["range"]) for name, tensor in fields["tensors"].items() if "range" in tensor}
        tensors = {name: _on_meta(view.spec, view.strides) for name, view in views.items()}
        args = positional_arguments(function, decode(fields["args"], tensors, find))
        kwargs = {name: decode(value, tensors, find) for name, value in fields["kwargs"].items()}
        table = fields["grid"]
        arguments = make_arguments(
            SavedGrid(table, plain) if isinstance(table, dict) else checked_grid(table), args, kwargs
        )
        arguments.autocast = tuple(_autocast(*pair) for pair in fields.get("autocast", {}).items())
    except Exception as error:
        raise ArgumentError(f"call: it is not a saved call of a kernel ({error_summary(error)[:200]})") from None
    if arguments.tensors.keys() != views.keys():
        raise ArgumentError(f"call: {function.__name__} has other parameters than it had, so record it again")
    return arguments, Snapshot(regions=regions, views=views, arguments={}, ranges=ranges)


def has_grid(arguments: Arguments, config: triton.Config) -> bool:
    """Return whether a restored call's grid is known for a config."""
    try:
        return not callable(arguments.grid) or arguments.grid.covers(arguments.bound(arguments.named(config)))
    except Exception:  # its own trial will say what its heuristics raise
        return True


def _number(value: Any, limit: int = 2**62) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"expected a whole number from 0 to {limit - 1}, got {value!r:.60}")
    return value


def _range(least: float, most: float) -> tuple[float, float]:
    if not -math.inf < least <= most < math.inf:
        raise ValueError(f"expected a range, got {least} to {most}")
    return float(least), float(most)


def _view(fields: Mapping[str, Any], regions: list[Region]) -> View:
    shape, strides, dtype = tuple(fields["shape"]), tuple(fields["strides"]), dtype_named(fields["dtype"])
    if dtype is None or len(shape) > _MOST_DIMS:
        raise ValueError(f"expected a dtype and up to {_MOST_DIMS} dims, got {fields['dtype']} and {len(shape)}")
    for number in (*shape, *strides):
        _number(number)
    if 0 in shape:
        return View(_spec(shape, strides, dtype, WIDEST_ACCESS), strides)
    at, offset = _number(fields["region"], len(regions)), _number(fields["offset"])
    spec = _spec(shape, strides, dtype, math.gcd(regions[at].misalignment + offset, WIDEST_ACCESS))
    if spec.alignment < dtype.itemsize or offset + spec.span * dtype.itemsize > regions[at].size:
        raise ValueError("a tensor is misaligned, or ends outside its region")
    return View(spec, strides, at, offset)


@functools.lru_cache(maxsize=4096)
def _spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, alignment: int) -> TensorSpec:
    return TensorSpec(shape=shape, strides=strides, dtype=dtype, alignment=alignment)


@functools.lru_cache(maxsize=4096)
def _on_meta(spec: TensorSpec, strides: tuple[int, ...]) -> torch.Tensor:
    """Build a meta tensor with the saved alignment. A meta tensor's address is its offset."""
    offset = spec.alignment % WIDEST_ACCESS // spec.dtype.itemsize
    return torch.empty(0, dtype=spec.dtype, device="meta").as_strided(spec.shape, strides, offset)


def _autocast(kind: str, name: str) -> tuple[str, torch.dtype]:
    if kind not in ("cpu", "cuda") or not (dtype := dtype_named(name)) or not dtype.is_floating_point:
        raise ValueError(f"expected cpu or cuda and a floating dtype for autocast, got {kind!r:.20} and {name!r:.20}")
    return kind, dtype
