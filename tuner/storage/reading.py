"""Reads stored problems with their trials, winners and lists, from a database of any schema."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Connection, bindparam, select

from tuner.compat.strings import values_in_name
from tuner.storage.migration import Tables, tables
from tuner.storage.records import FAULTS, ProblemKey, SearchedList, StoredProblem, Trial, Values, Winner
from tuner.storage.schema import problems

Item = TypeVar("Item")
Query = Any  # a `Select`, whose type arguments differ between SQLAlchemy 2.0 and 2.1

PART = 2000  # rows that one statement names or inserts
KEY_FIELDS, TRIAL_FIELDS, WINNER_FIELDS = (
    [field.name for field in fields(kind)] for kind in (ProblemKey, Trial, Winner)
)


class ConfigValues(dict[tuple[str, str], Values]):
    """The values of configs, by operation and name. Those of an earlier release are decoded when first asked for."""

    def __missing__(self, key: tuple[str, str]) -> Values:
        return self.setdefault(key, values_in_name(key[1]))


class _Queries(NamedTuple):
    problems: Query
    winners: Query
    lists: Query
    trials: Mapping[str, Query]  # by which trials are wanted


def tables_of(connection: Connection) -> Tables:
    return tables(connection.info["schema"])


def in_parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    while part := list(islice(rest, PART)):
        yield part


def read_problems(connection: Connection, chosen: Mapping[str, Any], trials: str) -> list[StoredProblem]:
    """Read the problems whose columns have the chosen values. The one with the newest winner comes first.

    `trials` is "all", "finals" for the finals and the faults, or "faults".
    """
    queries = _queries(connection.info["schema"], tuple(chosen))
    found = {
        number: StoredProblem(ProblemKey(**dict(zip(KEY_FIELDS, key, strict=True))), number, settled)
        for number, settled, *key in connection.execute(queries.problems, chosen).all()
    }
    won = {}
    for number, *values in connection.execute(queries.winners, chosen).all():
        won[number] = found[number]
        found[number].winners.append(Winner(**dict(zip(WINNER_FIELDS, values, strict=True))))
    searches: dict[tuple[int, str], int] = {}
    for number, search, call_id, fingerprint, digest, size in connection.execute(queries.lists, chosen).all():
        if searches.setdefault((number, call_id), search) == search:  # a forced search starts a call's lists again
            found[number].lists.append(SearchedList(call_id=call_id, fingerprint=fingerprint, digest=digest, size=size))
    _add_trials(found, connection.execute(queries.trials[trials], chosen))
    return list((won | found).values())


def read_configs(connection: Connection, *chosen: ColumnElement[bool]) -> ConfigValues:
    """Read the values of the configs of each target that has a problem which meets these conditions."""
    table = tables_of(connection).config_values
    rows = connection.execute(select(table).where(table.c.operation.in_(select(problems.c.operation).where(*chosen))))
    return ConfigValues({(operation, name): json.loads(config) for operation, name, config in rows})


def read_trials(connection: Connection, stored: Sequence[StoredProblem], trials: str) -> None:
    """Replace the trials of problems that were read with fewer."""
    found = {problem.id: problem for problem in stored}
    for problem in stored:
        problem.trials, problem.wrong_before = [], []
    query = _queries(connection.info["schema"], ()).trials[trials]
    for part in in_parts(found):
        _add_trials(found, connection.execute(query.where(problems.c.id.in_(part))))


def _add_trials(found: Mapping[Any, StoredProblem], rows: Iterable[Sequence[Any]]) -> None:
    for number, is_current, *values in rows:
        trial = Trial(**dict(zip(TRIAL_FIELDS, values, strict=True)))
        (found[number].trials if is_current else found[number].wrong_before).append(trial)


def still_counts(trials: Any) -> ColumnElement[bool]:
    """Select the trials of the current search, and the wrong results of earlier ones."""
    return (trials.c.search == problems.c.search) | (trials.c.status == "wrong")


@functools.cache  # building the queries is slow, and a miss has a few milliseconds in all
def _queries(version: int, columns: tuple[str, ...]) -> _Queries:
    source, chosen = tables(version), [problems.c[name] == bindparam(name) for name in columns]
    trials, winners, lists = source.trials, source.winners, source.searched_lists

    def joined(table: Any, *selected: Any) -> Query:
        return select(problems.c.id, *selected).join(table, table.c.problem_id == problems.c.id).where(*chosen)

    tried = joined(trials, trials.c.search == problems.c.search, *trials.c[*TRIAL_FIELDS])
    tried, is_fault = tried.where(still_counts(trials)).order_by(trials.c.id), trials.c.status.in_(FAULTS)
    return _Queries(
        problems=select(*problems.c["id", "settled", *KEY_FIELDS]).where(*chosen).order_by(problems.c.id.desc()),
        winners=joined(winners, *winners.c[*WINNER_FIELDS]).order_by(*source.newest_winner_first),
        lists=joined(lists, *lists.c["search", "call_id", "fingerprint", "digest", "size"]).order_by(lists.c.id.desc()),
        trials={
            "all": tried,
            "finals": tried.where(is_fault | (trials.c.stage == "final")),
            "faults": tried.where(is_fault),
        },
    )
