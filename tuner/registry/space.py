"""The instances that pass a list of rules, found without visiting every combination.

A rule reads only a few parameters. So the valid set is kept as a product of small tables, which
are joined only when some rule reads across them. Millions of instances take milliseconds.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from tuner.registry.device import Device
from tuner.registry.family import Family, Instance, Rule
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem


@dataclass(frozen=True)
class Refused:
    """How many instances a rule refused, of those that the rules before it passed."""

    rule: str
    count: int
    example: str | None


@dataclass(frozen=True)
class _Table:
    names: tuple[str, ...]
    rows: list[tuple[Any, ...]]


class _NotJoined(BaseException):
    """A rule read this parameter, which is not in its table yet. No `except Exception` in a rule hides it."""


class _PartialConfig(Mapping[str, Any]):
    def __init__(self, family: Family, known: dict[str, Any]) -> None:
        self._names, self._known = family.parameters, known

    def __getitem__(self, name: str) -> Any:
        if name not in self._known and name in self._names:
            raise _NotJoined(name)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Space:
    """One family's valid instances for a problem."""

    def __init__(self, catalogue: Catalogue, family: str, problem: Problem, device: Device) -> None:
        self.family = catalogue.families[family]
        self._problem, self._device = problem, device
        self._tables = [_Table((name,), [(v,) for v in values]) for name, values in self.family.parameters.items()]
        self.combinations = self.size
        self.refused = [self._apply(rule) for rule in catalogue.rules(family)]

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

    def __iter__(self) -> Iterator[Instance]:
        names = [name for table in self._tables for name in table.names]
        order = [(name, names.index(name)) for name in self.family.parameters]
        for rows in itertools.product(*(table.rows for table in self._tables)):
            values = sum(rows, ())
            yield self._instance({name: values[at] for name, at in order})

    def at(self, index: int) -> Instance:
        config: dict[str, Any] = {}
        for table in reversed(self._tables):
            index, row = divmod(index, len(table.rows))
            config.update(zip(table.names, table.rows[row], strict=True))
        return self._instance({name: config[name] for name in self.family.parameters})

    def _instance(self, config: dict[str, Any]) -> Instance:
        return Instance(family=self.family.name, config=config, _traits=self.family.traits)

    def holds(self, instance: Instance) -> bool:
        config = instance.config
        return (instance.family, config.keys()) == (self.family.name, self.family.parameters.keys()) and all(
            tuple(config[name] for name in table.names) in table.rows for table in self._tables
        )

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
        names = sum((table.names for table in tables), ())
        columns = [names.index(name) for name in reads]
        verdicts: dict[tuple[Any, ...], str | None] = {}
        rows = []
        for parts in itertools.product(*(table.rows for table in tables)):
            row = sum(parts, ())
            read = tuple([row[column] for column in columns])
            if read not in verdicts:
                config = _PartialConfig(self.family, dict(zip(reads, read, strict=True)))
                verdicts[read] = rule.check(self._problem, config, self._device)
            if not verdicts[read]:
                rows.append(row)
        return _Table(names, rows), next(filter(None, reversed(verdicts.values())), None)


class ValidInstances(Sequence[Instance]):
    """The valid instances of all families. There can be millions, so each is made when it is asked for."""

    def __init__(self, catalogue: Catalogue, problem: Problem, device: Device) -> None:
        self._spaces = [Space(catalogue, family, problem, device) for family in catalogue.families]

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
            return [self[each] for each in range(len(self))[index]]
        position = range(len(self))[index]
        for space in self._spaces:
            if position < space.size:
                break
            position -= space.size
        return space.at(position)

    def __repr__(self) -> str:
        return f"<{len(self):,} valid instances>"
