"""A database as two data frames: its problems with their winners, and their trials."""

import math
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from tuner.core.device import INTERPRETER
from tuner.storage.database import Database
from tuner.storage.schema import CaseKey, Trial, Winner
from tuner.tuning.inspection import Inspector
from tuner.tuning.result import summarise

ABOUT = ["id", "operation", "problem", "device"]  # how each table names a problem

_NUMBERS = [
    *("time_us", "spread_us", "speedup_over_default", "speedup_over_torch", "share_of_ceiling", "gb_per_s"),
    *("gflop_per_s", "flops", "min_bytes", "ceiling_bytes_per_s"),
]
_OTHERS = ["toolchain", "interpreted", "instance", "stale", "key", "subject", "winner", "age"]


@dataclass(frozen=True)
class Stored:
    """`id` numbers the problems from 1. One with no winner has no `instance` and no times."""

    name: str  # of a file without its folder, since a report is passed around
    problems: pd.DataFrame
    trials: pd.DataFrame  # in the order of trying

    @property
    def won(self) -> pd.DataFrame:
        return self.problems[self.problems.instance.notna()]

    @property
    def searched(self) -> pd.DataFrame:
        return self.trials[self.trials.current & (self.trials.stage == "search")]

    def about(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A frame that has an `id`, with the other columns that name its problem."""
        return self.problems[ABOUT].merge(frame, on="id")


def load(database: Database, inspector: Inspector, only: str | None = None) -> Stored:
    contents, text = database.contents(), (only or "").lower()
    winners = defaultdict(list)
    for age, (stored_id, winner) in enumerate(contents.winners):
        winners[stored_id].append((age, winner))
    chosen = [
        (stored_id, subject)
        for stored_id, subject in contents.problems
        if text in f"{subject.operation} {subject.label} {subject.device}".lower()
    ]
    chosen.sort(key=lambda pair: (pair[1].operation, pair[1].device, pair[1].min_bytes, pair[1].label, pair[0]))
    rows = [
        {"id": number} | _problem(subject, winners[stored_id], inspector)
        for number, (stored_id, subject) in enumerate(chosen, 1)
    ]
    problems = pd.DataFrame(rows, columns=[*ABOUT, *_NUMBERS, *_OTHERS]).astype(dict.fromkeys(_NUMBERS, float))
    trials = pd.DataFrame(
        list(map(tuple, contents.trials)), columns=["id", "current", *(f.name for f in fields(Trial))]
    )
    trials["id"] = trials.id.map({stored_id: number for number, (stored_id, _) in enumerate(chosen, 1)})
    trials = trials[trials.id.notna() & trials.stage.isin(["search", "final"])]
    trials = trials.astype({"id": int, "current": bool, "time_us": float, "elapsed_s": float})
    trials["time_us"] = trials.time_us.where(trials.time_us.between(0, math.inf, inclusive="neither"))
    trials["family"] = [name.partition(":")[0] for name in trials.instance]
    name = database.name if "://" in database.name else Path(database.name).name
    return Stored(name, problems.astype({"id": int}), _of_one_source(trials, rows))


def in_turns(frame: pd.DataFrame, by: list[str], most: int) -> pd.DataFrame:
    """At most so many rows, to which each group gives a random one in turn. The same frame gives the same rows."""
    shuffled = frame.sample(frac=1, random_state=0)
    return frame.loc[shuffled.groupby(by).cumcount().sort_values(kind="stable").index[:most].sort_values()]


def _problem(subject: CaseKey, winners: list[tuple[int, Winner]], inspector: Inspector) -> dict[str, Any]:
    """With the winner that dispatch would turn to: the newest of the present source, else the newest."""
    about: dict[str, Any] = {"operation": subject.operation, "problem": subject.label, "device": subject.device}
    about |= {"toolchain": subject.toolchain, "key": subject.problem, "subject": subject, "winner": None}
    about |= {"interpreted": subject.device == INTERPRETER.name, "flops": subject.flops, "min_bytes": subject.min_bytes}
    if not winners:
        return about
    age, winner = min(winners, key=lambda pair: inspector.staleness(subject, pair[1]) == "source")
    won = {"winner": winner, "age": age, "stale": inspector.staleness(subject, winner)}
    return about | summarise(subject, winner) | won | {"ceiling_bytes_per_s": winner.ceiling_bytes_per_s}


def _of_one_source(trials: pd.DataFrame, problems: list[dict[str, Any]]) -> pd.DataFrame:
    """A family's trials count under one version of its source: its winner's, or else the last that was tried."""
    keys = list(zip(trials.id, trials.family, strict=True))
    source = dict(zip(keys, trials.fingerprint, strict=True))
    for row in problems:
        if winner := row["winner"]:
            source[row["id"], winner.instance.partition(":")[0]] = winner.fingerprint
    return trials[trials.fingerprint == pd.Series([source[key] for key in keys], index=trials.index, dtype=object)]
