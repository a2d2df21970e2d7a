"""A benchmark's measurements, their CSV file, and the overview table built from them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.csv_files import (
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

MOST_BYTES = 4 * 2**20
SIDES = ("tuner", "eager", "compiled")


class Figure(NamedTuple):
    """One measurement. For a hardware rate, `operation` is empty and `problem` holds the rate's name."""

    operation: str
    problem: str
    implementation: str  # one of SIDES, "ceiling", or empty for a property of the problem, such as its bytes
    measure: str
    value: float
    instance: str = ""
    device: str = ""
    toolchain: str = ""


def write_figures(path: Path, figures: Iterable[Figure]) -> None:
    rows = ([as_text(cell) if isinstance(cell, str) else _rounded(cell) for cell in figure] for figure in figures)
    write_text(path, csv_text([Figure._fields, *rows]))


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.6g}")


def read_figures(path: Path) -> list[Figure]:
    figures: dict[Figure, Figure] = {}
    with naming_file(path):
        header, rows = csv_rows(read_text(path, "a benchmark's file", MOST_BYTES), "measure")
        names = list(map(field_name, header))
        if missing := [name for name in Figure._fields if name not in names]:
            raise ArgumentError(f"{path}: expected a file of `tuner bench --out`, but it has no column `{missing[0]}`")
        table = {line: dict(zip(names, (from_text(cell.strip()) for cell in row), strict=False)) for line, row in rows}
        values = {cells.get("value", ""): line for line, cells in reversed(table.items())}
        refuse_grouped_digits({"value": values}, lambda _, text: values[text])
        for line, cells in table.items():
            figure = _figure(line, *(cells.get(name, "") for name in Figure._fields))
            if figures.setdefault(figure._replace(value=0, instance=""), figure) != figure:
                raise BadLine(line, f"value: an earlier line has another {figure.measure} for this problem")
    if not overview(figures.values()):
        raise ArgumentError(f"{path}: found no time of the tuner's")
    return list(figures.values())


def _figure(line: int, operation: str, problem: str, side: str, measure: str, text: str, *rest: str) -> Figure:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise BadLine(line, f"value: expected a number from 0 up, got {text[:60]!r}")
    return Figure(operation, problem, side.lower(), measure.lower(), value, *rest)


def overview(figures: Iterable[Figure]) -> list[dict[str, Any]]:
    """Return one row per problem, with the tuner's speed-up over the faster of eager torch and torch.compile."""
    problems: dict[tuple[str, ...], dict[tuple[str, str], Figure]] = {}
    for figure in figures:
        key = figure.operation, figure.problem, figure.device, figure.toolchain
        problems.setdefault(key, {})[figure.implementation, figure.measure] = figure
    rows = []
    for (operation, problem, device, toolchain), by_measure in problems.items():
        value = {key: figure.value for key, figure in by_measure.items()}
        if tuner_us := value.get(("tuner", "time_us")):
            times = {f"{side}_us": value.get((side, "time_us")) for side in SIDES}
            peer = min(filter(None, (times["eager_us"], times["compiled_us"])), default=None)
            floor, size = value.get(("ceiling", "time_us")), value.get(("", "bytes"))
            rows.append(
                {"operation": operation, "problem": problem, "mib": size and size / 2**20, **times}
                | {"speedup_over_peers": peer and peer / tuner_us, "share_of_ceiling": floor and floor / tuner_us}
                | {"wrong": ", ".join(side for side in SIDES if (side, "wrong") in value) or None}
                | {"instance": by_measure["tuner", "time_us"].instance, "device": device, "toolchain": toolchain}
            )
    return rows


def mean_speedup(rows: Sequence[dict[str, Any]]) -> float | None:
    speedups = [row["speedup_over_peers"] for row in rows if row["speedup_over_peers"]]
    return statistics.geometric_mean(speedups) if speedups else None
