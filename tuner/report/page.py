"""A report as one HTML page that needs no other file. page.js draws the charts, and sorts and filters the tables."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from tuner.report.section import Report, column, records

MOST_ROWS = {"failures": 2000, "importances": 2000}  # the other formats have them all
_MOST_CHARACTERS = 400  # of a cell
_FOLDED = ("roofline", "importances")  # tables that are opened on request


def as_html(report: Report) -> str:
    own = {name: files(__package__).joinpath(f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    charts = {section.name: section.charts for section in report.sections if section.charts}
    scripts = [get_plotlyjs(), own["js"]] if charts else [own["js"]]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(own["html"]).render(
        report=report,
        tables={name: _table(name, frame) for name, frame in report.tables.items()},
        data={"titles": _titles(report), **charts},
        style=own["css"],
        scripts=scripts,
        # The page's policy lets no other script run, and lets nothing be fetched.
        digests=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    )


def _titles(report: Report) -> dict[int, str]:
    named = pd.concat(
        [report.tables[name][["id", "operation", "problem", "device"]] for name in ("roofline", "searches")]
    )
    several = named.device.nunique() > 1
    return {
        row.id: f"#{row.id} {row.operation} {row.problem}{f' on {row.device}' * several}"[:_MOST_CHARACTERS]
        for row in named.itertuples()
    }


def _table(name: str, frame: pd.DataFrame) -> dict[str, Any]:
    shown = frame[: MOST_ROWS.get(name)]
    return {
        "columns": {each: column(each) for each in frame.columns},
        "rows": [(row.get("id"), list(_cells(row))) for row in records(shown)],
        "left_out": len(frame) - len(shown),
        "folded": name in _FOLDED,
    }


def _cells(row: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each one's text, and for a number that is rounded there, what it is sorted by."""
    for name, value in row.items():
        text = column(name).text(value)
        short = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
        yield short, f"{value:.6g}" if value is not None and column(name).is_number else None
