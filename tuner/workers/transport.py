"""Sending operations and plans to a worker. These pickles exist only in transit."""

import io
import linecache
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import triton

from tuner.runtime.triton_api import is_kernel, jit_options


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A kernel is made again on arrival, since the worker may interpret what the caller compiles."""

    def reducer_override(self, value: Any) -> Any:
        if not is_kernel(value):
            return super().reducer_override(value)
        function = value.fn
        module = sys.modules.get(function.__module__)
        importable = function.__module__ != "__main__" and getattr(module, "__spec__", None) is not None
        if importable and getattr(module, function.__qualname__, None) is value:
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
        return _kernel, (function, linecache.getlines(function.__code__.co_filename), jit_options(value))


def _kernel(function: Callable[..., None], source: list[str], options: dict[str, Any]) -> Any:
    # Triton reads a kernel's source, and a notebook's cells are in no file.
    name = function.__code__.co_filename
    linecache.cache[name] = (0, None, source, name)
    # Only the globals that it uses have come along, and the interpreter looks for this module among them.
    function.__globals__["_triton_language"] = triton.language
    return triton.jit(function, **options)
