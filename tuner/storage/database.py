"""The questions and updates that tuning and dispatch put to the database. Each is one transaction."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, func, insert, select, update

from tuner.storage import exchange
from tuner.storage.backends import FileOrMemory, connector_for
from tuner.storage.evidence import EvidenceStore
from tuner.storage.schema import (
    FAULTS,
    KEY,
    NEWEST_FIRST,
    VERSION,
    CaseKey,
    Trial,
    Winner,
    evidence,
    problems,
    record,
    schema_version,
    trials,
    winners,
)
from tuner.storage.table import TableEntry
from tuner.text import one_line

# A miss has a few milliseconds in all, so its queries are built once.
_SAME_PROBLEM = [problems.c[column] == bindparam(column) for column in KEY[:3]]
_IS_CURRENT = trials.c.search == problems.c.search
_STILL_COUNTS = _IS_CURRENT | (trials.c.status == "wrong")  # a forced search forgets all else
_TRIAL = [trials.c[each.name] for each in fields(Trial)]
_WINNERS = (
    select(problems, *(winners.c[each.name] for each in fields(Winner)))
    .join_from(problems, winners)
    .order_by(*NEWEST_FIRST)
)
_OWN_PROBLEMS = select(problems).where(*_SAME_PROBLEM).order_by(problems.c.id.desc())
_OWN_WINNERS = _WINNERS.where(*_SAME_PROBLEM)
_OWN_TRIALS = (
    select(trials.c.problem_id, _IS_CURRENT, *_TRIAL)
    .join_from(problems, trials)
    .where(*_SAME_PROBLEM, _STILL_COUNTS)
    .order_by(trials.c.id)
)
_IS_KNOWN = select(schema_version.c.version, select(problems.c.id).where(*_SAME_PROBLEM).exists().label("known"))
_REVISIONS = select(*(select(func.max(each)).scalar_subquery() for each in (evidence.c.revision, trials.c.id)))


@dataclass
class StoredCase:
    """All that is stored under one key, for any version of the code."""

    key: CaseKey
    settled: bool = False  # whether a final has been held since the last trial
    trials: list[Trial] = field(default_factory=list)  # of the current search, in order
    wrong_before: list[Trial] = field(default_factory=list)  # the wrong results of earlier searches
    winners: list[Winner] = field(default_factory=list)  # newest first


class Contents(NamedTuple):
    """What a report reads, each with its problem's id first."""

    problems: list[tuple[int, CaseKey]]
    winners: list[tuple[int, Winner]]  # newest first
    # In order, those of the current searches and the faults of earlier ones: whether it is current, then its fields.
    trials: Sequence[Sequence[Any]]


class Database:
    """`source` is a SQLite file, a URL, or an exported table, which alone is `read_only`."""

    def __init__(self, source: str, *, or_memory: bool = False) -> None:
        """With `or_memory`, a file that cannot be written gives way to a database in memory."""
        self._connector = FileOrMemory(source) if or_memory else connector_for(source)
        self.name, self.read_only = self._connector.name, self._connector.read_only
        self.evidence = EvidenceStore(self._connector)

    def winners(self, like: CaseKey | None = None, *, any_device: bool = False) -> list[tuple[CaseKey, Winner]]:
        """All winners, or those of one problem under any toolchain and code. Newest first."""
        query = _WINNERS if like is None else _WINNERS.where(*_matching(like, KEY[: 2 if any_device else 3]))
        with self._connector.reading() as connection:
            return _winners(connection.execute(query)) if connection else []

    def find(self, like: CaseKey) -> list[StoredCase]:
        """One problem on one device, under each toolchain. The one with the newest winner comes first."""
        key = {column: getattr(like, column) for column in KEY[:3]}
        row = self._connector.first_row(_IS_KNOWN, key)
        if row and row.version == VERSION and not row.known:
            return []
        with self._connector.reading() as connection:
            if connection is None:
                return []
            found = {
                row.id: StoredCase(record(CaseKey, row), row.settled) for row in connection.execute(_OWN_PROBLEMS, key)
            }
            for problem_id, is_current, *values in connection.execute(_OWN_TRIALS, key):
                trial = Trial(**{column.name: value for column, value in zip(_TRIAL, values, strict=True)})
                (found[problem_id].trials if is_current else found[problem_id].wrong_before).append(trial)
            won = connection.execute(_OWN_WINNERS, key).all()
        for row in won:
            found[row.id].winners.append(record(Winner, row))
        return [found[each] for each in dict.fromkeys([*(row.id for row in won), *found])]

    def faults(self, operation: str, device: str) -> list[tuple[str, str]]:
        """The instances that were wrong or broke their process on any problem, with their fingerprints."""
        query = select(trials.c.instance, trials.c.fingerprint).distinct().join_from(problems, trials)
        query = query.where(problems.c.operation == operation, problems.c.device == device)
        query = query.where(trials.c.status.in_(FAULTS), _STILL_COUNTS)
        with self._connector.reading() as connection:
            return sorted(map(tuple, connection.execute(query))) if connection else []

    def revisions(self) -> tuple[Hashable, Hashable]:
        """Values that change when the evidence does, and when the trials do."""
        row: Sequence[Any] = self._connector.first_row(_REVISIONS, {}) or (None, object())  # no evidence yet
        return (self._connector.loads, row[0]), (self._connector.loads, row[1])

    def begin(self, keys: Sequence[CaseKey], *, force: bool = False) -> None:
        """Make the database ready for these keys' trials.

        With `force` each gets a new search, unless this same forced run was interrupted: then it goes on.
        """
        self._connector.make_writable()
        with self._connector.writing() as connection:
            ids = [_problem_id(connection, key) for key in keys]
            run = hashlib.sha256(repr(sorted(ids)).encode()).hexdigest()[:16]
            if force and not connection.execute(select(problems.c.id).where(problems.c.forced_by == run)).first():
                restart = update(problems).values(search=problems.c.search + 1, settled=False, forced_by=run)
                for each in ids:
                    connection.execute(restart.where(problems.c.id == each))

    def add_trial(self, key: CaseKey, trial: Trial) -> None:
        with self._connector.writing() as connection:
            problem = connection.execute(select(problems.c.id, problems.c.search).where(*_matching(key))).one()
            values = asdict(trial) | {"reason": trial.reason and one_line(trial.reason)}
            connection.execute(insert(trials), {"problem_id": problem.id, "search": problem.search, **values})
            connection.execute(update(problems).where(problems.c.id == problem.id).values(settled=False))
            if trial.status == "wrong":  # at once: this run may never reach its final
                same = winners.c.instance == trial.instance, winners.c.fingerprint == trial.fingerprint
                connection.execute(delete(winners).where(winners.c.problem_id == problem.id, *same))

    def finish(self, keys: Sequence[CaseKey]) -> None:
        """A run has come to its end, so the next forced one starts again, also where this one found no winner."""
        with self._connector.writing() as connection:
            for key in keys:
                connection.execute(update(problems).where(*_matching(key)).values(forced_by=None))

    def store_winner(
        self, key: CaseKey, winner: Winner | None, *, seen: Collection[str] = (), beaten: Collection[str] = ()
    ) -> bool:
        """End a final. `seen` are the fingerprints of the winners that it knew of, and those in `beaten` are removed.

        Returns False, and changes nothing, if another run has stored a winner in the meantime.
        """
        with self._connector.writing() as connection:
            problem_id = _problem_id(connection, key)
            own = winners.c.problem_id == problem_id
            if not set(connection.scalars(select(winners.c.fingerprint).where(own))) <= set(seen):
                return False
            replaced = [*beaten, *([winner.fingerprint] if winner else [])]
            connection.execute(delete(winners).where(own, winners.c.fingerprint.in_(replaced)))
            if winner is not None:
                connection.execute(insert(winners), {"problem_id": problem_id, **asdict(winner)})
            connection.execute(update(problems).where(problems.c.id == problem_id).values(settled=True, forced_by=None))
            return True

    def contents(self) -> Contents:
        tried = select(trials.c.problem_id, _IS_CURRENT, *_TRIAL)
        tried = tried.join(problems).where(_IS_CURRENT | trials.c.status.in_(FAULTS))
        with self._connector.reading() as connection:
            if connection is None:
                return Contents([], [], [])
            return Contents(
                [(row.id, record(CaseKey, row)) for row in connection.execute(select(problems))],
                [(row.id, record(Winner, row)) for row in connection.execute(_WINNERS)],
                connection.execute(tried.order_by(trials.c.id)).all(),
            )

    def entries(self) -> list[TableEntry]:
        with self._connector.reading() as connection:
            return exchange.extract(connection) if connection else []

    def merge(self, entries: Sequence[TableEntry], is_current: exchange.IsCurrent = exchange.unknown) -> int:
        """All or nothing, and how many entries were taken."""
        self._connector.make_writable()
        with self._connector.writing() as connection:
            return exchange.merge(connection, entries, is_current)


def _matching(key: CaseKey, columns: Sequence[str] = KEY) -> list[ColumnElement[bool]]:
    return [problems.c[column] == getattr(key, column) for column in columns]


def _problem_id(connection: Connection, key: CaseKey) -> int:
    query = select(problems.c.id).where(*_matching(key))
    if connection.scalar(query) is None:
        connection.execute(insert(problems), asdict(key))
    return connection.execute(query).scalar_one()


def _winners(rows: Iterable[Row[Any]]) -> list[tuple[CaseKey, Winner]]:
    return [(record(CaseKey, row), record(Winner, row)) for row in rows]
