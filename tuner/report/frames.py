"""Load a database into data frames: its problems with their winners, their trials, and counts of failures."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from tuner.core.device import INTERPRETER
from tuner.core.fingerprint import version_of
from tuner.core.names import AUTHORS, LISTED, as_source, family_of
from tuner.history.inspection import Inspector
from tuner.history.labels import distinct_labels
from tuner.history.listing import WinnerRow, list_winners
from tuner.storage.database import Database
from tuner.storage.reading import ConfigValues
from tuner.storage.records import FAULTS, Trial, Values, Winner
from tuner.tuning.result import summarise

ABOUT = ["id", "operation", "problem", "device"]  # the columns that identify a problem in each table
OPERATION, DECORATED, HARD_CODED = "operation", "kernel or function", "launch in a program"  # the column `kind`

_NUMBERS = [
    *("time_us", "spread_us", "speedup_over_default", "speedup_over_torch", "share_of_ceiling", "gb_per_s"),
    *("gflop_per_s", "flops", "min_bytes", "ceiling_bytes_per_s", "configs"),
]
_OTHERS = [
    "toolchain",
    "interpreted",
    "instance",
    "default",
    "stale",
    "key",
    "problem_key",
    "winner",
    "stored_winner",
    "runs",
    "version",
    "noisy",
    "kind",
]


@dataclass(frozen=True)
class Stored:
    """A database's contents as data frames.

    `id` numbers the problems from 1. A problem with no winner has no `instance` and no times. In a large database, only
    the problems marked `listed` have their trials here and their own rows in the report's tables.
    """

    name: str  # the database's name; a file's folder is left out, since reports get shared
    problems: pd.DataFrame
    trials: pd.DataFrame  # in the order in which they ran
    failures: pd.DataFrame  # for every problem, listed or not: how many `trials` failed with each `status`
    configs: ConfigValues

    @property
    def won(self) -> pd.DataFrame:
        return self.problems[self.problems.instance.notna()]

    @property
    def searched(self) -> pd.DataFrame:
        return self.trials[self.trials.current & (self.trials.stage == "search")]

    def values(self, number: int, names: Iterable[str]) -> list[Values]:
        """Return the values of some configs of the problem with this `id`."""
        operation = self.problems.operation.iloc[number - 1]
        return [self.configs[operation, name] for name in names]

    def sources(self, frame: pd.DataFrame) -> list[str]:
        """Return the `instance` of each row of a frame with an `id` column, as Python that can be pasted."""
        problems = self.problems.iloc[frame.id - 1]
        rows = zip(problems.operation, frame.instance, problems.default, strict=True)
        return [as_source(name, self.configs[operation, name], default) for operation, name, default in rows]

    def about(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the operation, problem and device columns to a frame that has an `id` column."""
        return self.problems[ABOUT].merge(frame, on="id")


def load(database: Database, inspector: Inspector, only: str | None = None, most_listed: int | None = None) -> Stored:
    """Read the problems whose name, label or device contains `only`. A key gets a row for each winner that runs."""
    overview, text = database.overview, (only or "").lower()
    every_row = [row for listed in list_winners(database, inspector) for row in listed]
    labels = distinct_labels(row.key for row in every_row)
    chosen = [row for row in every_row if text in f"{row.key.operation} {labels[row.key]} {row.key.device}".lower()]
    chosen.sort(key=lambda row: (row.key.operation, row.key.device, row.key.min_bytes, row.key.label, row.stored.id))
    rows = [{"id": at} | _problem(row, inspector) | {"problem": labels[row.key]} for at, row in enumerate(chosen, 1)]
    numbers = _RowNumbers(chosen)
    problems = pd.DataFrame(rows, columns=[*ABOUT, *_NUMBERS, *_OTHERS])
    problems = problems.astype({"id": int, "interpreted": bool, "runs": bool, **dict.fromkeys(_NUMBERS, float)})
    failures = numbers.frame(overview.failures(), ["id", "call_id", "status", "trials"]).astype({"trials": int})
    problems["listed"] = problems.id.isin(_listed(problems, failures, most_listed))
    ids = (
        None
        if problems.listed.all()
        else [chosen[number - 1].stored.id or 0 for number in problems.id[problems.listed]]
    )
    trials = numbers.frame(overview.trial_rows(ids), ["id", "current", *(field.name for field in fields(Trial))])
    trials = trials.astype({"current": bool, "time_us": float, "elapsed_s": float})
    trials["time_us"] = trials.time_us.where(trials.time_us.between(0, math.inf, inclusive="neither"))
    trials["family"] = list(map(family_of, trials.instance))
    name = database.name if "://" in database.name else Path(database.name).name
    return Stored(name, problems, _without_outdated(trials, rows), failures, overview.configs())


class _RowNumbers:
    """Maps a stored problem's id and a call's id to the number of the report's row."""

    def __init__(self, rows: Sequence[WinnerRow]) -> None:
        self._by_call: dict[tuple[Any, str], int] = {}
        self._by_problem: dict[Any, tuple[int, bool]] = {}  # (first row, whether that row has a winner)
        for number, row in enumerate(rows, 1):
            self._by_problem.setdefault(row.stored.id, (number, row.winner is not None))
            if row.winner:
                self._by_call.setdefault((row.stored.id, row.winner.call_id), number)

    def frame(self, rows: Sequence[Sequence[Any]], columns: list[str]) -> pd.DataFrame:
        """Build a frame whose `id` is the report's row number. If a call has no row, keep only its failures."""
        frame = pd.DataFrame(list(map(tuple, rows)), columns=columns)
        timed = frame.time_us.notna() if "time_us" in columns else [False] * len(frame)
        frame["id"] = list(map(self._number, frame.id, frame.call_id, timed))
        return frame[frame.id.notna()].astype({"id": int})

    def _number(self, problem_id: int, call_id: str, has_time: bool) -> int | None:
        first, has_winner = self._by_problem.get(problem_id, (None, False))
        return self._by_call.get((problem_id, call_id), None if has_time and has_winner else first)


def _listed(problems: pd.DataFrame, failures: pd.DataFrame, most: int | None) -> pd.Series:
    """Choose the ids of the problems to list: up to half with a fault or no winner, the rest round-robin by name."""
    if most is None or len(problems) <= most:
        return problems.id
    is_faulty = problems.instance.isna() | problems.id.isin(failures.id[failures.status.isin(FAULTS)])
    faulty = in_turns(problems[is_faulty], ["operation"], most // 2).id
    return pd.concat([faulty, in_turns(problems[~problems.id.isin(faulty)], ["operation"], most - len(faulty)).id])


def in_turns(frame: pd.DataFrame, by: list[str], most: int) -> pd.DataFrame:
    """Sample up to `most` rows, taking a random one from each group in turn. The same frame gives the same rows."""
    shuffled = frame.sample(frac=1, random_state=0)
    return frame.loc[shuffled.groupby(by).cumcount().sort_values(kind="stable").index[:most].sort_values()]


def _problem(row: WinnerRow, inspector: Inspector) -> dict[str, Any]:
    key, winner = row.key, row.winner
    about: dict[str, Any] = {"operation": key.operation, "device": key.device}
    about |= {"toolchain": key.toolchain, "key": key.problem, "problem_key": key, "winner": winner, "runs": row.runs}
    about |= {"interpreted": key.device == INTERPRETER.name, "flops": key.flops, "min_bytes": key.min_bytes}
    lists = (searched for searched in row.stored.lists if winner is None or searched.call_id == winner.call_id)
    about |= {"configs": next((searched.size for searched in lists), None), "stored_winner": row.displaced or winner}
    if winner is None:
        return about
    won = {"stale": inspector.staleness(key, winner), "default": winner.default_instance}
    won |= {"version": row.version_note or None, "kind": _kind(winner)}
    return about | summarise(key, winner) | won | {"ceiling_bytes_per_s": winner.ceiling_bytes_per_s}


def _kind(winner: Winner) -> str:
    if family_of(winner.instance) != LISTED:
        return OPERATION
    return HARD_CODED if winner.default_instance == AUTHORS else DECORATED


def _without_outdated(trials: pd.DataFrame, problems: list[dict[str, Any]]) -> pd.DataFrame:
    """Where an instance was tried under several code versions, keep only the winner's version, or else the last."""
    winners = {row["id"]: version_of(row["winner"].fingerprint) for row in problems if row["winner"]}
    versions = list(zip(trials.id, map(version_of, trials.fingerprint), strict=True))
    tried = defaultdict(list)
    for (number, version), trial in zip(versions, trials.itertuples(), strict=True):
        if trial.stage == "search":  # a fingerprint that is only a version covers a whole family
            tried[number, trial.family if version == trial.fingerprint else trial.instance].append(version)
    outdated = set()
    for (number, _), tried_versions in tried.items():
        kept = winners[number] if winners.get(number) in tried_versions else tried_versions[-1]
        outdated |= {(number, version) for version in tried_versions if version != kept}
    return trials[pd.Series([pair not in outdated for pair in versions], index=trials.index, dtype=bool)]
