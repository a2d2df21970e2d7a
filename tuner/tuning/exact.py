"""Exact mode: chooses the fastest candidate that gives the very bits of the first valid one."""

from contextlib import suppress

from tuner.core.family import Instance
from tuner.history.exact import ExactConfigs
from tuner.tuning.check import find_right_result, passed_check
from tuner.tuning.finalists import has_same_bits, look_for_races
from tuner.tuning.task import Sample, Task, ready
from tuner.workers.worker import Failure


def choose_exact(task: Task) -> None:
    """Store which candidate runs calls like the task's. It is the first valid one if no faster one keeps the bits."""
    while (configs := ExactConfigs(task.history)).contenders and (first := configs.first):
        for contender in configs.contenders:
            task.compile(contender)
        try:
            sample = _verified(task, first)
        except Failure as failure:
            was_known = first.name in task.history.failed
            task.record("final", first, failure)
            if was_known:
                return
            continue
        is_blank = sample and sample.consensus and sample.consensus.blank
        chosen = next(
            (other for other in configs.contenders if not is_blank and _keeps_bits(task, other, first)), first
        )
        for instance in dict.fromkeys([first, chosen]):
            if sample and (check := passed_check(task, instance, sample.consensus)):
                task.database.add_check(task.history.key, check)
        return task.database.add_check(task.history.key, configs.check_of(chosen))


def _verified(task: Task, first: Instance) -> Sample | None:
    """Settle the right result of the task's call, and raise a `Failure` if the first valid config does not give it."""
    failures: dict[Instance, Failure] = {}
    task.set_up().result()
    sample = find_right_result(task, first, failures) if task.case.needs_sample else None
    if first in failures:
        raise failures[first]
    look_for_races(task, ready(task.compile(first)), task.best_us or 0)
    return sample


def _keeps_bits(task: Task, contender: Instance, first: Instance) -> bool:
    with suppress(Failure):
        if has_same_bits(task, contender, first):
            look_for_races(task, ready(task.compile(contender)), task.best_us or 0)
            return True
    return False
