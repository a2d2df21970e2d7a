"""The report's section on whether each search ran long enough."""

from typing import Any

import numpy as np
import pandas as pd

from tuner.report.frames import Stored
from tuner.report.section import Section, counted, rounded

_AS_GOOD = 1.01  # a time within this factor of the best counts as finding the best
_LATE = 0.75  # a search "gained late" if it found its best after this share of its trials
_AT_CEILING = 0.98
_MOST_DOTS = 200_000  # on the page, over all problems
_COLUMNS = ["id", "trials", "failed", "seconds", "first_us", "best_us", "found_at_trial", "found_at_s", "verdict"]


def searches(stored: Stored) -> Section:
    problems, groups = stored.problems.set_index("id"), stored.searched.groupby("id")
    shares = problems.share_of_ceiling
    rows, charts = [], {}
    for number, trials in groups:
        times, seconds = trials.time_us.to_numpy(), _total_seconds(trials.elapsed_s.to_numpy())
        rows.append({"id": number, **_outcome(times, seconds, shares[number], problems.configs[number])})
        charts[int(number)] = _curve(times, seconds, _MOST_DOTS // groups.ngroups)
        charts[int(number)]["floor"] = rounded([shares[number]])[0]
    table = stored.about(pd.DataFrame(rows, columns=_COLUMNS).astype({"id": int, "found_at_trial": "Int64"}))
    return Section(
        "searches", "Was the search long enough?", _answer(table, problems.listed.all()), {"searches": table}, charts
    )


def _total_seconds(elapsed: np.ndarray) -> np.ndarray:
    """Return the search's total seconds at each trial. A resumed run counts from zero, so the runs are added up."""
    steps = np.diff(elapsed, prepend=0)
    return np.where(steps < 0, elapsed, steps).cumsum()


def _outcome(times: np.ndarray, seconds: np.ndarray, share: float, configs: float) -> dict[str, Any]:
    timed = times[~np.isnan(times)]
    row = {"trials": len(times), "failed": len(times) - len(timed), "seconds": seconds[-1]}
    if not len(timed):
        return row | {"verdict": "all failed"}
    found = int(np.argmax(times <= _AS_GOOD * timed.min()))
    late = found + 1 > _LATE * len(times)
    verdict = (
        "tried every config"
        if len(times) >= configs
        else "at the ceiling"
        if share >= _AT_CEILING
        else "gained late"
        if late
        else "levelled off"
    )
    times_us = {"first_us": timed[0], "best_us": timed.min()}
    return row | times_us | {"found_at_trial": found + 1, "found_at_s": seconds[found], "verdict": verdict}


def _curve(times: np.ndarray, seconds: np.ndarray, most: int) -> dict[str, Any]:
    """Return a search's chart, with times as multiples of the best.

    It shows every trial that was the best so far, the last trial, and an even sample of the others.
    """
    shown = times == np.fmin.accumulate(times)
    shown[:: len(times) // max(most, 1) + 1] = shown[-1] = True
    indices = np.flatnonzero(shown)
    return {
        "trial": (indices + 1).tolist(),
        "seconds": rounded(seconds[indices]),
        "time": rounded(times[indices] / np.fmin.reduce(times)),
    }


def _answer(table: pd.DataFrame, is_whole: bool) -> str:
    if table.empty:
        return "No search is stored. A table holds winners alone, and so does a database that has only imported one."
    spent = f"{counted(table.trials.sum(), 'trial')} and {table.seconds.sum():,.1f} s"
    sentences = [f"{counted(len(table), 'search' if is_whole else 'listed search')} took {spent}, without the finals."]
    if late := (table.verdict == "gained late").sum():
        sentences.append(
            f"In {late:,} of them the last quarter of the trials still gained over 1%. "
            "If such a search has configs left, a larger --trials may gain more."
        )
    elif table.best_us.notna().any():
        sentences.append("More trials are unlikely to gain anything.")
    return " ".join(sentences)
