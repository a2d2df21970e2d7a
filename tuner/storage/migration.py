"""Reads a database of an earlier schema as if it had the current one, and migrates it before the first write."""

import functools
import json
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Table,
    Text,
    cast,
    delete,
    false,
    func,
    insert,
    literal,
    null,
    select,
    union,
)
from sqlalchemy.schema import CreateColumn

from tuner.compat.strings import CRC_LIST, values_in_name
from tuner.storage import schema
from tuner.storage.schema import VERSION, metadata, problems

_LIST_STAGE = "configs"  # until schema 3, a list of configs was a row of `trials` with this stage
_CRC_DIGITS = 8


class Tables(NamedTuple):
    """The tables that differ between schemas. In an earlier schema, each is a subquery with the current columns."""

    trials: FromClause
    winners: FromClause
    saved_calls: FromClause
    searched_lists: FromClause
    config_values: FromClause
    config_lists: FromClause
    checks: FromClause

    @property
    def newest_winner_first(self) -> tuple[ColumnElement[Any], ...]:
        columns = self.winners.c
        return columns.created.desc(), columns.problem_id.desc(), columns.fingerprint, columns.call_id


def table_names(version: int) -> set[str]:
    """Return the tables that a database of this schema must have."""
    return {name for name, table in metadata.tables.items() if _is_in(version, table)}


@functools.cache
def tables(version: int) -> Tables:
    """Return the tables to read from in a database of this schema."""
    if version == VERSION:
        return Tables(*(metadata.tables[name] for name in Tables._fields))
    trials, winners = schema.trials.c, schema.winners.c
    same_time = trials.problem_id == winners.problem_id, trials.stage == "final", trials.time_us == winners.default_us
    default = select(trials.instance).where(*same_time).order_by(trials.id.desc()).limit(1).scalar_subquery()
    lists = select(
        *trials["id", "problem_id", "search"],
        literal("").label("call_id"),
        trials.fingerprint,
        (literal(CRC_LIST) + trials.instance).label("digest"),
        (func.length(trials.instance, type_=Integer) // _CRC_DIGITS).label("size"),
    )
    return Tables(
        trials=_as_current(version, schema.trials).where(trials.stage != _LIST_STAGE).subquery(),
        winners=_as_current(version, schema.winners, default_instance=default).subquery(),
        saved_calls=_as_current(version, schema.saved_calls).subquery(),
        searched_lists=lists.where(trials.stage == _LIST_STAGE).subquery(),
        config_values=_as_current(version, schema.config_values).subquery(),
        config_lists=_as_current(version, schema.config_lists).subquery(),
        checks=_as_current(version, schema.checks).subquery(),
    )


def migrate(connection: Connection, version: int) -> None:
    """Bring a database of schema 1, 2 or 3 to the current one, inside the caller's transaction."""
    old = tables(version)
    # The primary keys of two tables have grown, and SQLite cannot alter one. So their rows move to new tables.
    moved = {
        table: [row._asdict() for row in connection.execute(select(source))]
        for table, source in [
            (schema.winners, old.winners),
            (schema.saved_calls, old.saved_calls),
            (schema.searched_lists, old.searched_lists),
        ]
    }
    for table in moved:
        if _is_in(version, table):
            table.drop(connection)
    # Not with `checkfirst`, which would find another program's table further on PostgreSQL's search path.
    missing = [table for table in metadata.tables.values() if table in moved or not _is_in(version, table)]
    metadata.create_all(connection, missing, checkfirst=False)
    for column in schema.trials.columns:
        if not _is_in(version, column):
            connection.exec_driver_sql(f"ALTER TABLE trials ADD COLUMN {CreateColumn(column).compile(connection)}")
    moved[schema.searched_lists].sort(key=lambda row: row.pop("id"))
    connection.execute(delete(schema.trials).where(schema.trials.c.stage == _LIST_STAGE))
    for table, rows in moved.items():
        if rows:
            connection.execute(insert(table), rows)
    named = (select(problems.c.operation, table.c.instance).join(table) for table in (schema.trials, schema.winners))
    if configs := [
        {"operation": operation, "instance": name, "config": json.dumps(values_in_name(name))}
        for operation, name in connection.execute(union(*named))
    ]:
        connection.execute(insert(schema.config_values), configs)


def _is_in(version: int, part: Table | Column[Any]) -> bool:
    return part.info.get("since", 1) <= version


def _as_current(version: int, table: Table, **derived: Any) -> Any:
    """Select a table with its current columns. A column that this schema lacks is derived, or has its default."""

    def value(column: Column[Any]) -> Any:
        if _is_in(version, table) and _is_in(version, column):
            return column
        default = cast(literal(""), Text) if column.server_default else cast(null(), column.type)
        return derived.get(column.name, default).label(column.name)

    query = select(*map(value, table.columns))
    return query if _is_in(version, table) else query.where(false())
