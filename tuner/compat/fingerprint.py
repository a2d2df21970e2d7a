"""The hasher of release 0.1. It only recognises what that release stored, so its results must never change.

It hashes syntax trees with their names, for host and device code alike.
"""

import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
import linecache
import math
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_OPAQUE = ("torch", "triton", "numpy", "tuner.core", "tuner.errors")
_CLASS_BOOKKEEPING = ("_abc_impl", "_is_protocol")
_MISSING = object()
_SHALLOW = 3
_IN_SET = -1  # the members of a set have no order, so each is described afresh


def fingerprint(*roots: Any) -> str:
    return _digest(_Describer().describe(roots))


def shallow_fingerprint(*roots: Any) -> str:
    """Hash host code, which may lead into whole libraries, only a few calls deep and never into this package."""
    return _digest(_Describer(depth=_SHALLOW).describe(roots))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Describer:
    def __init__(self, within: frozenset[tuple[int, int]] = frozenset(), depth: float = math.inf) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._within, self._depth = within, depth

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | range):
            return ascii(value)
        # A value that leads back to itself, with nothing new on the way, would never end.
        step = id(value), _IN_SET if isinstance(value, set | frozenset) else len(self._seen)
        if step in self._within:
            return "@"
        outer, self._within = self._within, self._within | {step}
        try:
            return self._parts(value)
        finally:
            self._within = outer

    def _parts(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"[{','.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            sets = frozenset(step for step in self._within if step[1] == _IN_SET)
            digests = (_digest(_Describer(sets, self._depth).describe((member,))) for member in value)
            return f"{{{','.join(sorted(digests))}}}"
        if isinstance(value, Mapping):
            return self.describe(list(value.items()))
        if isinstance(value, enum.Enum):
            return self.describe([value.name, value.value])
        if isinstance(value, ModuleType):
            return "module"
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if (inner := _unwrapped(value)) is not value:
            return self.describe(inner)
        if isinstance(value, FunctionType | type) and not _opaque(value.__module__):
            if self._depth <= 0 or (self._depth < math.inf and f"{value.__module__}.".startswith("tuner.")):
                return value.__name__
            self._depth -= 1
            text = self._definition(value)
            self._depth += 1
            return text
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.describe([type(value), [getattr(value, f.name) for f in dataclasses.fields(value)]])
        if type(value).__name__ == "dtype":
            return str(value)
        # Loggers, locks, tensors and library functions: their state is not code.
        return getattr(value, "__name__", None) or type(value).__name__

    def _definition(self, value: FunctionType | type) -> str:
        if id(value) in self._seen:
            return f"@{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if _written_by_hand(name, member)}
            return self.describe([[base for base in value.__bases__ if not _opaque(base.__module__)], members])
        node = _syntax(value)
        closure = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        scope = {**value.__globals__, **{name: cell.cell_contents for name, cell in closure.items()}}
        if node is None:
            text, paths = _bytecode(value.__code__), [[name] for name in (*value.__code__.co_names, *closure)]
        else:
            text, paths = _dump(node), _free_names(node)
        used = [found for path in paths if (found := _look_up(path, scope)) is not _MISSING]
        return self.describe([text, value.__defaults__, value.__kwdefaults__, used])


def _opaque(module: str | None) -> bool:
    dotted = f"{module}."
    return dotted.partition(".")[0] in sys.stdlib_module_names or dotted.startswith(tuple(f"{m}." for m in _OPAQUE))


def _unwrapped(value: Any) -> Any:
    """Return what a decorator or a Triton constant wraps, or else the value itself."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    if str(type(value).__module__).startswith("triton."):
        return value.value if type(value).__name__ == "constexpr" else getattr(value, "fn", value)
    if isinstance(value, FunctionType | type) and not _opaque(getattr(value, "__globals__", {}).get("__name__")):
        return value
    return getattr(value, "__wrapped__", value)


def _written_by_hand(name: str, member: Any) -> bool:
    """Return False for members that Python or `dataclass` generate, which differ between versions."""
    if not name.startswith("__"):
        return name not in _CLASS_BOOKKEEPING
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return (
        function is not None
        and function.__code__.co_name == name
        and _syntax(function) is not None
        and (not _opaque(function.__globals__.get("__name__")))
    )


@functools.lru_cache(maxsize=64)
def _functions_by_line(source: str) -> dict[int, list[ast.AST]]:
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _syntax(function: FunctionType) -> ast.AST | None:
    """Return a function's syntax tree, or None if it has no source. Lambdas that share a line share a tree."""
    code = function.__code__
    if code.co_filename == "<string>":
        return None
    linecache.checkcache(code.co_filename)
    try:
        by_line = _functions_by_line("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:  # the file is being edited
        return None
    nodes: list[Any] = [
        n for n in by_line.get(code.co_firstlineno, ()) if getattr(n, "name", "<lambda>") == code.co_name
    ]
    return ast.Module(body=list(map(_without_tuners, nodes)), type_ignores=[]) if nodes else None


def _without_tuners(node: Any) -> Any:
    """Drop the decorators above `jit`, which hold a kernel's configs and are not part of its code."""
    decorators = getattr(node, "decorator_list", ())
    names = (
        [ast.unparse(getattr(decorator, "func", decorator)) for decorator in decorators] if len(decorators) > 1 else []
    )
    first = next((at for at, name in enumerate(names) if name.endswith("jit")), 0)
    return type(node)(**dict(ast.iter_fields(node)) | {"decorator_list": decorators[first:]}) if first else node


def _dump(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(_dump(item) for item in node if not _is_text_only(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty pieces
        return f"f{_dump([part for part in node.values if getattr(part, 'value', None) != ''])}"
    if isinstance(node, ast.AST):
        # Fields that newer versions add are empty in code that older versions can run.
        parts = [f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({','.join(parts)})"
    return ascii(node)


def _is_text_only(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _free_names(tree: ast.AST) -> list[list[str]]:
    """Return the sorted dotted names that the code reads from outside itself."""
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    paths = {tuple(_dotted(node)) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    return [list(path) for path in sorted(paths) if path[0] and path[0] not in local]


def _dotted(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute):
        yield from _dotted(node.value)
        yield node.attr
    else:
        yield node.id if isinstance(node, ast.Name) else ""


def _look_up(path: list[str], scope: Mapping[str, Any]) -> Any:
    """Return the value that `name`, `module.name` or `settings.name` refers to."""
    value = scope.get(path[0], _MISSING)
    for name in path[1:]:
        if value is _MISSING or isinstance(value, type) or (isinstance(value, ModuleType) and _opaque(value.__name__)):
            return _MISSING
        value = getattr(value, name, _MISSING) if isinstance(value, ModuleType) else _attribute(value, name)
    return value


def _attribute(value: Any, name: str) -> Any:
    return getattr(value, "__dict__", {}).get(name, _MISSING)


def _bytecode(code: CodeType) -> str:
    """Describe a function with no source by its bytecode, which depends on the Python version."""
    constants = [_bytecode(const) if isinstance(const, CodeType) else fingerprint(const) for const in code.co_consts]
    return f"{code.co_code.hex()}{code.co_names}{constants}"
