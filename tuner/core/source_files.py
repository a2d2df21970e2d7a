"""Finds the C and CUDA files that a function builds. Their contents are part of its fingerprint."""

import ast
import ctypes
import hashlib
import linecache
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from tuner.core.code import Code, digest

_SOURCE = re.compile(r"[^\n\0]{0,1024}\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inl|hip)", re.IGNORECASE)
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)
_SUBFOLDERS = ("", "*/", "*/*/")  # where a name is looked for, since a path is often joined from several strings


def sources_digest(files: Iterable[Path]) -> str:
    """Hash the contents of some files, wherever they lie. With no files, return the empty string."""
    contents = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files if os.path.isfile(file))
    return digest("".join(contents)) if contents else ""


def source_files(code: Code) -> set[Path]:
    """Return the source files that some code names, and those that they include from the same folders."""
    texts = code.texts | set(_texts_around_libraries(code))
    names = {text for text in texts if _SOURCE.fullmatch(text)}
    included = {name for text in texts if "include" in text for name in _INCLUDE.findall(text)}
    if not names and not included:
        return set()
    folders = {Path(function.__code__.co_filename).parent for function in code.functions}
    include_folders = {Path(text) for text in texts if os.path.isabs(text) and len(text) > 1 and os.path.isdir(text)}
    folders |= include_folders
    waiting = [file for name in names for file in _find(name, folders) or _find(f"*{name.strip('*/')}", folders)]
    waiting += [file for name in included for file in _find(name, folders)]
    found: set[Path] = set()
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            for name in _INCLUDE.findall(file.read_text(errors="replace")):
                waiting += _find(name, [file.parent]) or _find(name, folders)
    return found


def _find(pattern: str, folders: Iterable[Path]) -> list[Path]:
    """Return the files that a name or a pattern stands for, from the nearest level of folders that has any."""
    if os.path.isfile(pattern):
        return [Path(pattern)]
    pattern = re.sub(r"\*+", "*", pattern)
    for subfolders in () if os.path.isabs(pattern) else _SUBFOLDERS:
        if files := [file for folder in folders for file in folder.glob(subfolders + pattern) if os.path.isfile(file)]:
            return files
    return []


def _texts_around_libraries(code: Code) -> Iterator[str]:
    """Yield the strings of each module that gives the code a shared library, which it may have built on import."""
    for module, name, _ in code.reads:
        value = vars(module).get(name)
        is_extension = isinstance(value, ModuleType) and str(vars(value).get("__file__")).endswith(".so")
        if is_extension or isinstance(value, ctypes.CDLL | ctypes._CFuncPtr):  # type: ignore[attr-defined]
            file = str(vars(module).get("__file__"))
            nodes = ast.walk(ast.parse("".join(linecache.getlines(file)) if file.endswith(".py") else ""))
            yield from (node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str)
