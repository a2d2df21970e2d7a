"""Finds the winners of tuned keys that differ from a problem's only in their lengths, by at most a factor of two."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.core.target import Target
from tuner.history.history import History
from tuner.history.loading import translate
from tuner.history.validity import CallValidity
from tuner.history.winner import Result, ranked

_FACTOR = 2


def reusable(histories: Sequence[History]) -> Iterator[Result]:
    """Yield the winners that are valid for this problem, the nearest first. The user's own must not be stale."""
    user_history = histories[0]
    target, found = user_history.target, {}
    fixed, lengths = _split(target, user_history.key.problem)
    for at, history in enumerate(histories):
        for key, _ in history.database.winners_of(target.name):
            other_fixed, other_lengths = _split(target, key.problem)
            if key.device == history.key.device and other_fixed == fixed:
                found[_distance(lengths, other_lengths), key.problem, at] = key
    validity = CallValidity(
        target, user_history.problem, user_history.device, user_history.key.toolchain, any_launches=True
    )
    for (distance, _, at), key in sorted(found.items(), key=lambda item: item[0]):
        if distance == math.inf:
            return
        stored, database = histories[at].database.find(key), histories[at].database
        for problem in stored:
            translate(problem, target)
        allowed = (None,) if histories[at] is user_history else (None, "toolchain")
        yield from (
            result
            for result in ranked(stored, validity, database.config_list)
            if result.won and result.stale in allowed
        )


@functools.lru_cache(maxsize=4096)
def _split(target: Target, key: str) -> tuple[Any, list[int]]:
    try:
        return target.split_key(key)
    except (ValueError, TypeError, AttributeError):  # a table's key may be anything
        return None, []


def _distance(lengths: Sequence[int], others: Sequence[int]) -> float:
    distance = 0.0
    for a, b in zip(lengths, others, strict=True):
        if a != b:
            if not (type(b) is int and a * b > 0 and abs(a) <= _FACTOR * abs(b) and abs(b) <= _FACTOR * abs(a)):
                return math.inf
            distance += abs(math.log(a / b))
    return distance
