"""Stored winners, as seen from the code and toolchain of this process. Dispatch reads them too."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.operation import Target
from tuner.core.problem import Problem, problem_from_key, problem_key
from tuner.runtime.devices import toolchain
from tuner.storage.schema import CaseKey, Winner

_FUNCTION = re.compile(r'@[0-9a-f]{16}"')  # in a key


@dataclass(frozen=True)
class Entry:
    winner: Winner
    instance: Instance | None  # None if it no longer exists, or the rules now refuse it
    toolchain: str
    same_toolchain: bool
    same_source: bool


def describe(target: Target, problem: Problem, device: Device) -> CaseKey:
    return CaseKey(
        operation=target.operation.name,
        problem=problem_key(problem),
        device=device.name,
        toolchain=toolchain(device),
        label=problem.label,
        flops=problem.flops,
        min_bytes=problem.min_bytes,
    )


def restored(target: Target, subject: CaseKey) -> Problem | None:
    """The problem, if its key gives it back. One with a function among its fields is known only to its caller."""
    with suppress(Exception):  # a problem's class may have changed in any way since, and a key may be anyone's
        problem = problem_from_key(target.operation.problem, subject.problem)
        if problem_key(problem) == subject.problem and not _FUNCTION.search(subject.problem):
            return problem
    return None


def as_entries(
    winners: Sequence[tuple[CaseKey, Winner]], target: Target, problem: Problem, device: Device
) -> list[Entry]:
    """The winners of this problem on this device, the most trustworthy first."""
    entries = [
        Entry(
            winner,
            target.usable(winner.instance, problem, device),
            subject.toolchain,
            same_toolchain=subject.toolchain == toolchain(device),
            same_source=winner.fingerprint in target.fingerprints.values(),
        )
        for subject, winner in winners
    ]
    return sorted(entries, key=lambda entry: (not entry.same_source, not entry.same_toolchain))
