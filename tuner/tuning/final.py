"""The final: the fastest of the search against the default, the stored winner and torch."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tuner.core.family import Instance
from tuner.core.operation import TORCH
from tuner.errors import TuningError
from tuner.measure.bench import RACE_RUNS
from tuner.measure.clock import spread
from tuner.storage.schema import Winner
from tuner.tuning.entries import Entry
from tuner.tuning.task import Candidate, Task
from tuner.workers.worker import Failure

FINALISTS = 4
_LEAST_NOISE = 0.005  # of the time: samples taken back to back spread less than runs do


def incumbent(task: Task) -> Entry | None:
    """The stored winner that a new one would replace."""
    return next((entry for entry in task.entries() if entry.same_source and entry.same_toolchain), None)


def hold_final(task: Task) -> None:
    """Choose the winner and store it, or raise `TuningError` if there is none."""
    while True:
        stored = incumbent(task)
        holder = stored.instance if stored else None
        winner = _winner(task, holder)
        # If another run stored a winner meanwhile, that one has to be beaten too.
        replacing = stored.winner.instance if stored else None
        if task.database.settle(task.subject, winner, task.fingerprints, replacing=replacing):
            break
    if winner is None:
        reasons = Counter(f"{trial.status}: {trial.reason}" for trial in task.history.trials if trial.reason)
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common(3))
        raise TuningError(f"{task.problem.label}: every instance tried has failed ({listed or 'in earlier searches'})")


def choose(samples: Mapping[Instance, Sequence[float]], holder: Instance | None) -> Instance:
    """The fastest, unless it leads the stored winner by no more than the noise."""
    times = {instance: statistics.median(each) for instance, each in samples.items()}
    fastest = min(times, key=times.__getitem__)
    if holder is None or holder not in times:
        return fastest
    noise = max(spread(samples[fastest]) + spread(samples[holder]), _LEAST_NOISE * times[holder])
    return fastest if times[holder] - times[fastest] > noise else holder


def _winner(task: Task, holder: Instance | None) -> Winner | None:
    task.prepare(afresh=True).result()
    samples = _time(task, _finalists(task, holder))
    if not samples:
        return None
    times = {instance: statistics.median(each) for instance, each in samples.items()}
    for instance, time in times.items():
        task.record("final", instance, time)
    chosen = choose(samples, holder)
    return Winner(
        fingerprint=task.target.fingerprints[chosen.family],
        instance=chosen.name,
        time_us=times[chosen],
        spread_us=spread(samples[chosen]),
        default_us=times.get(task.default),
        torch_us=times.get(TORCH),
        ceiling_bytes_per_s=task.crew.ceiling,
    )


def _finalists(task: Task, holder: Instance | None) -> list[Candidate]:
    """Those that pass many more runs on fresh inputs. The next fastest takes the place of one that fails."""
    barred = task.history.wrong | {trial.instance for trial in task.history.trials if trial.reason}
    times = {trial.instance: trial.time_us for trial in task.searched if trial.time_us}
    passed: list[Candidate] = []

    def admit(instances: Iterable[Instance | None], places: int) -> None:
        for instance in instances:
            if instance is None or instance.name in barred:
                continue
            barred.add(instance.name)
            try:
                candidate = task.compile(instance)
                candidate.wait()
                allowance = 2 * RACE_RUNS * times.get(instance.name, 0) / 1e6 if task.device.is_gpu else 1
                task.crew.look_for_races(candidate.plan, task.timeout + allowance).result()
            except Failure as failure:
                task.record("final", instance, failure)
                continue
            passed.append(candidate)
            if len(passed) == places:
                return

    admit(map(task.usable, sorted(times, key=times.__getitem__)), FINALISTS)
    admit([holder, task.default, task.usable(TORCH.name)], FINALISTS + 3)
    return passed


def _time(task: Task, finalists: list[Candidate]) -> dict[Instance, list[float]]:
    if not finalists:
        return {}
    try:
        samples = task.crew.final([each.plan for each in finalists], task.timeout * len(finalists)).result()
    except Failure as failure:
        if len(finalists) == 1:
            task.record("final", finalists[0].instance, failure)
            return {}
        # Any of them may be to blame, so each is timed alone.
        return {instance: each for finalist in finalists for instance, each in _time(task, [finalist]).items()}
    return {finalist.instance: each for finalist, each in zip(finalists, samples, strict=True)}
