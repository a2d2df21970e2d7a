"""The tensors among a call's arguments: bare, in containers and modules, and behind descriptors and views."""

import copy
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch

from tuner.core.plan import Buffer

Change = Callable[[str, Any], Any]

_PLAIN = (int, float, bool, str, type(None), torch.Tensor, Buffer)
_MEMBERS = ("_parameters", "_buffers", "_modules")  # a module's dicts, whose items are named like attributes


class TunedMethod:
    """Marks a tuned method. Tensors in the attributes of an object with such a method count as a call's arguments."""


def is_tensor_wrapper(value: Any) -> bool:
    """Return whether a value is a tensor descriptor or a reinterpreted tensor. Both keep their tensor as `base`."""
    return hasattr(value, "base") and (hasattr(value, "block_shape") or hasattr(value, "data_ptr"))


def map_leaves(arguments: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """Return the arguments with each leaf replaced by `change(name, leaf)`.

    Tensor wrappers and the containers of a changed leaf are copied. A leaf's name is its path, such as `x[0]` or
    `self.weight`.
    """
    return {name: _mapped(name, value, change, ()) for name, value in arguments.items()}


def leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(arguments, found.setdefault)
    return found


def with_tensors(arguments: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    return map_leaves(arguments, lambda _, leaf: tensors[leaf.name] if isinstance(leaf, Buffer) else leaf)


def _mapped(name: str, value: Any, change: Change, around: tuple[int, ...]) -> Any:
    if type(value) in _PLAIN or id(value) in around:
        return change(name, value)
    around = (*around, id(value))
    if isinstance(value, tuple | list):
        items = [_mapped(f"{name}[{at}]", item, change, around) for at, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) in (dict, OrderedDict):
        owner, _, member = name.rpartition(".")
        names = (f"{owner}.{key}" if member in _MEMBERS else f"{name}[{key!r}]" for key in value)
        new = _changed(value, dict(zip(value, names, strict=True)), change, around)
        return type(value)(value | new) if new else value
    if is_tensor_wrapper(value):
        clone, base = copy.copy(value), change(name, value.base)
        for field, attr in vars(value).items():
            setattr(clone, field, base if field in ("base", "data") else list(attr) if type(attr) is list else attr)
        return clone
    if not (hasattr(value, "__dict__") and _has_mapped_attributes(cast(Hashable, type(value)))):
        return change(name, value)
    if new := _changed(vars(value), {field: f"{name}.{field}" for field in vars(value)}, change, around):
        vars(value := copy.copy(value)).update(new)
    return value


def _changed(items: Mapping[Any, Any], names: Mapping[Any, str], change: Change, around: tuple[int, ...]) -> Any:
    mapped = ((key, old, _mapped(names[key], old, change, around)) for key, old in items.items())
    return {key: new for key, old, new in mapped if new is not old}


@functools.lru_cache(maxsize=1024)
def _has_mapped_attributes(kind: type) -> bool:
    """Return whether the tensors in the attributes of this class's objects count as arguments."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return (
        issubclass(kind, torch.nn.Module)
        or dataclasses.is_dataclass(kind)
        or any(isinstance(member, TunedMethod) for member in members)
    )
