"""What a target's code uses of the program and of the disk, which a worker's own imports might get otherwise."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.core.code import Code, Read, read_code
from tuner.core.function_trees import is_edited
from tuner.core.source_files import source_files, sources_digest
from tuner.forks import cached_property


class HostState:
    """`code` is the target's own, and `others` are its reference and its hooks."""

    def __init__(self, code: Code, others: Sequence[Any]) -> None:
        self._code, self._others, self._sources = code, others, source_files(code)
        self.sources_digest = sources_digest(self._sources)  # of the C and CUDA files that it builds

    @cached_property
    def _other_code(self) -> Code:
        return read_code(*self._others)

    @property
    def reads(self) -> set[Read]:
        """The names in modules and classes whose values a worker needs."""
        return self._code.reads | self._other_code.reads

    def edited_file(self) -> str | None:
        """Return a file that has changed since this process has read it. A worker would run its new contents."""
        for function in self._code.functions | self._other_code.functions:
            if is_edited(function):
                return function.__code__.co_filename
        is_same = sources_digest(self._sources) == self.sources_digest
        return None if is_same else str(max(self._sources, key=_modified))


def _modified(file: Path) -> float:
    return file.stat().st_mtime if file.exists() else math.inf
