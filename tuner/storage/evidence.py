"""Stores each tuned problem's evidence for predictions, as text that this layer does not interpret."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from sqlalchemy import delete, func, insert, select

from tuner.storage.connection import Connector
from tuner.storage.exchange import problem_rows
from tuner.storage.records import ProblemKey
from tuner.storage.schema import evidence, problems, winners


@dataclass(frozen=True)
class TunedProblem:
    """A problem that has stored evidence."""

    id: int
    problem: str
    device: str
    toolchain: str
    label: str
    revision: int
    features: str


class EvidenceStore:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    def add(self, key: ProblemKey, format: int, features: str, trials: str) -> None:
        """Replace a key's evidence, unless it is the same."""
        values = {"format": format, "features": features, "trials": trials}
        with self._connector.writing() as connection:
            problem_id = problem_rows(connection, [key])[0].id
            if connection.execute(select(evidence.c.revision).filter_by(problem_id=problem_id, **values)).first():
                return
            revision = (connection.scalar(select(func.max(evidence.c.revision))) or 0) + 1
            connection.execute(delete(evidence).filter_by(problem_id=problem_id))
            connection.execute(insert(evidence), {"problem_id": problem_id, "revision": revision, **values})

    def tuned_problems(
        self, operation: str, format: int, device: str | None = None, most: int | None = None
    ) -> list[TunedProblem]:
        """Return an operation's problems that have evidence, on one device or on all. The newest comes first."""
        columns = (problems.c.id, problems.c.problem, problems.c.device, problems.c.toolchain, problems.c.label)
        query = select(*columns, evidence.c.revision, evidence.c.features).join_from(problems, evidence)
        query = query.where(problems.c.operation == operation, evidence.c.format == format)
        if device is not None:
            query = query.where(problems.c.device == device)
        self._connector.load(operation)
        with self._connector.reading(since=2) as connection:
            rows = connection.execute(query.order_by(evidence.c.revision.desc()).limit(most)) if connection else ()
            return [TunedProblem(*row) for row in rows]

    def trials(self, tuned_problems: Collection[TunedProblem]) -> list[str]:
        query = select(evidence.c.problem_id, evidence.c.trials)
        with self._connector.reading(since=2) as connection:
            chosen = query.where(evidence.c.problem_id.in_([tuned.id for tuned in tuned_problems]))
            found = {row.problem_id: row.trials for row in connection.execute(chosen)} if connection else {}
        return [found.get(tuned.id, "") for tuned in tuned_problems]

    def lacking(self, operation: str, device: str, format: int) -> list[ProblemKey]:
        """Return the keys that have a winner but no evidence in this format, since another release tuned them."""
        query = select(*(problems.c[field.name] for field in fields(ProblemKey))).filter_by(
            operation=operation, device=device
        )
        query = query.where(problems.c.id.in_(select(winners.c.problem_id)))
        others = problems.alias()  # under any toolchain
        known = select(others.c.problem).join_from(others, evidence).where(evidence.c.format == format)
        query = query.where(
            problems.c.problem.not_in(known.where(others.c.operation == operation, others.c.device == device))
        )
        with self._connector.reading(since=2) as connection:
            rows = connection.execute(query.order_by(problems.c.id.desc())) if connection else ()
            return [ProblemKey(**row._asdict()) for row in rows]
