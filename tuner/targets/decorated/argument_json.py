"""Encodes a kernel's arguments as JSON, and decodes them. Decoding imports and calls nothing that the data names."""

import enum
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.core.plan import Buffer
from tuner.core.tensors import dtype_name, dtype_named
from tuner.runtime.arguments import is_tensor_wrapper
from tuner.runtime.triton_api.kernels import decorator_of

_TRITON_DTYPES = {str(dtype): dtype for dtype in vars(tl).values() if isinstance(dtype, tl.dtype)}


class CannotSave(Exception):
    pass


def encode(value: Any, named: dict[str, Any] | None = None) -> Any:
    """Encode an argument, whose tensors are `Buffer`s, as JSON.

    A type that JSON lacks becomes an object with one field, named for the type. A class or a function stands
    as its name. If `named` is given it collects those, and they need not be at the top level of a module.
    """
    kind, encoded = type(value), partial(encode, named=named)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": str(value)}
    if isinstance(value, np.generic):
        return encoded(value.item())
    if kind is Buffer:
        return {"tensor": value.name}
    if kind is list:
        return list(map(encoded, value))
    if kind is dict:
        return {"dict": [list(map(encoded, item)) for item in value.items()]}
    if kind is torch.device:
        return {"device": value.type}
    if kind in (tuple, torch.Size):
        return {"tuple": list(map(encoded, value))}
    if kind is torch.dtype:
        return {"torch_dtype": dtype_name(value)}
    if kind is tl.dtype:
        return {"dtype": str(value)}
    if kind is tl.constexpr:
        return {"constexpr": encoded(value.value)}
    if kind is TensorDescriptor:
        return {"descriptor": {name: encoded(field) for name, field in vars(value).items()}}
    if is_tensor_wrapper(value) and kind.__name__ == "TensorWrapper":
        return {"reinterpret": [encoded(value.base), encoded(value.dtype)]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"named_tuple": [_name_of(kind, kind, named), *map(encoded, value)]}
    if isinstance(value, enum.Enum):
        return {"enum": [_name_of(kind, kind, named), value.name]}
    if decorator_of(value):
        return {"function": _name_of(value.fn, value, named)}
    raise CannotSave(f"a {kind.__name__} cannot be saved")


def decode(value: Any, tensors: Mapping[str, torch.Tensor], find: Callable[[str], Any]) -> Any:
    """Decode an argument. `find` gives a class or a function by its name. Bad data may raise any exception."""
    if type(value) is list:
        return [decode(item, tensors, find) for item in value]
    if type(value) is not dict:
        return value
    [(kind, data)] = value.items()
    match kind:
        case "tensor":
            return tensors[data]
        case "dict":
            return dict(decode(data, tensors, find))
        case "device":
            return torch.device(data)
        case "float":
            return float(data)
        case "tuple":
            return tuple(decode(data, tensors, find))
        case "torch_dtype" if dtype := dtype_named(data):
            return dtype
        case "dtype":
            return _TRITON_DTYPES[data]
        case "constexpr":
            return tl.constexpr(decode(data, tensors, find))
        case "descriptor":
            return TensorDescriptor(**{name: decode(field, tensors, find) for name, field in data.items()})
        case "reinterpret":
            return triton.reinterpret(*decode(data, tensors, find))
        case "named_tuple" if issubclass(found := find(data[0]), tuple):
            return tuple.__new__(found, decode(data[1:], tensors, find))
        case "enum" if issubclass(found := find(data[0]), enum.Enum):
            return found[data[1]]
        case "function" if decorator_of(found := find(data)):
            return found
    raise ValueError(f"{value!r:.80} is no argument")


def _name_of(source: Any, value: Any, named: dict[str, Any] | None) -> str:
    name = f"{main_module(source.__module__)}:{source.__qualname__}"
    if named is not None:
        named[name] = value
        return name
    try:
        if imported(name, "__main__") is value:
            return name
    except ValueError:
        pass
    raise CannotSave(f"{source.__qualname__} is not defined at the top level of a module")


def main_module(name: str) -> str:
    """Return a module's name, which for a script is `__main__` in the workers that `multiprocessing` spawns too."""
    return "__main__" if name == "__mp_main__" else name


def imported(name: str, main: str) -> Any:
    """Find a class or a function among the imported modules, with the module `main` in place of `__main__`."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(main if module == "__main__" else module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is None:
        raise ValueError(f"{name} is not defined, so --import its module")
    return found
