"""The instances that pass a list of rules, found without visiting every combination.

A rule reads only a few parameters. So the valid set is kept as a product of small tables, which
are joined only when some rule reads across them. Millions of instances take milliseconds.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from tuner.core.device import Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.listed import ListedFamily
from tuner.core.problem import Problem
from tuner.core.target import Target

_CHUNK = 4096  # instances that iteration makes at a time


@dataclass(frozen=True)
class Refused:
    """The number of instances that a rule refused, among those that passed the rules before it."""

    rule: str
    count: int
    example: str | None


@dataclass(frozen=True, eq=False)
class _Table:
    names: tuple[str, ...]
    rows: np.ndarray  # [row, name]: each value's index in its parameter's list of values


class _NotJoined(BaseException):
    """A rule read a parameter that has not been joined yet. As a `BaseException`, it passes `except Exception`."""


class _PartialConfig(Mapping[str, Any]):
    def __init__(self, names: Collection[str], known: Config) -> None:
        self._names, self._known = names, known

    def __getitem__(self, name: str) -> Any:
        if name not in self._known and name in self._names:
            raise _NotJoined(name)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Space:
    """One family's valid instances for a problem. If `rules` are given, they replace the target's rules."""

    def __init__(
        self, target: Target, family: str, problem: Problem, device: Device, rules: Sequence[Rule] | None = None
    ) -> None:
        self.family = target.families[family]
        self._problem, self._device = problem, device
        self._values = {name: list(values) for name, values in self.family.parameters.items()}
        self._tables = [
            _Table((name,), np.arange(len(values), dtype=np.int32)[:, None]) for name, values in self._values.items()
        ]
        if isinstance(self.family, ListedFamily):
            self._tables = [_Table(tuple(self._values), self.family.points())]
        self.combinations = self.size
        self.refused = [self._apply(rule) for rule in (target.rules(family) if rules is None else rules)]

    @property
    def size(self) -> int:
        return math.prod(len(table.rows) for table in self._tables)

    def narrow(self, least: int = 1) -> None:
        """Keep the instances that the family prefers to search, ignoring a preference that leaves under `least`."""
        for preference in self.family.preferences:
            before, wanted = self._tables, min(least, self.size)
            self._apply(preference)
            if self.size < wanted:
                self._tables = before

    def points(self, indices: np.ndarray) -> np.ndarray:
        """Return a row for each of these instances, holding each value's index in its parameter's list of values."""
        names = list(self._values)
        points = np.empty((len(indices), len(names)), dtype=np.int32, order="F")
        for table in reversed(self._tables):
            indices, rows = np.divmod(indices, len(table.rows))
            for column, name in enumerate(table.names):
                points[:, names.index(name)] = table.rows[rows, column]
        return points

    def __iter__(self) -> Iterator[Instance]:
        for start in range(0, self.size, _CHUNK):
            yield from map(self._instance, self.points(np.arange(start, min(start + _CHUNK, self.size))).tolist())

    def at(self, index: int) -> Instance:
        positions: dict[str, int] = {}
        for table in reversed(self._tables):
            index, row = divmod(index, len(table.rows))
            positions.update(zip(table.names, table.rows[row].tolist(), strict=True))
        return self._instance([positions[name] for name in self._values])

    def _instance(self, point: list[int]) -> Instance:
        config = {name: values[at] for (name, values), at in zip(self._values.items(), point, strict=True)}
        return self.family._of(config)

    def holds(self, instance: Instance) -> bool:
        if (instance.family, instance.config.keys()) != (self.family.name, self._values.keys()):
            return False
        if any(value not in self._values[name] for name, value in instance.config.items()):
            return False
        point = {name: self._values[name].index(value) for name, value in instance.config.items()}
        return all((table.rows == [point[name] for name in table.names]).all(1).any() for table in self._tables)

    def _apply(self, rule: Rule) -> Refused:
        before = self.size
        if not before:
            return Refused(rule.name, 0, None)
        reads: list[str] = []
        while True:
            touched = [table for table in self._tables if not set(table.names).isdisjoint(reads)]
            try:
                joined, example = self._join(touched, rule, reads)
                break
            except _NotJoined as read:
                reads.append(read.args[0])
        self._tables = [*(table for table in self._tables if table not in touched), joined]
        return Refused(rule.name, before - self.size, example)

    def _join(self, tables: list[_Table], rule: Rule, reads: list[str]) -> tuple[_Table, str | None]:
        """Join the tables and drop the rows that the rule refuses. The rule runs once per distinct value of `reads`."""
        distinct = [self._distinct(table, reads) for table in tables]
        known: dict[str, Any] = {}
        config = known if len(reads) == len(self._values) else _PartialConfig(self._values, known)
        known.update(dict.fromkeys(name for name in self._values if name in reads))
        # This loop may run a million times, so one config is changed in place, and mostly by the last table alone.
        *outer, inner = [choices for choices, _ in distinct] or [[()]]
        check, problem, device, verdicts = rule.check, self._problem, self._device, []
        for choices in itertools.product(*outer):
            known.update(itertools.chain.from_iterable(choices))
            for choice in inner:
                known.update(choice)
                verdicts.append(check(problem, config, device))
        example = next(filter(None, reversed(verdicts)), None)
        if not tables:
            return _Table((), np.empty((0 if example else 1, 0), dtype=np.int32)), example
        passes = np.fromiter(map(operator.not_, verdicts), dtype=bool).reshape([len(values) for values, _ in distinct])
        kept = np.nonzero(passes[np.ix_(*(choice for _, choice in distinct))])
        rows = np.hstack([table.rows[indices] for table, indices in zip(tables, kept, strict=True)])
        return _Table(sum((table.names for table in tables), ()), rows), example

    def _distinct(self, table: _Table, reads: list[str]) -> tuple[list[tuple[Any, ...]], np.ndarray]:
        """Return a table's distinct choices of `reads` as (name, value) pairs, and the index of each row's choice."""
        columns = {name: table.rows[:, at] for at, name in enumerate(table.names) if name in reads}
        codes = np.ravel_multi_index(tuple(columns.values()), [len(self._values[name]) for name in columns])
        _, first, choice = np.unique(codes, return_index=True, return_inverse=True)
        pairs = {name: [(name, value) for value in self._values[name]] for name in columns}
        chosen = (map(pairs[name].__getitem__, column[first].tolist()) for name, column in columns.items())
        return list(zip(*chosen, strict=True)), choice


class ValidInstances(Sequence[Instance]):
    """The valid instances of all families. There can be millions, so each is made when it is asked for."""

    def __init__(self, target: Target, problem: Problem, device: Device) -> None:
        self._spaces = [Space(target, family, problem, device) for family in target.families]

    def __len__(self) -> int:
        return sum(space.size for space in self._spaces)

    def __iter__(self) -> Iterator[Instance]:
        return itertools.chain(*self._spaces)

    def __contains__(self, instance: object) -> bool:
        return isinstance(instance, Instance) and any(space.holds(instance) for space in self._spaces)

    @overload
    def __getitem__(self, index: int) -> Instance: ...
    @overload
    def __getitem__(self, index: slice) -> list[Instance]: ...
    def __getitem__(self, index: int | slice) -> Instance | list[Instance]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        position = range(len(self))[index]
        for space in self._spaces:
            if position < space.size:
                break
            position -= space.size
        return space.at(position)

    def __repr__(self) -> str:
        return f"<{len(self):,} valid instances>"
