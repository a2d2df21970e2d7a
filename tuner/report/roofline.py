"""The report's roofline section. Each winner is stored with its ceiling, and the roofs are inferred from those."""

from typing import Any

import pandas as pd

from tuner.history.inspection import Inspector
from tuner.measure.ceiling import copied_share
from tuner.report.frames import ABOUT, Stored
from tuner.report.section import Section, rounded

_LEAST_COPY_RATE = 0.85  # as a share of the read bandwidth
_NOISE = 0.98  # the ratio by which the ceilings measured in two runs may differ
_SAME_UNIT = 0.1  # arithmetic roofs within this fraction of each other are merged
_COLUMNS = [*ABOUT, "mib", "flop_per_byte", "gflop_per_s", "gb_per_s", "ceiling_gb_per_s", "bound", "share_of_ceiling"]


def roofline(stored: Stored, inspector: Inspector) -> Section:
    won = stored.won
    points = won.assign(
        mib=won.min_bytes / 2**20,
        flop_per_byte=won.flops / won.min_bytes.where(won.min_bytes > 0),
        ceiling_gb_per_s=won.ceiling_bytes_per_s / 1e9,
    )
    listed, charts = points[points.listed].assign(bound=None), []
    for device, winners in listed.groupby("device"):
        listed.loc[winners.index, "bound"] = bounds = _bounds(winners, inspector)
        if not winners.interpreted.all():  # the interpreter has no ceiling
            charts.append(_chart(device, winners.assign(bound=bounds)))
    return Section("roofline", "How near the limit is it?", _answer(points), {"roofline": listed[_COLUMNS]}, charts)


def _bounds(winners: pd.DataFrame, inspector: Inspector) -> pd.Series:
    """Return whether "memory" or "arithmetic" bounds each of a device's winners, or None where that is unknown.

    A ceiling below the lowest rate that memory could give is set by arithmetic. The others count as memory-bound only
    if some operation declares no arithmetic, since otherwise even the highest ceiling may be set by arithmetic.
    """
    bytes_only = [name for name, target in inspector.targets.items() if not target.checks.arithmetic]
    ceiling, certain = winners.ceiling_gb_per_s, winners.operation.isin(bytes_only) & winners.ceiling_gb_per_s.notna()
    bounds = pd.Series([None] * len(winners), index=winners.index, dtype=object)
    if certain.any():
        bounds[ceiling.notna()] = "memory"
    for index, winner in winners[~certain & (winners.flops > 0) & ceiling.notna()].iterrows():
        problem = inspector.problem(winner.problem_key)
        copied = copied_share(problem) if problem else 1
        if winner.ceiling_gb_per_s < _NOISE * ceiling.max() / (1 + copied * (1 / _LEAST_COPY_RATE - 1)):
            bounds[index] = "arithmetic"
    return bounds


def _chart(device: str, winners: pd.DataFrame) -> dict[str, Any]:
    flat = (winners.ceiling_gb_per_s * winners.flop_per_byte)[winners.bound == "arithmetic"].dropna().sort_values()
    units = flat.groupby((flat > (1 + _SAME_UNIT) * flat.shift()).cumsum())
    series = ["flop_per_byte", "gflop_per_s", "mib", "gb_per_s", "share_of_ceiling", "ceiling_gb_per_s"]
    return {
        "device": device,
        "memory": rounded([winners.ceiling_gb_per_s.max()])[0],
        "memory_is_known": bool((winners.bound == "memory").any()),
        "arithmetic": rounded(units.median()),
        "operations": [
            {"name": name, "id": rows.id.tolist(), "bound": [bound or None for bound in rows.bound.fillna("")]}
            | {key: rounded(rows[key]) for key in series}
            for name, rows in winners.groupby("operation")
        ],
    }


def _answer(points: pd.DataFrame) -> str:
    sentences = []
    for device, winners in points.groupby("device"):
        if (shares := winners.share_of_ceiling.dropna()).empty:
            sentences.append(
                f"The winners on {device} have no ceiling, which takes a GPU, and for your own code flops=."
            )
        else:
            furthest = winners.loc[shares.idxmin()]
            sentences += [
                f"On {device} the median winner reaches {shares.median():.0%} of its ceiling.",
                f"The furthest from it, at {shares.min():.0%}, is {furthest.operation} of {furthest.problem}.",
            ]
    return " ".join(sentences) or "There is no winner yet."
