"""Runs transactions on a database that other processes may have open, and checks its schema."""

import logging
import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

from sqlalchemy import URL, Connection, Engine, Executable, Row, create_engine, func, insert, select, update
from sqlalchemy.exc import SQLAlchemyError

from tuner.errors import CannotWrite, DatabaseError
from tuner.forks import delaying_forks
from tuner.storage.migration import migrate, table_names
from tuner.storage.schema import VERSION, metadata, schema_version

BUSY_SECONDS = 120

_SQLITE_REFUSALS = ("SQLITE_READONLY", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")
_POSTGRES_REFUSALS = ("25006", "42501", "53100")  # a read-only transaction, no privilege, a full disk
_VERSION = select(schema_version.c.version)


def new_engine(url: URL | str, **options: Any) -> Engine:
    """Create an engine that raises a Ctrl-C during a connection's close without also logging its traceback."""
    engine = create_engine(url, pool_logging_name="tuner", **options)
    cast(logging.Logger, engine.pool.logger).addFilter(_is_no_interrupt)
    return engine


def _is_no_interrupt(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], KeyboardInterrupt))


class Connector(ABC):
    """Opens transactions on one kind of database. `name` is for messages, and holds no password."""

    name: str
    read_only = False
    loads = 0  # how often its contents have been replaced as a whole
    shared = False  # other programs may keep their tables there too
    _is_checked = False  # whether the file was checked for damage, which takes a pass over all of it

    @abstractmethod
    def _connect(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def _begin(self, connection: Connection, *, write: bool) -> None:
        """Begin a transaction. A reader must see one state throughout, and a writer must be the only one."""

    def _exists(self) -> bool:
        return True

    def copy_file(self, copy: sqlite3.Connection) -> bool:
        """Copy the whole database if it is a SQLite file, and return whether it is."""
        return False

    def load(self, operation: str | None = None, problem: str | None = None) -> None:  # noqa: B027
        """Load what the next query needs: all entries, those of an operation, or those of one of its problems."""

    @contextmanager
    def reading(self, since: int = 1) -> Iterator[Connection | None]:
        """Open a transaction that creates and migrates nothing. It gives None if the schema is older than `since`.

        `connection.info["schema"]` is the schema's version.
        """
        if not self._exists():
            yield None
            return
        with self._transaction(write=False) as connection:
            version = connection.info["schema"] = self._version(connection)
            yield connection if version >= since else None

    def first_row(self, query: Executable, values: Mapping[str, Any]) -> Row[Any] | None:
        """Return a query's first row without the schema checks, at a third of the cost. On None, use `reading`."""
        if self._exists():
            with delaying_forks(), self._errors(), self._connect() as connection:
                try:
                    return connection.execute(query, values).first()
                except SQLAlchemyError as error:
                    if _sqlite_error(error).startswith("SQLITE_BUSY"):  # or `reading` would wait a second time
                        raise
        return None

    def writing(self) -> AbstractContextManager[Connection]:
        return self._transaction(write=True)

    def make_writable(self) -> None:
        """Create or migrate the database if need be, and refuse one that must not or cannot be written."""
        with self.writing() as connection:
            version = self._version(connection)
            if version and connection.dialect.name == "sqlite" and not self._is_checked:
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
                if verdict != "ok":
                    raise DatabaseError(f"database {self.name} is damaged: {' '.join(str(verdict).split())}")
                self._is_checked = True
            if not version:
                # Not with `checkfirst`, which would find another program's table further on PostgreSQL's search path.
                metadata.create_all(connection, checkfirst=False)
                connection.execute(insert(schema_version).values(version=VERSION))
            elif version < VERSION:
                migrate(connection, version)
            # Write even if the version is current, since only a write reveals a read-only database.
            connection.execute(update(schema_version).values(version=VERSION))

    def _version(self, connection: Connection) -> int:
        """Return the schema's version, or 0 for an empty database."""
        tables = set(connection.dialect.get_table_names(connection))
        if schema_version.name not in tables:
            if connection.dialect.name == "postgresql":  # only the schema that would get our tables counts
                current_schema = connection.scalar(select(func.current_schema()))
                tables = set(connection.dialect.get_table_names(connection, current_schema))
            if (tables and not self.shared) or not tables.isdisjoint(metadata.tables):
                raise DatabaseError(f"database {self.name} belongs to another program")
            return 0
        version = connection.scalar(_VERSION)
        if isinstance(version, int) and version > VERSION:
            raise DatabaseError(
                f"database {self.name} has schema version {version}, newer than this release's {VERSION}: "
                "upgrade instance-tuner"
            )
        if not isinstance(version, int) or version < 1 or not tables.issuperset(table_names(version)):
            raise DatabaseError(f"database {self.name} is damaged: its tables are not those of schema {version}")
        return version

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with delaying_forks(), self._errors(), self._connect() as connection, connection.begin():
            self._begin(connection, write=write)
            yield connection

    @contextmanager
    def _errors(self) -> Iterator[None]:
        earlier = sys.exception()
        try:
            yield
        except Exception as error:
            # After a Ctrl-C at the wrong moment, SQLAlchemy's clean-up raises an error of its own.
            if isinstance(error.__context__, KeyboardInterrupt) and error.__context__ is not earlier:
                raise error.__context__ from None
            if not isinstance(error, SQLAlchemyError | sqlite3.Error | OSError | ImportError | ValueError):
                raise
            cause = getattr(error, "orig", None) or error
            damaged = _sqlite_error(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            verdict = "is damaged or is not a database" if damaged else "cannot be used"
            kind = CannotWrite if _refuses_writes(cause) else DatabaseError
            raise kind(f"database {self.name} {verdict}: {' '.join(str(cause).split())}") from None


def _sqlite_error(error: Exception) -> str:
    return getattr(getattr(error, "orig", None) or error, "sqlite_errorname", "")


def _refuses_writes(cause: Exception) -> bool:
    is_of_file = isinstance(cause, OSError) or _sqlite_error(cause).startswith(_SQLITE_REFUSALS)
    return is_of_file or getattr(cause, "sqlstate", None) in _POSTGRES_REFUSALS
