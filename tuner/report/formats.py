"""Render a report's tables as Markdown, CSV or JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from tuner.csv_files import as_text, csv_text
from tuner.report.columns import HIDDEN, column
from tuner.report.section import Report, records
from tuner.text import printable

_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is not markup
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def as_json(report: Report) -> str:
    answers = {section.name: section.answer for section in report.sections}
    tables = {name: records(frame) for name, frame in report.tables.items()}
    about = {
        "database": report.database,
        "notice": report.notice,
        "headline": " ".join(report.headline),
        "answers": answers,
    }
    return json.dumps(about | tables, indent=2) + "\n"


def as_csv(report: Report) -> str:
    """Render all tables under one CSV header, with the name of each row's table in the first column."""
    names = list(dict.fromkeys(name for frame in report.tables.values() for name in frame.columns))
    rows = (
        [table, *(_cell(row.get(name)) for name in names)]
        for table, frame in report.tables.items()
        for row in records(frame)
    )
    return csv_text([["table", *names], *rows])


def _cell(value: Any) -> Any:
    return as_text(printable(value)) if isinstance(value, str) else value


def as_markdown(report: Report) -> str:
    blocks = ["# Tuning report", *map(_escaped, [report.notice or f"From {report.database}.", *report.headline])]
    for section in report.shown:
        blocks += [f"## {_escaped(section.question)}", _escaped(section.answer)]
        for name, frame in section.tables.items():
            if len(frame):
                blocks += [f"### {name.capitalize()}"] * (len(section.tables) > 1) + ["\n".join(_lines(frame))]
    return "\n\n".join(blocks) + "\n"


def _lines(frame: pd.DataFrame) -> Iterator[str]:
    columns = {name: column(name) for name in frame.columns if name not in HIDDEN}
    yield f"| {' | '.join(kind.heading for kind in columns.values())} |"
    yield f"| {' | '.join('---:' if kind.is_number else '---' for kind in columns.values())} |"
    for row in records(frame):
        yield f"| {' | '.join(_escaped(kind.text(row[name])) for name, kind in columns.items())} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())).translate(_ENTITIES)


TEXT_FORMATS = {".md": as_markdown, ".csv": as_csv, ".json": as_json}
