"""How near the limit is it? A winner's ceiling is stored with it, and the roofs are inferred from those ceilings."""

from typing import Any

import pandas as pd

from tuner.history.inspection import Inspector
from tuner.measure.ceiling import copied_share
from tuner.report.frames import ABOUT, Stored
from tuner.report.section import Section, rounded

_LEAST_COPY_RATE = 0.85  # of a read's
_NOISE = 0.98  # between the ceilings that two runs measure
_SAME_UNIT = 0.1  # flat roofs that are this close are one
_COLUMNS = [*ABOUT, "mib", "flop_per_byte", "gflop_per_s", "gb_per_s", "ceiling_gb_per_s", "bound", "share_of_ceiling"]


def roofline(stored: Stored, inspector: Inspector) -> Section:
    won = stored.won
    points = won.assign(
        mib=won.min_bytes / 2**20,
        flop_per_byte=won.flops / won.min_bytes.where(won.min_bytes > 0),
        ceiling_gb_per_s=won.ceiling_bytes_per_s / 1e9,
    )
    listed, charts = points[points.listed].assign(bound=None), []
    for device, own in listed.groupby("device"):
        listed.loc[own.index, "bound"] = bounds = _bounds(own, inspector)
        if not own.interpreted.all():  # the interpreter has no limit to be near
            charts.append(_chart(device, own.assign(bound=bounds)))
    return Section("roofline", "How near the limit is it?", _answer(points), {"roofline": listed[_COLUMNS]}, charts)


def _bounds(own: pd.DataFrame, inspector: Inspector) -> pd.Series:
    """A ceiling under the least that memory could give is set by arithmetic. If all state some, any may be."""
    bytes_only = [name for name, each in inspector.targets.items() if not each.checks.arithmetic]
    ceiling, certain = own.ceiling_gb_per_s, own.operation.isin(bytes_only) & own.ceiling_gb_per_s.notna()
    bounds = pd.Series([None] * len(own), index=own.index, dtype=object)
    if certain.any():
        bounds[ceiling.notna()] = "memory"
    for at, each in own[~certain & (own.flops > 0) & ceiling.notna()].iterrows():
        problem = inspector.problem(each.problem_key)
        copied = copied_share(problem) if problem else 1
        if each.ceiling_gb_per_s < _NOISE * ceiling.max() / (1 + copied * (1 / _LEAST_COPY_RATE - 1)):
            bounds[at] = "arithmetic"
    return bounds


def _chart(device: str, own: pd.DataFrame) -> dict[str, Any]:
    flat = (own.ceiling_gb_per_s * own.flop_per_byte)[own.bound == "arithmetic"].dropna().sort_values()
    units = flat.groupby((flat > (1 + _SAME_UNIT) * flat.shift()).cumsum())
    series = ["flop_per_byte", "gflop_per_s", "mib", "gb_per_s", "share_of_ceiling", "ceiling_gb_per_s"]
    return {
        "device": device,
        "memory": rounded([own.ceiling_gb_per_s.max()])[0],
        "memory_is_known": bool((own.bound == "memory").any()),
        "arithmetic": rounded(units.median()),
        "operations": [
            {"name": name, "id": each.id.tolist(), "bound": [bound or None for bound in each.bound.fillna("")]}
            | {key: rounded(each[key]) for key in series}
            for name, each in own.groupby("operation")
        ],
    }


def _answer(points: pd.DataFrame) -> str:
    sentences = []
    for device, own in points.groupby("device"):
        if (shares := own.share_of_ceiling.dropna()).empty:
            sentences.append(f"The winners on {device} have no ceiling, which only an operation on a GPU has.")
        else:
            furthest = own.loc[shares.idxmin()]
            sentences += [
                f"On {device} the median winner reaches {shares.median():.0%} of its ceiling.",
                f"The furthest from it, at {shares.min():.0%}, is {furthest.operation} of {furthest.problem}.",
            ]
    return " ".join(sentences) or "There is no winner yet."
