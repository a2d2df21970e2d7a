"""The tensors among a kernel's arguments: bare, in tuples, and behind descriptors and reinterpreted views."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from tuner.core.plan import Buffer

Change = Callable[[str, Any], Any]


def is_tensor_wrapper(value: Any) -> bool:
    """Whether it is a tensor descriptor or a reinterpreted tensor. Both keep their tensor as `base`."""
    return hasattr(value, "base") and (hasattr(value, "block_shape") or hasattr(value, "data_ptr"))


def map_leaves(arguments: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """The arguments with `change(name, leaf)` for each leaf. Wrappers are copied. `x`'s first item is `x[0]`."""
    return {name: _mapped(name, value, change) for name, value in arguments.items()}


def leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(arguments, found.setdefault)
    return found


def with_tensors(arguments: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    return map_leaves(arguments, lambda _, leaf: tensors[leaf.name] if isinstance(leaf, Buffer) else leaf)


def _mapped(name: str, value: Any, change: Change) -> Any:
    if isinstance(value, tuple | list):
        items = [_mapped(f"{name}[{at}]", item, change) for at, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not is_tensor_wrapper(value):
        return change(name, value)
    clone, base = copy.copy(value), change(name, value.base)
    for field, each in vars(value).items():
        setattr(clone, field, base if field in ("base", "data") else list(each) if type(each) is list else each)
    return clone
