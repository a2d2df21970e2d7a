"""The console and the table of winners. Users' text is never read as markup."""

import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuner.core.names import LISTED, family_of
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


def print_winners(out: Console, summaries: Sequence[Mapping[str, Any]]) -> None:
    """Print one table with a row for each winner. Under a row stands its whole config, on one line for copying."""
    if not summaries:
        return
    names = _short_names({summary["operation"] for summary in summaries})
    places = {(summary["device"], summary["toolchain"]) for summary in summaries}
    columns = {heading: list(map(show, summaries)) for heading, show in _FIGURES.items()}
    if any(family_of(summary["instance"]) == LISTED and summary["speedup_over_torch"] for summary in summaries):
        columns["vs reference"] = columns.pop("vs torch")
    columns = {heading: [heading, *texts] for heading, texts in columns.items() if set(texts) != {"-"}}
    widths = [max(map(len, texts)) for texts in columns.values()]
    heading, *figures = ("  ".join(map(str.rjust, row, widths)) for row in zip(*columns.values(), strict=True))
    title = [*names] * (len(names) == 1) + ["{} ({})".format(*place) for place in places if len(places) == 1]
    print_wrapped(out, " on ".join(title))
    out.print(f"{heading}  {'name, ' * (len(names) > 1)}problem and config", style="bold")
    for row, summary in zip(figures, summaries, strict=True):
        words = [names[summary["operation"]]] * (len(names) > 1) + [summary["problem"]]
        words += ["on {device} ({toolchain})".format(**summary)] * (len(places) > 1)
        out.print(f"{row}  {' '.join([*words, *(f'({mark})' for mark in _marks(summary))])}")
        out.print(f"    {summary['source']}")
        if summary.get("invalid"):
            print_wrapped(out, f"    the stored winner is invalid, and calls ignore it: {summary['invalid']}")
        failures = summary.get("failures", ())
        for status, count in Counter(failure["status"] for failure in failures).items():
            reason = next(failure["reason"] for failure in failures if failure["status"] == status)
            print_wrapped(out, f"    {count} failed as {status}, the first because: {reason}")
    if any(summary["interpreted"] for summary in summaries):
        out.print(INTERPRETER_NOTE)


_FIGURES: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "time": lambda summary: duration_text(summary["time_us"]),
    "GB/s": lambda summary: _rate(summary["gb_per_s"]),
    "TFLOP/s": lambda summary: _rate(summary["gflop_per_s"] / 1000),
    "of ceiling": lambda summary: optional("{:.0%}", summary["share_of_ceiling"]),
    "vs default": lambda summary: optional("{:.2f}x", summary["speedup_over_default"]),
    "vs torch": lambda summary: optional("{:.2f}x", summary["speedup_over_torch"]),
}


def _rate(value: float) -> str:
    return format(value, ",.0f" if value >= 100 else ".3g") if value else "-"


def _short_names(names: Collection[str]) -> dict[str, str]:
    """Leave out each kernel's module, unless another kernel has the same name."""
    counts = Counter(name.rpartition(".")[2] for name in names)
    return {name: name if counts[last := name.rpartition(".")[2]] > 1 else last for name in names}


def _marks(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary.get("version"):
        yield summary["version"]
    if summary.get("stale"):
        yield f"stale: {summary['stale']}"
    if summary["noisy"]:
        yield f"noisy: the spread is {duration_text(summary['spread_us'])}"


def print_wrapped(out: Console, text: str) -> None:
    """Print text wrapped to the console's width, with every line after the first indented."""
    out.print("\n".join(textwrap.wrap(printable(text), out.width, subsequent_indent="    ", break_on_hyphens=False)))


def duration_text(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 10_000 else f"{microseconds / 1000:,.0f} ms"


def optional(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)
