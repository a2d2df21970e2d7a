"""Reduces each argument to what the launch cache's key holds of it."""

import enum
from array import array
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from functools import partial
from typing import Any

import torch

from tuner.core.tensors import layout
from tuner.core.traits import shape_lengths, tile_bits
from tuner.dispatch.cache import remember
from tuner.runtime.arguments import is_tensor_wrapper
from tuner.runtime.torch_api import is_deterministic
from tuner.targets.decorated.keys import Key

UNSET = object()  # an argument that the call does not give


class Layouts(dict[tuple[int, ...], str]):
    def __missing__(self, strides: tuple[int, ...]) -> str:
        return remember(self, strides, layout(strides))


class TileClasses(dict[int | torch.Size, Hashable]):
    """Sorts lengths and shapes by how the tiles of the winners so far cut them, so that calls with other traits miss.

    `packed` has the tiles for native.c, and `texts` the strings that may be a function's flags.
    """

    def __init__(self) -> None:
        self._tiles, self.packed, self.texts = list[int](), bytearray(), set[str]()

    def add(self, tiles: Collection[int], texts: Set[str]) -> bool:
        """Return whether that changes any class."""
        if set(tiles) <= set(self._tiles) and texts <= self.texts:
            return False
        self._tiles = sorted({*self._tiles, *tiles})
        self.packed[:] = array("q", self._tiles).tobytes()
        self.texts |= texts
        self.clear()
        return True

    def __missing__(self, key: int | torch.Size) -> Hashable:
        tiles, lengths = self._tiles, [key] if isinstance(key, int) else shape_lengths(key)
        specialised = (key == 1, not key & 15) if isinstance(key, int) else ()
        # A string, since it keeps its hash and a hit needs that.
        return remember(self, key, repr((len(tiles), *specialised, *(tile_bits(length, tiles) for length in lengths))))

    def of(self, value: Any) -> Hashable:
        """Return the classes of the lengths in any argument."""
        if type(value) is int:
            return self[value]
        if isinstance(value, tuple | list):
            return tuple(map(self.of, value))
        tensor = value.base if is_tensor_wrapper(value) else value
        return self[tensor.shape] if isinstance(tensor, torch.Tensor) else None


def is_flag(value: Any, texts: Collection[str]) -> bool:
    """Return whether a function is likely to branch on an argument. A string counts if its code has that string."""
    return value is None or isinstance(value, bool | enum.Enum | torch.dtype) or (type(value) is str and value in texts)


def argument_kind(value: Any) -> Any:
    """Return a summary of a run-time argument that is equal for values that Triton specialises alike."""
    if value is None or value is UNSET:
        return value
    if type(value) in (float, bool):
        return type(value)
    if type(value) is int:
        return value == 1, not value & 15, value < 0, (~value if value < 0 else value).bit_length() // 32
    if isinstance(value, tuple):
        return type(value), *map(argument_kind, value)
    if isinstance(value, torch.Tensor):
        return value.dtype, not value.data_ptr() & 15, value.get_device(), layout(value.stride())
    if is_tensor_wrapper(value):
        fields = [field for name, field in vars(value).items() if name not in ("base", "data", "shape", "strides")]
        return argument_kind(value.base), *(tuple(field) if type(field) is list else field for field in fields)
    if hasattr(value, "data_ptr"):
        return type(value), getattr(value, "dtype", None), not value.data_ptr() & 15
    return type(value), value


def bucket(key: Callable[..., Any], arguments: dict[str, Any]) -> Hashable:
    """Return a key function's result as a tuple of items, or None if it is no dict, which the miss then refuses."""
    values = key(arguments)
    return (*values.items(),) if isinstance(values, dict) else None


def exact(value: Any) -> Hashable:
    return argument_kind(value), tuple(value.shape) if isinstance(value, torch.Tensor) else value


def generated_describer(source: str, name: str, key: Key, helpers: Mapping[str, Any]) -> Any:
    """Execute `source` and return its `describe` function, which sees the given and common helpers as `_t_NAME`."""
    common = {"layouts": Layouts(), "unset": UNSET, "bucket": partial(bucket, key) if callable(key) else None}
    common["deterministic"] = is_deterministic
    scope: dict[str, Any] = {f"_t_{helper}": value for helper, value in {**common, **helpers}.items()}
    exec(source, scope)
    scope["describe"].__qualname__ = name  # for the error of a call with wrong arguments
    return scope["describe"]
