"""Finds the few configs that best cover a target's tuned keys, after timing the promising ones on every key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from tuner.core.family import Instance
from tuner.core.target import TORCH
from tuner.errors import TuningError
from tuner.history.history import History
from tuner.search.cover import best_cover, loss_of, worth_timing
from tuner.storage.database import Database
from tuner.tuning.options import Options
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import Executor


class KeyLoss(NamedTuple):
    share: float  # of the weight of all keys
    instance: Instance | None  # the fastest of the shortlist here, or None if none is known to run
    loss: float | None


@dataclass(frozen=True)
class Shortlist:
    instances: list[Instance]
    loss: float  # the share of time that it adds to that of the keys' fastest configs
    keys: list[KeyLoss]
    new_trials: int
    failures: list[TuningError]  # of the keys on which nothing more could be timed


def shortlist(
    requests: Sequence[Request],
    count: int,
    executor: Executor,
    location: torch.device,
    database: Database,
    *,
    by_calls: bool,
) -> Shortlist:
    """Cover the requests' keys. Each weighs the same, or with `by_calls` as much as the time of all its calls."""
    device = executor.device(location)

    def measured() -> tuple[list[str], np.ndarray, np.ndarray]:
        histories = [History(request.target, request.case.problem, device, database) for request in requests]
        names, times = _times(histories)
        best = np.where(np.isnan(times), math.inf, times).min(axis=1, initial=math.inf)
        if not names:
            raise TuningError("no config has passed on every key that it was tried on")
        best = np.where(np.isfinite(best), best, 1)
        calls = np.array([request.calls for request in requests], float)
        return names, times / best[:, None], calls * best if by_calls else np.ones(len(best))

    names, slowdowns, weights = measured()
    wanted, lacking = worth_timing(slowdowns, weights), []
    for request, row in zip(requests, slowdowns, strict=True):
        if (untimed := [names[at] for at in wanted if np.isnan(row[at])]) and not request.case.skip_reason:
            lacking.append(replace(request, to_time=untimed))
    outcomes = tune(lacking, executor, [location], database, Options(), quiet=False) if lacking else []
    names, slowdowns, weights = measured()
    # A pasted config runs on every key, so it must have been verified wherever that was possible.
    failed = [
        request.case for request, outcome in zip(lacking, outcomes, strict=True) if isinstance(outcome, TuningError)
    ]
    is_timed = [not request.case.skip_reason and request.case not in failed for request in requests]
    slowdowns[:, np.isnan(slowdowns[is_timed]).any(axis=0)] = math.inf
    chosen = best_cover(slowdowns, weights, count)
    loss, losses = loss_of(slowdowns, weights, chosen)
    instances = [instance for at in chosen if (instance := requests[0].target.existing(names[at]))]
    fastest = np.nan_to_num(slowdowns[:, chosen], nan=math.inf, posinf=math.inf).argmin(axis=1)
    keys = [
        KeyLoss(share, instances[at], key_loss) if math.isfinite(key_loss) else KeyLoss(share, None, None)
        for share, at, key_loss in zip((weights / weights.sum()).tolist(), fastest, losses.tolist(), strict=True)
    ]
    failures = [outcome for outcome in outcomes if isinstance(outcome, TuningError)]
    new_trials = sum(outcome.new_trials for outcome in outcomes if not isinstance(outcome, TuningError))
    return Shortlist(instances, loss, keys, new_trials, failures)


def _times(histories: Sequence[History]) -> tuple[list[str], np.ndarray]:
    """Return the configs and their times on each key. One that was faulty on any key is left out of all.

    The times are those of the searches, which were all taken alike.
    """
    rows = [{trial.instance: trial.time_us for trial in history.searched if trial.time_us} for history in histories]
    for row, history in zip(rows, histories, strict=True):
        if best := history.best:
            row.setdefault(best.name, best.time_us)
    faulty = {TORCH.name, *(name for history in histories for name in history.faulty)}
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in faulty]
    times = np.full((len(rows), len(names)), math.inf)
    for times_of_key, row, history in zip(times, rows, histories, strict=True):
        failed = history.failed
        times_of_key[:] = [
            row.get(name, math.nan) if name not in failed and history.usable(name) else math.inf for name in names
        ]
    return names, times
