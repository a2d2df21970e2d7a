"""`tuner report`: summarise the stored results as HTML, Markdown, CSV or JSON."""

import gc
import sys
from argparse import Namespace
from pathlib import Path

from tuner import registry
from tuner.bench.figures import overview, read_figures
from tuner.cli.shared import database_of, most_slowdown, report_file
from tuner.errors import ArgumentError
from tuner.files import write_text
from tuner.history.inspection import Inspector
from tuner.report import formats
from tuner.report.advice import next_steps
from tuner.report.comparison import comparison
from tuner.report.failures import failures
from tuner.report.frames import Stored, load
from tuner.report.gains import benchmark, gains, headline
from tuner.report.page import MOST_LISTED, as_html
from tuner.report.parameters import parameters
from tuner.report.roofline import roofline
from tuner.report.searches import searches
from tuner.report.section import Report, Section, counted, number, records
from tuner.report.studies import write_studies
from tuner.storage.database import Database
from tuner.text import one_line
from tuner.workers.executor import default_executor


def run_report(arguments: Namespace) -> None:
    gc.freeze()  # otherwise the garbage collector rescans every imported object, many times, as the tables grow
    try:
        _report(arguments)
    finally:
        gc.unfreeze()


def _report(arguments: Namespace) -> None:
    database, allowed, inspector = (
        database_of(arguments),
        most_slowdown(arguments),
        registry.inspector(default_executor()),
    )
    out = _output_path(arguments, database)
    is_page = out and out.suffix.lower() == ".html" and not arguments.json and arguments.optuna is None
    stored = load(database, inspector, arguments.only, MOST_LISTED if is_page else None)
    extra_sections = []
    if arguments.against is not None:
        extra_sections.append(comparison(stored, _load_baseline(arguments, inspector), allowed))
    measured = [] if arguments.bench is None else overview(read_figures(Path(arguments.bench).expanduser()))
    if measured:
        extra_sections.append(benchmark(measured))
    exported = None if arguments.optuna is None else write_studies(stored, arguments.optuna)
    searched = searches(stored)
    sections = gains(stored), roofline(stored, inspector), searched, parameters(stored), failures(stored, inspector)
    steps, notice = next_steps(stored, searched.tables["searches"]), _notice(stored, arguments.only)
    report = Report([*sections, *extra_sections], stored.name, headline(stored, measured), steps, notice)

    def say(text: str) -> None:
        print(one_line(text), file=sys.stderr if arguments.json else sys.stdout)

    if arguments.json:
        print(formats.as_json(report), end="")
    for line in [report.notice] if report.notice else [] if arguments.json else report.headline:
        say(line)
    for section in [] if arguments.json else report.shown:
        say(f"{section.question} {section.answer}")
        for line in _regressions(section):
            say(line)
    if out:
        is_html = out.suffix.lower() == ".html"
        write_text(out, as_html(report, stored) if is_html else formats.TEXT_FORMATS[out.suffix.lower()](report))
        say(f"wrote {out}")
    if exported:
        storage, studies, added = exported
        say(f"{counted(studies, 'search')} with {counted(added, 'new trial')} for: optuna-dashboard {storage}")


def _output_path(arguments: Namespace, database: Database) -> Path | None:
    if arguments.out is None and arguments.json:
        return None
    name = "report.html" if arguments.out is None else arguments.out
    inputs = {f"that of --{option}": getattr(arguments, option) for option in ("against", "bench", "optuna")}
    return report_file(name, {"the database": database.name, **inputs})


def _load_baseline(arguments: Namespace, inspector: Inspector) -> Stored:
    other = load(Database(arguments.against), inspector, arguments.only, most_listed=0)
    if other.won.empty:
        which = f" that --only {arguments.only!r} keeps" if arguments.only else ", or does not exist"
        raise ArgumentError(f"--against: {other.name} has no winner{which}")
    return other


def _notice(stored: Stored, only: str | None) -> str | None:
    if len(stored.problems):
        return None
    if only:
        return f"{stored.name} has no problem with {only!r} in its operation, label or device."
    example = "tuner tune reduce --shape 64x1000 --dims 1"
    return f"{stored.name} has no results yet. Tune something, as with `{example}`, or name another database with --db."


def _regressions(section: Section) -> list[str]:
    rows = records(section.tables["comparison"]) if section.name == "comparison" else []
    return [
        f"  {row['slowdown']:.2f}x  {row['operation']} of {row['problem']} on {row['device']}: "
        f"{number(row['time_us'])} us against {number(row['other_us'])}"
        for row in rows
        if row["verdict"] == "slower"
    ]
