"""Normalise a function's source into text that changes only when its behaviour may change.

Comments, docstrings, layout, the names of the function and of its locals, and the Python version do not show.
Each name from outside is replaced by a description of what it refers to.
"""

import ast
import functools
import importlib
import linecache
import os
import sys
import time
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Protocol

from tuner.processes import START_TIME, stat_fields

MISSING = object()

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTATORS = frozenset(
    ("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "remove")
) | {"move_to_end", "setdefault", "update"}


class Resolver(Protocol):
    """Describes what a function's source refers to, and is told what the source changes."""

    def reference(self, value: Any, attributes: Sequence[str]) -> str: ...
    def attribute(self, name: str) -> str: ...
    def shadowed(self, value: Any, *, called: bool) -> str: ...
    def changes(self, value: Any, attributes: Sequence[str]) -> None: ...
    def reads(self, module: Any, name: str, *, by: FunctionType | None = None) -> None: ...
    def constant(self, value: Any) -> str: ...


def outer_names(function: FunctionType) -> ChainMap[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # it has not been assigned yet
            cells[name] = MISSING
    return ChainMap(cells, function.__globals__)


def tree_of(function: FunctionType) -> Any:
    """Return a function's syntax tree, or None if no file has the source of the code that runs."""
    code = function.__code__
    if code.co_filename == "<string>" or is_edited(function):
        return None
    linecache.checkcache(code.co_filename)
    try:
        by_line = _functions_by_line("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:  # the file is being edited
        return None
    nodes = [node for node in by_line.get(code.co_firstlineno, ()) if getattr(node, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:  # lambdas that share a line. If they are nested, the inner one comes later
        nodes = [node for node in nodes if _has_instructions(node.body, code)][-1:]
    return nodes[0] if nodes else None


def is_edited(function: FunctionType) -> bool:
    """Return whether a function's file has been edited since its import, so that it now defines another function."""
    code = function.__code__
    try:
        file = Path(code.co_filename)
        return file.stat().st_mtime > _process_start() and code not in _code_objects(file.read_bytes())
    except OSError:  # it has no file, as in a notebook
        return False
    except (SyntaxError, ValueError):
        return True


@functools.cache
def _process_start() -> float:
    ticks = int(stat_fields(Path("/proc/self/stat"))[START_TIME])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 1


@functools.lru_cache(maxsize=64)
def _code_objects(source: bytes) -> list[CodeType]:
    found = [compile(source, "<edited>", "exec", dont_inherit=True)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


@functools.lru_cache(maxsize=64)
def _functions_by_line(source: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, _FUNCTIONS):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _has_instructions(body: Any, code: CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = (((line, left), (last, right)) for line, last, left, right in code.co_positions() if right)
    return any(start <= first and final <= end for first, final in spans)


@dataclass
class _Local:
    is_parameter: bool = False
    default: Any = MISSING
    imported: Any = MISSING
    number: int | None = None  # in the order of first use


class Source:
    """Builds the normalised text of one function. The caller describes the values of its defaults."""

    def __init__(self, function: FunctionType, resolver: Resolver, *, on_device: bool) -> None:
        self._function, self._resolver, self._on_device = function, resolver, on_device
        self._outer, self._numbered = outer_names(function), 0
        self._scope: ChainMap[str, _Local | None] = ChainMap()  # None for a name that is declared global
        self._rebound: set[str] = set()  # outer names that the function assigns to

    def text(self, tree: Any) -> str:
        function, arguments = self._function, tree.args
        names = [parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args)]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        # A kernel's decorators hold its configs and options, which are read from the objects that they made.
        decorators = [] if self._on_device else getattr(tree, "decorator_list", [])
        return self._dump(decorators) + self._definition(tree, defaults | (function.__kwdefaults__ or {}))

    def _definition(self, node: Any, defaults: dict[str, Any]) -> str:
        arguments = node.args
        groups = arguments.posonlyargs, arguments.args, [arguments.vararg], arguments.kwonlyargs, [arguments.kwarg]
        parameters = [param for group in groups for param in group if param]
        kinds = self._dump([param.annotation for param in parameters]) if self._on_device else ""
        body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        given = {param.arg: _Local(True, defaults.get(param.arg, MISSING)) for param in parameters}
        self._scope = self._scope.new_child(self._bindings(body) | given)
        for local in given.values():
            self._number(local)
        text = f"{[[param.arg for param in group if param] for group in groups]}{kinds}{self._dump(body)}"
        self._scope = self._scope.parents
        return text

    def _bindings(self, nodes: Sequence[ast.AST]) -> dict[str, _Local | None]:
        bound: dict[str, _Local | None] = {}
        imported: dict[str, _Local | None] = {}
        declared: dict[str, _Local | None] = {}
        for node in _in_scope(nodes):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                bound[node.id] = _Local()
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                bound[node.name] = _Local()
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, value in self._imports(node):
                    imported.setdefault(name, _Local(imported=value))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                declared |= {
                    name: self._scope.get(name) if isinstance(node, ast.Nonlocal) else None for name in node.names
                }
        self._rebound |= declared.keys() & bound.keys()
        return bound | imported | declared

    def _imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Any]]:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            try:
                if isinstance(node, ast.Import):
                    module = importlib.import_module(alias.name)
                    yield name, module if alias.asname else importlib.import_module(name)
                else:
                    module = __import__(node.module or "", self._function.__globals__, {}, [alias.name], node.level)
                    self._resolver.reads(module, alias.name)
                    yield name, getattr(module, alias.name)
            except Exception:  # a function may have a fallback for a package that is not installed
                yield name, f"import {getattr(node, 'module', '')} {alias.name}"

    def _number(self, local: _Local) -> int:
        if local.number is None:
            local.number = self._numbered = self._numbered + 1
        return local.number

    def _dump(self, node: Any, *, called: bool = False) -> str:
        if isinstance(node, list):
            return f"[{','.join(self._dump(item) for item in node if not _does_nothing(item))}]"
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.Constant):
            return self._resolver.constant(node.value)
        if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty pieces
            return f"f{self._dump([part for part in node.values if getattr(part, 'value', None) != ''])}"
        if not self._on_device:
            self._note_change(node)
        if isinstance(node, ast.Name | ast.Attribute):
            return self._path(*_path_of(node), called=called)
        if isinstance(node, ast.Call):
            return f"Call({self._dump(node.func, called=True)},{self._dump([*node.args, *node.keywords])})"
        if isinstance(node, _FUNCTIONS):
            name = "" if isinstance(node, ast.Lambda) else self._dump(ast.Name(node.name, ast.Store()))
            outside = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
            return f"Function({name},{self._dump(outside)},{self._definition(node, {})})"
        if isinstance(node, _COMPREHENSIONS):
            first = self._dump(node.generators[0].iter)  # only the first iterable belongs to the outer scope
            self._scope = self._scope.new_child(self._bindings([generator.target for generator in node.generators]))
            text = first + self._fields(node)
            self._scope = self._scope.parents
            return text
        if isinstance(node, ast.AnnAssign) and node.value and not self._on_device:
            node = ast.Assign([node.target], node.value)
        return self._fields(node)

    def _fields(self, node: ast.AST) -> str:
        # Fields that newer versions add are empty in code that older versions can run.
        parts = [f"{name}={self._dump(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({','.join(parts)})"

    def _path(self, root: ast.AST, attributes: list[str], *, called: bool) -> str:
        if not isinstance(root, ast.Name):
            start = self._dump(root)
        elif (local := self._scope.get(root.id)) and local.imported is MISSING:
            start = f"${self._number(local)}"
            # Unlike Python, Triton reads a global until the kernel has assigned to its name.
            if self._on_device and not local.is_parameter:
                start += self._resolver.shadowed(self._outer.get(root.id, MISSING), called=called and not attributes)
        elif (value := self._value(root.id)) is not MISSING and root.id not in self._rebound:
            if not local and root.id not in self._function.__code__.co_freevars:
                self._resolver.reads(sys.modules.get(self._function.__module__), root.id, by=self._function)
            return self._resolver.reference(value, attributes)
        else:
            start = root.id
        return ".".join([start, *map(self._resolver.attribute, attributes)])

    def _value(self, name: str) -> Any:
        if local := self._scope.get(name):
            return local.default if local.imported is MISSING else local.imported
        return self._outer.get(name, MISSING)

    def _note_change(self, node: ast.AST) -> None:
        """Tell the resolver if a node mutates a value. What a constructor assigns counts as a setting, not as state."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            changed = node.func.value
        elif isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            changed = node
        else:
            return
        while isinstance(changed, ast.Subscript):
            changed = changed.value
        root, attributes = _path_of(changed)
        if self._function.__name__ not in ("__init__", "__post_init__"):
            self._resolver.changes(self._value(root.id) if isinstance(root, ast.Name) else MISSING, attributes)


def _in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and their descendants, without entering nested scopes."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _path_of(node: ast.AST) -> tuple[ast.AST, list[str]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return node, attributes


def _does_nothing(node: Any) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Import | ast.ImportFrom | ast.Global | ast.Nonlocal)
