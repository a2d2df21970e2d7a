"""A callable grid is a closure, so it is saved as a table over the values of a config that it reads."""

import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import triton

from tuner.targets.decorated.arguments import Arguments


class Watched(UserDict[str, Any]):
    """Adds the names that are read to a set."""

    def __init__(self, read: set[str], values: Mapping[str, Any]) -> None:
        self.data, self._read = dict(values), read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return dict(self) | other


def grid_table(arguments: Arguments, configs: Iterable[triton.Config], plain: Callable[[Any], Any]) -> Any:
    """As JSON. A config for which the heuristics or the grid raise gets no row."""
    if not callable(arguments.grid):
        return list(map(operator.index, arguments.grid))
    read: set[str] = set()
    found = []
    for config in configs:
        with suppress(Exception):
            bound = arguments.bound(arguments.named(config))
            found.append((bound, list(map(operator.index, arguments.grid(Watched(read, bound))))))
    names = sorted(read - arguments.given.keys())
    rows = {tuple(plain(bound.get(name)) for name in names): grid for bound, grid in found}
    return {"reads": names, "rows": [[list(values), grid] for values, grid in rows.items()]}


class SavedGrid:
    def __init__(self, table: Mapping[str, Any], plain: Callable[[Any], Any]) -> None:
        self.reads, self._plain = tuple(map(str, table["reads"])), plain
        self.rows = {tuple(values): checked_grid(grid) for values, grid in table["rows"]}

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        return self.rows[self._row(meta)]

    def covers(self, meta: Mapping[str, Any]) -> bool:
        return self._row(meta) in self.rows

    def _row(self, meta: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(self._plain(meta.get(name)) for name in self.reads)


def checked_grid(grid: Sequence[Any]) -> tuple[int, ...]:
    if not 0 < len(grid) <= 3 or not all(type(each) is int and 0 <= each < 2**31 for each in grid):
        raise ValueError(f"expected a grid of up to three lengths, got {grid!r:.60}")
    return tuple(grid)
