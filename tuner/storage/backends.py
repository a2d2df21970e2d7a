"""Connectors for all that `--db` can name: a SQLite file, a server, or an exported table."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlencode, urlsplit

from sqlalchemy import URL, Connection, NullPool, StaticPool, insert, make_url
from sqlalchemy.exc import ArgumentError as UnreadableURL

from tuner.errors import DatabaseError
from tuner.files import open_private
from tuner.forks import ProcessLock, delaying_forks
from tuner.storage.connection import BUSY_SECONDS, Connector, new_engine
from tuner.storage.exchange import merge
from tuner.storage.schema import VERSION, metadata, schema_version
from tuner.storage.table import TableReader, is_table

_CONNECT_SECONDS = 10
_SMALL_TABLE_BYTES = 2**20
_SQLITE_OPTIONS = ("mode", "immutable", "nolock", "vfs", "cache", "psow", "timeout")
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
    options: dict[str, str] = {}
    if re.search(r"://|^postgres.*:.*@|\bpassword=", source):  # a mistyped URL must not become a file's name
        url = _parse(source)
        if url.get_backend_name() != "sqlite":
            return _Server(url)
        file, options = _sqlite_file(url)
    if not file or file == ":memory:" or options.get("mode") == "memory":
        raise DatabaseError("a database in memory would lose its results, so name a file")
    path = Path(file).expanduser().absolute()
    return _TableFile(path) if is_table(path) else _SqliteFile(path, options)


def with_driver(url: URL) -> URL:
    """Return a PostgreSQL URL with psycopg, which the `postgres` extra installs, as its driver. Others are kept."""
    if url.drivername not in ("postgres", "postgresql", "postgresql+psycopg"):
        return url
    if not find_spec("psycopg"):
        raise DatabaseError(f"database {url_name(url)} needs psycopg: install instance-tuner's extra `postgres`")
    defaults = {"connect_timeout": str(_CONNECT_SECONDS), "client_encoding": "utf8"}
    return url.set(drivername="postgresql+psycopg", query={**defaults, **url.query})


def url_name(url: URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)


def _sqlite_file(url: URL) -> tuple[str | None, dict[str, str]]:
    """Split a SQLite URL into its file and SQLite's options. As in SQLAlchemy, `uri=true` allows a `file:` URI."""
    options = {name: values[-1] for name, values in url.normalized_query.items() if name != "check_same_thread"}
    is_uri = options.pop("uri", "").lower() in ("true", "yes", "on", "1")
    if unknown := sorted(options.keys() - _SQLITE_OPTIONS):
        raise DatabaseError(f"the database's URL has {unknown[0]!r}, expected uri or {', '.join(_SQLITE_OPTIONS)}")
    if not re.fullmatch(r"\d+(\.\d*)?", options.get("timeout", "0")):
        raise DatabaseError(f"the database's URL has the timeout {options['timeout']!r}, expected seconds")
    file = url.database or ""
    return unquote(urlsplit(file).path) if is_uri and file.startswith("file:") else file, options


def _parse(source: str) -> URL:
    """Parse a database URL. No error quotes it, since it may hold a password.

    A password with an @ is refused: SQLAlchemy would take what follows the @ for the host, and print it.
    """
    if source.startswith("sqlite") or not re.search(r"(@|password=).*@", source):
        with suppress(UnreadableURL, ValueError):
            url = make_url(source)
            if "password=" not in f"{url.username} {url.host} {url.database}":
                return url
    raise DatabaseError(
        "the database's URL cannot be read: expected postgresql://USER:***@HOST:PORT/NAME, with any other @ as %40"
    )


class _SqliteFile(Connector):
    """A SQLite file with a rollback journal. WAL fails on network file systems, and when many processes enable it."""

    def __init__(self, path: Path, options: Mapping[str, str]) -> None:
        self._path, self.name, self._options = path, str(path), dict(options)
        self._timeout = float(self._options.pop("timeout", BUSY_SECONDS))
        self._may_create = self._options.get("mode", "rwc") == "rwc"
        # "rw" never creates the file and opens a protected one for reading. Unlike "ro", it can
        # roll back what a killed writer left half done.
        self._options |= {"mode": "rw"} if self._may_create else {}
        self._engine = new_engine("sqlite://", creator=self._open, poolclass=NullPool)

    def _open(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?{urlencode(self._options)}"
        return sqlite3.connect(uri, uri=True, timeout=self._timeout, isolation_level=None)

    def _exists(self) -> bool:
        """Return whether the file exists. Raises if it is inaccessible, or missing and the URL forbids creating it."""
        with self._errors():
            try:
                return bool(self._path.stat())
            except (FileNotFoundError, NotADirectoryError):
                if self._may_create:
                    return False
                raise

    def _connect(self) -> AbstractContextManager[Connection]:
        return self._engine.connect()

    def _begin(self, connection: Connection, *, write: bool) -> None:
        # Taking the write lock first lets SQLite wait for it; a read lock cannot wait to be upgraded.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def make_writable(self) -> None:
        if not self._exists():
            with self._errors():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                os.close(open_private(self._path, os.O_CREAT))
        super().make_writable()

    def copy_file(self, copy: sqlite3.Connection) -> bool:
        if self._exists():
            with delaying_forks(), self._errors(), closing(self._open()) as file:
                file.backup(copy)
        return True


class DefaultFile(_SqliteFile):
    """The SQLite file in the user's data folder. One that cannot be reached counts as empty."""

    def __init__(self, file: str) -> None:
        super().__init__(Path("/", file), {})  # with no home directory, `file` still starts with a "~"

    def _exists(self) -> bool:
        return os.path.exists(self._path)


class InMemory(Connector):
    """Takes the place of a database that cannot be written. `is_whole` says whether it starts as a copy of that."""

    def __init__(self, original: Connector) -> None:
        memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.name, self.loads, self.is_whole = original.name, original.loads + 1, original.copy_file(memory)
        self._engine = new_engine("sqlite://", creator=lambda: memory, poolclass=StaticPool)
        self._lock = ProcessLock()

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with self._lock, self._engine.connect() as connection:
            yield connection

    def _begin(self, connection: Connection, *, write: bool) -> None:
        connection.exec_driver_sql("BEGIN")


class _Server(Connector):
    """A database server. Each transaction connects anew, so neither a fork nor a restart breaks a connection."""

    shared = True

    def __init__(self, url: URL) -> None:
        self.name = url_name(url)
        with self._errors():
            self._engine = new_engine(with_driver(url), poolclass=NullPool)

    def _connect(self) -> Connection:
        return self._engine.connect()

    def _begin(self, connection: Connection, *, write: bool) -> None:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(_POSTGRES_WRITE if write else _POSTGRES_READ)


class _TableFile(Connector):
    """An exported table, held as a database in memory. A large table's entries are loaded as queries need them."""

    read_only = True

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)
        self._engine = new_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] | None = None
        self._loaded: set[tuple[str | None, str | None]] = set()

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with self._lock:
            if self._stamp is None:
                self._open()
            with self._engine.connect() as connection:
                yield connection

    def load(self, operation: str | None = None, problem: str | None = None) -> None:
        with delaying_forks(), self._errors(), self._lock:
            self._open()
            if self._loaded.isdisjoint([(None, None), (operation, None), (operation, problem)]):
                if self._reader.size <= _SMALL_TABLE_BYTES or not self._reader.is_indexed:
                    operation = problem = None
                with self._engine.begin() as connection:
                    merge(connection, self._reader.entries(operation, problem))
                self._loaded.add((operation, problem))

    def _open(self) -> None:
        """Open the table, or reopen it if the file has changed. A table that has been removed stays in use."""
        stamp = self._stamp
        with suppress(OSError):
            status = self._path.stat()
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if stamp is not None and stamp == self._stamp:
            return
        self._reader = TableReader(self._path)
        self._engine.dispose()
        with self._engine.begin() as connection:
            metadata.create_all(connection, checkfirst=False)
            connection.execute(insert(schema_version), {"version": VERSION})
        self._stamp, self._loaded, self.loads = stamp, set(), self.loads + 1

    def _begin(self, connection: Connection, *, write: bool) -> None:
        if write:
            raise DatabaseError(
                f"{self.name} is an exported table, which is read-only: `tuner import` it into a database and use that"
            )
