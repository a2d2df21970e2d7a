"""Normalise a function's source into text that changes only when its behaviour may change.

Comments, docstrings, layout, the names of the function and of its locals, and the Python version do not show.
Each name from outside is replaced by a description of what it refers to.
"""

import ast
import importlib
import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

from tuner.core.function_trees import FUNCTIONS

MISSING = object()

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = {*FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef}
_DECLARATIONS = {ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal}
# The nodes that need more than a text of their type and fields.
_SPECIAL = {*FUNCTIONS, *_COMPREHENSIONS, ast.JoinedStr, ast.AnnAssign, ast.While}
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
        self._scope: dict[str, _Local | None] = {}  # None for a name that is declared global
        self._names: dict[tuple[str | bool, ...], str] = {}  # the texts of the names that this scope has used so far
        self._rebound: set[str] = set()  # outer names that the function assigns to
        self.has_while = False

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
        with self._inner_scope(self._bindings(body) | given):
            for local in given.values():
                self._number(local)
            return f"{[[param.arg for param in group if param] for group in groups]}{kinds}{self._dump(body)}"

    @contextmanager
    def _inner_scope(self, bindings: dict[str, _Local | None]) -> Iterator[None]:
        outer, self._scope, self._names = self._scope, self._scope | bindings, {}
        yield
        self._scope, self._names = outer, {}

    def _bindings(self, nodes: Sequence[ast.AST]) -> dict[str, _Local | None]:
        bound: dict[str, _Local | None] = {}
        imported: dict[str, _Local | None] = {}
        declared: dict[str, _Local | None] = {}
        for node in _binding_nodes(nodes, []):
            if isinstance(node, ast.Name):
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
        """Return the text of a node, a list or a field's value. The commonest kinds go first, for speed."""
        kind = type(node)
        if kind is ast.Name:
            return self._names.get((node.id, called)) or self._name(node.id, [], called=called)
        if kind is list:
            return f"[{','.join([self._dump(item) for item in node if not _does_nothing(item)])}]"
        if kind is ast.Constant:
            return self._resolver.constant(node.value)
        if not isinstance(node, ast.AST):
            return ascii(node)
        if not self._on_device:
            self._note_change(node)
        if kind is ast.Attribute:
            root, attributes = _path_of(node)
            if isinstance(root, ast.Name):
                return self._names.get((root.id, *attributes, called)) or self._name(root.id, attributes, called=called)
            return ".".join([self._dump(root), *map(self._resolver.attribute, attributes)])
        if isinstance(node, ast.Call):
            return f"Call({self._dump(node.func, called=True)},{self._dump([*node.args, *node.keywords])})"
        return self._dump_special(node) if kind in _SPECIAL else self._fields(node)

    def _dump_special(self, node: ast.AST) -> str:
        if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty pieces
            return f"f{self._dump([part for part in node.values if getattr(part, 'value', None) != ''])}"
        if isinstance(node, FUNCTIONS):
            name = "" if isinstance(node, ast.Lambda) else self._dump(ast.Name(node.name, ast.Store()))
            outside = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
            return f"Function({name},{self._dump(outside)},{self._definition(node, {})})"
        if isinstance(node, _COMPREHENSIONS):
            first = self._dump(node.generators[0].iter)  # only the first iterable belongs to the outer scope
            with self._inner_scope(self._bindings([generator.target for generator in node.generators])):
                return first + self._fields(node)
        if isinstance(node, ast.AnnAssign) and node.value and not self._on_device:
            node = ast.Assign([node.target], node.value)
        self.has_while |= isinstance(node, ast.While)
        return self._fields(node)

    def _fields(self, node: ast.AST) -> str:
        parts = []
        for name in node._fields:
            # Fields that newer versions add are empty in code that older versions can run.
            if (value := getattr(node, name, None)) is not None and value != []:
                parts.append(f"{name}={self._dump(value)}")
        return f"{type(node).__name__}({','.join(parts)})"

    def _name(self, name: str, attributes: list[str], *, called: bool) -> str:
        text = self._names[name, *attributes, called] = self._resolved(name, attributes, called=called)
        return text

    def _resolved(self, name: str, attributes: list[str], *, called: bool) -> str:
        if (local := self._scope.get(name)) and local.imported is MISSING:
            start = f"${self._number(local)}"
            # Unlike Python, Triton reads a global until the kernel has assigned to its name.
            if self._on_device and not local.is_parameter:
                start += self._resolver.shadowed(self._outer.get(name, MISSING), called=called and not attributes)
        elif (value := self._value(name)) is not MISSING and name not in self._rebound:
            if not local and name not in self._function.__code__.co_freevars:
                self._resolver.reads(sys.modules.get(self._function.__module__), name, by=self._function)
            return self._resolver.reference(value, attributes)
        else:
            start = name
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


def _binding_nodes(nodes: Sequence[Any], found: list[ast.AST]) -> list[ast.AST]:
    """Add to `found` the nodes that bind or declare a name, without entering nested scopes."""
    for node in nodes:
        if (kind := type(node)) is ast.Name:
            if type(node.ctx) is not ast.Load:
                found.append(node)
        elif kind is list:
            _binding_nodes(node, found)
        elif kind in _SCOPES or kind in _DECLARATIONS:
            found.append(node)
        elif kind is not ast.Constant and isinstance(node, ast.AST) and node._fields:
            _binding_nodes([getattr(node, name, None) for name in node._fields], found)
    return found


def _path_of(node: ast.AST) -> tuple[ast.AST, list[str]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return node, attributes


def _does_nothing(node: Any) -> bool:
    return type(node) in _DECLARATIONS or (type(node) is ast.Expr and type(node.value) is ast.Constant)
