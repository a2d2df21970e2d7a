"""How near the limit is it? A winner's ceiling is stored with it, and the roofs are inferred from those ceilings."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from tuner.report.frames import ABOUT, Stored
from tuner.report.section import Section, rounded

# A copy's ceiling is a little under a read's. One that is further under the GPU's highest is set by arithmetic.
_MEMORY_BOUND = 0.85
_SAME_UNIT = 0.1  # flat roofs that are this close are one
_COLUMNS = [*ABOUT, "mib", "flop_per_byte", "gflop_per_s", "gb_per_s", "ceiling_gb_per_s", "bound", "share_of_ceiling"]


def roofline(stored: Stored, bytes_only: Collection[str]) -> Section:
    """`bytes_only` names the operations that state no arithmetic, whose ceiling is therefore the memory's."""
    won = stored.won
    points = won.assign(
        mib=won.min_bytes / 2**20,
        flop_per_byte=won.flops / won.min_bytes.where(won.min_bytes > 0),
        ceiling_gb_per_s=won.ceiling_bytes_per_s / 1e9,
        bound=None,
    )
    charts = []
    for device, own in points.groupby("device"):
        bounds = _bounds(own, bytes_only)
        points.loc[own.index, "bound"] = bounds
        charts.append(_chart(device, own.assign(bound=bounds)))
    return Section("roofline", "How near the limit is it?", _answer(points), {"roofline": points[_COLUMNS]}, charts)


def _bounds(own: pd.DataFrame, bytes_only: Collection[str]) -> pd.Series:
    """Where all operations state their arithmetic, even the highest ceiling may be set by it."""
    ceiling, certain = own.ceiling_gb_per_s, own.operation.isin(bytes_only) & own.ceiling_gb_per_s.notna()
    bounds = pd.Series([None] * len(own), index=own.index, dtype=object)
    if certain.any():
        bounds[ceiling.notna()] = "memory"
    bounds[~certain & (own.flops > 0) & (ceiling < _MEMORY_BOUND * ceiling.max())] = "arithmetic"
    return bounds


def _chart(device: str, own: pd.DataFrame) -> dict[str, Any]:
    flat = (own.ceiling_gb_per_s * own.flop_per_byte)[own.bound == "arithmetic"].dropna().sort_values()
    units = flat.groupby((flat > (1 + _SAME_UNIT) * flat.shift()).cumsum())
    series = ["flop_per_byte", "gflop_per_s", "mib", "gb_per_s", "share_of_ceiling"]
    return {
        "device": device,
        "memory": rounded([own.ceiling_gb_per_s.max()])[0],
        "memory_is_known": bool((own.bound == "memory").any()),
        "arithmetic": rounded(units.median()),
        "operations": [
            {"name": name, "id": each.id.tolist(), **{key: rounded(each[key]) for key in series}}
            for name, each in own.groupby("operation")
        ],
    }


def _answer(points: pd.DataFrame) -> str:
    sentences = []
    for device, own in points.groupby("device"):
        if (shares := own.share_of_ceiling.dropna()).empty:
            sentences.append(f"On {device} no winner has a ceiling: it is measured on a GPU, for an operation.")
        else:
            furthest = own.loc[shares.idxmin()]
            sentences += [
                f"On {device} the median winner reaches {shares.median():.0%} of its ceiling.",
                f"The furthest from it, at {shares.min():.0%}, is {furthest.operation} of {furthest.problem}.",
            ]
    return " ".join(sentences) or "There is no winner yet."
