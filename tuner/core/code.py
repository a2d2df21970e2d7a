"""A digest of values and functions, with all that the functions refer to: helpers, classes and constants.

Where code lives and what it is called do not count. Neither does state that the code itself changes, such as a
memo dict, nor the inside of torch, Triton, NumPy, the standard library and our own pipeline.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
from collections.abc import Mapping, MutableMapping, MutableSequence, MutableSet, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tuner.core.function_trees import tree_of
from tuner.core.syntax import MISSING, Source, outer_names
from tuner.gc_pause import without_garbage_collection

_LIBRARIES = ("torch", "triton", "numpy", "tuner")
_FOLLOWED = ("tuner.recipes.", "tuner.instances.", "tuner.kernels.")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MOST_FOREIGN_CALLS = 3  # host code in another package may lead into all of it
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range)


class Read(NamedTuple):
    """A name in a module or a class, whose value some code uses and a program may have set."""

    owner: Any
    name: str
    is_imported: bool  # a worker that runs the code imports the owner, even if it is sent the code itself


@dataclass
class Code:
    """The digest of some code, and what was found while reading it."""

    digest: str = ""
    kernels: set[str] = field(default_factory=set)  # the digests of the device functions in it
    triton_names: set[str] = field(default_factory=set)  # what it uses of Triton, such as "dot"
    has_while: bool = False
    functions: set[FunctionType] = field(default_factory=set)
    reads: set[Read] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)  # the strings and paths that its host code holds or refers to


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def code_digest(*values: Any, members_of: type | None = None) -> str:
    return read_code(*values, members_of=members_of).digest


def read_code(*values: Any, members_of: type | None = None) -> Code:
    """Digest the values and all the code that they refer to.

    `members_of` is the class of an argument that the functions get. Its methods count if the functions use them.
    """
    usage = _Usage()
    while True:  # which values are state shows only once all the code has been read
        reader, changes, attributes = _Reader(usage, members_of), usage.change_count(), len(usage.attributes)
        reader.code.digest = digest(reader.describe(values))
        if usage.change_count() == changes and not (reader.has_objects and len(usage.attributes) > attributes):
            return reader.code


@functools.lru_cache(maxsize=4096)
def _read_kernel(function: FunctionType, options: str) -> Code:
    """Digest a device function. The result is cached, since device code changes no state on the host."""
    reader = _Reader(_Usage(), None, function)
    with without_garbage_collection():  # its syntax trees are gone again by the end
        reader.code.digest = digest(options + reader.describe_function(function, on_device=True))
    reader.code.kernels.add(reader.code.digest)
    return reader.code


def device_code(kernel: Any) -> Code:
    """Digest a `@triton.jit` function, whether it is compiled or interpreted."""
    return _read_kernel(kernel.fn, _jit_options(kernel))


def _jit_options(kernel: Any) -> str:
    options = vars(kernel).get("kwargs", vars(kernel))
    return repr(
        [
            list(option) if isinstance(option, list | tuple) else option
            for option in (options.get(name) or None for name in _JIT_OPTIONS)
        ]
    )


def _is_device_function(value: Any) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    return str(type(value).__module__).startswith("triton.") and not kinds.isdisjoint(
        {"JITFunction", "InterpretedFunction"}
    )


@dataclass
class _Usage:
    changed: dict[int, Any] = field(default_factory=dict)  # the containers that the code mutates, by id
    changed_attributes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # the attribute names that the code reads, on any object

    def change_count(self) -> int:
        return len(self.changed) + len(self.changed_attributes)


class _Reader:
    def __init__(self, usage: _Usage, members_of: type | None, kernel: FunctionType | None = None) -> None:
        self.code = Code()
        self.has_objects = False  # it has described an object by those of its attributes that the code reads
        self._usage, self._members_of, self._in_kernel = usage, members_of, kernel is not None
        self._open: list[int] = [id(kernel)] if kernel else []  # the values that are being described
        self._packages: list[str] = []  # the package of each host function in `_open`
        self._known: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return self.constant(value)
        if id(value) in self._usage.changed:
            return "state"
        if id(value) in self._open:
            return f"@{len(self._open) - self._open.index(id(value))}"
        if id(value) not in self._known:
            self._open.append(id(value))
            packages = len(self._packages)
            try:
                text = self._parts(value)
            except Exception:  # any attribute of a foreign object may raise, and so may iterating over it
                if type(value) in (FunctionType, tuple, list) or _is_device_function(value):
                    raise  # an edit of code that was not read would go unnoticed
                text = f"unreadable {type(value).__name__}"
                del self._open[self._open.index(id(value)) + 1 :], self._packages[packages:]
            self._known[self._open.pop()] = value, text if len(text) < 40 else digest(text)
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> str:
        if isinstance(value, os.PathLike):
            self.code.texts.add(str(value))
        if isinstance(value, enum.Enum):
            return self.describe([value.name, value.value])
        if isinstance(value, (*_PLAIN, numbers.Number)):  # including NumPy's numbers
            return str(value)
        if isinstance(value, tuple | list):
            return f"{getattr(value, '_fields', '')}[{','.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self.describe, value)))}}}"
        if isinstance(value, Mapping):
            return "environ" if value is os.environ else self.describe(list(value.items()))
        if isinstance(value, ModuleType):
            return value.__name__ if _is_library(vars(value)) else "module"
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if _is_device_function(value) and not _is_library(value.fn.__globals__):
            return self._device_function(value)
        if isinstance(value, FunctionType) and not _is_library(value.__globals__):
            return self._host_function(value)
        if isinstance(value, type):
            return self._library_name(value) if _is_library_class(value) else self._class(value)
        return self._object(value)

    def _object(self, value: Any) -> str:
        kind = type(value)
        if any(base.__name__ == "dtype" for base in kind.__mro__):
            return str(value)
        if kind.__name__ == "constexpr":
            return f"constexpr {self.describe(value.value)}"
        if dataclasses.is_dataclass(value):
            names = [
                member.name
                for member in dataclasses.fields(value)
                if _is_set(getattr(value, member.name, None), member)
            ]
        elif _is_library_class(kind):
            inner = _unwrapped(value)
            return self._library_name(value) if inner is value else self.describe(inner)
        else:
            self.has_objects = True
            names = sorted(getattr(value, "__dict__", {}).keys() & self._usage.attributes)
        settings = {name: getattr(value, name, None) for name in names if name not in self._usage.changed_attributes}
        return self.describe([kind, settings])

    def _library_name(self, value: Any) -> str:
        """Name a library's object. A logger, lock or tensor is named by its type, since its state is not code."""
        named = value if isinstance(getattr(value, "__name__", None), str) else type(value)
        module = str(getattr(named, "__module__", ""))
        if module.startswith("triton."):
            self.code.triton_names.add(named.__name__)
        # Triton moves its functions between modules, but libdevice's are other functions with the same names.
        return f"{module.partition('.')[0]}:{'extra.' * ('.extra.' in module)}{named.__name__}"

    def _device_function(self, kernel: Any) -> str:
        if self._in_kernel:  # the callee may call its caller, so this reader reads both
            if id(kernel.fn) in self._open:
                return "@kernel"
            return _jit_options(kernel) + self.describe_function(kernel.fn, on_device=True)
        code = device_code(kernel)
        self.code.kernels |= code.kernels
        self.code.triton_names |= code.triton_names
        self.code.has_while |= code.has_while
        self.code.functions |= code.functions
        self.code.reads |= code.reads
        return code.digest

    def _host_function(self, function: FunctionType) -> str:
        self._packages.append(str(function.__globals__.get("__name__")).partition(".")[0])
        foreign = sum(package != self._packages[0] for package in self._packages)
        text = function.__name__ if foreign > _MOST_FOREIGN_CALLS else self.describe_function(function, on_device=False)
        self._packages.pop()
        return text

    def describe_function(self, function: FunctionType, *, on_device: bool) -> str:
        self.code.functions.add(function)
        if (tree := tree_of(function)) is None:
            self.code.triton_names.update(function.__code__.co_names if on_device else ())
            text = self._bytecode(function.__code__, outer_names(function))
        else:
            text = (source := Source(function, self, on_device=on_device)).text(tree)
            self.code.has_while |= on_device and source.has_while
        return text + self.describe([function.__defaults__, function.__kwdefaults__])

    def _bytecode(self, code: CodeType, outer: Mapping[str, Any]) -> str:
        """Describe a function with no source by its bytecode, which depends on the Python version."""
        constants = [self._bytecode(const, outer) if isinstance(const, CodeType) else const for const in code.co_consts]
        used = [outer.get(name) for name in (*code.co_names, *code.co_freevars)]
        return self.describe([code.co_code, code.co_names, constants, used])

    def _class(self, kind: type) -> str:
        members = {name: member for name, member in vars(kind).items() if _is_written_by_hand(name, member)}
        settings = {name: member for name, member in members.items() if name not in self._usage.changed_attributes}
        self.code.reads.update(Read(kind, name, True) for name in settings if not hasattr(settings[name], "__get__"))
        return self.describe([[base for base in kind.__bases__ if not _is_library_class(base)], settings])

    # The `Resolver` interface, which `Source` calls

    def reference(self, value: Any, attributes: Sequence[str]) -> str:
        """Describe what `name`, `module.name` or `settings.name` refers to."""
        if _is_module(value) and _is_library(vars(value)) and value.__name__.partition(".")[0] != "tuner":
            self.code.triton_names.update(attributes[-1:] if value.__name__.startswith("triton") else ())
            return ".".join([value.__name__, *attributes])
        if attributes and attributes[0] in self._usage.changed_attributes and not _is_module(value):
            return "state"
        if attributes and (member := _member(value, attributes[0])) is not MISSING:
            self.reads(value, attributes[0])
            return self.reference(member, attributes[1:])
        return ".".join([self.describe(value), *map(self.attribute, attributes)])

    def constant(self, value: Any) -> str:
        if type(value) is str:
            self.code.texts.add(value)
        return ascii(value)

    def reads(self, module: Any, name: str, *, by: FunctionType | None = None) -> None:
        """Note that the code uses a module's attribute, or that the function `by` uses one of its globals."""
        if not _is_module(module) or _is_library(names := vars(module)) or name not in names:
            return
        if id(names[name]) not in self._usage.changed and (by is None or by.__globals__ is names):
            self.code.reads.add(Read(module, name, by is None or names.get(by.__qualname__) is by))

    def attribute(self, name: str) -> str:
        self._usage.attributes.add(name)
        if name.startswith("atomic_"):  # atomics are also methods of pointers and descriptors
            self.code.triton_names.add(name)
        for kind in self._members_of.__mro__ if self._members_of else ():
            member = vars(kind).get(name)
            if hasattr(member, "__get__") and not _is_library_class(kind):
                return f"<{self.describe(member)}>"
        return name

    def shadowed(self, value: Any, *, called: bool) -> str:
        is_constant = type(value).__name__ == "constexpr"
        return f"|{self.describe(value)}" if is_constant or (called and callable(value)) else ""

    def changes(self, value: Any, attributes: Sequence[str]) -> None:
        while attributes and _is_module(value) and not _is_library(vars(value)):
            value, attributes = _member(value, attributes[0]), attributes[1:]
        if attributes and not _is_module(value):
            self._usage.changed_attributes.add(attributes[-1])
        elif issubclass(type(value), MutableMapping | MutableSequence | MutableSet):
            self._usage.changed[id(value)] = value


def _is_module(value: Any) -> bool:
    """Unlike `isinstance`, this asks nothing of the value, which may be a proxy that raises."""
    return issubclass(type(value), ModuleType)


def _is_set(value: Any, field: dataclasses.Field[Any]) -> bool:
    """Return whether a field is neither its default nor empty, as one added by a later library version would be."""
    return not (type(value) in (*_PLAIN, list) and value in (field.default, []))


def _member(value: Any, name: str) -> Any:
    with suppress(Exception):  # a module may import its members lazily
        if isinstance(value, ModuleType):
            return getattr(value, name)
        return MISSING if isinstance(value, type) else vars(value)[name]
    return MISSING


def _unwrapped(value: Any) -> Any:
    """Return the function that a library's decorator wraps, or else the value itself."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    if str(type(value).__module__).startswith(("triton.", "tuner.")):
        return getattr(value, "fn", value)
    return getattr(value, "__wrapped__", value)


def _is_library(names: Mapping[str, Any]) -> bool:
    """Return whether these globals are a library module's. A user's module may share a standard module's name."""
    name, file = f"{names.get('__name__')}.", str(names.get("__file__") or _STANDARD_LIBRARY)
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return file.startswith(_STANDARD_LIBRARY)
    return package in _LIBRARIES and not name.startswith(_FOLLOWED)


def _is_library_class(kind: type) -> bool:
    return _is_library(getattr(sys.modules.get(kind.__module__), "__dict__", {"__name__": kind.__module__}))


def _is_written_by_hand(name: str, member: Any) -> bool:
    """Return False for members that Python, `NamedTuple` or `dataclass` generate, which differ between versions."""
    if not name.startswith("__"):
        return name not in ("_abc_impl", "_is_protocol", "_make", "_replace", "_asdict")
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return function is not None and not _is_library(function.__globals__) and tree_of(function) is not None
