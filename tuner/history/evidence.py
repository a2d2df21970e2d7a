"""Evidence for predictions: a tuned problem's times as multiples of its best, with each trial's launch grid."""

import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from tuner.core.device import Device
from tuner.core.target import Target
from tuner.history.history import History
from tuner.history.plans import grid_of, run_time_parameters
from tuner.history.similarity import Features, describe_problem
from tuner.history.winner import Result
from tuner.storage.database import Database
from tuner.storage.records import KILLED, Trial

FORMAT = 1  # evidence in another format is ignored, and rebuilt from the trials
WORST = 3.0  # the largest slowdown: a failure counts as this, and so does anything slower

_BEST_TRIALS, _OTHER_TRIALS = 64, 32
_LARGEST = 2**62  # bounds every number in evidence, so that its square still fits a float32
_MOST_ADDED = 64  # the most problems for which one run builds missing evidence


class Outcome(NamedTuple):
    instance: str
    slowdown: float
    programs: int
    warps: int


@dataclass(frozen=True)
class Evidence:
    default: str
    flops: float
    min_bytes: int
    run_time: Mapping[str, Mapping[str, float]]  # what `run_time_parameters` returns, for each family
    outcomes: Sequence[Outcome]  # the winner, then the others from the fastest on

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parse evidence from JSON, or return None if it is damaged. The text is not trusted."""
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            fields = json.loads(text)
            evidence = cls(**fields | {"outcomes": [Outcome(*row) for row in fields["outcomes"]]})
            if (
                all(
                    type(name) is str
                    for name in (evidence.default, *(outcome.instance for outcome in evidence.outcomes))
                )
                and len(evidence.outcomes) <= _BEST_TRIALS + _OTHER_TRIALS
                and all(_within(1, outcome.slowdown, outcome.programs, outcome.warps) for outcome in evidence.outcomes)
                and _within(0, evidence.flops, evidence.min_bytes)
                and _within(-_LARGEST, *(power for powers in evidence.run_time.values() for power in powers.values()))
            ):
                return evidence
        return None


def parse_features(text: str) -> Features | None:
    """Parse a problem's features from JSON, or return None if they are damaged."""
    with suppress(ValueError, TypeError, AttributeError):
        if _within(-_LARGEST, *(features := json.loads(text)).values()):
            return features
    return None


def _within(least: float, *numbers: Any) -> bool:
    return all(type(number) in (int, float) and least <= number < _LARGEST for number in numbers)


def store_evidence(history: History, winner: Result) -> None:
    """Store the trials of the winner's call as evidence for predicting similar problems."""
    target, problem, device = history.target, history.problem, history.device
    slowdowns = _slowdowns(history.trials_on(winner.row.call_id))
    ranked = sorted(slowdowns, key=lambda name: (name != winner.name, slowdowns[name], name))
    others = ranked[_BEST_TRIALS:]
    outcomes, run_time = [], {}
    for name in ranked[:_BEST_TRIALS] + others[:: len(others) // _OTHER_TRIALS + 1]:
        instance = history.usable(name)
        if instance and (plan := target.try_plan(problem, instance, device)):
            outcomes.append(Outcome(instance.name, round(slowdowns[name], 4), *grid_of(problem, plan)))
            if instance.family not in run_time:
                run_time[instance.family] = run_time_parameters(target, problem, instance, device)
    default = target.default(problem, device)
    features = {name: round(value, 3) for name, value in describe_problem(target, problem, default.family).items()}
    evidence = Evidence(default.name, problem.flops, problem.min_bytes, run_time, outcomes)
    history.database.evidence.add(history.key, FORMAT, json.dumps(features), json.dumps(asdict(evidence)))


def add_missing_evidence(database: Database, target: Target, device: Device) -> None:
    """Build evidence for the stored problems that have none and can be restored from their keys."""
    restored = (
        (key, target.restore(key.problem)) for key in database.evidence.lacking(target.name, device.name, FORMAT)
    )
    for key, problem in itertools.islice((pair for pair in restored if pair[1]), _MOST_ADDED):
        assert problem is not None
        with suppress(Exception):  # the present code may reject an old problem
            history = History(target, problem, device, database, key)
            if history.trials and (best := history.best) and best.won:
                store_evidence(history, best)


def _slowdowns(trials: Sequence[Trial]) -> dict[str, float]:
    """Return each instance's time over the best. Search times are scaled to match the final's more precise ones."""
    search, final = (
        {trial.instance: trial.time_us for trial in trials if trial.stage == stage and trial.time_us}
        for stage in ("search", "final")
    )
    scale = statistics.median([final[name] / search[name] for name in final if name in search] or [1])
    failed = {trial.instance for trial in trials if trial.reason and trial.status != KILLED}
    times = {name: time * scale for name, time in search.items()} | final
    best = min((time for name, time in times.items() if name not in failed), default=1)
    return {name: min(time / best, WORST) for name, time in times.items()} | dict.fromkeys(failed, WORST)
