"""Reads and writes an exported table's file. In our layout, one entry can be read without parsing the others."""

import json
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.errors import DatabaseError
from tuner.files import replace_file
from tuner.storage.table_entry import LIST, NUMBERING, TableEntry, entry_text, parse_entry, take

FORMAT = "instance-tuner table"
VERSION = 1
MOST_BYTES = 512 * 2**20

_HEAD = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": ['.encode()
_IGNORED = b'"predictors": [], '  # release 0.2 wrote this into the first line
_ENTRY_START, _TAIL = b'{"operation": ', b"]}"


def is_table(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def write_table(entries: Sequence[TableEntry], path: Path) -> None:
    """Write a table atomically. Refuses to replace a file that is not a table, or to write what cannot be read."""
    entries = sorted(
        entries, key=lambda entry: (entry.key.operation, entry.key.device, entry.key.label, entry.identity)
    )
    try:
        with suppress(FileNotFoundError), path.open("rb") as old:
            if (start := old.read(len(_HEAD))) != _HEAD:
                start += old.read(MOST_BYTES)
            if start.strip() and FORMAT.encode() not in start:
                raise DatabaseError(f"{path} exists and is not a table, so it is left as it is")
        replace_file(path, _parts(entries))
    except (ValueError, TypeError) as error:
        raise DatabaseError(f"table {path} cannot be made of this database: {error}") from None
    except OSError as error:
        raise DatabaseError(f"table {path} cannot be written: {error.strerror}") from None


def _parts(entries: Sequence[TableEntry]) -> Iterator[bytes]:
    yield _HEAD
    size = len(_HEAD) + len(_TAIL) + 2
    written: dict[str, set[str]] = defaultdict(set)  # a target's entries have mostly the same configs
    for at, entry in enumerate(entries):
        new = {name: values for name, values in entry.configs.items() if name not in written[entry.key.operation]}
        written[entry.key.operation].update(new)
        part = f"{',' * bool(at)}\n{entry_text(replace(entry, configs=new))}".encode()
        _refuse_size(size := size + len(part))
        yield part
    yield b"\n" + _TAIL + b"\n"


def read_table(path: Path) -> list[TableEntry]:
    return TableReader(path).entries()


class TableReader:
    """Reads a table's entries. It keeps the file open, so it still works after the file is replaced or removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            self._file = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)
            self.size = os.fstat(self._file).st_size
            _refuse_size(self.size)
            self._starts: list[int] = []  # the offset of each entry, and then of the last line
            self._numbers: dict[bytes, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
            self.is_indexed = self._index()

    def entries(self, operation: str | None = None, problem: str | None = None) -> list[TableEntry]:
        """Return all entries or, if the file is indexed, only those of an operation or of one of its problems."""
        found: dict[tuple[str, ...], TableEntry] = {}
        with self._errors():
            for number, fields in self._chosen(operation, problem) if self.is_indexed else self._whole():
                entry = parse_entry(fields, number + 1)
                if (earlier := found.setdefault(entry.identity, entry)) is not entry and earlier != entry:
                    same = "the same problem, toolchain and source"
                    raise ValueError(f"entry {number + 1}: an earlier entry has another result for {same}")
        return list(found.values())

    def _index(self) -> bool:
        """Record where each entry starts. Returns False if the file is not in the layout that `write_table` writes."""
        with open(self._file, "rb", 2**20, closefd=False) as file:
            line = file.readline(2 * len(_HEAD))
            if line.rstrip().replace(_IGNORED, b"") != _HEAD:
                return False
            start, end = 0, len(line)
            for line in file:
                start, end = end, end + len(line)
                if line.startswith(_ENTRY_START):
                    named, has_device, _ = line.partition(b', "device": ')
                    operation, has_problem, problem = named[len(_ENTRY_START) :].partition(b', "problem": ')
                    if not (has_device and has_problem):
                        return False
                    self._numbers[operation][problem].append(len(self._starts))
                    self._starts.append(start)
                elif not (self._starts and line.startswith((b'  "', _TAIL))):
                    return False
        self._starts.append(start)
        return line.rstrip() == _TAIL

    def _chosen(self, operation: str | None, problem: str | None) -> Iterator[tuple[int, Any]]:
        numbers: Iterable[int] = range(len(self._starts) - 1)
        if operation is not None:
            by_problem = self._numbers[json.dumps(operation).encode()]
            lists = by_problem.values() if problem is None else [by_problem.get(json.dumps(problem).encode(), [])]
            numbers = sorted(number for group in lists for number in group)
        for number in numbers:
            start, end = self._starts[number : number + 2]
            yield number, _json(os.pread(self._file, end - start, start).rstrip(b",\r\n"), f"entry {number + 1}")

    def _whole(self) -> Iterable[tuple[int, Any]]:
        document = _json(os.pread(self._file, self.size, 0), "it")
        if type(document) is not dict or document.get("format") != FORMAT:
            raise ValueError("it was not written by `tuner export`")
        if (version := take(document, {"version": NUMBERING})["version"]) > VERSION:
            raise ValueError(f"it has version {version}, newer than this release's {VERSION}: upgrade instance-tuner")
        return enumerate(take(document, {"entries": LIST})["entries"])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatabaseError(f"table {self._path} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise DatabaseError(f"table {self._path} cannot be used: {error}") from None


def _json(data: bytes, what: str) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise ValueError(f"{what} is not JSON: {error}") from None


def _refuse_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"a table may have at most {MOST_BYTES >> 20} MiB")
