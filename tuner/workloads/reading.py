"""Reading a workload file. All of it is checked before anything is tuned."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.core.case import Case
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.csv_files import BadLine, csv_rows, field_name, is_header, naming_file
from tuner.dispatch.records import COMMENT, is_record, parse_record
from tuner.errors import ArgumentError
from tuner.files import read_text
from tuner.registry import target_named
from tuner.targets.operation.restoring import checked_problem_of
from tuner.tuning.task import Request
from tuner.workloads.flags import problem_from_texts

MOST_BYTES = 4 * 2**20

_SPACE = rf"(?:\s|(?:{'|'.join(COMMENT)}).*+)*+"
_IS_JSON = re.compile(_SPACE + r"[{\[]")
_BETWEEN_OBJECTS = re.compile(rf"{_SPACE}(?:[\[\],]{_SPACE})*+")

Cells = list[tuple[str, str]]  # a row's fields with their texts
Rows = Iterator[tuple[int, Cells | dict[str, Any]]]  # a line number, and its cells or its record


def read_workload(path: Path) -> list[Request]:
    """The distinct problems, in the file's order. The calls of a repeated one add up."""
    text = read_text(path, "a workload", MOST_BYTES)
    calls: dict[tuple[Target, Problem], int] = {}
    with naming_file(path):
        for line, cells in _json_rows(text) if _IS_JSON.match(text) else _csv_rows(text):
            try:
                request = _recorded(cells) if isinstance(cells, dict) else _request(cells)
            except ArgumentError as error:
                raise BadLine(line, error) from None
            key = request.target, request.case.problem
            calls[key] = calls.get(key, 0) + request.calls
    if not calls:
        raise ArgumentError(f"{path}: found no problem, expected rows under a header with an `operation` column")
    return [Request(target, Case(problem), count) for (target, problem), count in calls.items()]


def _csv_rows(text: str) -> Rows:
    header, rows = csv_rows(text, "operation")
    for line, row in rows:
        if is_header(row, "operation"):  # of a joined file with other columns
            header = row
        else:
            yield line, list(zip(header + [""] * len(row), row, strict=False))


def _json_rows(text: str) -> Rows:
    """Objects one after another, as in JSON Lines, or in arrays."""
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise BadLine(number, "expected one JSON object on each line, or an array of them")
        yield number, row if is_record(row) else [(name, "" if v is None else str(v)) for name, v in row.items()]


def _recorded(row: dict[str, Any]) -> Request:
    operation, key, calls = parse_record(row)
    target = target_named(operation)
    return Request(target, Case(checked_problem_of(target.operation.problem, key)), calls)


def _request(cells: Cells) -> Request:
    fields: dict[str, str] = {}
    for heading, cell in cells:
        name, text = field_name(heading), cell.strip()
        if text and not name:
            raise ArgumentError(f"the cell {text[:60]!r} has no heading; a value with commas needs quotes")
        if text and fields.setdefault(name, text) != text:
            raise ArgumentError(f"{name}: given twice")
    target = target_named(fields.pop("operation", ""))
    calls = _count(fields.pop("calls", "1"))
    return Request(target, Case(problem_from_texts(target, fields)), calls)


def _count(text: str) -> int:
    """Also as a spreadsheet writes it, 25,0 or 1.2E+07. Not 1.000, which may be one or a thousand."""
    if not re.fullmatch(r"[1-9]\d{0,17}([.,]0{1,2})?|[1-9]([.,]\d+)?[eE]\+?[01]?\d", text):
        raise ArgumentError(f"calls: expected a whole number from 1 up, with no separators, got {text[:60]!r}")
    return round(float(text.replace(",", ".")))
