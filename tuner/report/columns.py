"""The heading, format and explanation of each column in the report's tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.report.section import number

# These columns appear only in CSV and JSON. A search's timings are rougher than the final's, so showing them would
# give a problem two different best times. A config's stored name is shown as its source instead.
HIDDEN = ("first_us", "best_us", "winner", "other_winner", "instance")


class Column(NamedTuple):
    heading: str
    show: Callable[[Any], str] = str
    meaning: str = ""

    def text(self, value: Any) -> str:
        return "" if value is None else self.show(value)

    @property
    def is_number(self) -> bool:
        return self.show not in (str, _yes, _yes_or_no)


def _yes(value: bool) -> str:
    return "yes" if value else ""


def _yes_or_no(value: bool) -> str:
    return "yes" if value else "no"


_count, _ratio, _share = "{:,.0f}".format, "{:.2f}x".format, "{:.0%}".format
_DEFAULT = "The default runs without tuning, and for your own kernel it is the first config."

_COLUMNS = {
    "id": Column("#", "{:.0f}".format),
    "operation": Column("name"),
    "time_us": Column("time, µs", number, "The winner's median in the final, where the fastest few run side by side."),
    "spread_us": Column("spread, µs", number, "The interquartile range of those timings."),
    "speedup_over_default": Column("over default", _ratio, f"The default's time over the winner's. {_DEFAULT}"),
    "largest_speedup": Column("at most", _ratio, "The largest gain over the default."),
    "speedup_over_torch": Column(
        "over reference", _ratio, "The time of your reference, or for an operation of eager torch, over the winner's."
    ),
    "speedup_over_peers": Column("speed-up", _ratio, "The faster of eager and compiled, over our time."),
    "share_of_ceiling": Column(
        "of ceiling", _share, "The ceiling is the least time that this GPU's measured bandwidth and arithmetic allow."
    ),
    "winner_source": Column("winner", str, "The fastest correct config, as you would write it in your code."),
    "other_source": Column("winner there"),
    "noisy": Column(
        "noisy", _yes, "The spread is over a quarter of the time, so the time and the gains are unreliable."
    ),
    "tflop_per_s": Column("TFLOP/s", number),
    "version": Column("version", str, "Of the code. Without --import, the one that ran last counts as current."),
    "configs": Column("of configs", _count),
    "stale": Column("stale", str, "What has changed since: the source, the checks, or the toolchain's versions."),
    "interpreted": Column("interpreted", _yes, "Timed on Triton's interpreter, and not on a GPU."),
    "mib": Column("MiB", number, "The fewest bytes that must move."),
    "flop_per_byte": Column("FLOP a byte", number),
    "gflop_per_s": Column("GFLOP/s", number),
    "gb_per_s": Column("GB/s", number),
    "ceiling_gb_per_s": Column("ceiling, GB/s", number),
    "bound": Column("bound by", str, "Whether bandwidth or arithmetic sets the ceiling."),
    "verdict": Column(
        "verdict",
        str,
        "A search that levelled off had stopped gaining. One that gained late or was cut short may gain more.",
    ),
    "trials": Column("trials", _count, "A trial compiles, verifies and times one config."),
    "seconds": Column("seconds", number),
    "found_at_trial": Column("found at trial", _count, "When the search came within 1% of its best."),
    "found_at_s": Column("found after, s", number),
    "importance": Column("importance", _share, "The parameter's share in the differences of speed among the trials."),
    "family": Column("family", str, "One kernel of a built-in operation, with its parameters."),
    "rule": Column("rule", str, "A condition that is checked before anything is compiled."),
    "status": Column("status", str, "wrong: another result. resources: too large for the GPU. Or a crash or an error."),
    "source": Column("config"),
    "other_us": Column("there, µs", number),
    "slowdown": Column("time over theirs", _ratio),
    **{f"{side}_us": Column(f"{side}, µs", number) for side in ("tuner", "eager", "compiled")},
    **{name: Column(name, _count) for name in ("failed", "problems", "refused", "winners")},
    "stale_winners": Column("stale", _count),
    "name": Column("kernel"),
    "site": Column("launched at"),
    "calls": Column("calls", _count, "Replays of CUDA graphs are included."),
    "share": Column("GPU time", "{:.1%}".format, "Its share of all that the program ran on the GPU."),
    "before_us": Column("before, µs", number, "The mean time of a call in the recorded run."),
    "after_us": Column("after, µs", number, "That time, with the gain that was measured on the recorded calls."),
    "same_bits": Column("same bits", _yes_or_no, "Whether the results on the recorded calls have the very same bits."),
    "change": Column("change", str, "What to write at the launch, for the calls that take most of its time."),
    "out_of": Column("out of", _count),
}


def column(name: str) -> Column:
    return _COLUMNS.get(name) or Column(name.replace("_", " "))
