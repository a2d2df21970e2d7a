"""What did tuning gain? And, from a benchmark's figures, how does that compare with torch.compile?"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from tuner.report.frames import Stored
from tuner.report.section import Section, counted, geometric_mean

_COLUMNS = [
    *("id", "operation", "problem", "time_us", "spread_us", "speedup_over_default", "speedup_over_torch"),
    *("share_of_ceiling", "stale", "interpreted", "winner", "device", "toolchain"),
]


def gains(stored: Stored) -> Section:
    won = stored.won
    on_gpu = won[~won.interpreted.astype(bool)]
    shown = on_gpu if len(on_gpu) else won
    means = {"the default": shown.speedup_over_default, "torch": shown.speedup_over_torch}
    ratios = [f"{mean:.2f}x as fast as {name}" for name, each in means.items() if (mean := geometric_mean(each))]
    sentences = [f"Tuning has found a winner for {len(won):,} of {counted(len(stored.problems), 'problem')}."]
    if ratios:
        sentences.append(f"By the geometric mean, the winners are {' and '.join(ratios)}.")
    if stale := won.stale.notna().sum():
        sentences.append(f"Stale, since the source or the toolchain has changed: {stale:,}.")
    if interpreted := len(won) - len(on_gpu):
        sentences.append(f"Timed on Triton's interpreter, which does not tell what is fast on a GPU: {interpreted:,}.")
    table = won.assign(winner=won.instance)[_COLUMNS]
    return Section("gains", "What did tuning gain?", " ".join(sentences), {"gains": table})


def benchmark(rows: Sequence[dict[str, Any]]) -> Section:
    table = pd.DataFrame(rows)
    means = table.astype({"speedup_over_peers": float}).groupby("operation", sort=False).speedup_over_peers
    ratios = [f"{name} {mean:.2f}x" for name, each in means if (mean := geometric_mean(each))]
    answer = f"The speed-up over the faster of the two, by the geometric mean: {', '.join(ratios) or 'neither ran'}."
    return Section("benchmark", "How does it compare with eager torch and torch.compile?", answer, {"benchmark": table})
