"""The decorator's `key`: the names of arguments, or a function that puts calls into buckets."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tuner.errors import ArgumentError
from tuner.runtime.arguments import leaves

Key = Sequence[str] | Callable[[dict[str, Any]], dict[str, Any]]

PREFIX = "key_"  # marks the fields of a stored key that come from the decorator's `key`
VARIANT = "variant"  # the field of a stored key that has its `DecoratedProblem.variant`
_SHAPE = re.compile(r"(-?\d+(?:_-?\d+)*)@[0-9a-f]{8}")


def key_values(key: Key, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the decorator's `key` for a call. A tensor that it names is replaced by its shape."""
    if not callable(key):
        values = {name: arguments.get(name) for name in key}
        return {
            name: tuple(value.shape) if isinstance(value, torch.Tensor) else value for name, value in values.items()
        }
    values = key(dict(arguments))
    if not isinstance(values, dict) or not all(isinstance(name, str) for name in values):
        raise ArgumentError(f"key: expected its function to return a dict of values by name, got a {_kind(values)}")
    for name, leaf in leaves(values).items():
        if isinstance(leaf, torch.Tensor):
            raise ArgumentError(f"key: its function returned a tensor as {name}, so return a number or its shape")
    return {name: tuple(value) if isinstance(value, torch.Size | list) else value for name, value in values.items()}


def stored_lengths(value: Any) -> list[int] | None:
    """Return the lengths in a stored key's value if it is an integer or a shape, and otherwise None.

    A shape is stored as its lengths, joined by underscores, before a digest.
    """
    if isinstance(value, str) and (found := _SHAPE.fullmatch(value)):
        return list(map(int, found[1].split("_")))
    return [value] if type(value) is int else None


def _kind(value: Any) -> str:
    return "tensor" if isinstance(value, torch.Tensor) else type(value).__name__
