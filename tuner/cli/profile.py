"""`tuner profile`, and the recording and the table that `tuner optimize` shares with it."""

import itertools
import math
import os
import shlex
import signal
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rich.table import Table

from tuner import settings
from tuner.cli.shared import report_file, say
from tuner.errors import ArgumentError, ProgramFailed
from tuner.files import write_text
from tuner.program.collector import Collector
from tuner.program.messages import Orders
from tuner.program.process import command_line, run_to_end
from tuner.program.profile import Profile, profile_of
from tuner.program.summary import Row, Summary, summarise, verdict
from tuner.tuning.display import INTERPRETER_NOTE, compact_table, console, print_wrapped

_NOTE_COLUMNS = 48  # what the table's other columns leave of a line
_LINGER_SECONDS = 10  # that the program's other processes get to end, after its first one has


@dataclass(frozen=True)
class Recording:
    collector: Collector
    profile: Profile
    program: str
    out: Path | None


def run_profile(arguments: Namespace) -> None:
    with recorded(arguments, Orders(takes_samples=False)) as recording:
        show(summarise(recording.profile, None), recording)


@contextmanager
def recorded(arguments: Namespace, orders: Orders) -> Iterator[Recording]:
    """Run the program to its end, and provide its record. On leaving, delete that, and raise if the program failed."""
    command = command_line(arguments.command, arguments.program, arguments.is_module)
    if arguments.duration is not None and not 0 < arguments.duration < math.inf:
        raise ArgumentError(f"--for: expected a number of seconds above 0, got {arguments.duration:g}")
    inputs = {"the database": arguments.db or settings.database()}
    out = None if arguments.out is None else report_file(arguments.out, inputs)
    name = shlex.quote(next(word for word in arguments.program if word != "--"))
    with _ending_on_signals(), tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        collector = Collector(Path(folder), orders)
        ending = run_to_end(command, Path(folder), arguments.db, arguments.duration)
        if running := collector.close(_LINGER_SECONDS):
            say(f"tuner: {running} of the program's processes still run, and may disturb the timings", stderr=True)
        profile = profile_of(collector.processes)
        failure = f"{name} ended with exit code {ending.status}" * bool(ending.status and not ending.was_asked_for)
        if not profile.launches:
            cause = f"{failure}, before it launched any" if failure else f"{name} launched no"
            raise ProgramFailed(f"{cause} Triton kernel", ending.status if failure else 2)
        yield Recording(collector, profile, name, out)
    if failure:
        raise ProgramFailed(f"{failure}; what it had launched until then was used", ending.status)


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that the recorded values are deleted."""

    def end(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, end)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def show(summary: Summary, recording: Recording) -> None:
    """Print the table, and write the file of `--out`."""
    if recording.out:
        from tuner.report.program import program_report

        write_text(recording.out, program_report(summary, recording.program, recording.out.suffix.lower()))
    out = console()
    out.print(_table(summary), soft_wrap=False)
    for sentence in summary.headline:
        print_wrapped(out, sentence)
    if not any(process.totals.gpu_times or process.totals.notice for process in recording.collector.processes):
        out.print(INTERPRETER_NOTE)
    if recording.out:
        out.print(f"wrote {recording.out}")


def _table(summary: Summary) -> Table:
    is_optimized = summary.expected_gain is not None
    table = compact_table("kernel, launch site" + " and change" * is_optimized)
    table.columns[0].overflow = "fold"
    for heading in ("calls", "GPU time", *("before, us", "after, us", "bits") * is_optimized):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in summary.kernels:
        notes = (
            textwrap.wrap(note, _NOTE_COLUMNS, subsequent_indent="  ", break_on_hyphens=False) for note in verdict(row)
        )
        lines = [_site(row["site"]), *itertools.chain(*notes)]
        text = "\n  ".join([row["name"], *filter(None, lines)])
        table.add_row(text, f"{row['calls']:,}", f"{row['share']:.1%}", *(_gain(row) if is_optimized else ()))
    for row in summary.others:
        table.add_row(f"not tuned here: {row['name']}", f"{row['calls']:,}", f"{row['share']:.1%}")
    return table


def _site(site: str | None) -> str | None:
    """Shorten the path of a file in the current folder."""
    return site and site.removeprefix(os.path.join(os.getcwd(), ""))


def _gain(row: Row) -> tuple[str, ...]:
    if not row["change"]:
        return (f"{row['before_us']:,.1f}",)
    bits = {True: "same", False: "change", None: "-"}[row["same_bits"]]
    return f"{row['before_us']:,.1f}", f"{row['after_us']:,.1f}", bits
