"""The progress bar and the table of winners. Users' text is never read as markup."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tuner.core.names import family_of, short_name
from tuner.storage.records import Trial
from tuner.text import printable

COLUMNS = 100
INTERPRETER_NOTE = "These are interpreter timings: they show that tuning works, not which kernel is fast on a GPU."


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def console(*, stderr: bool = False) -> Console:
    plain = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    plain.width = min(plain.width, COLUMNS) if plain.is_terminal else COLUMNS
    return plain


def compact_table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


class SearchProgress:
    """Shows progress as a bar on a terminal, or in a log as a line at the start of each problem."""

    def __init__(self, problems: int, quiet: bool) -> None:
        self._problems, self._quiet = problems, quiet
        self._console = console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[best]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )

    @contextmanager
    def showing(self, number: int, label: str, trials: Sequence[Trial], total: int) -> Iterator[Callable[..., None]]:
        """Show a bar for each GPU's problem while it is searched. Yields a function to call with the trials so far."""
        title = printable(f"[{number}/{self._problems}] {label}")
        row = self._bar.add_task(title, total=total, best="")

        def update(trials: Sequence[Trial]) -> None:
            best = min((trial.time_us for trial in trials if trial.time_us), default=None)
            self._bar.update(row, completed=len(trials), best=f"best {_time(best)}" if best else "")

        update(trials)
        self._bar.start()
        if self._bar.disable and not self._quiet:
            self._console.print(f"{title}: {len(trials)} trials stored, up to {total - len(trials)} to go")
        try:
            yield update
        finally:
            self._bar.remove_task(row)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def print_winners(out: Console, summaries: Sequence[Mapping[str, Any]]) -> None:
    """Print a table of figures for each operation and device, and then how each winner differs from its default."""
    groups: dict[str, list[tuple[int, Mapping[str, Any]]]] = {}
    for number, summary in enumerate(summaries, 1):
        groups.setdefault(f"{summary['operation']} on {summary['device']} ({summary['toolchain']})", []).append(
            (number, summary)
        )
    for title, group in groups.items():
        table = compact_table("#", "problem")
        table.columns[1].overflow = "fold"
        for heading in ("time", "GB/s", "of ceiling", "vs default", "vs torch"):
            table.add_column(heading, justify="right", no_wrap=True)
        for number, summary in group:
            table.add_row(
                str(number),
                summary["problem"] + (f" (stale: {summary['stale']})" if summary.get("stale") else ""),
                _time(summary["time_us"]),
                format(summary["gb_per_s"], ",.0f" if summary["gb_per_s"] >= 100 else ".3g"),
                optional("{:.0%}", summary["share_of_ceiling"]),
                optional("{:.2f}x", summary["speedup_over_default"]),
                optional("{:.2f}x", summary["speedup_over_torch"]),
            )
        print_wrapped(out, title)
        out.print(table, soft_wrap=False)
        for number, summary in group:
            name, default = summary["instance"], summary["default_instance"]
            is_variant = default not in (None, name) and family_of(name) == family_of(default)
            values = {default: summary["default_config"] or {}, name: summary["config"]}
            changes = short_name(name, default, values.__getitem__)
            print_wrapped(out, f"winner {number}: {'the default with ' * is_variant}{changes}")
            if summary.get("invalid"):
                print_wrapped(out, f"  the stored winner is invalid, and calls ignore it: {summary['invalid']}")
            failures = summary.get("failures", ())
            for status, count in Counter(failure["status"] for failure in failures).items():
                reason = next(failure["reason"] for failure in failures if failure["status"] == status)
                print_wrapped(out, f"  {count} failed as {status}, the first because: {reason}")
        out.print()
    if any(summary["interpreted"] for summary in summaries):
        out.print(INTERPRETER_NOTE)


def print_wrapped(out: Console, text: str) -> None:
    """Print text wrapped to the console's width, with every line after the first indented."""
    out.print("\n".join(textwrap.wrap(printable(text), out.width, subsequent_indent="    ", break_on_hyphens=False)))


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 10_000 else f"{microseconds / 1000:,.0f} ms"


def optional(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)
