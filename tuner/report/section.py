"""What a report is made of."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tuner.report.frames import Stored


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
    stored: Stored
    headline: list[str]  # paragraphs
    next_steps: list[str]
    notice: str | None = None  # why there is little or nothing to see

    @property
    def database(self) -> str:
        return self.stored.name

    @property
    def shown(self) -> list[Section]:
        """The notice stands for those that have nothing to show."""
        return [each for each in self.sections if not self.notice or any(map(len, each.tables.values()))]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: frame for section in self.sections for name, frame in section.tables.items()}


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Python's own values, with None for what is missing or not finite."""
    return [{name: _plain(value) for name, value in row.items()} for row in frame.astype(object).to_dict("records")]


def _plain(value: Any) -> Any:
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"


def geometric_mean(values: Iterable[float]) -> float | None:
    positive = [each for each in values if 0 < each < math.inf]
    return statistics.geometric_mean(positive) if positive else None


def rounded(values: Iterable[float]) -> list[float | None]:
    """For a chart, where four digits do."""
    return [float(f"{each:.4g}") if math.isfinite(each) else None for each in values]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
