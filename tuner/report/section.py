"""The `Report` and `Section` classes, and helpers that format their values."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Section:
    """A question, its answer in a few sentences, and the tables behind that, by name."""

    name: str
    question: str
    answer: str
    tables: dict[str, pd.DataFrame]
    charts: Any = None  # what the page draws, as JSON


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    database: str
    headline: list[str]  # paragraphs
    next_steps: list[str]
    notice: str | None = None  # why there is little or nothing to see

    @property
    def shown(self) -> list[Section]:
        """The sections to show. When there is a notice, it replaces those whose tables are all empty."""
        return [section for section in self.sections if not self.notice or any(map(len, section.tables.values()))]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: frame for section in self.sections for name, frame in section.tables.items()}


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a frame's rows as dicts of plain Python values, with None for a missing or non-finite value."""
    return [{name: _plain(value) for name, value in row.items()} for row in frame.astype(object).to_dict("records")]


def _plain(value: Any) -> Any:
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"


def geometric_mean(values: Iterable[float]) -> float | None:
    positive = [value for value in values if 0 < value < math.inf]
    return statistics.geometric_mean(positive) if positive else None


def rounded(values: Iterable[float]) -> list[float | None]:
    """Round values to four significant digits, which is enough for a chart. A non-finite value becomes None."""
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
