"""What `--db` can name: a SQLite file, a server, or an exported table."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, StaticPool, create_engine, insert, make_url
from sqlalchemy.exc import ArgumentError as UnreadableURL

from tuner.errors import DatabaseError
from tuner.storage.connection import BUSY_SECONDS, Connector
from tuner.storage.exchange import merge
from tuner.storage.schema import VERSION, metadata, schema_version
from tuner.storage.table import is_table, read_table

_CONNECT_SECONDS = 10
_WRITER_LOCK = int.from_bytes(b"tuner")  # among PostgreSQL's advisory locks
_POSTGRES_READ = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# A writer that has waited must see what the one before it wrote. One that freezes must not hold up the team.
_POSTGRES_WRITE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL TIME ZONE 'UTC';
SET LOCAL lock_timeout = '{BUSY_SECONDS}s';
SET LOCAL idle_in_transaction_session_timeout = '{BUSY_SECONDS // 2}s';
SELECT pg_advisory_xact_lock({_WRITER_LOCK})
"""


def connector_for(source: str) -> Connector:
    file: str | None = source
    if re.search(r"://|^postgres.*:.*@|\bpassword=", source):  # a mistyped URL must not become a file's name
        url = _parse(source)
        if url.get_backend_name() != "sqlite":
            return _Server(url)
        file = url.database
    if not file or file == ":memory:":
        raise DatabaseError("a database in memory would lose its results, so name a file")
    path = Path(file).expanduser().absolute()
    return _TableFile(path) if is_table(path) else _SqliteFile(path)


def _parse(source: str) -> URL:
    """No error quotes the text. SQLAlchemy would take what follows a password's own @ for the host, and print it."""
    if source.startswith("sqlite") or not re.search(r"(@|password=).*@", source):
        with suppress(UnreadableURL, ValueError):
            url = make_url(source)
            if "password=" not in f"{url.username} {url.host} {url.database}":
                return url
    raise DatabaseError(
        "the database's URL cannot be read: expected postgresql://USER:***@HOST:PORT/NAME, with any other @ as %40"
    )


class _SqliteFile(Connector):
    """It keeps its rollback journal: WAL fails on network file systems, and when many processes switch a file to it."""

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)
        self._engine = create_engine("sqlite://", creator=self._open, poolclass=NullPool)

    def _open(self) -> sqlite3.Connection:
        # "rw" never creates the file and opens a protected one for reading. Unlike "ro", it can
        # roll back what a killed writer left half done.
        return sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=BUSY_SECONDS, isolation_level=None)

    def _exists(self) -> bool:
        return os.path.exists(self._path)

    def _connect(self) -> Connection:
        return self._engine.connect()

    def _begin(self, connection: Connection, *, write: bool) -> None:
        # Taking the write lock first lets SQLite wait for it; a read lock cannot wait to be upgraded.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def make_writable(self) -> None:
        with self._errors():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            sqlite3.connect(self._path).close()
        super().make_writable()


class _Server(Connector):
    """No connection stays open between transactions, so neither a fork nor the server's restart breaks one."""

    shared = True

    def __init__(self, url: URL) -> None:
        self.name = url.set(query={}).render_as_string(hide_password=True)
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            if not find_spec("psycopg"):
                raise DatabaseError(f"database {self.name} needs psycopg: install instance-tuner's extra `postgres`")
            usual = {"connect_timeout": str(_CONNECT_SECONDS), "client_encoding": "utf8"}
            url = url.set(drivername="postgresql+psycopg", query={**usual, **url.query})
        with self._errors():
            self._engine = create_engine(url, poolclass=NullPool)

    def _connect(self) -> Connection:
        return self._engine.connect()

    def _begin(self, connection: Connection, *, write: bool) -> None:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(_POSTGRES_WRITE if write else _POSTGRES_READ)


class _TableFile(Connector):
    """Its contents are held as a database in memory, and read again when the file has changed."""

    read_only = True

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)
        self._engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
        self._lock = threading.Lock()
        self._loaded: tuple[int, ...] | None = None

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with self._lock:
            stamp = self._loaded  # a process goes on with a table that has been removed
            with suppress(OSError):
                status = self._path.stat()
                stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if stamp is None or stamp != self._loaded:
                self._load()
                self._loaded = stamp
            with self._engine.connect() as connection:
                yield connection

    def _load(self) -> None:
        entries = read_table(self._path)
        self.loads += 1
        self._engine.dispose()
        with self._engine.begin() as connection:
            metadata.create_all(connection, checkfirst=False)
            connection.execute(insert(schema_version), {"version": VERSION})
            merge(connection, entries)

    def _begin(self, connection: Connection, *, write: bool) -> None:
        if write:
            raise DatabaseError(
                f"{self.name} is an exported table, which is read-only: `tuner import` it into a database and use that"
            )
