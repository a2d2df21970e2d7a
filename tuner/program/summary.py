"""The result of `tuner profile` and `tuner optimize`: a row for each kernel and line, and the sentences around them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.program.messages import KernelId
from tuner.program.profile import Launches, Profile

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What becomes of a share of one key's calls."""

    label: str = ""
    share: float = 1
    change: dict[str, Any] = field(default_factory=dict)
    ratio: float = 1  # of their time afterwards to their time before
    same_bits: bool | None = None
    reason: str | None = None  # why they stay as they are


Outcomes = Mapping[tuple[KernelId, str], Sequence[Outcome]]  # by kernel and key


@dataclass(frozen=True)
class Summary:
    """The fields of the commands' JSON."""

    headline: list[str]
    gpu_us: float
    expected_gain: float | None  # the program's GPU time before, over that afterwards
    kernels: list[Row]
    others: list[Row]


def summarise(profile: Profile, outcomes: Outcomes | None) -> Summary:
    """Sum up a profile, with the outcomes of `optimize` if there are any."""
    total, by_site = profile.total_us, defaultdict(list)
    for launches in profile.launches:
        by_site[launches.kernel, launches.site].append(launches)
    groups = sorted(by_site.values(), key=lambda group: -sum(launches.gpu_us for launches in group))
    kernels = [_row(group, total, outcomes) for group in groups]
    others = [
        {"name": name, "calls": calls, "share": time / total if total else 0}
        for name, (calls, time) in profile.others.items()
    ]
    share = sum(row["share"] for row in kernels)
    headline = [f"Triton's kernels take {share:.0%} of the program's {_duration(total)} on the GPU.", *profile.notices]
    if outcomes is None:
        return Summary(headline, total, None, kernels, others)
    saved = sum(row["share"] * (1 - row["after_us"] / row["before_us"]) for row in kernels if row["before_us"])
    gain = 1 / (1 - saved)
    if any(row["change"] for row in kernels):
        headline.append(
            f"Under `tuner run`, expect them to be {share / (share - saved) if share else 1:.2f}x as fast, "
            f"and all its work on the GPU {gain:.2f}x."
        )
    else:
        headline.append("This run has found nothing to change.")
    return Summary(headline, total, gain, kernels, others)


def _row(group: Sequence[Launches], total_us: float, outcomes: Outcomes | None) -> Row:
    first, calls, time = group[0], sum(part.calls for part in group), sum(part.gpu_us for part in group)
    row = {"name": first.kernel.name.rpartition(".")[2], "module": first.kernel.module}
    about = {**row, "site": first.site, "calls": round(calls), "share": time / total_us if total_us else 0}
    if outcomes is None:
        return about
    parts = [(part, outcome) for part in group for outcome in outcomes[part.kernel, part.key]]
    parts.sort(key=lambda pair: -pair[0].gpu_us * pair[1].share)
    changed = [outcome for _, outcome in parts if outcome.change]
    after = sum(part.gpu_us * outcome.share * outcome.ratio for part, outcome in parts)
    bits = {outcome.same_bits for outcome in changed}
    return about | {
        "before_us": time / max(calls, 1),
        "after_us": after / max(calls, 1) if changed else time / max(calls, 1),
        "change": changed[0].change if changed else {},
        "same_bits": False if False in bits else None if None in bits else True,
        "reason": next((outcome.reason for _, outcome in parts if outcome.reason), None),
        "keys": [
            {
                "key": outcome.label,
                "calls": round(part.calls * outcome.share),
                "share": part.gpu_us * outcome.share / total_us if total_us else 0,
                "gain": 1 / outcome.ratio,
                **{name: getattr(outcome, name) for name in ("change", "same_bits", "reason")},
            }
            for part, outcome in parts
        ],
    }


def _duration(microseconds: float) -> str:
    return f"{microseconds / 1e6:,.1f} s" if microseconds >= 1e6 else f"{microseconds / 1e3:.3g} ms"


def change_text(change: Mapping[str, Any]) -> str:
    """Write a change as the keywords of a launch."""
    return ", ".join(f"{name}={value!r}" for name, value in change.items())


def verdict(row: Row) -> list[str]:
    """Say what to write at a row's launch to make its change permanent, and why any of its keys were left."""
    keys = row.get("keys", ())
    changes = [change_text(key["change"]) for key in keys if key["change"]]
    reasons = dict.fromkeys(key["reason"] for key in keys if key["reason"])
    lines = []
    for change in dict.fromkeys(changes):
        count = changes.count(change)
        lines.append(change + f" for {count} of {len(keys)} keys" * (count < len(keys)))
    for reason in reasons:
        count = sum(key["reason"] == reason for key in keys)
        lines.append(f"left{f' for {count} of {len(keys)} keys' * (count < len(keys))}: {reason}")
    return lines
