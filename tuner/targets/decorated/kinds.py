"""Reduces each argument to what the launch cache's key holds of it."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from tuner.core.tensors import layout
from tuner.dispatch.cache import remember
from tuner.runtime.arguments import is_tensor_wrapper
from tuner.targets.decorated.keys import Key

UNSET = object()  # an argument that the call does not give


class Layouts(dict[tuple[int, ...], str]):
    def __missing__(self, strides: tuple[int, ...]) -> str:
        return remember(self, strides, layout(strides))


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
    scope: dict[str, Any] = {f"_t_{helper}": value for helper, value in {**common, **helpers}.items()}
    exec(source, scope)
    scope["describe"].__qualname__ = name  # for the error of a call with wrong arguments
    return scope["describe"]
