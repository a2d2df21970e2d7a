"""Stored winners, as seen from the code and toolchain of this process. Dispatch reads them too."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem, problem_from_key, problem_key
from tuner.runtime.devices import toolchain
from tuner.storage.schema import Subject, Winner

_FUNCTION = re.compile(r'@[0-9a-f]{16}"')  # in a key


@dataclass(frozen=True)
class Entry:
    winner: Winner
    instance: Instance | None  # None if it no longer exists, or the rules now refuse it
    toolchain: str
    same_toolchain: bool
    same_source: bool


def describe(catalogue: Catalogue, problem: Problem, device: Device) -> Subject:
    return Subject(
        operation=catalogue.operation.name,
        problem=problem_key(problem),
        device=device.name,
        toolchain=toolchain(device),
        label=problem.label,
        flops=problem.flops,
        min_bytes=problem.min_bytes,
    )


def restored(catalogue: Catalogue, subject: Subject) -> Problem | None:
    """The problem, if its key gives it back. One with a function among its fields is known only to its caller."""
    with suppress(Exception):  # a problem's class may have changed in any way since, and a key may be anyone's
        problem = problem_from_key(catalogue.operation.problem, subject.problem)
        if problem_key(problem) == subject.problem and not _FUNCTION.search(subject.problem):
            return problem
    return None


def as_entries(
    winners: Sequence[tuple[Subject, Winner]], catalogue: Catalogue, problem: Problem, device: Device
) -> list[Entry]:
    """The winners of this problem on this device, the most trustworthy first."""
    entries = [
        Entry(
            winner,
            catalogue.usable(winner.instance, problem, device),
            subject.toolchain,
            same_toolchain=subject.toolchain == toolchain(device),
            same_source=winner.fingerprint in catalogue.fingerprints.values(),
        )
        for subject, winner in winners
    ]
    return sorted(entries, key=lambda entry: (not entry.same_source, not entry.same_toolchain))
