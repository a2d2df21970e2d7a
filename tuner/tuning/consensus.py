"""Finding the right result of a case that has a real call's values, from a sample of its candidates.

No timing has a part in choosing the sample, since a config that skips work tends to be fast.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.core.family import Instance
from tuner.errors import TuningError
from tuner.measure.consensus import Consensus
from tuner.search.rounds import load_optuna
from tuner.tuning.options import GPU_TRIALS, SHORT_LIST
from tuner.tuning.task import Compiled, Task, ready
from tuner.workers.worker import Failure

_SAMPLE, _LEAST_SAMPLE, _MOST_SAMPLE = 16, 5, 64
_CLEAR_SHARE = 0.75  # a smaller majority of a sample may be none among all the candidates
_PROBES = 8  # timeouts that the comparison gets, beyond one for each candidate


@dataclass(frozen=True)
class Sample:
    """The candidates that compile and run, and what they agree on. With none of them there is no consensus."""

    instances: Sequence[Instance]
    consensus: Consensus | None

    @property
    def parts(self) -> list[Consensus]:
        """The consensus on the call's values, and that on drawn ones if there is one."""
        own = self.consensus
        return [own, own.drawn.consensus] if own and own.drawn else [own] if own else []

    @property
    def mismatches(self) -> list[Instance]:
        return [self.instances[at] for each in self.parts for at in each.mismatches]


def compare_sample(task: Task, trials: int | None) -> Sample:
    """From now on the task's timing worker holds each candidate to the result, and has one clock for a function."""
    names = list(task.target.listed(task.problem))
    broken = {trial.instance for trial in task.history.trials if trial.reason and trial.status != "wrong"}
    size = min(max(trials, _LEAST_SAMPLE), _SAMPLE) if trials else SHORT_LIST if len(names) <= SHORT_LIST else _SAMPLE
    waiting = names if len(names) <= size else [names[0], *shuffled(names[1:])][:GPU_TRIALS]
    waiting = [name for name in waiting if name not in broken]
    sample: list[Compiled] = []
    found = Sample([], None)
    while waiting and len(sample) < _MOST_SAMPLE:
        sample += _working(task, waiting[:size])
        waiting = waiting[size:]
        if sample and (len(sample) >= _LEAST_SAMPLE or not waiting):
            found = Sample(
                [each.instance for each in sample], _consensus(task, sample) if task.case.checks.verify else None
            )
            if all(each.share >= _CLEAR_SHARE for each in found.parts):
                break
    if sample and task.device.is_gpu:
        task.case.choose_clock(task, [compiled.plan for compiled in sample])
    return found


def shuffled(names: Iterable[str]) -> list[str]:
    """In an order that looks random, but is the same for every case, so that their samples share binaries."""
    return sorted(names, key=lambda name: zlib.crc32(name.encode()) * 0x9E3779B1 % 2**32)


def _working(task: Task, names: Sequence[str]) -> list[Compiled]:
    """Those that compile and run once. Only they can be run in one job."""
    set_up, passed = task.set_up(), []
    compiling = {
        instance: task.compile(instance) for instance in map(task.target.listed(task.problem).__getitem__, names)
    }
    load_optuna()
    set_up.result()
    for instance, each in compiling.items():
        try:
            compiled = ready(each)
            task.timer.load(compiled.plan).result()
            task.timer.verify(compiled.plan, task.timeout).result()
            passed.append(compiled)
        except Failure as failure:
            if instance.name not in task.history.wrong:
                task.record("search", instance, failure)
    return passed


def _consensus(task: Task, sample: Sequence[Compiled]) -> Consensus:
    """Other values in a tensor can make a right kernel crash, so after a failure fewer tensors are probed."""
    tensors = task.problem.inputs
    floats = [name for name, spec in tensors.items() if spec.dtype.is_floating_point]
    attempts = [list(tensors), floats, []] if task.timer.isolated else [floats, []]
    plans, timeout = [each.plan for each in sample], task.timeout * (len(sample) + _PROBES)
    for probed in attempts:
        try:
            return task.timer.find_consensus(plans, probed, timeout).result()
        except Failure as failure:
            reason = failure.reason
    raise TuningError(f"{task.problem.label}: the configs could not be compared: {reason}")
