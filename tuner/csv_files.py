"""Reading CSV files as people and spreadsheets save them, and writing them safe from formula injection."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.errors import ArgumentError

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,\s'\u2019])\d{3}(\1\d{3})*([.,]\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # ambiguous: a decimal mark or a thousands separator

_COMMENT = ("#", '"#')
_INDEX = ("", "unnamed:_0")  # the headings of pandas' index column
# A spreadsheet may split at any of these, even inside quotes, and it runs a cell that starts as a formula does.
_CELL_START = r"(^|[;\t\r\n])"
_FORMULA = re.compile(rf"""{_CELL_START}(?=[ "]*[=+\-@'#])""")


class BadLine(Exception):
    """An error in one line of a file. Its arguments are the line number and what is wrong there."""


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except BadLine as error:
        raise ArgumentError(f"{path}, line {error.args[0]}: {error.args[1]}") from None


def field_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def csv_rows(text: str, column: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the header, and the rows under it with their line numbers.

    The header is the first line that names `column`, which also tells the delimiter. It is empty if there is none.
    """
    lines = io.StringIO(text)
    for start, line in enumerate(lines):
        if column in field_name(line) and not line.startswith(_COMMENT):
            for delimiter in ",;\t|":
                if delimiter in line and column in (
                    field_name(cell.strip().strip('"')) for cell in line.split(delimiter)
                ):
                    rows = _rows(itertools.chain([line], lines), delimiter, start, column)
                    return next(rows)[1], rows
    return [], iter(())


def is_header(row: Iterable[str], column: str) -> bool:
    return column in map(field_name, row)


def _rows(lines: Iterator[str], delimiter: str, start: int, column: str) -> Iterator[tuple[int, list[str]]]:
    """Yield numbered rows without pandas' index column. In concatenated files, a header recurs only if it differs."""
    reader = csv.reader(
        ("" if line.startswith(_COMMENT) else line for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    header, skipped, word = None, 0, column.partition("_")[0]
    try:
        for row in reader:
            text = "".join(row)
            if header is None or (word in text.lower() and is_header(row, column)):
                skipped = next((at for at, cell in enumerate(row) if field_name(cell) not in _INDEX), 0)
                if row[skipped:] == header:
                    continue
                header = row[skipped:]
            if text.strip():
                yield start + reader.line_num, row[skipped:] if skipped else row
    except csv.Error as error:
        raise BadLine(start + reader.line_num, error) from None


def as_text(text: str) -> str:
    """Escape a cell with an apostrophe wherever a spreadsheet could see a formula, or a CSV reader a comment."""
    return _FORMULA.sub(r"\1'", text)


def from_text(cell: str) -> str:
    """Undo the escaping of `as_text`."""
    return re.sub(f"{_CELL_START}'", r"\1", cell)


def refuse_grouped_digits(columns: Mapping[str, Collection[str]], line_of: Callable[[str, str], int]) -> None:
    """Raise `BadLine` if a number in any column has a thousands separator.

    1,024 counts as a fraction only if the file's other numbers use a decimal comma.
    """
    numbers = (text for texts in columns.values() for text in texts if NUMBER.fullmatch(text))
    marks = {mark for text in numbers if not THOUSANDS.fullmatch(text) for mark in ".," if mark in text} or {"."}
    for name, texts in columns.items():
        for found in filter(None, map(GROUPED.fullmatch, texts)):
            if found[1] not in marks or not THOUSANDS.fullmatch(found[0]):
                raise BadLine(line_of(name, found[0]), f"{name}: write {found[0]!r} with no thousands separator")


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Format rows as CSV. The caller must have escaped their strings with `as_text`.

    A row with a semicolon or a tab is quoted, since a spreadsheet may start a new cell at either.
    """
    lines = io.StringIO()
    for row in map(list, rows):
        splits = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in row)
        csv.writer(lines, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC if splits else csv.QUOTE_MINIMAL).writerow(
            row
        )
    return lines.getvalue()
