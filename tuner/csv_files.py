"""CSV files: read as people and spreadsheets save them, and written so that a spreadsheet runs nothing."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.errors import ArgumentError

THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # its mark may be a decimal one, or group the digits

_COMMENT = ("#", '"#')
_FORMULA = ("=", "+", "-", "@", "'")  # a spreadsheet runs a cell that starts so, unless an apostrophe precedes it


class BadLine(Exception):
    """Its arguments are a line number and what is wrong there."""


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except BadLine as error:
        raise ArgumentError(f"{path}, line {error.args[0]}: {error.args[1]}") from None


def read_text(path: Path, what: str, most_bytes: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_bytes + 1)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path}: expected UTF-8 text, so save it as CSV UTF-8") from None
    if len(text) > most_bytes:
        raise ArgumentError(f"{path}: {what} may have at most {most_bytes >> 20} MiB")
    return text


def field_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def csv_rows(text: str, column: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and the rows under it with their line numbers.

    The header is the first line that names `column`, which also tells the delimiter. It is empty if there is none.
    """
    lines = io.StringIO(text)
    for start, line in enumerate(lines):
        if column in field_name(line) and not line.startswith(_COMMENT):
            for delimiter in ",;\t|":
                if delimiter in line and column in (
                    field_name(cell.strip().strip('"')) for cell in line.split(delimiter)
                ):
                    rows = _rows(itertools.chain([line], lines), delimiter, start)
                    return next(rows)[1], rows
    return [], iter(())


def _rows(lines: Iterator[str], delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """The header comes once, even where files were joined."""
    reader = csv.reader(
        ("" if line.startswith(_COMMENT) else line for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    try:
        header = next(reader)
        yield start + reader.line_num, header
        for row in reader:
            if row != header and "".join(row).strip():
                yield start + reader.line_num, row
    except csv.Error as error:
        raise BadLine(start + reader.line_num, error) from None


def as_text(text: str) -> str:
    """With an apostrophe before it, if it would be taken for a formula or a comment."""
    return f"'{text}" if text.lstrip().startswith((*_FORMULA, "#")) else text


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Texts must have passed `as_text`. A row with a semicolon or a tab is quoted, since either may start a cell."""
    lines = io.StringIO()
    for row in map(list, rows):
        splits = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in row)
        csv.writer(lines, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC if splits else csv.QUOTE_MINIMAL).writerow(
            row
        )
    return lines.getvalue()


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
