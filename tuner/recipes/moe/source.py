"""Load functions from an engine's source files, since importing it takes a minute and needs all its dependencies."""

import __future__

import ast
import functools
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from tuner import ArgumentError

_MODULES = {"functools": functools, "json": json, "os": os, "torch": torch, "triton": triton, "tl": tl}


class Unset:
    """A stub for the engine's loggers and flags: every flag is false, and every call does nothing."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> "Unset":
        return Unset()

    def __call__(self, *args: Any, **kwargs: Any) -> "Unset":
        return Unset()

    def __bool__(self) -> bool:
        return False


def file_with(package: str, name: str, function: str) -> Path:
    """Find the package's file called `name` that defines `function`. Engines move their files between releases."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ArgumentError(f"--for: {package} is not installed, and it is its own kernel that is tuned")
    folder = Path(spec.submodule_search_locations[0])
    for path in sorted(folder.rglob(name)):
        if f"\ndef {function}(" in path.read_text(encoding="utf-8"):
            return path
    raise ArgumentError(f"--for: the {package} in {folder} has no {function} where we know to look for it")


def functions_of(path: Path, names: Sequence[str], known: Mapping[str, Any]) -> dict[str, Any]:
    """Load those of the named functions that the file defines, along with the functions that they call.

    Their other globals come from `known`, `_MODULES` or the file's constants, or else are `Unset` stubs.
    """
    tree = ast.parse(path.read_text(encoding="utf-8"), str(path))
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    used, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in used:
            used.add(name)
            waiting += (
                [node.id for node in ast.walk(defined[name]) if isinstance(node, ast.Name)] if name in defined else []
            )
    imports = (child for node in tree.body for child in ast.walk(node) if isinstance(child, ast.alias))
    assigned = (target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets)
    unset = [alias.asname or alias.name for alias in imports] + [
        target.id for target in assigned if isinstance(target, ast.Name)
    ]
    scope: dict[str, Any] = (
        {name: Unset() for name in unset if name in used} | _MODULES | _constants(tree, used) | dict(known)
    )
    scope |= {"__name__": f"engine_{path.stem}", "__file__": str(path)}
    module = ast.Module([node for name, node in defined.items() if name in used], [])
    exec(compile(module, str(path), "exec", __future__.annotations.compiler_flag, dont_inherit=True), scope)
    return {name: scope[name] for name in names if name in defined}


def _constants(tree: ast.Module, names: set[str]) -> dict[str, Any]:
    """Evaluate the named globals that are literals, or arithmetic on literals."""
    found = {}
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name) and target.id in names:
            parts = ast.walk(node.value)
            if all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in parts):
                found[target.id] = eval(compile(ast.Expression(node.value), "", "eval"))
    return found
