"""Reading a workload file. All of it is checked before anything is tuned."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.cli.flags import catalogue_named, problem_from_texts
from tuner.errors import ArgumentError
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.tuning.run import Request

MOST_BYTES = 4 * 2**20

Rows = Iterator[tuple[int, list[tuple[str, str]]]]  # a line number, and that row's fields with their texts


class _BadLine(Exception):
    """Its arguments are a line number and what is wrong there."""


def read_workload(path: Path) -> list[Request]:
    """The distinct problems, in the file's order. The calls of a repeated one add up."""
    text = _read(path)
    calls: dict[tuple[Catalogue, Problem], int] = {}
    try:
        for line, cells in _json_rows(text) if text.lstrip().startswith(("{", "[")) else _csv_rows(text):
            try:
                request = _request(cells)
            except ArgumentError as error:
                raise _BadLine(line, error) from None
            key = request.catalogue, request.problem
            calls[key] = calls.get(key, 0) + request.calls
    except _BadLine as error:
        raise ArgumentError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not calls:
        raise ArgumentError(f"{path}: found no problem, expected rows under a header with an `operation` column")
    return [Request(catalogue, problem, count) for (catalogue, problem), count in calls.items()]


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path}: expected UTF-8 text, so save it as CSV UTF-8") from None
    if len(text) > MOST_BYTES:
        raise ArgumentError(f"{path}: a workload may have at most {MOST_BYTES >> 20} MiB")
    return text


def _field_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def _csv_rows(text: str) -> Rows:
    # The header is the first line that names `operation`, which also tells the delimiter.
    lines = io.StringIO(text).readlines()
    headers = (
        (at, delimiter)
        for at, line in enumerate(lines)
        for delimiter in ",;\t|"
        if delimiter in line and "operation" in (_field_name(cell).strip('"') for cell in line.split(delimiter))
    )
    start, delimiter = next(headers, (len(lines), ","))
    uncommented = ("" if line.lstrip('"').startswith("#") else line for line in lines[start:])
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader, [])
        for row in reader:
            if any(cell.strip() for cell in row) and row != header:
                yield start + reader.line_num, list(zip(header + [""] * len(row), row, strict=False))
    except csv.Error as error:
        raise _BadLine(start + reader.line_num, error) from None


def _json_rows(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row: Any = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise _BadLine(number, "expected one JSON object on each line")
        yield number, [(name, "" if value is None else str(value)) for name, value in row.items()]


def _request(cells: list[tuple[str, str]]) -> Request:
    fields: dict[str, str] = {}
    for heading, cell in cells:
        name, text = _field_name(heading), cell.strip()
        if text and not name:
            raise ArgumentError(f"the cell {text[:60]!r} has no heading; a value with commas needs quotes")
        if text and fields.setdefault(name, text) != text:
            raise ArgumentError(f"{name}: given twice")
    catalogue = catalogue_named(fields.pop("operation", ""))
    calls = _count(fields.pop("calls", "1"))
    return Request(catalogue, problem_from_texts(catalogue, fields), calls)


def _count(text: str) -> int:
    """Also as a spreadsheet writes it, 25,0 or 1.2E+07. Not 1.000, which may be one or a thousand."""
    if not re.fullmatch(r"[1-9]\d{0,17}([.,]0{1,2})?|[1-9]([.,]\d+)?[eE]\+?[01]?\d", text):
        raise ArgumentError(f"calls: expected a whole number from 1 up, with no separators, got {text[:60]!r}")
    return round(float(text.replace(",", ".")))
