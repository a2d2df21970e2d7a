"""Holds the final, which times the search's fastest candidates against the stored winners, the default and torch."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tuner.core.family import Instance
from tuner.core.target import TORCH
from tuner.errors import FailedAlike, TuningError
from tuner.history.winner import Result
from tuner.measure.clock import spread
from tuner.measure.inputs import RACE_RUNS
from tuner.storage.records import Winner
from tuner.tuning.task import Compiled, Task, ready
from tuner.workers.worker import Failure

FINALISTS = 4
_MOST_RACE_SECONDS = 600  # caps the extra timeout of the race check, since a user's clock may report any time
_LEAST_NOISE = 0.005  # as a share of the time; samples taken back to back spread less than separate runs do


def hold_final(task: Task) -> None:
    """Choose the winner and store it. A winner that another run stores meanwhile has to be beaten too."""
    while True:
        history, rechecked = task.history, task.request.recheck
        best = history.best
        previous = history.instance(best) if best else history.usable(rechecked[0]) if rechecked else None
        task.set_up(draw_again=True).result()
        samples = _time(task, _finalists(task, previous))
        times = {instance: statistics.median(timings) for instance, timings in samples.items()}
        finals = {task.trial("final", instance, time): instance.values for instance, time in times.items()}
        is_stored = history.store_winner(_winner(task, samples, times, previous) if samples else None, finals)
        task.read_history()
        if is_stored:
            task.recorded += finals
            return


def stored_winner(task: Task) -> Result:
    """Return the stored winner. Raises `TuningError` if there is none under the present toolchain and checks."""
    if winner := next((result for result in task.history.results() if result.won and not result.stale), None):
        return winner
    failures = [*task.history.failed.values(), *(trial for trial in task.recorded if trial.reason)]
    reasons = Counter(
        f"{trial.status}: {trial.reason}" for trial in {failure.instance: failure for failure in failures}.values()
    )
    listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common(3))
    text = f"{task.problem.label}: every instance tried has failed ({listed or 'in another run'})"
    if len(reasons) == 1 and (first := task.first_failure) and first.traceback:
        error = FailedAlike(f"{text}. The first one's traceback:\n{first.traceback}")
        error.status, error.reason = first.status, first.reason
        raise error
    raise TuningError(text)


def choose(samples: Mapping[Instance, Sequence[float]], previous: Instance | None) -> Instance:
    """Return the fastest instance, or the previous winner if the fastest leads it by no more than the noise."""
    times = {instance: statistics.median(timings) for instance, timings in samples.items()}
    fastest = min(times, key=times.__getitem__)
    if previous is None or previous not in times:
        return fastest
    noise = max(spread(samples[fastest]) + spread(samples[previous]), _LEAST_NOISE * times[previous])
    return fastest if times[previous] - times[fastest] > noise else previous


def _winner(
    task: Task, samples: Mapping[Instance, Sequence[float]], times: Mapping[Instance, float], previous: Instance | None
) -> Winner:
    chosen = choose(samples, previous)
    return Winner(
        fingerprint=task.fingerprint(chosen),
        instance=chosen.name,
        time_us=times[chosen],
        spread_us=spread(samples[chosen]),
        default_us=times.get(task.default),
        torch_us=times.get(TORCH),
        ceiling_bytes_per_s=task.timer.ceiling,
        default_instance=task.default.name if task.default in times else None,
        call_id=task.history.call_id,
    )


def _finalists(task: Task, previous: Instance | None) -> list[Compiled]:
    """Return the finalists that pass many more runs on fresh inputs. The next fastest replaces one that fails."""
    history = task.history
    times = {trial.instance: trial.time_us for trial in history.searched if trial.time_us}
    winners = list(map(history.instance, history.winners))
    # A winner has another chance after an earlier run's failure that was not its own fault.
    excluded = history.failed.keys() - {winner.name for winner in (previous, *winners) if winner}
    excluded |= {*history.faulty, *(trial.instance for trial in task.recorded if trial.reason)}
    passed: list[Compiled] = []

    def admit(instances: Iterable[Instance | None], places: float = float("inf")) -> None:
        for instance in instances:
            if not places:
                return
            if instance is None or instance.name in excluded:
                continue
            excluded.add(instance.name)
            try:
                compiled = ready(task.compile(instance))
                allowance = 2 * RACE_RUNS * times.get(instance.name, 0) / 1e6 if task.device.is_gpu else 1
                task.resources[instance] = task.timer.look_for_races(
                    compiled.plan, task.timeout + min(allowance, _MOST_RACE_SECONDS)
                ).result()
            except Failure as failure:
                task.record("final", instance, failure)
                continue
            passed.append(compiled)
            places -= 1

    admit(map(history.usable, sorted(times, key=times.__getitem__)), FINALISTS)
    admit(map(history.usable, task.request.recheck), FINALISTS)
    admit([previous, *winners, task.default, history.usable(TORCH.name)])
    return passed


def _time(task: Task, finalists: list[Compiled]) -> dict[Instance, list[float]]:
    if not finalists:
        return {}
    try:
        samples = task.timer.final([finalist.plan for finalist in finalists], task.timeout * len(finalists)).result()
    except Failure as failure:
        if len(finalists) == 1:
            task.record("final", finalists[0].instance, failure)
            return {}
        # Any of them may be the cause, so each is timed alone.
        return {instance: timings for finalist in finalists for instance, timings in _time(task, [finalist]).items()}
    return {finalist.instance: timings for finalist, timings in zip(finalists, samples, strict=True)}
