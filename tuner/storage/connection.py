"""Opening the database without harming it, whoever else has it open."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Executable, NullPool, Row, create_engine, insert, make_url, select, update
from sqlalchemy.exc import SQLAlchemyError

from tuner.errors import DatabaseError
from tuner.storage.schema import VERSION, metadata, schema_version, tables_of

_BUSY_SECONDS = 120
_VERSION = select(schema_version.c.version)


class Connector:
    """Hands out transactions on a database whose schema is ours. No connection stays open between them.

    SQLite keeps its rollback journal: WAL fails on network file systems, and when many processes
    switch one new file to it.
    """

    def __init__(self, target: str) -> None:
        self._path: Path | None = None
        self.name = target if "://" not in target else "the URL"
        with self._errors():
            url = make_url(target) if "://" in target else None
            if url is None or url.get_backend_name() == "sqlite":
                file = target if url is None else url.database
                if not file or file == ":memory:":
                    raise DatabaseError(f"database {target}: a database in memory would lose its results, name a file")
                self._path = Path(file).expanduser().absolute()
                self.name = str(self._path)
                self._engine: Engine = create_engine("sqlite://", creator=self._connect_sqlite, poolclass=NullPool)
            else:
                self.name = url.render_as_string(hide_password=True)
                self._engine = create_engine(url, poolclass=NullPool)

    def _connect_sqlite(self) -> sqlite3.Connection:
        # "rw" never creates the file and settles for reading a protected one. Unlike "ro", it can
        # roll back what a killed writer left half done.
        assert self._path is not None
        return sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_SECONDS, isolation_level=None)

    @contextmanager
    def reading(self, since: int = 1) -> Iterator[Connection | None]:
        """A transaction that creates and migrates nothing, or None if the schema has not reached `since` yet.

        `connection.info["schema"]` is its version.
        """
        if self._path is not None and not os.path.exists(self._path):
            yield None
            return
        with self._transaction("BEGIN") as connection:
            version = connection.info["schema"] = self._version(connection)
            yield connection if version >= since else None

    def glance(self, query: Executable, values: Mapping[str, Any]) -> Row[Any] | None:
        """A query's first row with none of the checks, at a third of the cost. None means: ask `reading` instead."""
        with suppress(DatabaseError), self._errors(), self._engine.connect() as connection:
            return connection.execute(query, values).first()
        return None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        # Taking the write lock first lets SQLite wait for it; a read lock cannot wait to be upgraded.
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def make_writable(self) -> None:
        """Create or migrate the database if need be, and refuse one that must not or cannot be written."""
        if self._path is not None:
            with self._errors():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                sqlite3.connect(self._path).close()
        with self.writing() as connection:
            if not self._version(connection):
                schema_version.create(connection)
                connection.execute(insert(schema_version).values(version=VERSION))
            elif self._path and (verdict := connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()) != "ok":
                raise DatabaseError(f"database {self.name} is damaged: {' '.join(str(verdict).split())}")
            metadata.create_all(connection)
            # Even at this version already: a read-only database shows itself only to a write.
            connection.execute(update(schema_version).values(version=VERSION))

    def _version(self, connection: Connection) -> int:
        """0 for an empty database."""
        tables = set(connection.dialect.get_table_names(connection))
        if schema_version.name not in tables:
            # A server's database may be shared with other programs; a file is not.
            if (tables and self._path) or not tables.isdisjoint(metadata.tables):
                raise DatabaseError(f"database {self.name} belongs to another program")
            return 0
        version = connection.scalar(_VERSION)
        if isinstance(version, int) and version > VERSION:
            raise DatabaseError(
                f"database {self.name} has schema version {version}, newer than this release's {VERSION}: "
                "upgrade instance-tuner"
            )
        if not isinstance(version, int) or version < 1 or not tables.issuperset(tables_of(version)):
            raise DatabaseError(f"database {self.name} is damaged: its tables are not those of schema {version}")
        return version

    @contextmanager
    def _transaction(self, sqlite_begin: str) -> Iterator[Connection]:
        with self._errors(), self._engine.begin() as connection:
            if self._path is not None:
                connection.exec_driver_sql(sqlite_begin)
            yield connection

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, OSError, ImportError, ValueError) as error:
            cause = getattr(error, "orig", None) or error
            damaged = getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            verdict = "is damaged or is not a database" if damaged else "cannot be used"
            raise DatabaseError(f"database {self.name} {verdict}: {' '.join(str(cause).split())}") from None
