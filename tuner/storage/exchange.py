"""From a database's rows to a table, and back. Each takes a few statements, however many entries there are."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select
from sqlalchemy import Table as SqlTable

from tuner.core.fingerprint import version_of
from tuner.storage.schema import (
    FAULTS,
    KEY,
    NEWEST_FIRST,
    CaseKey,
    Trial,
    Winner,
    evidence,
    problems,
    record,
    trials,
    winners,
)
from tuner.storage.table import StoredEvidence, TableEntry

# Whether a winner is of the code as it is now, or None if that code is not known here.
IsCurrent = Callable[[CaseKey, Winner], bool | None]


def unknown(key: CaseKey, winner: Winner) -> None:
    return None


def extract(connection: Connection) -> list[TableEntry]:
    """Every winner, the newest first, with the latest result of each finalist of its problem's current search."""
    is_current, is_fault = trials.c.search == problems.c.search, trials.c.status.in_(FAULTS)
    counts = (is_current & ((trials.c.stage == "final") | is_fault)) | (trials.c.status == "wrong")
    last: dict[int, dict[tuple[str, str], Trial]] = defaultdict(dict)
    for row in connection.execute(select(trials).join(problems).where(counts).order_by(trials.c.id)):
        last[row.problem_id][row.instance, row.fingerprint] = record(Trial, row)
    rows = connection.execute(select(evidence)) if connection.info["schema"] >= 2 else ()
    known = {row.problem_id: StoredEvidence(row.format, row.features, row.trials) for row in rows}
    entries = []
    for row in connection.execute(select(problems, winners).join(winners).order_by(*NEWEST_FIRST)):
        kept = [each for each in last[row.id].values() if each.time_us or each.status in FAULTS]
        entries.append(TableEntry(record(CaseKey, row), record(Winner, row), row.created, kept, known.get(row.id)))
    return entries


def merge(connection: Connection, entries: Sequence[TableEntry], is_current: IsCurrent = unknown) -> int:
    """Take each entry that is both faster and newer than the stored winners that it competes with."""
    ids = _problem_ids(connection, [entry.key for entry in entries])
    stored = defaultdict(list)
    for row in connection.execute(select(winners)):
        stored[row.problem_id].append(row)
    faults = select(trials.c.problem_id, trials.c.instance, trials.c.fingerprint).where(trials.c.status == "wrong")
    wrong = set(map(tuple, connection.execute(faults)))
    taken: list[tuple[Row[Any], TableEntry]] = []
    beaten = []
    for entry in sorted(entries, key=lambda entry: entry.created):
        problem, winner = ids[entry.identity[:-1]], entry.winner
        pairs = [(row, _compete(entry.key, winner, record(Winner, row), is_current)) for row in stored[problem.id]]
        competing = [row for row, competes in pairs if competes is not False]
        wins = all(winner.time_us < row.time_us and entry.created > row.created for row in competing)
        if wins and (problem.id, winner.instance, winner.fingerprint) not in wrong:
            taken.append((problem, entry))
            beaten += [row._asdict() for row, competes in pairs if competes]
    _delete(connection, winners, beaten)
    _store(connection, taken)
    return len(taken)


def _compete(key: CaseKey, one: Winner, other: Winner, is_current: IsCurrent) -> bool | None:
    """Whether dispatch has to choose between them. It never does between two versions of one family.

    None if it may have to: where the code is not known, either family's winner may be the only one that is current.
    """
    if one.fingerprint == other.fingerprint:
        return True
    if (current := is_current(key, one)) is not None:
        return current and bool(is_current(key, other))
    if version_of(one.fingerprint) == version_of(other.fingerprint):
        return True
    return None if one.instance.partition(":")[0] != other.instance.partition(":")[0] else False


def _problem_ids(connection: Connection, keys: Sequence[CaseKey]) -> dict[tuple[str, ...], Row[Any]]:
    """Each problem's id and search, by its key. Those that are missing are added."""
    query = select(*(problems.c[name] for name in KEY), problems.c.id, problems.c.search)
    known = {row[: len(KEY)] for row in connection.execute(query)}
    given = {tuple(getattr(each, name) for name in KEY): vars(each) for each in keys}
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


def _insert(connection: Connection, table: SqlTable, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(insert(table), rows)


def _delete(connection: Connection, table: SqlTable, rows: Sequence[Mapping[str, Any]]) -> None:
    """Those with the same primary keys."""
    if rows:
        connection.execute(delete(table).where(*(each == bindparam(each.name) for each in table.primary_key)), rows)
