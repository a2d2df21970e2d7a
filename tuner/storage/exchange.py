"""From a database's rows to a table, and back. Each takes a few statements, however many entries there are."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select
from sqlalchemy import Table as SqlTable

from tuner.storage.schema import (
    FAULTS,
    KEY,
    NEWEST_FIRST,
    CaseKey,
    StoredPredictor,
    Trial,
    Winner,
    evidence,
    predictors,
    problems,
    record,
    trials,
    winners,
)
from tuner.storage.table import StoredEvidence, Table, TableEntry


def extract(connection: Connection) -> Table:
    """Every winner, the newest first, with the last word on each finalist of its problem's current search."""
    final = (trials.c.stage == "final") & (trials.c.search == problems.c.search)
    query = select(trials).join(problems).where(final | trials.c.status.in_(FAULTS)).order_by(trials.c.id)
    last: dict[int, dict[tuple[str, str], Trial]] = defaultdict(dict)
    for row in connection.execute(query):
        last[row.problem_id][row.instance, row.fingerprint] = record(Trial, row)
    evidence_by_id, fitted = {}, {}
    if connection.info["schema"] >= 2:
        for row in connection.execute(select(evidence)):
            evidence_by_id[row.problem_id] = StoredEvidence(row.format, row.features, row.trials)
        for row in connection.execute(select(predictors)):
            fitted[row.operation, row.device] = StoredPredictor(row.format, row.revision, row.digest, row.arrays)
    entries = []
    for row in connection.execute(select(problems, winners).join(winners).order_by(*NEWEST_FIRST)):
        kept = [each for each in last[row.id].values() if each.time_us or each.status in FAULTS]
        entries.append(
            TableEntry(record(CaseKey, row), record(Winner, row), row.created, kept, evidence_by_id.get(row.id))
        )
    return Table(entries, fitted)


def merge(connection: Connection, table: Table, current: Mapping[str, Collection[str]]) -> int:
    """Take each entry that is both faster and newer than the stored winners that it competes with."""
    ids = _problem_ids(connection, [entry.subject for entry in table.entries])
    stored = defaultdict(list)
    for row in connection.execute(select(winners)):
        stored[row.problem_id].append(row)
    faults = select(trials.c.problem_id, trials.c.instance, trials.c.fingerprint).where(trials.c.status == "wrong")
    wrong = set(map(tuple, connection.execute(faults)))
    taken: list[tuple[Row[Any], TableEntry]] = []
    beaten = []
    for entry in sorted(table.entries, key=lambda entry: entry.created):
        problem, winner, known = ids[entry.key[:-1]], entry.winner, current.get(entry.subject.operation)
        rivals = [row for row in stored[problem.id] if _compete(winner, record(Winner, row), known)]
        wins = all(winner.time_us < row.time_us and entry.created > row.created for row in rivals)
        if wins and (problem.id, winner.instance, winner.fingerprint) not in wrong:
            taken.append((problem, entry))
            # Where the code is not known, another family's winner may be the only one that is still current.
            beaten += [row._asdict() for row in rivals if known or row.fingerprint == winner.fingerprint]
    _delete(connection, winners, beaten)
    _store(connection, taken)
    _store_predictors(connection, table, {(each.subject.operation, each.subject.device) for _, each in taken})
    return len(taken)


def _compete(one: Winner, other: Winner, current: Collection[str] | None) -> bool:
    """Whether dispatch may have to choose between them. It never does between two versions of one family."""
    if one.fingerprint == other.fingerprint:
        return True
    if current is None:
        return one.instance.partition(":")[0] != other.instance.partition(":")[0]
    return one.fingerprint in current and other.fingerprint in current


def _problem_ids(connection: Connection, subjects: Sequence[CaseKey]) -> dict[tuple[str, ...], Row[Any]]:
    """Each problem's id and search, by its key. Those that are missing are added."""
    query = select(*(problems.c[name] for name in KEY), problems.c.id, problems.c.search)
    known = {row[: len(KEY)] for row in connection.execute(query)}
    given = {tuple(getattr(each, name) for name in KEY): vars(each) for each in subjects}
    _insert(connection, problems, [values for key, values in given.items() if key not in known])
    return {tuple(row[: len(KEY)]): row for row in connection.execute(query)}


def _store(connection: Connection, taken: Sequence[tuple[Row[Any], TableEntry]]) -> None:
    won = [{"problem_id": problem.id, "created": each.created, **vars(each.winner)} for problem, each in taken]
    _insert(connection, winners, won)
    tried = dict.fromkeys((problem.id, problem.search, trial) for problem, each in taken for trial in each.trials)
    _insert(connection, trials, [{"problem_id": id, "search": search, **vars(trial)} for id, search, trial in tried])
    newest = connection.scalar(select(func.max(evidence.c.revision))) or 0
    evidence_by_id = {
        problem.id: {"problem_id": problem.id, "revision": revision, **each.evidence._asdict()}
        for revision, (problem, each) in enumerate(taken, newest + 1)
        if each.evidence
    }
    _delete(connection, evidence, list(evidence_by_id.values()))
    _insert(connection, evidence, list(evidence_by_id.values()))


def _store_predictors(connection: Connection, table: Table, changed: Collection[tuple[str, str]]) -> None:
    """One that was fitted here stays until the next fit. One from an earlier table gives way, if entries did."""
    rows = connection.execute(select(predictors.c.operation, predictors.c.device, predictors.c.revision))
    kept = {
        (operation, device) for operation, device, revision in rows if revision or (operation, device) not in changed
    }
    taken = [
        {"operation": operation, "device": device, **vars(each)}
        for (operation, device), each in table.predictors.items()
        if (operation, device) not in kept
    ]
    _delete(connection, predictors, taken)
    _insert(connection, predictors, taken)


def _insert(connection: Connection, table: SqlTable, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(insert(table), rows)


def _delete(connection: Connection, table: SqlTable, rows: Sequence[Mapping[str, Any]]) -> None:
    """Those with the same primary keys."""
    if rows:
        connection.execute(delete(table).where(*(each == bindparam(each.name) for each in table.primary_key)), rows)
