"""Reads a whole database, or all of one target, for the commands that list or export its results."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import func, select

from tuner.storage.connection import Connector
from tuner.storage.reading import TRIAL_FIELDS, ConfigValues, read_configs, read_problems, read_trials, tables_of
from tuner.storage.records import FAULTS, StoredProblem
from tuner.storage.schema import problems


class Overview:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    def problems(self, operation: str | None = None) -> list[StoredProblem]:
        """Return the problems with their winners and lists. Of their trials, only the faults are read."""
        self._connector.load(operation)
        with self._connector.reading() as connection:
            chosen = {} if operation is None else {"operation": operation}
            return read_problems(connection, chosen, "faults") if connection else []

    def add_trials(self, stored: Sequence[StoredProblem], which: str) -> None:
        """Read more trials into the results of `problems`. `which` is "all", or "finals" for finals and faults."""
        if stored:
            with self._connector.reading() as connection:
                assert connection is not None
                read_trials(connection, stored, which)

    def configs(self, operation: str | None = None) -> ConfigValues:
        """Return the values of the configs that are stored for one target, or for all."""
        self._connector.load(operation)
        with self._connector.reading() as connection:
            chosen = [] if operation is None else [problems.c.operation == operation]
            return read_configs(connection, *chosen) if connection else ConfigValues()

    def dates(self, operation: str | None = None) -> dict[tuple[int, str], datetime]:
        """Return when each winner was tuned or last found current, by problem id and fingerprint, the newest first."""
        self._connector.load(operation)
        with self._connector.reading() as connection:
            if connection is None:
                return {}
            source = tables_of(connection)
            query = select(*source.winners.c["problem_id", "fingerprint", "created"]).order_by(
                *source.newest_winner_first
            )
            chosen = select(problems.c.id).where(problems.c.operation == operation)
            rows = connection.execute(
                query if operation is None else query.where(source.winners.c.problem_id.in_(chosen))
            )
            return {(row.problem_id, row.fingerprint): row.created for row in rows}

    def trial_rows(self, ids: Collection[int] | None) -> Sequence[Any]:
        """Return a row for each trial of these problems, or of all, in order.

        A row has the problem's id, whether the trial is of its current search, and the fields of `Trial`.
        """
        self._connector.load()
        with self._connector.reading() as connection:
            if connection is None:
                return []
            trials = tables_of(connection).trials.c
            query = select(trials.problem_id, trials.search == problems.c.search, *trials[*TRIAL_FIELDS])
            query = query.where(_is_reported(trials)).order_by(trials.id)
            return connection.execute(query if ids is None else query.where(problems.c.id.in_(ids))).all()

    def failures(self) -> Sequence[Any]:
        """Return rows of a problem's id, a call's id, a status, and how many trials have failed with it."""
        self._connector.load()
        with self._connector.reading() as connection:
            if connection is None:
                return []
            trials = tables_of(connection).trials.c
            groups = trials["problem_id", "call_id", "status"]
            query = select(*groups, func.count()).where(trials.reason.is_not(None), _is_reported(trials))
            return connection.execute(query.group_by(*groups)).all()


def _is_reported(trials: Any) -> Any:
    """Select the trials of the current search, and the faults of earlier ones, which may still bar their candidates."""
    return (trials.problem_id == problems.c.id) & ((trials.search == problems.c.search) | trials.status.in_(FAULTS))
