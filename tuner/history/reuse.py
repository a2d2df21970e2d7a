"""The winners of tuned keys that differ from a problem's only in their lengths, and by at most a factor of two."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.core.target import Target
from tuner.history.history import History, Measured

_FACTOR = 2


def reusable(histories: Sequence[History]) -> Iterator[Measured]:
    """Those that are valid for this problem, the nearest first. Those of the first history must not be stale."""
    own = histories[0]
    target, problem = own.target, own.problem
    fixed, lengths = _split(target, own.key.problem)
    found = []
    for history in histories:
        for key, winner in history.database.winners_of(target.name):
            if key.device == history.key.device and (history is not own or key.toolchain == own.key.toolchain):
                other, theirs = _split(target, key.problem)
                if other == fixed and (distance := _distance(lengths, theirs)) < math.inf:
                    found.append((distance, key, winner))
    for _, key, winner in sorted(found, key=lambda each: (each[0], each[1].problem, each[2].time_us)):
        instance = own.usable(winner.instance)
        if instance and not target.change(winner.fingerprint, problem, instance, key.device, any_launches=True):
            yield Measured(instance, winner.time_us, None, key, winner)


@functools.lru_cache(maxsize=4096)
def _split(target: Target, key: str) -> tuple[Any, list[int]]:
    try:
        return target.split_key(key)
    except (ValueError, TypeError, AttributeError):  # a table's key may be anything
        return None, []


def _distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    distance = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if a != b:
            if not (type(b) is int and a * b > 0 and abs(a) <= _FACTOR * abs(b) and abs(b) <= _FACTOR * abs(a)):
                return math.inf
            distance += abs(math.log(a / b))
    return distance
