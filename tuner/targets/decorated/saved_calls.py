"""Saves a call of a decorated kernel or function as JSON, with its integer tensors in a file, and restores it.

Saved data may be anyone's, so all that decides an address is checked. A callable grid is a closure, and is saved as a
table over the values of a config that it reads.
"""

import functools
import hashlib
import json
import math
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton

from tuner.core.snapshot import ALIGNMENT, Region, Snapshot, View
from tuner.core.tensors import WIDEST_ACCESS, TensorSpec, dtype_name, dtype_named, stored_bytes, stored_shape
from tuner.dispatch.records import VALUES_FOLDER
from tuner.errors import ArgumentError
from tuner.files import replace_file
from tuner.measure.guarded import bits
from tuner.measure.snapshot import CallTensors
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.kernels import positional_arguments
from tuner.targets.decorated.argument_json import CannotSave, decode, encode
from tuner.targets.decorated.arguments import Arguments

MOST_VALUES_BYTES = 64 * 2**20  # the most that one call's saved integer tensors may take
_SAMPLE = 4096  # elements of a floating tensor that are looked at
_MOST_DIMS = 64

Plain = Callable[[Any], Any]  # gives what stands for a config's value in stored data

# Saving


def saved_call(arguments: Arguments, configs: Iterable[triton.Config], plain: Plain) -> dict[str, Any]:
    """Describe a call as JSON, with its grid for each of these configs, or raise `CannotSave`. No tensor is read."""
    layout, given = CallTensors(arguments.tensors, {}).layout, {}
    for name, value in arguments.portable(arguments.given).items():
        try:
            given[name] = encode(value)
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
        "grid": grid_table(arguments, {id(config): config for config in configs}.values(), plain),
        "tensors": tensors,
        "regions": [[region.size, region.misalignment] for region in layout.regions],
    }


def add_ranges(call: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Add to a saved call the minimum and maximum of a sample of each floating-point tensor.

    Inputs are later drawn from that range, so that a gate that was negative, for example, stays negative.
    """
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            steps, left = [], _SAMPLE
            for length in reversed(tensor.shape):
                steps.append(slice(taken := min(length, left, 64)))
                left //= taken
            sample = tensor.detach()[tuple(reversed(steps))].cpu().double()
            least, most = (float(f"{float(bound):.3g}") for bound in (sample.min(), sample.max()))
            if math.isfinite(least) and math.isfinite(most):
                call["tensors"][name]["range"] = [least, most]


def add_signs(call: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Note which floating tensors keep to one side of 0, and nothing else of their values."""
    add_ranges(call, tensors)
    for tensor in call["tensors"].values():
        least, most = tensor.pop("range", (0, 0))
        if least >= 0 < most or least < 0 >= most:
            tensor["range"] = [0, 1] if most > 0 else [-1, 0]


def integer_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors whose values cannot be drawn at random, with each broadcast dim counted once."""
    found = {name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point() and tensor.numel()}
    return {
        name: tensor.as_strided(stored_shape(TensorSpec.of(tensor)), tensor.stride()) for name, tensor in found.items()
    }


def save_values(tensors: Mapping[str, torch.Tensor], workload: Path) -> str:
    """Save tensors beside the workload, named by their digest, and return the relative path, or raise `CannotSave`."""
    from safetensors.torch import save

    if (size := sum(stored_bytes(TensorSpec.of(tensor)) for tensor in tensors.values())) > MOST_VALUES_BYTES:
        raise CannotSave(f"they take {size >> 20:,} MiB, and the limit is {MOST_VALUES_BYTES >> 20}")
    data = save(
        {name: bits(tensor).cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    )
    name = f"{workload.name}{VALUES_FOLDER}/{hashlib.sha256(data).hexdigest()[:32]}.safetensors"
    try:
        (workload.parent / name).parent.mkdir(0o700, exist_ok=True)
        replace_file(workload.parent / name, [data], private=True)
    except OSError as error:
        raise CannotSave(f"{workload.parent / name}: {error.strerror}") from None
    return name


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
    read: set[str] = set()
    found = []
    for config in configs:
        with suppress(Exception):
            bound = arguments.bound(arguments.named(config))
            found.append((bound, list(map(operator.index, arguments.grid(Watched(read, bound))))))
    names = sorted(read - arguments.given.keys())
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
    call: str, function: Any, make_arguments: Callable[..., Arguments], plain: Plain
) -> tuple[Arguments, Snapshot]:
    """Restore a saved call of a function, with tensors that hold no memory. Raises `ArgumentError` for a bad one."""
    try:
        fields = json.loads(call)
        regions = [Region(_number(size), _number(misalignment, ALIGNMENT)) for size, misalignment in fields["regions"]]
        views = {name: _view(tensor, regions) for name, tensor in fields["tensors"].items()}
        ranges = {name: _range(*tensor["range"]) for name, tensor in fields["tensors"].items() if "range" in tensor}
        tensors, main = {name: _on_meta(view.spec, view.strides) for name, view in views.items()}, function.__module__
        args = positional_arguments(function, decode(fields["args"], tensors, main))
        kwargs = {name: decode(value, tensors, main) for name, value in fields["kwargs"].items()}
        table = fields["grid"]
        arguments = make_arguments(
            SavedGrid(table, plain) if isinstance(table, dict) else checked_grid(table), args, kwargs
        )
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


def check_values(path: Path, specs: Mapping[str, TensorSpec]) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            if not hashlib.file_digest(file, "sha256").hexdigest().startswith(path.stem):
                raise ArgumentError(f"values: {path} is damaged, since its contents do not match its name")
        with safe_open(path, "pt") as saved:
            shapes = {name: tuple(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
    except OSError as error:
        raise ArgumentError(f"values: {path} cannot be read: {error.strerror}") from None
    except SafetensorError as error:
        raise ArgumentError(f"values: {path} is damaged: {error}") from None
    if shapes != {name: stored_shape(spec) for name, spec in specs.items()}:
        raise ArgumentError(f"values: {path} has the tensors of another call")
