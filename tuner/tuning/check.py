"""Verifies a stored winner on another call of its key, with no search and no timing."""

import math
from dataclasses import dataclass

from tuner.core.family import Instance
from tuner.errors import FailedAlike
from tuner.measure.consensus import Consensus
from tuner.storage.records import Check
from tuner.tuning.consensus import LEAST_SAMPLE, find_agreement, run_authors_launch, shuffled
from tuner.tuning.task import Sample, Task, ready
from tuner.workers.worker import Failure


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check. A winner that has failed has a `status` and a `reason`, as a trial does."""

    check: Check
    status: str = "ok"
    reason: str = ""
    stored_reason: str = ""  # without the call's values


def check_winner(task: Task, winner: Instance) -> Verdict:
    """Verify a winner on the task's call."""
    failures: dict[Instance, Failure] = {}
    sample = find_right_result(task, winner, failures)
    try:
        if winner in failures:
            raise failures[winner]
        task.timer.look_for_races(ready(task.compile(winner)).plan, task.timeout + 1).result()
    except Failure as failure:
        failure.__traceback__ = None  # its frames would keep the caller's tensors alive
        failures[winner] = failure
    check = passed_check(task, winner, sample.consensus)
    assert check is not None
    if (failed := failures.get(winner)) is None:
        return Verdict(check)
    _raise_if_all_fail_alike(task, sample, list(failures.values()))
    return Verdict(check, failed.status, failed.reason, task.case.without_data(failed.reason))


def find_right_result(task: Task, winner: Instance, failures: dict[Instance, Failure]) -> Sample:
    """Settle what a winner is compared with: the reference, or a few other configs and more if those disagree.

    The configs that do not compile or run are added to `failures`.
    """
    if task.case.follows_author:
        return run_authors_launch(task)
    others = [name for name in task.target.listed(task.problem) if name not in task.history.faulty]
    peers = [winner.name] if task.case.checks.reference else _peers(task, winner, others)
    sample = find_agreement(task, peers, None, failures.__setitem__)
    is_clear = not sample.mismatches and len(sample.instances) > len(peers) / 2
    if not (is_clear or winner in failures or task.case.checks.reference) and len(peers) < len(others):
        return find_agreement(task, others, None, failures.__setitem__)
    return sample


def passed_check(task: Task, winner: Instance, consensus: Consensus | None) -> Check | None:
    """Return the record of a winner that has passed on the task's call, or None for a target that needs none."""
    if not (traits := task.target.traits(task.problem, winner)):
        return None
    return Check(
        instance=winner.name,
        fingerprint=task.fingerprint(winner),
        dummies=dict(consensus.dummies) if consensus else {},
        blank=consensus.blank if consensus else "",
        **vars(traits),
    )


def _peers(task: Task, winner: Instance, names: list[str]) -> list[str]:
    """Return the winner, the first config, those with the smallest and the largest tiles, and one more, in order."""
    listed = task.target.listed(task.problem)

    def tile_size(name: str) -> int:
        return math.prod(
            value for value in listed[name].user_config.kwargs.values() if type(value) is int and value > 0
        )

    extremes = [min(names, key=tile_size), max(names, key=tile_size)] if names else []
    chosen = list(dict.fromkeys([winner.name, *names[:1], *extremes, *shuffled(names)]))[:LEAST_SAMPLE]
    return [name for name in listed if name in chosen]


def _raise_if_all_fail_alike(task: Task, sample: Sample, failures: list[Failure]) -> None:
    """Raise if the cause may be the worker itself, so that the caller can try again in its own process."""
    first = failures[0]
    if not sample.instances and first.traceback and all(failure.reason == first.reason for failure in failures):
        error = FailedAlike(f"{task.problem.label}: every config that was tried has failed:\n{first.traceback}")
        error.status, error.reason = first.status, first.reason
        raise error
