"""The queries and updates that tuning, dispatch and the commands make. Each is one transaction."""

import hashlib
import json
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, func, insert, select, update

from tuner.errors import CannotWrite
from tuner.forks import ProcessLock
from tuner.storage import exchange
from tuner.storage.backends import DefaultFile, InMemory, connector_for
from tuner.storage.connection import Connector
from tuner.storage.evidence import EvidenceStore
from tuner.storage.overview import Overview
from tuner.storage.reading import in_parts, read_problems, still_counts, tables_of
from tuner.storage.records import (
    FAULTS,
    KEY,
    Check,
    ProblemKey,
    SearchedList,
    StoredProblem,
    Trial,
    Values,
    Winner,
)
from tuner.storage.schema import (
    VERSION,
    checks,
    config_lists,
    config_values,
    evidence,
    problems,
    record,
    saved_calls,
    schema_version,
    searched_lists,
    trials,
    winners,
)
from tuner.storage.table_entry import TableEntry
from tuner.text import one_line

Result = TypeVar("Result")

# A miss has a few milliseconds in all, so its queries are built once.
_SAME_PROBLEM = [problems.c[column] == bindparam(column) for column in KEY[:3]]
_IS_KNOWN = select(schema_version.c.version, select(problems.c.id).where(*_SAME_PROBLEM).exists().label("known"))
_CHECKS = select(problems.c.toolchain, checks).join_from(problems, checks).where(*_SAME_PROBLEM).order_by(checks.c.id)
_OF_TARGET = winners.c.problem_id.in_(select(problems.c.id).where(problems.c.operation == bindparam("operation")))
_OF_CODE = winners.c.fingerprint.startswith(bindparam("prefix"))
_IS_CURRENT = select(schema_version.c.version).scalar_subquery() == VERSION
_NEWEST_IS_OF_CODE = select(_OF_CODE).where(_OF_TARGET, _IS_CURRENT).order_by(winners.c.created.desc()).limit(1)
_REVISIONS = select(*(select(func.max(column)).scalar_subquery() for column in (evidence.c.revision, trials.c.id)))


class Database:
    """The stored trials and winners. `source` is a SQLite file, a URL, or an exported table, which is `read_only`."""

    def __init__(self, source: str, *, is_default: bool = False) -> None:
        """Open a database. `is_default` says that the user has named none."""
        self.is_default, self._moving = is_default, ProcessLock()
        self._use(DefaultFile(source) if is_default else connector_for(source))

    def _use(self, connector: Connector) -> None:
        self._connector, self.name, self.read_only = connector, connector.name, connector.read_only
        self.evidence, self.overview = EvidenceStore(connector), Overview(connector)

    def or_in_memory(self, work: Callable[[], Result]) -> Result:
        """Do work that stores something. If that cannot be written, do it again with a copy in memory, which stays."""
        try:
            return work()
        except CannotWrite as error:
            cause = str(error).rpartition("cannot be used: ")[2]
        with self._moving:
            if not isinstance(self._connector, InMemory):
                (memory := InMemory(self._connector)).make_writable()
                if not memory.is_whole:
                    with memory.writing() as connection:
                        exchange.merge(connection, self.entries())
                self._use(memory)
                text = "cannot be written, so new winners are kept in memory until this process ends"
                warnings.warn(f"{self.name} {text}: {cause}", stacklevel=1)
        return work()

    # Reading

    def winners(self, like: ProblemKey | None = None, *, any_device: bool = False) -> list[tuple[ProblemKey, Winner]]:
        """Return all stored winners, or those of one problem under any toolchain and code. The newest comes first."""
        self._load(like)
        return self._winners(_matching(like, KEY[: 2 if any_device else 3]) if like else [])

    def winners_of(self, operation: str) -> list[tuple[ProblemKey, Winner]]:
        """Return the stored winners of one target. The newest comes first."""
        self._connector.load(operation)
        return self._winners([problems.c.operation == operation])

    def _winners(self, conditions: Sequence[ColumnElement[bool]]) -> list[tuple[ProblemKey, Winner]]:
        with self._connector.reading() as connection:
            if connection is None:
                return []
            source = tables_of(connection)
            query = select(problems, source.winners).where(source.winners.c.problem_id == problems.c.id, *conditions)
            rows = connection.execute(query.order_by(*source.newest_winner_first))
            return [(record(ProblemKey, row), record(Winner, row)) for row in rows]

    def operations(self) -> list[str]:
        """Return the names under which anything is stored."""
        self._connector.load()
        with self._connector.reading() as connection:
            return sorted(connection.scalars(select(problems.c.operation).distinct())) if connection else []

    def keys_of(self, operation: str) -> list[ProblemKey]:
        """Return a target's keys, with or without a winner. The oldest comes first."""
        query = select(problems).where(problems.c.operation == operation).order_by(problems.c.id)
        self._connector.load(operation)
        with self._connector.reading() as connection:
            return [record(ProblemKey, row) for row in connection.execute(query)] if connection else []

    def find(self, like: ProblemKey) -> list[StoredProblem]:
        """Return one problem on one device under each toolchain. The one with the newest winner comes first."""
        chosen = {column: getattr(like, column) for column in KEY[:3]}
        self._load(like)
        row = self._connector.first_row(_IS_KNOWN, chosen)
        if row and row.version in range(1, VERSION + 1) and not row.known:
            return []
        with self._connector.reading() as connection:
            return read_problems(connection, chosen, "all") if connection else []

    def config_list(self, digest: str) -> dict[str, Values] | None:
        """Return the configs of a searched list by name, or None if only its digest is known, as after an import."""
        with self._connector.reading(since=4) as connection:
            text = connection and connection.scalar(select(config_lists.c.configs).filter_by(digest=digest))
        return json.loads(text) if text else None

    def saved_call(self, key: ProblemKey, call_id: str) -> str | None:
        """Return the call that a key was tuned on, as JSON."""
        self._load(key)
        with self._connector.reading() as connection:
            if connection is None:
                return None
            calls = tables_of(connection).saved_calls.c
            same = calls.problem_id == problems.c.id, calls.call_id == call_id
            return connection.scalar(select(calls.call).where(*same, *_matching(key)))

    def checks(self, like: ProblemKey) -> list[tuple[str, Check]]:
        """Return the checks of one problem's winners on one device, each with its toolchain."""
        self._load(like)
        with self._connector.reading(since=4) as connection:
            rows = connection.execute(_CHECKS, vars(like)).all() if connection else ()
        return [(row.toolchain, exchange.stored_check(row.instance, row.fingerprint, row.outcome)) for row in rows]

    def faults(self, operation: str, device: str) -> list[tuple[str, str]]:
        """Return the candidates that were wrong or broke their process on any problem, with their fingerprints."""
        query = select(trials.c.instance, trials.c.fingerprint).distinct().join_from(problems, trials)
        query = query.where(problems.c.operation == operation, problems.c.device == device)
        query = query.where(trials.c.status.in_(FAULTS), still_counts(trials))
        self._connector.load(operation)
        with self._connector.reading() as connection:
            return sorted(map(tuple, connection.execute(query))) if connection else []

    def revisions(self) -> tuple[Hashable, Hashable]:
        """Return a value that changes when the evidence does, and one that changes when the trials do."""
        row: Sequence[Any] = self._connector.first_row(_REVISIONS, {}) or (None, object())  # no evidence yet
        return (self._connector.loads, row[0]), (self._connector.loads, row[1])

    def entries(self, like: ProblemKey | None = None) -> list[TableEntry]:
        """Return all winners, or those of one key, as the entries of a table. They have no evidence."""
        self._load(like)
        with self._connector.reading() as connection:
            return exchange.extract(connection, _matching(like) if like else []) if connection else []

    def _load(self, like: ProblemKey | None) -> None:
        self._connector.load(*((like.operation, like.problem) if like else ()))

    # Writing

    def begin(self, keys: Sequence[ProblemKey], *, force: bool = False) -> None:
        """Make the database ready for these keys' trials.

        With `force` each key gets a new search, unless this same forced run was interrupted, in which case it goes on.
        """
        self._connector.make_writable()
        if not keys:
            return
        with self._connector.writing() as connection:
            ids = [row.id for row in exchange.problem_rows(connection, keys)]
            run = hashlib.sha256(repr(sorted(ids)).encode()).hexdigest()[:16]
            if force and not connection.execute(select(problems.c.id).where(problems.c.forced_by == run)).first():
                restart = update(problems).values(search=problems.c.search + 1, settled=False, forced_by=run)
                for part in in_parts(set(ids)):
                    connection.execute(restart.where(problems.c.id.in_(part)))

    def add_trial(self, key: ProblemKey, trial: Trial, config: Values) -> None:
        """Store a trial, and the values of its config."""
        with self._connector.writing() as connection:
            problem = _problem(connection, key)
            _insert_trials(connection, problem, [trial])
            exchange.add_configs(connection, {(key.operation, trial.instance): config})
            connection.execute(update(problems).where(problems.c.id == problem.id).values(settled=False))
            if trial.status == "wrong":  # at once, since this run may never reach its final
                same = winners.c.instance == trial.instance, winners.c.fingerprint == trial.fingerprint
                connection.execute(delete(winners).where(winners.c.problem_id == problem.id, *same))

    def add_search(
        self, key: ProblemKey, searched: SearchedList, configs: Mapping[str, Values], saved_call: str | None
    ) -> None:
        """Store the configs that a search could choose from, and the call that it ran on if that is given."""
        with self._connector.writing() as connection:
            problem = _problem(connection, key)
            if not connection.scalar(select(config_lists.c.digest).filter_by(digest=searched.digest)):
                connection.execute(insert(config_lists), {"digest": searched.digest, "configs": json.dumps(configs)})
            exchange.add_lists(connection, [(problem, searched)])
            if saved_call:
                call = {"problem_id": problem.id, "call_id": searched.call_id}
                connection.execute(delete(saved_calls).filter_by(**call))
                connection.execute(insert(saved_calls), {**call, "call": saved_call})

    def add_check(self, key: ProblemKey, check: Check) -> None:
        self._connector.make_writable()
        with self._connector.writing() as connection:
            exchange.add_checks(connection, [(_problem(connection, key), check)])

    def store_winner(
        self,
        key: ProblemKey,
        winner: Winner | None,
        *,
        finals: Mapping[Trial, Values] | None = None,
        seen: Collection[Winner] = (),
        beaten: Collection[Winner] = (),
    ) -> bool:
        """End a final: store its trials with their configs' values, and its winner in the place of the `beaten` ones.

        `seen` are the winners that the final knew of. If another run has stored one since, this changes nothing and
        returns False.
        """
        with self._connector.writing() as connection:
            problem = _problem(connection, key)
            stored = connection.execute(select(*winners.c["fingerprint", "call_id"]).filter_by(problem_id=problem.id))
            if not set(map(tuple, stored)) <= {(known.fingerprint, known.call_id) for known in seen}:
                return False
            if finals:
                _insert_trials(connection, problem, finals)
                configs = {(key.operation, trial.instance): values for trial, values in finals.items()}
                exchange.add_configs(connection, configs)
            replaced = [{"problem_id": problem.id, **vars(row)} for row in (*beaten, winner) if row]
            exchange.delete_rows(connection, winners, replaced)
            if winner is not None:
                connection.execute(insert(winners).values(created=_now(connection)), replaced[-1])
            # Calls of other sizes may share the key, and its rates are those of the last winner's call.
            ended = {"settled": True, "forced_by": None, "flops": key.flops, "min_bytes": key.min_bytes}
            connection.execute(update(problems).where(problems.c.id == problem.id).values(ended))
            return True

    def note_current_code(self, operation: str, code: str) -> None:
        """Date a target's winners of this code digest anew if those of another are newer, as after an edit is undone.

        Commands that cannot import the code take the newest winner's for the current one.
        """
        chosen = {"operation": operation, "prefix": f"{code}:"}
        if (newest := self._connector.first_row(_NEWEST_IS_OF_CODE, chosen)) and not newest[0]:
            with self._connector.writing() as connection:
                connection.execute(update(winners).where(_OF_TARGET, _OF_CODE).values(created=_now(connection)), chosen)

    def withdraw(self, keys: Sequence[ProblemKey]) -> None:
        """Delete the winners and the finalists of these keys. The trials of their searches, and their faults, stay."""
        with self._connector.writing() as connection:
            for part in in_parts([row.id for row in exchange.problem_rows(connection, keys)]):
                is_finalist = (trials.c.stage == "final") & trials.c.reason.is_(None)
                connection.execute(delete(trials).where(trials.c.problem_id.in_(part), is_finalist))
                connection.execute(delete(winners).where(winners.c.problem_id.in_(part)))

    def finish(self, keys: Sequence[ProblemKey]) -> None:
        """Note that a forced run has ended, so that the next one starts again even where this one found no winner."""
        ended = {tuple(getattr(key, name) for name in KEY) for key in keys}
        with self._connector.writing() as connection:
            forced = connection.execute(select(*problems.c[*KEY, "id"]).where(problems.c.forced_by.is_not(None)))
            for part in in_parts([row.id for row in forced if row[:-1] in ended]):
                connection.execute(update(problems).where(problems.c.id.in_(part)).values(forced_by=None))

    def forget(self, keys: Sequence[ProblemKey]) -> None:
        """Delete all that is stored under these keys."""
        self._connector.make_writable()
        with self._connector.writing() as connection:
            for part in in_parts([row.id for row in exchange.problem_rows(connection, keys)]):
                for table in (trials, winners, evidence, saved_calls, searched_lists, checks):
                    connection.execute(delete(table).where(table.c.problem_id.in_(part)))
                connection.execute(delete(problems).where(problems.c.id.in_(part)))
            connection.execute(
                delete(config_lists).where(config_lists.c.digest.not_in(select(searched_lists.c.digest)))
            )
            connection.execute(
                delete(config_values).where(config_values.c.operation.not_in(select(problems.c.operation)))
            )

    def merge(self, entries: Sequence[TableEntry], is_current: exchange.IsCurrent = exchange.unknown) -> int:
        """Merge a table's entries in one transaction, and return how many were taken."""
        self._connector.make_writable()
        with self._connector.writing() as connection:
            return exchange.merge(connection, entries, is_current)


def _matching(key: ProblemKey, columns: Sequence[str] = KEY) -> list[ColumnElement[bool]]:
    return [problems.c[column] == getattr(key, column) for column in columns]


def _now(connection: Connection) -> Any:
    """Return the database's time. SQLite's own has only whole seconds, too few to order its winners."""
    return datetime.now(UTC).replace(tzinfo=None) if connection.dialect.name == "sqlite" else func.now()


def _problem(connection: Connection, key: ProblemKey) -> Row[Any]:
    return exchange.problem_rows(connection, [key])[0]


def _insert_trials(connection: Connection, problem: Row[Any], new: Collection[Trial]) -> None:
    rows = [asdict(trial) | {"reason": trial.reason and one_line(trial.reason)} for trial in new]
    connection.execute(insert(trials), [{"problem_id": problem.id, "search": problem.search, **row} for row in rows])
