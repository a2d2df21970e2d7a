"""Finds the syntax tree of a function that is running, and tells whether its file has been edited since."""

import ast
import functools
import linecache
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from tuner.processes import START_TIME, stat_fields

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def tree_of(function: FunctionType) -> Any:
    """Return a function's syntax tree, or None if no file has the source of the code that runs."""
    code = function.__code__
    if code.co_filename == "<string>" or is_edited(function):
        return None
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if code.co_name != "<lambda>":
        with suppress(SyntaxError, IndexError):  # a string or a bracket may have lines with less indentation
            if getattr(node := _first_statement(_block(lines, code)), "name", None) == code.co_name:
                return node
    try:
        by_line = _functions_by_line("".join(lines))
    except SyntaxError:  # the file is being edited
        return None
    nodes = [node for node in by_line.get(code.co_firstlineno, ()) if getattr(node, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:  # lambdas that share a line. If they are nested, the inner one comes later
        nodes = [node for node in nodes if _has_instructions(node.body, code)][-1:]
    return nodes[0] if nodes else None


def _block(lines: Sequence[str], code: CodeType) -> str:
    """Return the lines of a `def`, since parsing a library's whole files would be most of a first hit's time.

    They go on past the last instruction, for as long as they are indented, since Python drops code that cannot run.
    """
    indent = _indent(lines[start := code.co_firstlineno - 1])
    end = max(code.co_firstlineno, *(line or 0 for _, _, line in code.co_lines()))
    while end < len(lines) and (lines[end].lstrip()[:1] in ("", "#") or _indent(lines[end]) > indent):
        end += 1
    return "if 1:\n" * bool(indent) + "".join(lines[start:end])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _first_statement(source: str) -> ast.stmt:
    statement = ast.parse(source).body[0]
    return statement.body[0] if isinstance(statement, ast.If) else statement


@functools.lru_cache(maxsize=64)
def _functions_by_line(source: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, FUNCTIONS):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _has_instructions(body: Any, code: CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = (((line, left), (last, right)) for line, last, left, right in code.co_positions() if right)
    return any(start <= first and final <= end for first, final in spans)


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
