"""What a launch cache's key holds of each argument."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from tuner.core.tensors import layout
from tuner.dispatch.cache import remember
from tuner.runtime.arguments import is_tensor_wrapper

UNSET = object()  # an argument that the call does not give


class Layouts(dict[tuple[int, ...], str]):
    def __missing__(self, strides: tuple[int, ...]) -> str:
        return remember(self, strides, layout(strides))


def argument_kind(value: Any) -> Any:
    """Equal for the values of a run-time argument that Triton specialises alike."""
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
        fields = [each for name, each in vars(value).items() if name not in ("base", "data", "shape", "strides")]
        return argument_kind(value.base), *(tuple(each) if type(each) is list else each for each in fields)
    if hasattr(value, "data_ptr"):
        return type(value), getattr(value, "dtype", None), not value.data_ptr() & 15
    return type(value), value


def bucket(key: Callable[..., Any], arguments: dict[str, Any]) -> Hashable:
    """A result of the wrong kind matches no entry, and the miss refuses it."""
    values = key(arguments)
    return (*values.items(),) if isinstance(values, dict) else None


def exact(value: Any) -> Hashable:
    return argument_kind(value), tuple(value.shape) if isinstance(value, torch.Tensor) else value
