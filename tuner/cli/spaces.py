"""Recorded spaces: a CSV with a column for each parameter, then `time_ms`, which is empty for a failure."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tuner.csv_files import (
    NUMBER,
    BadLine,
    as_text,
    csv_rows,
    csv_text,
    field_name,
    from_text,
    naming_file,
    refuse_grouped_digits,
)
from tuner.errors import ArgumentError
from tuner.files import read_text, write_text
from tuner.search.pool import Pool

MOST_BYTES = 64 * 2**20
TIME, FAMILY = "time_ms", "family"

_WORDS = {"true": True, "false": False, "none": None}
_CHUNK = 256  # rows at a time; holding many more keeps the garbage collector busy


def write_space(path: Path, rows: Sequence[tuple[str, Mapping[str, Any], float | None]]) -> None:
    """Write rows of (family, config, microseconds) as CSV. The family gets a column only if there are several."""
    several = len({family for family, _, _ in rows}) > 1
    names = list(dict.fromkeys(name for _, config, _ in rows for name in config))
    lines = [[*[FAMILY] * several, *names, TIME]]
    for family, config, time in rows:
        cells = (_cell(config[name]) if name in config else "" for name in names)
        lines.append([*[family] * several, *cells, f"{time / 1000:.6g}" if time else ""])
    write_text(path, csv_text(lines))


def read_space(path: Path, run_time: Collection[str] = ()) -> dict[Pool, np.ndarray]:
    """Read a recorded space, and return each family's pool with its times in milliseconds (NaN for a failure)."""
    with naming_file(path):
        header, rows = csv_rows(read_text(path, "a recorded space", MOST_BYTES), TIME)
        names = [field_name(name) if field_name(name) in (TIME, FAMILY) else name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        spelt = {name.lower(): name for name in names}
        run_time = [name if name in names else spelt.get(name.lower(), name) for name in run_time]
        if unknown := [name for name in run_time if names and name not in names]:
            raise ArgumentError(f"run_time: {path} has no column {unknown[0]!r}")
        if "" in names or len(set(names)) < len(names):
            raise ArgumentError(f"{path}: each column needs a heading of its own, got {', '.join(names)[:200]}")
        if TIME in names[1:-1]:  # remarks, or other measurements, would pass for parameters
            raise ArgumentError(f"{path}: expected `{TIME}` as the last column, but {names[-1][:60]!r} follows it")
        lines, columns = _columns(names, rows)
        if not len(lines) or len(names) < 2:
            raise ArgumentError(f"{path}: found no config, expected rows under a header of parameters and `{TIME}`")
        _refuse_grouped_digits(columns, lines)
        times = _times(*columns.pop(TIME), lines)
        families, family_of = columns.pop(FAMILY, ([""], np.zeros(len(lines), dtype=np.int32)))
        recording = {}
        for number, family in enumerate(families):
            family_rows = np.flatnonzero(family_of == number)
            family_columns = {name: (texts, codes[family_rows]) for name, (texts, codes) in columns.items()}
            pool, kept = _pool(family, family_columns, times[family_rows], lines[family_rows], run_time)
            recording[pool] = times[family_rows][kept]
        return recording


Column = tuple[list[str], np.ndarray]  # a column's distinct texts, and for each row the index of its text


def _columns(names: list[str], rows: Iterator[tuple[int, list[str]]]) -> tuple[np.ndarray, dict[str, Column]]:
    lines, codes = array("i"), [array("i") for _ in names]
    distinct: list[dict[str, int]] = [defaultdict(itertools.count().__next__) for _ in names]
    while chunk := list(itertools.islice(rows, _CHUNK)):
        numbers, texts = zip(*chunk, strict=True)
        if set(map(len, texts)) != {len(names)}:
            texts = tuple(_fit_to_header(row, names, line) for line, row in chunk)
        lines.extend(numbers)
        for column, known, cells in zip(codes, distinct, zip(*texts, strict=True), strict=True):
            column.fromlist(list(map(known.__getitem__, cells)))
    return np.array(lines), dict(zip(names, map(_strip_column, distinct, codes), strict=True))


def _fit_to_header(row: list[str], names: list[str], line: int) -> list[str]:
    """Pad or trim a row to the header's length. Only empty cells may be trimmed."""
    if extra := "".join(row[len(names) :]).strip():
        raise BadLine(line, f"the cell {extra[:60]!r} has no heading; a decimal comma needs quotes or semicolons")
    return (row + [""] * len(names))[: len(names)]


def _strip_column(texts: Collection[str], codes: Sequence[int]) -> Column:
    numbers: dict[str, int] = {}
    merged = np.array([numbers.setdefault(text.strip(), len(numbers)) for text in texts], dtype=np.int32)
    return list(numbers), merged[np.array(codes, dtype=np.int32)]


def _refuse_grouped_digits(columns: Mapping[str, Column], lines: np.ndarray) -> None:
    def line_of(name: str, text: str) -> int:
        texts, codes = columns[name]
        return int(lines[codes == texts.index(text)][0])

    refuse_grouped_digits({name: texts for name, (texts, _) in columns.items()}, line_of)


def _times(texts: list[str], codes: np.ndarray, lines: np.ndarray) -> np.ndarray:
    times = np.empty(len(texts))
    for at, text in enumerate(texts):
        try:
            time = float(text.replace(",", ".") or "nan")
        except ValueError:
            time = 0
        if time <= 0:
            expected = "expected a number above 0, or nothing for a failure"
            raise BadLine(lines[codes == at][0], f"{TIME}: {expected}, got {text[:60]!r}")
        times[at] = time if time < math.inf else math.nan
    return times[codes]


def _pool(
    family: str, columns: Mapping[str, Column], times: np.ndarray, lines: np.ndarray, run_time: Collection[str]
) -> tuple[Pool, np.ndarray]:
    """Return a family's pool and the indices of the rows in it. A repeated row counts once."""
    values, positions = {}, []
    for name, (texts, codes) in columns.items():
        empty = codes == (texts.index("") if "" in texts else -1)
        if empty.any() and not (family and empty.all()):
            raise BadLine(lines[empty][0], f"{name}: expected a value, got an empty cell")
        if not empty.any():
            parsed = list(map(_value, texts))
            by_text = {repr(value): value for value in parsed}  # 16 and 16.0 are one value
            position = {text: at for at, text in enumerate(by_text)}
            values[name] = list(by_text.values())
            positions.append(np.array([position[repr(value)] for value in parsed], dtype=np.int32)[codes])
    points = np.array(positions, dtype=np.int32).reshape(len(values), len(times)).T
    pool = Pool(family, values, points, run_time)
    first = pool.first_rows()
    if (differs := np.nan_to_num(times) != np.nan_to_num(times[first])).any():
        raise BadLine(lines[differs][0], f"this config has another time on line {lines[first[differs][0]]}")
    kept = np.flatnonzero(first == np.arange(len(first)))
    return (pool if len(kept) == len(first) else Pool(family, values, points[kept], run_time)), kept


def _value(text: str) -> Any:
    if len(text) > 40 or not NUMBER.fullmatch(text):
        return _WORDS.get(text.lower(), from_text(text))
    number = int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    return int(number) if number == int(number) else number


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return str(value)
    text = as_text(value)
    return text if text and _value(text) == value else f"'{text}"
