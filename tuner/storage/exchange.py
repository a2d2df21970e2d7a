"""Turns a database's rows into the entries of a table, and back. Statements are batched, never one per entry."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, bindparam, delete, func, insert, select

from tuner.core.fingerprint import version_of
from tuner.core.names import family_of
from tuner.storage.reading import KEY_FIELDS, PART, WINNER_FIELDS, Query, in_parts, read_configs, tables_of
from tuner.storage.records import FAULTS, KEY, Check, ProblemKey, SearchedList, Trial, Values, Winner
from tuner.storage.schema import (
    checks,
    config_values,
    evidence,
    problems,
    record,
    saved_calls,
    searched_lists,
    trials,
    winners,
)
from tuner.storage.table_entry import TableEntry, check_fields

# The fields of a trial that a table's entry fills, in the schema's order.
_TRIAL_FIELDS = ("stage", "instance", "fingerprint", "status", "time_us", "reason", "elapsed_s", "call_id")
_TRIAL_COLUMNS, _TRIAL_VALUES = ("problem_id", "search", *_TRIAL_FIELDS), attrgetter(*_TRIAL_FIELDS)
_PROBLEM_ROWS = select(*problems.c[*KEY, "id", "search"])
_NAMED_PROBLEM_ROWS = _PROBLEM_ROWS.where(*(problems.c[name].in_(bindparam(name, expanding=True)) for name in KEY[:2]))
_NAMED_CONFIGS = select(*config_values.c["operation", "instance"]).where(
    config_values.c.operation == bindparam("operation"),
    config_values.c.instance.in_(bindparam("names", expanding=True)),
)

_ByCandidate = dict[tuple[str, str], Trial]  # by name and fingerprint

# Returns whether a winner is of the code as it is now, or None if that code is not known here.
IsCurrent = Callable[[ProblemKey, Winner], bool | None]


def unknown(key: ProblemKey, winner: Winner) -> None:
    return None


def extract(connection: Connection, chosen: Sequence[ColumnElement[bool]]) -> list[TableEntry]:
    """Make an entry of each winner of the chosen problems. The newest comes first."""
    source = tables_of(connection)

    def rows(table: Any, *columns: Any) -> Query:
        return select(problems.c.id, *columns).where(table.c.problem_id == problems.c.id, *chosen)

    finalists, faults = _latest_trials(connection, source.trials, rows)
    saved = connection.execute(rows(source.saved_calls, *source.saved_calls.c["call_id", "call"]))
    calls = {(number, call_id): call for number, call_id, call in saved}
    lists: dict[tuple[int, str, str], dict[str, int]] = defaultdict(dict)
    searched = rows(
        source.searched_lists, *source.searched_lists.c["call_id", "search", "fingerprint", "digest", "size"]
    )
    last_search: dict[tuple[int, str], int] = {}
    for number, call_id, search, fingerprint, digest, size in connection.execute(
        searched.order_by(source.searched_lists.c.id.desc())
    ):
        if last_search.setdefault((number, call_id), search) == search:  # a forced search starts a call's lists again
            # An earlier release's list of CRCs is exported with an empty digest.
            lists[number, call_id, version_of(fingerprint)].setdefault(digest if digest.isalnum() else "", size)
    configs, checked = read_configs(connection, *chosen), defaultdict(list)
    outcomes = rows(source.checks, *source.checks.c["instance", "fingerprint", "outcome"]).order_by(source.checks.c.id)
    for number, name, fingerprint, outcome in connection.execute(outcomes):
        checked[number, name, fingerprint].append(stored_check(name, fingerprint, outcome))
    won = rows(source.winners, source.winners.c.created, *problems.c[*KEY_FIELDS], *source.winners.c[*WINNER_FIELDS])
    entries = []
    for number, created, *values in connection.execute(won.order_by(*source.newest_winner_first)):
        key = ProblemKey(**dict(zip(KEY_FIELDS, values, strict=False)))
        winner = Winner(**dict(zip(WINNER_FIELDS, values[len(KEY_FIELDS) :], strict=True)))
        kept = list((finalists[number, winner.call_id] | faults[number]).values())
        names = sorted({winner.instance, *(trial.instance for trial in kept)})
        entries.append(
            TableEntry(
                key=key,
                winner=winner,
                created=created,
                trials=kept,
                configs={name: configs[key.operation, name] for name in names},
                lists=dict(reversed(lists[number, winner.call_id, version_of(winner.fingerprint)].items())),
                checks=tuple(checked.get((number, winner.instance, winner.fingerprint), ())),
                call=calls.get((number, winner.call_id)),
            )
        )
    return entries


def _latest_trials(
    connection: Connection, table: Any, rows: Callable[..., Query]
) -> tuple[Mapping[tuple[int, str], _ByCandidate], Mapping[int, _ByCandidate]]:
    """Read the last result of each finalist of the current search, by problem and call, and the faults by problem."""
    columns = table.c
    is_kept = (columns.search == problems.c.search) & ((columns.stage == "final") | columns.status.in_(FAULTS))
    query = rows(table, *columns["stage", "instance", "fingerprint", "status", "call_id", "time_us", "reason"])
    finalists: dict[tuple[int, str], _ByCandidate] = defaultdict(dict)
    faults: dict[int, _ByCandidate] = defaultdict(dict)
    for number, *texts, time, reason in connection.execute(
        query.where(is_kept | (columns.status == "wrong")).order_by(columns.id)
    ):
        stage, name, fingerprint, status, call_id = map(sys.intern, texts)
        results = {"status": status, "time_us": time, "reason": reason}
        trial = Trial(stage=stage, instance=name, fingerprint=fingerprint, call_id=call_id, **results)
        finalists[number, call_id].pop((name, fingerprint), None)
        if status in FAULTS:
            faults[number][name, fingerprint] = trial
        elif time:
            finalists[number, call_id][name, fingerprint] = trial
            faults[number].pop((name, fingerprint), None)
    return finalists, faults


def merge(connection: Connection, entries: Sequence[TableEntry], is_current: IsCurrent = unknown) -> int:
    """Take each entry that is both faster and newer than the stored winners of its call that it competes with."""
    rows = problem_rows(connection, [entry.key for entry in entries])
    ids, stored = {row.id for row in rows}, defaultdict(list)
    for row in _of_problems(connection, select(winners), winners, ids):
        stored[row.problem_id, row.call_id].append(row)
    faults = select(trials.c.problem_id, trials.c.instance, trials.c.fingerprint).where(trials.c.status == "wrong")
    wrong = set(map(tuple, _of_problems(connection, faults, trials, ids)))
    taken: list[tuple[Row[Any], TableEntry]] = []
    beaten = []
    for problem, entry in sorted(zip(rows, entries, strict=True), key=lambda pair: pair[1].created):
        winner = entry.winner
        rivals = stored.get((problem.id, winner.call_id), ())
        pairs = [(row, _compete(entry.key, winner, record(Winner, row), is_current)) for row in rivals]
        competing = [row for row, competes in pairs if competes is not False]
        wins = all(winner.time_us < row.time_us and entry.created > row.created for row in competing)
        if wins and (problem.id, winner.instance, winner.fingerprint) not in wrong:
            taken.append((problem, entry))
            beaten += [row._asdict() for row, competes in pairs if competes]
    delete_rows(connection, winners, beaten)
    _store(connection, taken)
    return len(taken)


def _compete(key: ProblemKey, one: Winner, other: Winner, is_current: IsCurrent) -> bool | None:
    """Return whether dispatch has to choose between two winners. It never does between two versions of one family.

    None means that it may have to: where the code is not known, either family's winner may be the only current one.
    """
    if one.fingerprint == other.fingerprint:
        return True
    if (current := is_current(key, one)) is not None:
        return current and bool(is_current(key, other))
    if version_of(one.fingerprint) == version_of(other.fingerprint):
        return True
    return None if family_of(one.instance) != family_of(other.instance) else False


def problem_rows(connection: Connection, keys: Sequence[ProblemKey]) -> list[Row[Any]]:
    """Return a row with the `id` and `search` of each key. Keys that are not stored yet are added."""
    identities = [(key.operation, key.problem, key.device, key.toolchain) for key in keys]

    def read() -> dict[tuple[str, ...], Row[Any]]:
        named = {name: list({getattr(key, name) for key in keys}) for name in KEY[:2]}
        is_few = len(named["operation"]) * len(named["problem"]) <= PART
        rows = connection.execute(_NAMED_PROBLEM_ROWS, named) if is_few else connection.execute(_PROBLEM_ROWS)
        return {row[: len(KEY)]: row for row in rows.all()}

    known = read()
    if missing := {
        identity: vars(key) for identity, key in zip(identities, keys, strict=True) if identity not in known
    }:
        _insert(connection, problems, missing.values())
        known = read()
    return [known[identity] for identity in identities]


def add_configs(connection: Connection, configs: Mapping[tuple[str, str], Values]) -> None:
    """Store the values of configs, given by operation and name, unless they are stored already."""
    names, missing = defaultdict(list), dict(configs)
    for operation, name in configs:
        names[operation].append(name)
    for operation, wanted in names.items():
        for part in in_parts(wanted):
            for row in connection.execute(_NAMED_CONFIGS, {"operation": operation, "names": part}):
                del missing[row.operation, row.instance]
    rows = ({"operation": key[0], "instance": key[1], "config": json.dumps(values)} for key, values in missing.items())
    _insert(connection, config_values, rows)


def add_lists(connection: Connection, lists: Sequence[tuple[Row[Any], SearchedList]]) -> None:
    """Store that problems were searched with these lists. One that was stored before becomes the newest."""
    rows = {
        (problem.id, searched.call_id, searched.fingerprint, searched.digest): {
            "problem_id": problem.id,
            "search": problem.search,
            **{name: getattr(searched, name) for name in ("call_id", "fingerprint", "digest", "size")},
        }
        for problem, searched in lists
    }
    stored = set(
        _of_problems(connection, select(searched_lists.c.problem_id), searched_lists, {key[0] for key in rows})
    )
    repeated = [row for key, row in rows.items() if key[:1] in stored]
    delete_rows(connection, searched_lists, repeated, ("problem_id", "call_id", "fingerprint", "digest"))
    _insert(connection, searched_lists, rows.values())


def stored_check(instance: str, fingerprint: str, outcome: str) -> Check:
    return Check(instance=instance, fingerprint=fingerprint, **json.loads(outcome))


def add_checks(connection: Connection, new: Iterable[tuple[Row[Any], Check]]) -> None:
    """Store checks of problems' winners, unless they are stored already."""
    columns = ("problem_id", "instance", "fingerprint", "outcome")
    rows = dict.fromkeys(
        (problem.id, check.instance, check.fingerprint, json.dumps(check_fields(check), sort_keys=True))
        for problem, check in new
    )
    stored = set(map(tuple, _of_problems(connection, select(*checks.c[*columns]), checks, {row[0] for row in rows})))
    _insert(connection, checks, (dict(zip(columns, row, strict=True)) for row in rows if row not in stored))


def delete_rows(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], by: Sequence[str] = ()
) -> None:
    """Delete the rows that agree with these in the columns `by`, or else in the primary key."""
    columns = by or table.primary_key.columns.keys()
    if rows:
        connection.execute(delete(table).where(*(table.c[name] == bindparam(name) for name in columns)), rows)


def _of_problems(connection: Connection, query: Query, table: Table, ids: Collection[int]) -> Iterator[Row[Any]]:
    query = query.where(table.c.problem_id.in_(bindparam("ids", expanding=True)))
    for part in in_parts(ids):
        yield from connection.execute(query, {"ids": part}).all()


def _store(connection: Connection, taken: Sequence[tuple[Row[Any], TableEntry]]) -> None:
    won = ({"problem_id": problem.id, "created": entry.created, **vars(entry.winner)} for problem, entry in taken)
    _insert(connection, winners, won)
    tried: dict[tuple[int, int], dict[tuple[str, ...], Trial]] = defaultdict(dict)
    # The entries of one problem repeat its faults, and those of one call repeat its finalists.
    for problem, entry in taken:
        tried[problem.id, problem.search] |= {
            (trial.instance, trial.fingerprint, trial.call_id if trial.time_us else ""): trial for trial in entry.trials
        }
    rows = ((*problem, *_TRIAL_VALUES(trial)) for problem, distinct in tried.items() for trial in distinct.values())
    _insert_trials(connection, rows)
    add_configs(
        connection,
        {(entry.key.operation, name): values for _, entry in taken for name, values in entry.configs.items()},
    )
    add_lists(connection, [(problem, searched) for problem, entry in taken for searched in entry.searched_lists])
    add_checks(connection, ((problem, check) for problem, entry in taken for check in entry.checks))
    calls = {
        (problem.id, entry.winner.call_id): {
            "problem_id": problem.id,
            "call_id": entry.winner.call_id,
            "call": entry.call,
        }
        for problem, entry in taken
        if entry.call
    }
    _replace(connection, saved_calls, list(calls.values()))
    newest = connection.scalar(select(func.max(evidence.c.revision))) or 0
    evidence_by_id = {
        problem.id: {"problem_id": problem.id, "revision": revision, **entry.evidence._asdict()}
        for revision, (problem, entry) in enumerate(taken, newest + 1)
        if entry.evidence
    }
    _replace(connection, evidence, list(evidence_by_id.values()))


def _replace(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    delete_rows(connection, table, rows)
    _insert(connection, table, rows)


def _insert(connection: Connection, table: Table, rows: Iterable[Mapping[str, Any]]) -> None:
    for part in in_parts(rows):
        connection.execute(insert(table), part)


def _insert_trials(connection: Connection, rows: Iterable[tuple[Any, ...]]) -> None:
    """Insert through the driver. Trials are most of a table's rows, and SQLAlchemy would double their time."""
    statement = insert(trials).inline().compile(connection, column_keys=_TRIAL_COLUMNS)
    for part in in_parts(rows):
        values = part if statement.positional else [dict(zip(_TRIAL_COLUMNS, row, strict=True)) for row in part]
        connection.exec_driver_sql(statement.string, values)
