"""Pauses a tuning in the background, when it needs new binaries or its turn is over, and resumes it on a later call.

Each function does nothing for a tuning that its caller waits for in full.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import NoReturn

from tuner.core.family import Instance
from tuner.errors import Paused
from tuner.tuning.task import Compiled, Sample, Task, awaited_binaries, ready
from tuner.tuning.turns import Progress, Turns
from tuner.workers.pool import Compiling
from tuner.workers.worker import Failure

_COMPILE_SECONDS = 0.1  # how long compiles are waited for before a pause, since they may only read Triton's cache


def pause_for_compiles(task: Task, compiling: Mapping[Instance, Compiled | Failure]) -> None:
    """Raise `Paused` if the call would have to wait for these candidates' compiles."""
    if not (turns := task.turns):
        return
    new = {instance.name: pending for instance, pending in compiling.items() if instance.name not in turns.compiled}
    if binaries := [binary for pending in new.values() for binary in awaited_binaries(pending)]:
        task.set_up().result()
        if wait(binaries, _COMPILE_SECONDS).not_done:
            _pause(task, turns, list(new), binaries)


def pause_before_vote(task: Task) -> None:
    """Raise `Paused`, once, if loading the sample took half of the turn. The worker keeps the loaded binaries."""
    if (turns := task.turns) and not turns.has_loaded:
        turns.has_loaded = True
        if turns.is_over(share=0.5):
            _pause(task, turns)


def pause_if_late(task: Task) -> None:
    """Raise `Paused` if the turn is over. Call it only after a step, so that each turn gets further."""
    pause_if_disputed(task)
    if (turns := task.turns) and task.sample and turns.is_over():
        _pause(task, turns)


def pause_if_disputed(task: Task) -> None:
    """Raise `Paused` if a config has been found wrong by a baseline that was elected on another call's values."""
    if (turns := task.turns) and _is_disputed(task, turns):
        _pause(task, turns)


def compare_clocks_in_steps(task: Task) -> None:
    """Compare a slow `do_bench` with our clock one config at a time. The first trial would do it with no pause."""
    with suppress(Failure):  # that trial will then have the failure
        while task.turns and task.case.checks.do_bench and task.timer.compare_clocks(task.timeout).result():
            pause_if_late(task)


def resumed_sample(task: Task) -> Sample | None:
    """Take over the progress of the last turn, and return its sample. Return None if the sample must be compared."""
    if not (turns := task.turns) or not (progress := turns.progress):
        return None
    if not (sample := _taken_over(task, progress)):
        turns.progress, turns.has_time_limit = None, False
        if any(trial.time_us for trial in task.history.searched) and not task.request.recheck:
            _drop_times(task)
    return None if progress.is_disputed else sample


def _drop_times(task: Task) -> None:
    """Start the search again, since its times may be of another amount of work. What has proved faulty stays so."""
    faulty = task.history.faulty
    task.start_new_search()
    for name, trial in faulty.items():
        if instance := task.history.usable(name):
            task.history.add(trial, instance.values)
    task.recorded[:] = [trial for trial in task.recorded if trial.instance in faulty]


def _taken_over(task: Task, progress: Progress) -> Sample | None:
    instances = list(filter(None, map(task.history.usable, progress.sample)))
    if progress.call != _call_description(task) or len(instances) < len(progress.sample):
        return None
    task.set_up()
    with suppress(Failure):
        plans = [ready(compiled).plan for compiled in list(map(task.compile, instances))]
        timeout = task.timeout * (len(plans) + 1)
        if task.timer.take_over(progress.findings, plans, progress.consensus, timeout).result():
            return Sample(instances, plans, progress.consensus, is_resumed=True)
    return None


def _pause(task: Task, turns: Turns, names: Sequence[str] = (), binaries: Sequence[Compiling] = ()) -> NoReturn:
    if (sample := task.sample) and turns.has_time_limit:
        turns.progress = None
        with suppress(Failure):
            turns.progress = Progress(
                call=_call_description(task),
                sample=[instance.name for instance in sample.instances],
                consensus=sample.consensus,
                findings=task.timer.findings().result(),
                is_disputed=_is_disputed(task, turns),
            )
    turns.recorded, turns.seconds = task.recorded, task.elapsed
    raise Paused(names, binaries)


def _is_disputed(task: Task, turns: Turns) -> bool:
    new = task.recorded[len(turns.recorded) :]
    return bool(task.sample and task.sample.is_resumed) and any(trial.status == "wrong" for trial in new)


def _call_description(task: Task) -> object:
    return task.history.call_id, task.target.traits(task.problem, task.default, of_all_configs=True)
