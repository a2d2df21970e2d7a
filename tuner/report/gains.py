"""The report's sections on what tuning gained, and on how a benchmark's results compare with torch.compile."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from tuner.report.frames import DECORATED, HARD_CODED, OPERATION, Stored
from tuner.report.section import Section, counted, geometric_mean

_COLUMNS = [
    *("id", "operation", "problem", "time_us", "spread_us", "noisy", "tflop_per_s", "speedup_over_default"),
    *("speedup_over_torch", "share_of_ceiling", "version", "stale", "interpreted", "winner", "winner_source"),
    *("device", "toolchain"),
]

Rows = Sequence[dict[str, Any]]


def _timed(stored: Stored) -> pd.DataFrame:
    """Return the winners that were timed on a GPU, or all winners if only the interpreter was used."""
    won = stored.won
    return won if won.interpreted.all() else won[~won.interpreted]


def gains(stored: Stored) -> Section:
    won, timed = stored.won, _timed(stored)
    is_operation = timed.kind == OPERATION
    means = {"the default": timed.speedup_over_default, "eager torch": timed.speedup_over_torch[is_operation]}
    means["the reference"] = timed.speedup_over_torch[~is_operation]
    ratios = [
        f"{mean:.2f}x as fast as {name}" for name, speedups in means.items() if (mean := geometric_mean(speedups))
    ]
    sentences = [f"Tuning has found a winner for {len(won):,} of {counted(len(stored.problems), 'problem')}."]
    if ratios:
        subject = "It is" if len(timed) == 1 else "By the geometric mean, the winners are"
        sentences.append(f"{subject} {' and '.join(ratios)}.")
    if stale := won.stale.notna().sum():
        sentences.append(f"The source or the toolchain has changed since the tuning of {counted(stale, 'problem')}.")
    if interpreted := won.interpreted.sum():
        sentences.append(
            f"Triton's interpreter timed {counted(interpreted, 'problem')}, and says nothing of a GPU's speed."
        )
    if noisy := won.noisy.sum():
        sentences.append(
            f"The timings of {counted(noisy, 'problem')} spread too widely to rely on, and are marked noisy."
        )
    listed = won[won.listed]
    rates = listed.gflop_per_s.where(listed.flops > 0) / 1000
    table = listed.assign(winner=listed.instance, winner_source=stored.sources(listed), tflop_per_s=rates)
    return Section("gains", "What did tuning gain?", " ".join(sentences), {"gains": table[_COLUMNS]})


def by_name(stored: Stored) -> pd.DataFrame:
    """Return a row for each kernel, function or operation on each GPU model, aggregated over its problems."""
    problems = stored.problems.assign(failed=stored.problems.id.map(stored.failures.groupby("id").trials.sum()))
    return problems.groupby(["operation", "device"], as_index=False).agg(
        kind=("kind", "first"),
        problems=("id", "size"),
        winners=("instance", "count"),
        speedup_over_default=("speedup_over_default", geometric_mean),
        largest_speedup=("speedup_over_default", "max"),
        speedup_over_torch=("speedup_over_torch", geometric_mean),
        share_of_ceiling=("share_of_ceiling", "median"),
        stale_winners=("stale", "count"),
        failed=("failed", "sum"),
    )


def headline(stored: Stored, measured: Rows) -> list[str]:
    """Summarise the gains over the strongest baseline that was timed: compiled torch, eager torch, or the default."""
    timed, sentences = _timed(stored), []
    if rows := [row for row in measured if row["speedup_over_peers"]]:
        frame = pd.DataFrame(rows).astype({"eager_us": float, "compiled_us": float})
        peers = (
            frame[["eager_us", "compiled_us"]]
            .idxmin(axis=1)
            .map({"eager_us": "eager torch", "compiled_us": "torch.compile"})
        )
        strongest = "the faster of eager torch and torch.compile" if frame.compiled_us.notna().any() else "eager torch"
        sentences.append(_gain(frame, "speedup_over_peers", "In the benchmark", strongest, peers))
    elif len(with_torch := timed[timed.kind == OPERATION].dropna(subset="speedup_over_torch")):
        sentences.append(_gain(with_torch, "speedup_over_torch", "Where torch competes", "eager torch"))
        sentences[-1] += " torch.compile was not timed; `tuner bench` does that."
    groups = {
        ("For a program's launches", "what their authors wrote"): timed.kind == HARD_CODED,
        ("For your own code", "the first config"): timed.kind == DECORATED,
        ("Elsewhere", "the default"): (timed.kind == OPERATION) & timed.speedup_over_torch.isna(),
    }
    for (place, peer), is_in in groups.items():
        if len(group := timed[is_in].dropna(subset="speedup_over_default")):
            sentences.append(
                _gain(group, "speedup_over_default", "On the interpreter" if group.interpreted.all() else place, peer)
            )
    return sentences


def _gain(rows: pd.DataFrame, column: str, place: str, peer: str, peers: pd.Series | None = None) -> str:
    best = rows.loc[index := rows[column].idxmax()]
    problem, mean = f"{best.operation.rpartition('.')[2]} at {best.problem}", geometric_mean(rows[column]) or 0
    if len(rows) == 1:
        return f"{place}, {problem} is {mean:.2f}x as fast as {peer}."
    return (
        f"{place}, the winners are {mean:.2f}x as fast as {peer}, by the geometric mean of {len(rows):,} problems. "
        f"The largest gain is {best[column]:.2f}x over {peer if peers is None else peers[index]}, for {problem}."
    )


def benchmark(rows: Rows) -> Section:
    table = pd.DataFrame(rows)
    means = table.astype({"speedup_over_peers": float}).groupby("operation", sort=False).speedup_over_peers
    ratios = [f"{name} {mean:.2f}x" for name, speedups in means if (mean := geometric_mean(speedups))]
    answer = f"The speed-up over the faster of the two, by the geometric mean: {', '.join(ratios) or 'neither ran'}."
    return Section("benchmark", "How does it compare with eager torch and torch.compile?", answer, {"benchmark": table})
