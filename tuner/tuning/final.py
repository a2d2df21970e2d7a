"""Holds the final, which times the search's fastest candidates against the stored winners, the default and torch."""

import statistics
from collections import Counter
from contextlib import suppress

from tuner.core.family import Instance
from tuner.core.target import TORCH
from tuner.errors import CopiesDoNotFit, FailedAlike, TuningError
from tuner.history.winner import Result
from tuner.measure.clock import spread
from tuner.storage.records import Winner
from tuner.tuning.confirmation import Contender, confirm_winner
from tuner.tuning.consensus import compare_sample
from tuner.tuning.finalists import Samples, finalists, time_together
from tuner.tuning.pausing import pause_if_disputed
from tuner.tuning.task import Sample, Task
from tuner.workers.worker import Failure


def hold_final(task: Task, sample: Sample | None) -> Contender | None:
    """Choose the winner, store it and return it. A winner that another run stores meanwhile has to be beaten too."""
    while True:
        history, rechecked, timer = task.history, task.request.recheck, task.timer
        best = history.best
        previous = history.instance(best) if best else history.usable(rechecked[0]) if rechecked else None
        task.set_up(draw_again=True).result()
        samples = time_together(task, finalists(task, previous))
        torch_us = _torch_time(task, samples)
        if (winner := confirm_winner(task, sample, samples, previous) if samples else None) or not samples:
            pause_if_disputed(task)
            times = {instance: statistics.median(timings) for instance, timings in samples.items()}
            finals = {task.trial("final", instance, time): instance.values for instance, time in times.items()}
            row = _winner(task, winner.instance, samples, torch_us, timer.ceiling) if winner else None
            if history.store_winner(row, finals, alone=task.case.follows_author):
                task.recorded += finals
                task.read_history()
                return winner
        task.read_history()
        if task.timer is not timer:  # other calls have had the worker since
            sample = compare_sample(task, None)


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


def _torch_time(task: Task, samples: Samples) -> float | None:
    """Return the time of the winner's peer: an operation's torch candidate, or the user's reference."""
    if TORCH in samples:
        return statistics.median(samples[TORCH])
    with suppress(Failure, CopiesDoNotFit):
        return task.timer.reference_time(task.timeout).result() if samples and task.case.checks.reference else None
    return None


def _winner(task: Task, chosen: Instance, samples: Samples, torch_us: float | None, ceiling: float | None) -> Winner:
    times = {instance: statistics.median(timings) for instance, timings in samples.items()}
    return Winner(
        fingerprint=task.fingerprint(chosen),
        instance=chosen.name,
        time_us=times[chosen],
        spread_us=spread(samples[chosen]),
        default_us=times.get(task.default),
        torch_us=torch_us,
        ceiling_bytes_per_s=ceiling,
        default_instance=task.default.name if task.default in times else None,
        call_id=task.history.call_id,
    )
