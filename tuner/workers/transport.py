"""Sending operations and plans to a worker. These pickles exist only in transit."""

import dis
import enum
import functools
import io
import linecache
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import triton
import triton.language as tl

from tuner.core.code import Read, device_code
from tuner.runtime.triton_api.kernels import decorator_of

_DTYPES = {id(value): name for name, value in vars(tl).items() if isinstance(value, tl.dtype)}


def dumps(value: Any, *, within_kernel: bool = False) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, within_kernel).dump(value)
    return buffer.getvalue()


class ModuleValues:
    """Carries the values that code reads from modules and classes. A new import lacks what a program has set."""

    def __init__(self, reads: Collection[Read]) -> None:
        self._reads = reads
        self._sent: list[tuple[Any, str, bytes]] = []  # the owner is a module's name if that need not be imported

    def __getstate__(self) -> dict[str, Any]:
        sent = []
        for owner, name, is_imported in sorted(self._reads, key=lambda read: (read.owner.__name__, *read[1:])):
            if _is_setting(owner, name):
                with suppress(Exception):  # the worker keeps its own, as it must for a lock or a loaded library
                    sent.append((owner if is_imported else owner.__name__, name, dumps(vars(owner)[name])))
        return {"_reads": (), "_sent": sent}

    def apply(self) -> None:
        """Set the values that have arrived. An equal one stays, since code may rely on its identity."""
        for owner, name, pickled in self._sent:
            if target := sys.modules.get(owner) if isinstance(owner, str) else owner:
                with suppress(Exception):
                    if dumps(vars(target)[name]) == pickled:
                        continue
                setattr(target, name, pickle.loads(pickled))


def _is_setting(owner: Any, name: str) -> bool:
    """Return whether a name is in an importable module or class, and holds something else than its own definition."""
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    if module is None or module.__name__ == "__main__" or getattr(module, "__spec__", None) is None:
        return False
    if isinstance(owner, type) and (issubclass(owner, enum.Enum) or vars(module).get(owner.__name__) is not owner):
        return False
    value = vars(owner).get(name)
    while callable(value) and not isinstance(value, FunctionType | type) and "fn" in getattr(value, "__dict__", ()):
        if getattr(value := value.fn, "__name__", None) == name:  # a kernel or a function under its decorators
            return False
    return not isinstance(value, ModuleType) and not module.__name__.startswith("tuner.")


class _Pickler(cloudpickle.Pickler):
    """A pickler that rebuilds each kernel on arrival, since the worker may interpret what the caller compiles.

    A kernel that cannot be imported by name is sent with all that it calls, which spares each worker the
    import of its package.
    """

    def __init__(self, file: io.BytesIO, within_kernel: bool) -> None:
        super().__init__(file)
        self._within_kernel = within_kernel

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _DTYPES:
            return pkgutil.resolve_name, (f"triton.language:{_DTYPES[id(value)]}",)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)  # such as torch.ops, which cloudpickle does not take for a module
        if (decorator := decorator_of(value)) is None:
            return super().reducer_override(value)
        function = value.fn
        name, is_tritons = f"{function.__module__}:{function.__qualname__}", function.__module__.startswith("triton.")
        if _importable(value) and (is_tritons or (self._within_kernel and _calls_itself(function))):
            return pkgutil.resolve_name, (name,)
        if not self._within_kernel:
            sent = (pkgutil.resolve_name, name) if _importable(value) else (_arrived, dumps(value, within_kernel=True))
            return _with_values, (*sent, ModuleValues(device_code(value).reads))
        file = function.__code__.co_filename
        source = linecache.getlines(file, function.__globals__)
        return _kernel, (decorator, function, file, source, _header_globals(function, source))


def _importable(kernel: Any) -> bool:
    module = sys.modules.get(kernel.fn.__module__)
    named = kernel.fn.__module__ != "__main__" and getattr(module, "__spec__", None) is not None
    return named and getattr(module, kernel.fn.__qualname__, None) is kernel


def _calls_itself(function: FunctionType) -> bool:
    steps = dis.get_instructions(function) if function.__name__ in function.__code__.co_names else ()
    return any(step.opname == "LOAD_GLOBAL" and step.argval == function.__name__ for step in steps)


def _header_globals(function: FunctionType, source: list[str]) -> dict[str, Any]:
    """Return the globals in a function's defaults and annotations, which Triton looks up but the bytecode does not."""
    text = "".join(source[function.__code__.co_firstlineno - 1 :][:500])
    header = re.search(rf"def\s+{function.__name__}\s*\((.*?)\)\s*(->[^\n]*)?:\s*(#[^\n]*)?\n", text, re.DOTALL)
    names = re.findall(r"[:=]\s*(\w+)", header[1]) if header else []
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _with_values(load: Callable[[Any], Any], sent: Any, values: ModuleValues) -> Any:
    kernel = load(sent)
    values.apply()
    return kernel


# The same kernel arrives with each job, and Triton's caches and ours are keyed by its identity.
@functools.lru_cache(maxsize=256)
def _arrived(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def _kernel(
    decorator: Callable[[Any], Any], function: FunctionType, file: str, source: list[str], used: dict[str, Any]
) -> Any:
    # Triton reads a kernel's source by its file's name. cloudpickle may drop that, and a notebook has no file.
    function.__code__ = function.__code__.replace(co_filename=file)
    linecache.cache[file] = (0, None, source, file)
    # Only the globals that it uses have come along, and the interpreter looks for this module among them.
    function.__globals__.update(used, _triton_language=triton.language)
    return decorator(function)
