"""Render a report as one self-contained HTML page. page.js filters and sorts, and charts.js draws."""

import base64
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from tuner.core.names import UNCHANGED
from tuner.report.columns import HIDDEN, Column, column
from tuner.report.frames import Stored
from tuner.report.gains import by_name
from tuner.report.parameters import why_no_chart
from tuner.report.section import Report, records

MOST_LISTED = 1000  # problems that get their own rows and charts. The other formats list every problem
MOST_ROWS = 2000  # per table
_MOST_CHARACTERS = 400  # per cell
_FOLDED = ("roofline", "importances", "refusals")  # tables that start collapsed
_ROW_HEADING = ("id", "operation", "problem")  # the columns that make up a row's heading
_FIRST = ("verdict", "status", "bound")
_CONFIGS = ("winner_source", "other_source", "source")
_MOST_SOURCE = 4000  # characters of a config
_WORD = re.compile(r"[^,(]+[,(]?|.")  # a part of a config, within which no line should break
_SCRIPTS = ("charts.js", "page.js")

Row = dict[str, Any]


def as_html(report: Report, stored: Stored) -> str:
    assets = {
        name: files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS)
    }
    charts = {section.name: section.charts for section in report.sections if section.charts}
    scripts = [*[get_plotlyjs()] * bool(charts), *(assets[name] for name in _SCRIPTS)] if report.shown else []
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    problems = stored.problems
    listed = {
        row["id"]: row for row in records(problems[problems.listed][[*_ROW_HEADING, "device", "instance", "default"]])
    }
    tables = {"names": by_name(stored), **report.tables}
    return environment.from_string(assets["page.html"]).render(
        report=report,
        tables={name: _table(name, frame, listed) for name, frame in tables.items()},
        total=len(problems),
        data={"problems": _problems(listed, why_no_chart(stored)), **charts},
        style=assets["page.css"],
        scripts=scripts,
        # The page's policy lets no other script run, and lets nothing be fetched.
        digests=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _problems(listed: Mapping[int, Row], no_chart: Mapping[int, str]) -> dict[int, Row]:
    """Return each problem's title and the text that the filter matches: full winner, default's family and device."""
    several_devices = len({row["device"] for row in listed.values()}) > 1
    return {
        number: {
            "title": _cut(f"#{number} {row['operation']} {row['problem']}" + f" on {row['device']}" * several_devices),
            "name": _cut(row["operation"]),
            "words": _cut(f"{row['instance'] or ''} {(row['default'] or '').partition(':')[0]} {row['device']}"),
            "no_chart": no_chart[number],
        }
        for number, row in listed.items()
    }


def _table(name: str, frame: pd.DataFrame, listed: Mapping[int, Row]) -> dict[str, Any]:
    """Prepare a table for the template.

    To fit the window, empty columns are left out, and a device or toolchain that all rows share is shown once.
    """
    rows = records(frame[:MOST_ROWS])
    numbers = {(row["operation"], row["problem"], row["device"]): number for number, row in listed.items()}
    filled = [field for field in frame.columns if any(column(field).text(row[field]) for row in rows)]
    shared = [
        field for field in filled if field.endswith(("device", "toolchain")) and len({row[field] for row in rows}) == 1
    ]
    names = [field for field in filled if field not in (*_ROW_HEADING, *HIDDEN, *shared)]
    columns = {field: column(field) for field in sorted(names, key=lambda field: field not in _FIRST)}

    if name == "comparison" and "verdict" in columns:
        columns["verdict"] = Column("verdict")

    def shown(row: Row) -> Row:
        number: Any = row.get("id") or numbers.get((row["operation"], row.get("problem"), row.get("device")))
        return {
            "id": number if number in listed else None,
            "number": f"#{number}" if number else "",
            "name": _cut(row["operation"]),
            "problem": _cut(row.get("problem") or ""),
            "cells": [_cell(field, kind, row[field]) for field, kind in columns.items()],
        }

    return {
        "columns": columns,
        "heading": "problem" if "problem" in frame else "name",
        "rows": list(map(shown, rows)),
        "shared": [(column(field).heading, _cut(rows[0][field])) for field in shared],
        "left_out": len(frame) - len(rows),
        "folded": name in _FOLDED,
    }


def _cell(name: str, kind: Column, value: Any) -> tuple[str | list[str], str | None]:
    """Return a cell's text, or the parts of a config, and for a number a more precise value to sort by."""
    if name in _CONFIGS and value and value != UNCHANGED:
        return _WORD.findall(_cut(value, _MOST_SOURCE)), None
    return _cut(kind.text(value)), f"{value:.6g}" if value is not None and kind.is_number else None


def _cut(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[:most]}…"
