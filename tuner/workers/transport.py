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
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import triton
import triton.language as tl

from tuner.core.code import Read, device_code
from tuner.runtime.triton_api.kernels import decorator_of

_DTYPES = {id(value): name for name, value in vars(tl).items() if isinstance(value, tl.dtype)}
_CACHED: Any = type(functools.cache(len))
_PLAIN = (bool, int, float, str, type(None))

# A module or a class, the attributes that lead from it to a value, and that value's pickle. A module that the worker
# need not import is given by its name.
_Value = tuple[Any, list[str], bytes]


def dumps(value: Any, *, within_kernel: bool = False) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, within_kernel).dump(value)
    return buffer.getvalue()


def dumps_by_value(value: Any, reads: Collection[Read]) -> bytes:
    """Pickle something with the source of each kernel in it, for a process that does not import the kernels' modules.

    `reads` are the names in modules whose values its code uses.
    """
    return dumps(_Loaded(dumps(value, within_kernel=True), _module_values(reads)))


class _Loaded(NamedTuple):
    """A pickle that is loaded on arrival, and the values to set in modules then."""

    pickled: bytes
    values: list[_Value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _kernel_with_values, (pickle.loads, *self)


class WithModuleValues:
    """A function that takes along the values that it reads from modules and classes, when it is sent to a worker.

    The worker's own import of a module lacks what the program has set in it.
    """

    def __init__(self, function: Callable[..., Any], reads: Collection[Read]) -> None:
        self._function, self._reads = function, reads

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> Any:
        return _with_values, (self._function, _module_values(self._reads))


def _module_values(reads: Collection[Read]) -> list[_Value]:
    values = []
    for owner, name, is_imported in sorted(reads, key=lambda read: (read.owner.__name__, *read[1:])):
        if _is_setting(owner, name):
            sent, value = owner if is_imported else owner.__name__, vars(owner)[name]
            if pickled := _try_dumps(value):
                values.append((sent, [name], pickled))
            else:  # the worker keeps its own object, as it must if that holds a lock, and gets the plain attributes
                attributes = getattr(value, "__dict__", {}).items()
                values += [(sent, [name, key], dumps(item)) for key, item in attributes if type(item) in _PLAIN]
    return values


def _with_values(result: Any, values: list[_Value]) -> Any:
    """Set the values that have arrived, and return `result`. An equal one stays, in case its identity matters."""
    for owner, (*path, name), pickled in values:
        if target := sys.modules.get(owner) if isinstance(owner, str) else owner:
            target = functools.reduce(getattr, path, target)
            if name not in vars(target) or _try_dumps(vars(target)[name]) != pickled:
                setattr(target, name, pickle.loads(pickled))
    return result


def _try_dumps(value: Any) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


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
        if type(value).__module__ == "torch" and type(value).__name__ in ("finfo", "iinfo"):  # which have no pickle
            return SimpleNamespace, (), {name: getattr(value, name) for name in dir(value) if name[0] != "_"}
        if isinstance(value, _CACHED) and not _is_named(value, value):  # its own pickle is only its name
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if (decorator := decorator_of(value)) is None:
            return super().reducer_override(value)
        function = value.fn
        name, is_tritons = f"{function.__module__}:{function.__qualname__}", function.__module__.startswith("triton.")
        if _importable(value) and (is_tritons or (self._within_kernel and _calls_itself(function))):
            return pkgutil.resolve_name, (name,)
        if not self._within_kernel:
            sent = (pkgutil.resolve_name, name) if _importable(value) else (_arrived, dumps(value, within_kernel=True))
            return _kernel_with_values, (*sent, _module_values(device_code(value).reads))
        file = function.__code__.co_filename
        source = linecache.getlines(file, function.__globals__)
        return _kernel, (decorator, function, file, source, _header_globals(function, source))


def _importable(kernel: Any) -> bool:
    return _is_named(kernel, kernel.fn)


def _is_named(value: Any, function: Any) -> bool:
    """Return whether an import of a function's module gives `value` under the function's name."""
    module = sys.modules.get(function.__module__)
    named = function.__module__ != "__main__" and getattr(module, "__spec__", None) is not None
    return named and getattr(module, function.__qualname__, None) is value


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _calls_itself(function: FunctionType) -> bool:
    steps = dis.get_instructions(function) if function.__name__ in function.__code__.co_names else ()
    return any(step.opname == "LOAD_GLOBAL" and step.argval == function.__name__ for step in steps)


def _header_globals(function: FunctionType, source: list[str]) -> dict[str, Any]:
    """Return the globals in a function's defaults and annotations, which Triton looks up but the bytecode does not."""
    text = "".join(source[function.__code__.co_firstlineno - 1 :][:500])
    header = re.search(rf"def\s+{function.__name__}\s*\((.*?)\)\s*(->[^\n]*)?:\s*(#[^\n]*)?\n", text, re.DOTALL)
    names = re.findall(r"[:=]\s*(\w+)", header[1]) if header else []
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _kernel_with_values(load: Callable[[Any], Any], sent: Any, values: list[_Value]) -> Any:
    return _with_values(load(sent), values)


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
