"""The questions and updates that tuning and dispatch put to the database. Each is one transaction."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, insert, select, update

from tuner.storage import exchange
from tuner.storage.backends import connector_for
from tuner.storage.evidence import EvidenceStore
from tuner.storage.schema import (
    FAULTS,
    KEY,
    NEWEST_FIRST,
    VERSION,
    CaseKey,
    Trial,
    Winner,
    predictors,
    problems,
    record,
    schema_version,
    trials,
    winners,
)
from tuner.storage.table import Table

# A miss has a few milliseconds in all, so its queries are built once.
_SAME_PROBLEM = [problems.c[column] == bindparam(column) for column in KEY[:3]]
_WINNERS = (
    select(problems, *(winners.c[field.name] for field in fields(Winner)))
    .join_from(problems, winners)
    .order_by(*NEWEST_FIRST)
)
_OWN_WINNERS = _WINNERS.where(*_SAME_PROBLEM)
_FAILED = (
    select(trials.c.instance, trials.c.fingerprint, problems.c.toolchain)
    .join_from(problems, trials)
    .where(*_SAME_PROBLEM, trials.c.reason.is_not(None))
)
_DIGEST = select(predictors.c.digest).where(
    *(predictors.c[name] == bindparam(name) for name in ("operation", "device"))
)
_IS_KNOWN = select(
    schema_version.c.version,
    _DIGEST.label("digest"),
    select(problems.c.id).where(*_SAME_PROBLEM).exists().label("known"),
)


@dataclass(frozen=True)
class History:
    """What is stored of a subject for the code as it is now."""

    trials: list[Trial]  # of the current search
    wrong: set[str]  # the instances that gave a wrong result in any search
    settled: bool


@dataclass(frozen=True)
class Found:
    """What dispatch needs of one problem and device, under any toolchain and code."""

    winners: list[tuple[CaseKey, Winner]]  # newest first, without other toolchains' that have failed under this one
    failed: set[str]  # the instances that have failed on it
    predictor: str | None  # the digest of the operation's predictor for the device


class Contents(NamedTuple):
    """What a report reads, each with its problem's id first."""

    problems: list[tuple[int, CaseKey]]
    winners: list[tuple[int, Winner]]  # newest first
    # In order, those of the current searches and the faults of earlier ones: whether it is current, then its fields.
    trials: Sequence[Sequence[Any]]


class Database:
    """`target` is a SQLite file, a URL, or an exported table, which alone is `read_only`."""

    def __init__(self, target: str) -> None:
        self._connector = connector_for(target)
        self.name, self.read_only = self._connector.name, self._connector.read_only
        self.evidence = EvidenceStore(self._connector)

    def winners(self, like: CaseKey | None = None, *, any_device: bool = False) -> list[tuple[CaseKey, Winner]]:
        """All winners, or those of one problem under any toolchain and code. Newest first."""
        query = _WINNERS if like is None else _WINNERS.where(*_matching(like, KEY[: 2 if any_device else 3]))
        with self._connector.reading() as connection:
            return _winners(connection.execute(query)) if connection else []

    def find(self, subject: CaseKey) -> Found:
        key = {column: getattr(subject, column) for column in KEY[:3]}
        row = self._connector.first_row(_IS_KNOWN, key)
        if row and row.version == VERSION and not row.known:
            return Found([], set(), row.digest)
        with self._connector.reading() as connection:
            if connection is None:
                return Found([], set(), None)
            digest = connection.scalar(_DIGEST, key) if connection.info["schema"] >= 2 else None
            failed = connection.execute(_FAILED, key).all()
            won = _winners(connection.execute(_OWN_WINNERS, key))
        refuted = {(row.instance, row.fingerprint) for row in failed if row.toolchain == subject.toolchain}
        standing = [
            (stored, winner)
            for stored, winner in won
            if stored.toolchain == subject.toolchain or (winner.instance, winner.fingerprint) not in refuted
        ]
        return Found(standing, {row.instance for row in failed}, digest)

    def faulty_instances(self, operation: str, device: str, fingerprints: Collection[str]) -> list[str]:
        """Those that have given a wrong result or broken their process, on any problem."""
        query = select(trials.c.instance).distinct().join_from(problems, trials)
        query = query.where(problems.c.operation == operation, problems.c.device == device)
        query = query.where(trials.c.status.in_(FAULTS))
        with self._connector.reading() as connection:
            return sorted(connection.scalars(query.where(trials.c.fingerprint.in_(fingerprints)))) if connection else []

    def history(self, subject: CaseKey, fingerprints: Collection[str]) -> History:
        with self._connector.reading() as connection:
            problem = connection and connection.execute(select(problems).where(*_matching(subject))).first()
            if not connection or not problem:
                return History([], set(), False)
            query = select(trials).where(trials.c.problem_id == problem.id, trials.c.fingerprint.in_(fingerprints))
            rows = connection.execute(query.order_by(trials.c.id)).all()
        current = [record(Trial, row) for row in rows if row.search == problem.search]
        return History(current, {row.instance for row in rows if row.status == "wrong"}, problem.settled)

    def begin(self, subjects: Sequence[CaseKey], *, force: bool = False) -> None:
        """Make the database ready for these subjects' trials.

        With `force` each gets a new search, unless this same forced run was interrupted: then it goes on.
        """
        self._connector.make_writable()
        with self._connector.writing() as connection:
            ids = [_problem_id(connection, subject) for subject in subjects]
            run = hashlib.sha256(repr(sorted(ids)).encode()).hexdigest()[:16]
            if force and not connection.execute(select(problems.c.id).where(problems.c.forced_by == run)).first():
                restart = update(problems).values(search=problems.c.search + 1, settled=False, forced_by=run)
                for each in ids:
                    connection.execute(restart.where(problems.c.id == each))

    def add_trial(self, subject: CaseKey, trial: Trial) -> None:
        with self._connector.writing() as connection:
            problem = connection.execute(select(problems.c.id, problems.c.search).where(*_matching(subject))).one()
            # A crashed worker's last words can be any bytes, and PostgreSQL's text holds no NUL.
            values = asdict(trial) | {"reason": trial.reason and trial.reason.replace("\0", " ")}
            connection.execute(insert(trials), {"problem_id": problem.id, "search": problem.search, **values})
            connection.execute(update(problems).where(problems.c.id == problem.id).values(settled=False))
            if trial.status == "wrong":  # at once: this run may never reach its final
                same = winners.c.instance == trial.instance, winners.c.fingerprint == trial.fingerprint
                connection.execute(delete(winners).where(winners.c.problem_id == problem.id, *same))

    def settle(
        self, subject: CaseKey, winner: Winner | None, fingerprints: Collection[str], *, replacing: str | None
    ) -> bool:
        """Make `winner` the only winner among these fingerprints, provided that `replacing` still is.

        Returns False, and changes nothing, if another run has stored a winner in the meantime.
        """
        with self._connector.writing() as connection:
            problem_id = _problem_id(connection, subject)
            current = (winners.c.problem_id == problem_id, winners.c.fingerprint.in_(fingerprints))
            # An import can leave several, and the newest is the one that counts.
            newest = connection.scalar(select(winners.c.instance).where(*current).order_by(*NEWEST_FIRST))
            if newest not in (None, replacing):
                return False
            connection.execute(delete(winners).where(*current))
            if winner is not None:
                connection.execute(insert(winners), {"problem_id": problem_id, **asdict(winner)})
            connection.execute(update(problems).where(problems.c.id == problem_id).values(settled=True, forced_by=None))
            return True

    def contents(self) -> Contents:
        is_current = trials.c.search == problems.c.search
        tried = select(trials.c.problem_id, is_current, *(trials.c[field.name] for field in fields(Trial)))
        tried = tried.join(problems).where(is_current | trials.c.status.in_(FAULTS))
        with self._connector.reading() as connection:
            if connection is None:
                return Contents([], [], [])
            return Contents(
                [(row.id, record(CaseKey, row)) for row in connection.execute(select(problems))],
                [(row.id, record(Winner, row)) for row in connection.execute(_WINNERS)],
                connection.execute(tried.order_by(trials.c.id)).all(),
            )

    def as_table(self) -> Table:
        with self._connector.reading() as connection:
            return exchange.extract(connection) if connection else Table([], {})

    def merge(self, table: Table, current: Mapping[str, Collection[str]]) -> int:
        """All or nothing, and how many entries were taken. `current` has the fingerprints of the known operations."""
        self._connector.make_writable()
        with self._connector.writing() as connection:
            return exchange.merge(connection, table, current)


def _matching(subject: CaseKey, columns: Sequence[str] = KEY) -> list[ColumnElement[bool]]:
    return [problems.c[column] == getattr(subject, column) for column in columns]


def _problem_id(connection: Connection, subject: CaseKey) -> int:
    query = select(problems.c.id).where(*_matching(subject))
    if connection.scalar(query) is None:
        connection.execute(insert(problems), asdict(subject))
    return connection.execute(query).scalar_one()


def _winners(rows: Iterable[Row[Any]]) -> list[tuple[CaseKey, Winner]]:
    return [(record(CaseKey, row), record(Winner, row)) for row in rows]
