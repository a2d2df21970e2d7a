"""Render the result of `tuner profile` or `tuner optimize` as HTML, Markdown, CSV or JSON."""

import json
from importlib.resources import files

import jinja2
import pandas as pd

from tuner.program.summary import Summary, verdict
from tuner.report.columns import column
from tuner.report.formats import TEXT_FORMATS
from tuner.report.section import Report, Section, records

_COLUMNS = ("name", "site", "calls", "share", "before_us", "after_us", "same_bits", "change")


def program_report(summary: Summary, database: str, ending: str) -> str:
    """Return the text of a file with this ending."""
    if ending == ".json":
        return json.dumps(vars(summary), indent=2) + "\n"
    rows = [
        row | {"change": "; ".join(verdict(row)), "same_bits": row["same_bits"] if row["change"] else None}
        if "keys" in row
        else row
        for row in summary.kernels
    ]
    kernels = pd.DataFrame([{name: row[name] for name in _COLUMNS if name in row} for row in rows])
    tables = {"kernels": kernels, "others": pd.DataFrame(summary.others)}
    section = Section("kernels", "Which kernels take the GPU's time?", " ".join(summary.headline), tables)
    if ending != ".html":
        return TEXT_FORMATS[ending](Report([section], database, [], []))
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("program.html", "page.css"))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template).render(
        section=section,
        headline=summary.headline,
        columns={name: column(name) for name in kernels.columns},
        rows=[row for table in tables.values() for row in records(table)],
        style=style,
    )
