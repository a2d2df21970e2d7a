"""What one tuned problem tells of others: its trials, as multiples of the best time, with what their plans launched."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from tuner.core.device import Device
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.errors import DatabaseError
from tuner.prediction.plans import grid_of, run_time_parameters, try_plan
from tuner.prediction.predictor import Predictor
from tuner.prediction.similarity import Features, NeighbourIndex, describe_problem
from tuner.storage.database import Database
from tuner.storage.evidence import TunedCase
from tuner.storage.schema import CaseKey, StoredPredictor, Trial
from tuner.storage.table import StoredEvidence

FORMAT = 1  # of evidence and predictors. Those of another are ignored, and made again from the trials.
WORST = 3.0  # times the best: a failure counts as this, and so does anything slower

_BEST_TRIALS, _OTHER_TRIALS = 64, 32
_LARGEST = 2**62  # of any number in evidence: its square still fits a float32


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
    run_time: Mapping[str, Mapping[str, float]]  # for each family, as from `run_time_parameters`
    outcomes: Sequence[Outcome]  # the winner, then the others from the fastest on

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"outcomes": [Outcome(*each) for each in fields["outcomes"]]})


def leave_evidence(
    database: Database,
    subject: CaseKey,
    target: Target,
    problem: Problem,
    device: Device,
    trials: Sequence[Trial],
    winner: str,
) -> None:
    slowdowns = _slowdowns(trials)
    ranked = sorted(slowdowns, key=lambda name: (name != winner, slowdowns[name], name))
    others = ranked[_BEST_TRIALS:]
    outcomes, run_time = [], {}
    for name in ranked[:_BEST_TRIALS] + others[:: len(others) // _OTHER_TRIALS + 1]:
        instance = target.usable(name, problem, device)
        if instance and (plan := try_plan(target, problem, instance, device)):
            outcomes.append(Outcome(instance.name, round(slowdowns[name], 4), *grid_of(problem, plan)))
            if instance.family not in run_time:
                run_time[instance.family] = run_time_parameters(target, problem, instance, device)
    default = target.default(problem, device)
    features = {name: round(value, 3) for name, value in describe_problem(problem, default.family).items()}
    evidence = Evidence(default.name, problem.flops, problem.min_bytes, run_time, outcomes)
    database.evidence.add(subject, FORMAT, json.dumps(features), json.dumps(asdict(evidence)))


def index_of(database: Database, tuned_cases: Sequence[TunedCase]) -> NeighbourIndex:
    try:
        features: list[Features] = [json.loads(each.features) for each in tuned_cases]
        return NeighbourIndex.of(features)
    except (ValueError, TypeError, AttributeError) as error:
        raise DatabaseError(f"database {database.name} is damaged: its evidence cannot be read: {error}") from None


def evidence_of(database: Database, tuned_cases: Sequence[TunedCase]) -> list[Evidence]:
    try:
        return list(map(Evidence.parse, database.evidence.trials(tuned_cases)))
    except (ValueError, TypeError, KeyError) as error:
        raise DatabaseError(f"database {database.name} is damaged: its evidence cannot be read: {error}") from None


def predictor_of(stored: StoredPredictor | None) -> Predictor | None:
    """None if it is damaged, or another release's."""
    return Predictor.loads(stored.arrays) if stored and stored.is_sound(FORMAT) else None


def is_evidence(stored: StoredEvidence | None) -> bool:
    """Whether a fit and a search can rely on it. Its texts may be anyone's."""
    if stored is None or stored.format != FORMAT:
        return False

    def within(least: float, *numbers: Any) -> bool:
        return all(type(each) in (int, float) and least <= each < _LARGEST for each in numbers)

    try:
        evidence = Evidence.parse(stored.trials)
        powers = [power for each in evidence.run_time.values() for power in each.values()]
        return (
            all(type(name) is str for name in (evidence.default, *(each.instance for each in evidence.outcomes)))
            and len(evidence.outcomes) <= _BEST_TRIALS + _OTHER_TRIALS
            and all(within(1, each.slowdown, each.programs, each.warps) for each in evidence.outcomes)
            and within(0, evidence.flops, evidence.min_bytes)
            and within(-_LARGEST, *json.loads(stored.features).values(), *powers)
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        return False


def _slowdowns(trials: Sequence[Trial]) -> dict[str, float]:
    """A final's times are the better ones, and put the search's on their scale."""
    search, final = ({t.instance: t.time_us for t in trials if t.stage == s and t.time_us} for s in ("search", "final"))
    scale = statistics.median([final[name] / search[name] for name in final if name in search] or [1])
    failed = {trial.instance for trial in trials if trial.reason}
    times = {name: time * scale for name, time in search.items()} | final
    best = min((time for name, time in times.items() if name not in failed), default=1)
    return {name: min(time / best, WORST) for name, time in times.items()} | dict.fromkeys(failed, WORST)
