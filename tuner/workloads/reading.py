"""Reading a workload file, and validating its rows before anything is tuned."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.target import Target
from tuner.csv_files import BadLine, csv_rows, field_name, is_header, naming_file
from tuner.dispatch.records import COMMENT, is_record, parse_record
from tuner.errors import ArgumentError
from tuner.files import read_text
from tuner.history.coverage import MOST_CHECKS
from tuner.registry import hard_coded_targets, kernel_targets, target_named
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.operation.restoring import checked_problem_of
from tuner.tuning.task import Request
from tuner.workloads.flags import problem_from_texts

MOST_BYTES = 256 * 2**20
MOST_LINES = 500_000

_SPACE = rf"(?:\s|(?:{'|'.join(COMMENT)}).*+)*+"
_IS_JSON = re.compile(_SPACE + r"[{\[]")
_BETWEEN_OBJECTS = re.compile(rf"{_SPACE}(?:[\[\],]{_SPACE})*+")

Cells = list[tuple[str, str]]  # a row's fields with their texts
Kernels = Callable[[bool], Mapping[str, DecoratedTarget]]  # returns the hard-coded targets, or the decorated ones
Rows = Iterator[tuple[int, Cells | dict[str, Any]]]  # a line number, and its cells or its record


def read_workload(path: Path, go_on: Callable[[int], bool] = lambda line: True) -> list[Request]:
    """Return one request per key, in file order."""
    return by_key(read_rows(path, go_on))


def by_key(rows: Iterable[Request]) -> list[Request]:
    """Merge the requests of each key. Their calls are added up, and the other saved calls become the `others`."""
    groups: dict[tuple[Target, str], list[Request]] = {}
    for row in rows:
        groups.setdefault((row.target, row.target.key(row.case.problem)), []).append(row)
    merged = []
    for group in groups.values():
        best, *rest = sorted(group, key=_suitability, reverse=True)
        distinct = {(row.case.saved_call, row.case.values_file): row.case for row in (best, *rest)}
        others = [case for case in list(distinct.values())[1:MOST_CHECKS] if not case.skip_reason]
        merged.append(replace(best, calls=sum(row.calls for row in group), others=others))
    return merged


def _suitability(request: Request) -> tuple[bool, int, int]:
    """Rank the saved calls of a kernel that share a key. The highest is the one to tune on."""
    listed = request.target.listed(request.case.problem)
    return not request.case.skip_reason, len(listed), request.calls if listed else 0


def read_rows(path: Path, go_on: Callable[[int], bool] = lambda line: True) -> list[Request]:
    """Return one request per row, stopping before the first line for which `go_on` returns False.

    A kernel's key has one row for each specialisation.
    """
    text, requests = read_text(path, "a workload", MOST_BYTES), []
    kernels = functools.cache(lambda is_hard_coded: hard_coded_targets() if is_hard_coded else kernel_targets())
    if text.count("\n") > MOST_LINES:
        raise ArgumentError(f"{path}: a workload may have at most {MOST_LINES:,} lines")
    with naming_file(path):
        for line, cells in _json_rows(text) if _IS_JSON.match(text) else _csv_rows(text):
            if not go_on(line):
                break
            try:
                requests.append(
                    _request_from_record(cells, kernels, path.parent)
                    if isinstance(cells, dict)
                    else _request_from_cells(cells)
                )
            except ArgumentError as error:
                raise BadLine(line, error) from None
    if not requests:
        raise ArgumentError(f"{path}: found no problem, expected rows under a header with an `operation` column")
    return requests


def _csv_rows(text: str) -> Rows:
    header, rows = csv_rows(text, "operation")
    for line, row in rows:
        if is_header(row, "operation"):  # the header of a concatenated file with other columns
            header = row
        else:
            yield line, list(zip(header + [""] * len(row), row, strict=False))


def _json_rows(text: str) -> Rows:
    """Yield the rows of JSON text, whose objects follow one another (as in JSON Lines) or stand in arrays."""
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise BadLine(number, "expected one JSON object on each line, or an array of them")
        yield (
            number,
            row if is_record(row) else [(name, "" if value is None else str(value)) for name, value in row.items()],
        )


def _request_from_record(row: dict[str, Any], kernels: Kernels, folder: Path) -> Request:
    record, calls = parse_record(row)
    if record.call is None:
        operation = target_named(record.operation)
        return Request(operation, operation.case(checked_problem_of(operation.operation.problem, record.key)), calls)
    if (target := kernels(record.is_hard_coded).get(record.operation)) is None:
        hint = "--import its module" + ", with --patch if it is under triton.autotune" * (not record.is_hard_coded)
        raise ArgumentError(f"operation: the kernel {record.operation!r:.200} is not defined here, so {hint}")
    return Request(
        target, target.saved_case(record.call, folder.absolute() / record.values if record.values else None), calls
    )


def _request_from_cells(cells: Cells) -> Request:
    fields: dict[str, str] = {}
    for heading, cell in cells:
        name, text = field_name(heading), cell.strip()
        if text and not name:
            raise ArgumentError(f"the cell {text[:60]!r} has no heading; a value with commas needs quotes")
        if text and fields.setdefault(name, text) != text:
            raise ArgumentError(f"{name}: given twice")
    target = target_named(fields.pop("operation", ""))
    calls = _count(fields.pop("calls", "1"))
    return Request(target, target.case(problem_from_texts(target, fields)), calls)


def _count(text: str) -> int:
    """Parse a call count, also in spreadsheet form (25,0 or 1.2E+07). Refuse 1.000, which may be one or a thousand."""
    if not re.fullmatch(r"[1-9]\d{0,17}([.,]0{1,2})?|[1-9]([.,]\d+)?[eE]\+?[01]?\d", text):
        raise ArgumentError(f"calls: expected a whole number from 1 up, with no separators, got {text[:60]!r}")
    return round(float(text.replace(",", ".")))
