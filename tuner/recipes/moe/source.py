"""Load functions from an engine's source files, since importing it takes a minute and needs all its dependencies."""

import __future__

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tuner import ArgumentError

_IMPORTED = {"torch", "triton", *sys.stdlib_module_names} - {"logging"}


class Unset:
    """Stands for what is not loaded, such as a logger or a server's flags. It is false, and a call does nothing."""

    def __getattr__(self, name: str) -> "Unset":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Unset":
        return self

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        raise LookupError("it needs a value that only the running engine has")


class Package:
    """An installed engine's source. `known` has the values to use for some names, in whichever file they stand."""

    def __init__(self, name: str, known: Mapping[str, Any]) -> None:
        spec = importlib.util.find_spec(name)
        if spec is None or not spec.submodule_search_locations:
            raise ArgumentError(f"--for: {name} is not installed, and it is its own kernel that is tuned")
        self.name, self.known, self._folder = name, known, Path(spec.submodule_search_locations[0])
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> "Module | None":
        """Return the package's module with this dotted name, or None if it has none."""
        if name not in self._modules:
            first, *rest = name.split(".")
            base = self._folder.joinpath(*rest)
            paths = (base / "__init__.py", base.with_suffix(".py")) if first == self.name else ()
            self._modules[name] = next((Module(self, name, path) for path in paths if path.is_file()), None)
        return self._modules[name]

    def module_with(self, function: str) -> "Module":
        """Find the MoE module that defines a function. Engines move their files between releases."""
        for path in sorted(self._folder.rglob("*moe*.py")):
            if f"\ndef {function}(" in path.read_text(encoding="utf-8"):
                module = self.module(".".join([self.name, *path.relative_to(self._folder).with_suffix("").parts]))
                assert module
                return module
        raise ArgumentError(f"--for: the {self.name} in {self._folder} has no {function} where we know to look for it")


class Module:
    """One source file. Only the functions, constants and enums that are asked for are run, with what they use."""

    def __init__(self, package: Package, name: str, path: Path) -> None:
        self._package, self._path = package, path
        self._parent = name if path.stem == "__init__" else name.rpartition(".")[0]
        self._scope: dict[str, Any] = {"__name__": f"engine_{path.stem}", "__file__": str(path)}
        self._definitions: dict[str, Any] = {}  # a statement, or an import's (module, name)
        self._star_imports: list[str] = []
        for node in _top_level(ast.parse(path.read_text(encoding="utf-8"), str(path)).body):
            self._note(node)

    def __contains__(self, name: str) -> bool:
        return name in self._definitions or self._star_import_with(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self._scope:
            self._scope[name] = Unset()  # it stays so if it cannot be loaded
            with suppress(Exception):
                self._load(name)
        return self._scope[name]

    def _note(self, node: ast.stmt) -> None:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                self._definitions[node.name] = node
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                self._definitions[name] = node
            case ast.Import():
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._definitions[alias.asname or module] = module, None
            case ast.ImportFrom():
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), self._parent)
                self._star_imports += [module] * (node.names[0].name == "*")
                self._definitions |= {alias.asname or alias.name: (module, alias.name) for alias in node.names}

    def _star_import_with(self, name: str) -> "Module | None":
        modules = filter(None, map(self._package.module, self._star_imports))
        return next((module for module in modules if name in module._definitions), None)

    def _load(self, name: str) -> None:
        definition = self._definitions.get(name)
        if name in self._package.known:
            self._scope[name] = self._package.known[name]
        elif definition is None:
            self._scope[name] = module[name] if (module := self._star_import_with(name)) else Unset()
        elif isinstance(definition, tuple):
            self._scope[name] = self._imported(*definition)
        elif not isinstance(definition, ast.ClassDef) or "Enum" in "".join(map(ast.unparse, definition.bases)):
            self._run(definition)

    def _imported(self, module: str, name: str | None) -> Any:
        if module.partition(".")[0] in _IMPORTED:
            return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)
        if name and (own := self._package.module(module)) and not self._package.module(f"{module}.{name}"):
            return own[name]
        return SimpleNamespace()  # a module, which gets the attributes that are read

    def _run(self, statement: ast.stmt) -> None:
        """Run a definition, after loading the names that it uses."""
        for node in list(ast.walk(statement)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._note(node)
        statement = _WithoutImportsAndTypes().visit(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in self:
                self[node.id]
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in self:
                self._load_attribute(node.value.id, node.attr)
        code = compile(ast.Module([statement], []), self._path, "exec", __future__.annotations.compiler_flag, True)
        exec(code, self._scope)

    def _load_attribute(self, name: str, attribute: str) -> None:
        if isinstance(self[name], SimpleNamespace) and isinstance(origin := self._definitions.get(name), tuple):
            module = self._package.module(".".join(filter(None, origin)))
            setattr(self[name], attribute, module[attribute] if module else Unset())


class _WithoutImportsAndTypes(ast.NodeTransformer):
    """Removes a definition's imports, and its annotations unless it is a kernel, for which Triton reads them."""

    def visit_Import(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_ImportFrom = visit_Import

    def visit_arg(self, node: ast.arg) -> ast.arg:
        if node.annotation and not ast.unparse(node.annotation).startswith("tl."):
            node.annotation = None
        return node


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a module's statements, also those under `if` and `try`. An `if` comes after its `else`, and so counts."""
    for node in body:
        if isinstance(node, ast.If):
            yield from _top_level([*node.orelse, *node.body])
        elif isinstance(node, ast.Try):
            yield from _top_level(node.body)
        else:
            yield node
