"""What a report is made of, and how people are shown its columns."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    database: str
    sections: list[Section]
    notice: str | None = None  # why there is little or nothing to see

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


class Column(NamedTuple):
    heading: str
    show: Callable[[Any], str] = str

    def text(self, value: Any) -> str:
        return "" if value is None else self.show(value)

    @property
    def is_number(self) -> bool:
        return self.show not in (str, _yes)


def _yes(value: bool) -> str:
    return "yes" if value else ""


_count, _ratio, _share = "{:,.0f}".format, "{:.2f}x".format, "{:.0%}".format

_COLUMNS = {
    "id": Column("#", "{:.0f}".format),
    "time_us": Column("time, µs", number),
    "spread_us": Column("spread, µs", number),
    "speedup_over_default": Column("over default", _ratio),
    "speedup_over_torch": Column("over torch", _ratio),
    "speedup_over_peers": Column("speed-up", _ratio),
    "share_of_ceiling": Column("of ceiling", _share),
    "interpreted": Column("interpreted", _yes),
    "mib": Column("MiB", number),
    "flop_per_byte": Column("FLOP a byte", number),
    "gflop_per_s": Column("GFLOP/s", number),
    "gb_per_s": Column("GB/s", number),
    "ceiling_gb_per_s": Column("ceiling, GB/s", number),
    "bound": Column("bound by"),
    "seconds": Column("seconds", number),
    "first_us": Column("first, µs", number),
    "best_us": Column("best, µs", number),
    "found_at_trial": Column("found at trial", _count),
    "found_at_s": Column("found after, s", number),
    "importance": Column("importance", _share),
    "other_us": Column("there, µs", number),
    "slowdown": Column("time over theirs", _ratio),
    **{f"{side}_us": Column(f"{side}, µs", number) for side in ("tuner", "eager", "compiled")},
    **{name: Column(name, _count) for name in ("trials", "failed", "problems", "refused")},
    "out_of": Column("out of", _count),
}


def column(name: str) -> Column:
    return _COLUMNS.get(name) or Column(name.replace("_", " "))
