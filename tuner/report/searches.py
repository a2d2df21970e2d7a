"""The report's section on whether each search ran long enough."""

from typing import Any

import numpy as np
import pandas as pd

from tuner.report.frames import HARD_CODED, OPERATION, Stored
from tuner.report.section import Section, counted, rounded
from tuner.search.stopping import WARM_PATIENCE, at_ceiling, stalled

MAY_GAIN = ("gained late", "cut short")  # verdicts

_AS_GOOD = 1.01  # a time within this factor of the best counts as finding the best
_LATE = 0.75  # a search "gained late" if it found its best after this share of its trials
_MOST_DOTS = 200_000  # on the page, over all problems
_COLUMNS = [
    *("id", "trials", "configs", "failed", "seconds", "first_us", "best_us", "found_at_trial", "found_at_s", "verdict")
]


def searches(stored: Stored) -> Section:
    problems, groups = stored.problems.set_index("id"), stored.searched.groupby("id")
    shares = problems.share_of_ceiling
    rows, charts = [], {}
    for number, trials in groups:
        times, seconds = trials.time_us.to_numpy(), _total_seconds(trials.elapsed_s.to_numpy())
        rows.append({"id": number, **_outcome(times, seconds, problems.loc[number])})
        charts[int(number)] = _curve(times, seconds, _MOST_DOTS // groups.ngroups)
        charts[int(number)]["floor"] = rounded([shares[number]])[0]
    table = stored.about(
        pd.DataFrame(rows, columns=_COLUMNS).astype({"id": int, "configs": "Int64", "found_at_trial": "Int64"})
    )
    return Section(
        "searches", "Was the search long enough?", _answer(table, problems.listed.all()), {"searches": table}, charts
    )


def _total_seconds(elapsed: np.ndarray) -> np.ndarray:
    """Return the search's total seconds at each trial. A resumed run counts from zero, so the runs are added up."""
    steps = np.diff(elapsed, prepend=0)
    return np.where(steps < 0, elapsed, steps).cumsum()


def _outcome(times: np.ndarray, seconds: np.ndarray, problem: pd.Series) -> dict[str, Any]:
    timed = times[~np.isnan(times)]
    row = {"trials": len(times), "configs": problem.configs, "failed": len(times) - len(timed), "seconds": seconds[-1]}
    if not len(timed):
        return row | {"verdict": "all failed"}
    found = int(np.argmax(times <= _AS_GOOD * timed.min()))
    row |= {"first_us": timed[0], "best_us": timed.min(), "found_at_trial": found + 1, "found_at_s": seconds[found]}
    return row | {"verdict": _verdict(times, found, problem)}


def _verdict(times: np.ndarray, found: int, problem: pd.Series) -> str:
    """Say why a search may or may not have more to gain. It has levelled off only by the rule that stops a search."""
    if len(times) >= problem.configs:
        return "tried every config"
    if problem.kind == HARD_CODED:
        return "tried the nearest options"
    if problem.kind == OPERATION and at_ceiling(1, problem.share_of_ceiling):
        return "at the ceiling"
    if stalled(list(enumerate(np.nan_to_num(times, nan=np.inf))), WARM_PATIENCE):
        return "levelled off"
    return "gained late" if found + 1 > _LATE * len(times) else "cut short"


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
    if len(short := table[table.verdict.isin(MAY_GAIN)]):
        least = short.loc[(short.trials / short.configs).astype(float).fillna(1).idxmin()]
        tried = f"{least.trials:,} of {least.configs:,}" if pd.notna(least.configs) else f"{least.trials:,}"
        sentences.append(
            f"{len(short):,} ended before levelling off, such as #{least.id} after {tried} configs. "
            "If such a search has configs left, more trials may gain more."
        )
    elif table.best_us.notna().any():
        sentences.append("More trials are unlikely to gain anything.")
    return " ".join(sentences)
