"""Finds the right result of a case that has a real call's values, by comparing a sample of its candidates.

No timing has a part in choosing the sample, since a config that skips work tends to be fast.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence

from tuner.core.family import Instance
from tuner.errors import RECORD_REAL_CALLS, LeftAlone, TuningError
from tuner.measure.consensus import Consensus
from tuner.search.rounds import load_optuna
from tuner.tuning.options import GPU_TRIALS, SHORT_LIST
from tuner.tuning.pausing import pause_before_vote, pause_for_compiles
from tuner.tuning.task import Compiled, Sample, Task, awaited_binaries, first_compiled, ready, wait_for_a_binary
from tuner.workers.worker import Failure

_SAMPLE, LEAST_SAMPLE, _MOST_SAMPLE = 16, 5, 64
_CLEAR_SHARE = 0.75  # a smaller majority in a sample may be a minority among all the candidates
_PROBES = 8  # the comparison may take this many timeouts, plus one for each candidate


def compare_sample(task: Task, trials: int | None, resumed: Sample | None = None) -> Sample:
    """Run a sample of the candidates and find the result that they agree on, unless a `resumed` sample has it.

    From then on the task's timing worker verifies each candidate against that result, and times all configs of a
    function with the same clock.
    """
    broken = {trial.instance for trial in task.history.trials if trial.reason and trial.status != "wrong"}

    def record(instance: Instance, failure: Failure) -> None:
        if instance.name not in task.history.wrong:
            task.record("search", instance, failure)

    if task.case.follows_author:
        return run_authors_launch(task)
    names = [name for name in task.target.listed(task.problem) if name not in broken]
    sample = resumed or find_agreement(task, names, trials, record, meanwhile=load_optuna)
    if sample.plans and task.device.is_gpu:
        task.case.choose_clock(task, sample.plans)
    return sample


def run_authors_launch(task: Task) -> Sample:
    """Take the right result from the default alone. Raises `LeftAlone` if no candidate could be compared with it."""
    failures: list[Failure] = []
    sample = find_agreement(task, [task.default.name], None, lambda _, failure: failures.append(failure))
    if failures:
        raise LeftAlone(f"its own launch fails on a recorded call: {task.case.without_data(failures[0].reason)}")
    if unrepeatable := [name for part in sample.parts for name in part.unrepeatable]:
        raise LeftAlone(f"its own launch gives another {unrepeatable[0]} each time, so nothing can be compared")
    if sample.consensus and sample.consensus.blank:
        raise LeftAlone(f"its recorded calls write nothing but zeros, as in a warm-up; {RECORD_REAL_CALLS}")
    return sample


def find_agreement(
    task: Task,
    names: Sequence[str],
    trials: int | None,
    on_failure: Callable[[Instance, Failure], None],
    meanwhile: Callable[[], object] = lambda: None,
) -> Sample:
    """Compare a sample of these candidates, which grows while it has no clear majority.

    `on_failure` gets those that do not compile or run, and `meanwhile` is called while the first ones compile.
    """
    waiting, size = _in_sample_order(names, trials)
    sample: list[Compiled] = []
    found = Sample([], [], None)
    while waiting and len(sample) < _MOST_SAMPLE:
        sample += _working(task, waiting[:size], on_failure, meanwhile)
        waiting = waiting[size:]
        pause_before_vote(task)
        if sample and (len(sample) >= LEAST_SAMPLE or not waiting):
            found = Sample(
                [compiled.instance for compiled in sample],
                [compiled.plan for compiled in sample],
                _consensus(task, sample) if task.case.checks.verify else None,
            )
            if all(part.share >= _CLEAR_SHARE for part in found.parts):
                break
    return found


def first_sample(names: Sequence[str], trials: int | None) -> Sequence[str]:
    """Return the candidates that `find_agreement` begins with."""
    ordered, size = _in_sample_order(names, trials)
    return ordered[:size]


def _in_sample_order(names: Sequence[str], trials: int | None) -> tuple[Sequence[str], int]:
    """Return the candidates in the order in which they join a sample, and how many do at a time."""
    size = min(max(trials, LEAST_SAMPLE), _SAMPLE) if trials else SHORT_LIST if len(names) <= SHORT_LIST else _SAMPLE
    return names if len(names) <= size else [names[0], *shuffled(names[1:])][:GPU_TRIALS], size


def shuffled(names: Iterable[str]) -> list[str]:
    """Shuffle names in the same way for every case, so that the cases' samples share binaries."""
    return sorted(names, key=lambda name: zlib.crc32(name.encode()) * 0x9E3779B1 % 2**32)


def _working(
    task: Task, names: Sequence[str], on_failure: Callable[[Instance, Failure], None], meanwhile: Callable[[], object]
) -> list[Compiled]:
    """Return the candidates that compile and run once, since only those can be compared in one worker job."""
    set_up, passed = task.set_up(), {}
    instances = list(map(task.target.listed(task.problem).__getitem__, names))
    started = {instance: task.compile(instance) for instance in slowest_first(instances)}
    pause_for_compiles(task, compiling := {instance: started[instance] for instance in instances})
    if task.case.checks.verify and any(map(awaited_binaries, compiling.values())):
        task.timer.preload()
    meanwhile()
    set_up.result()
    while compiling:
        if (instance := first_compiled(compiling)) is None:
            wait_for_a_binary(compiling.values())
            continue
        try:
            compiled = ready(compiling.pop(instance))
            task.timer.load(compiled.plan).result()
            task.timer.verify(compiled.plan, task.timeout).result()
            passed[instance] = compiled
        except Failure as failure:
            on_failure(instance, failure)
    return [passed[instance] for instance in instances if instance in passed]


def slowest_first(instances: Iterable[Instance]) -> list[Instance]:
    """Put configs in the order in which to compile them. A compile takes longer with a warp's share of the tiles."""

    def share(instance: Instance) -> int:
        sizes = {name: value for name, value in instance.values.items() if type(value) is int and value > 0}
        tile = math.prod(size for name, size in sizes.items() if not name.startswith("num_"))
        return tile // sizes.get("num_warps", 1)

    return sorted(instances, key=share, reverse=True)


def _consensus(task: Task, sample: Sequence[Compiled]) -> Consensus:
    """Find the result that a sample agrees on.

    Probing a tensor with other values can crash a correct kernel, so after a failure fewer tensors are probed.
    """
    tensors = task.problem.inputs
    floats = [name for name, spec in tensors.items() if spec.dtype.is_floating_point]
    attempts = [list(tensors), floats, []] if task.timer.isolated else [floats, []]
    plans, timeout = [compiled.plan for compiled in sample], task.timeout * (len(sample) + _PROBES)
    for probed in attempts:
        try:
            return task.timer.find_consensus(plans, probed, timeout).result()
        except Failure as failure:
            reason = failure.reason
    raise TuningError(f"{task.problem.label}: the configs could not be compared: {reason}")
