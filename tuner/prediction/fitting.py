"""Fitting an operation's predictor to the evidence of a device. Tuning does this; dispatch never imports it."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tuner.core.device import Device
from tuner.core.operation import Target
from tuner.prediction.evidence import FORMAT, Evidence, evidence_of, index_of, predictor_of
from tuner.prediction.forest import grow
from tuner.prediction.plans import binary_of
from tuner.prediction.predictor import MOST_NAMES, Predictor, encode, forest_inputs
from tuner.prediction.similarity import NeighbourIndex
from tuner.storage.database import Database
from tuner.storage.evidence import TunedCase

_MOST_PROBLEMS = 256
_MOST_ROWS = 8192
_UNTRIED = 1.1  # times the best: what a binary counts as on a problem whose search passed it over
_AS_GOOD = 1.03  # times the best: any binary within this may stand in for a problem's winner


def refit(database: Database, target: Target, device: Device) -> None:
    """Store a new predictor, unless the stored one has seen all the evidence."""
    operation = target.operation.name
    tuned_cases = database.evidence.tuned_cases(operation, FORMAT, device.name)
    stored = database.evidence.predictor(operation, device.name)
    if not tuned_cases or (stored and stored.revision == tuned_cases[0].revision and predictor_of(stored)):
        return
    chosen, atlas = spread_out(database, tuned_cases)
    predictor = fit(
        target,
        device,
        atlas,
        [each.label for each in chosen],
        evidence_of(database, chosen),
        database.faulty_instances(operation, device.name, list(target.fingerprints.values())),
    )
    if predictor:
        database.evidence.set_predictor(operation, device.name, FORMAT, tuned_cases[0].revision, predictor.dumps())


def spread_out(database: Database, tuned_cases: Sequence[TunedCase]) -> tuple[list[TunedCase], NeighbourIndex]:
    """Those that a fit takes, whatever the order in which they were tuned. A problem counts by its newest evidence."""
    tuned_cases = sorted(tuned_cases, key=lambda each: (each.problem, -each.revision))
    everything = index_of(database, tuned_cases)
    chosen = everything.spread(_MOST_PROBLEMS)
    return [tuned_cases[at] for at in chosen], NeighbourIndex(everything.names, everything.rows[chosen])


def fit(
    target: Target,
    device: Device,
    atlas: NeighbourIndex,
    labels: Sequence[str],
    evidence: Sequence[Evidence],
    faulty: Sequence[str],
) -> Predictor | None:
    """None if no instance in the evidence still exists."""
    resolve = functools.cache(target.existing)
    run_time = _run_time(evidence)

    @functools.cache
    def binary(name: str) -> Hashable:
        instance = resolve(name)
        return instance and binary_of(instance, run_time.get(instance.family, ()))

    parameters = sorted({name for family in target.families.values() for name in family.parameters})
    inputs, slowdowns = [], []
    for place, each in zip(atlas.rows, evidence, strict=True):
        step = -(-len(each.outcomes) * len(evidence) // _MOST_ROWS) or 1
        known = [(outcome, instance) for outcome in each.outcomes[::step] if (instance := resolve(outcome.instance))]
        if known:
            configs = np.array([encode(instance, parameters) for _, instance in known])
            default = encode(resolve(each.default) or known[0][1], parameters)
            grids = np.array([(outcome.programs, outcome.warps) for outcome, _ in known], dtype=float)
            inputs.append(forest_inputs(place, each.flops, each.min_bytes, device.processors, default, configs, grids))
            slowdowns += [outcome.slowdown for outcome, _ in known]
    if not inputs:
        return None
    choices, served_by = _few_binaries(evidence, binary, {None, *map(binary, faulty)})
    return Predictor(
        atlas=atlas,
        labels=labels,
        winners=[each.outcomes[0].instance if each.outcomes else "" for each in evidence],
        served_by=served_by,
        losses=np.array([_losses(each, binary, [each.default, *choices]) for each in evidence], dtype=np.float32),
        choices=choices,
        faulty=faulty[:MOST_NAMES],
        run_time=run_time,
        parameters=parameters,
        forest=grow(np.vstack(inputs), np.log(slowdowns)),
    )


def _run_time(evidence: Sequence[Evidence]) -> dict[str, dict[str, float]]:
    """A problem on which a parameter has a single valid value tells nothing of it, so any one that found it counts."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in evidence:
        for family, powers in each.run_time.items():
            for name, power in powers.items():
                found[family][name].append(power)
    return {family: {name: statistics.median(each) for name, each in own.items()} for family, own in found.items()}


def _few_binaries(
    evidence: Sequence[Evidence], binary: Callable[[str], Hashable], barred: set[Hashable]
) -> tuple[list[str], list[int | None]]:
    """Instances of winners' binaries, and which serves each problem. The one that serves the most is taken first."""
    sound = [[outcome for outcome in each.outcomes if binary(outcome.instance) not in barred] for each in evidence]
    winners = {binary(outcomes[0].instance): outcomes[0].instance for outcomes in sound if outcomes}
    waiting = {
        at: dict.fromkeys(
            binary(each.instance) for each in outcomes if each.slowdown <= _AS_GOOD * outcomes[0].slowdown
        )
        for at, outcomes in enumerate(sound)
        if outcomes
    }
    choices: list[str] = []
    served_by: list[int | None] = [None] * len(evidence)
    while waiting:
        [(best, _)] = Counter(each for good in waiting.values() for each in good if each in winners).most_common(1)
        for at in [at for at, good in waiting.items() if best in good]:
            served_by[at] = len(choices)
            del waiting[at]
        choices.append(winners[best])
    return choices, served_by


def _losses(evidence: Evidence, binary: Callable[[str], Hashable], instances: Sequence[str]) -> list[float]:
    """The loss of each instance's binary, with the best run-time values that were tried."""
    best = {binary(each.instance): each.slowdown for each in sorted(evidence.outcomes, key=lambda each: -each.slowdown)}
    return [math.log(best.get(binary(name), _UNTRIED)) for name in instances]
