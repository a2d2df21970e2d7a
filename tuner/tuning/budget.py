"""Sharing a workload's seconds between its problems."""

import threading
import time
from collections.abc import Iterable

_LEAST_HEADROOM = 0.01  # of the time: the ceiling is not known more closely


def possible_saving(calls: int, best_us: float | None, floor_us: float) -> float:
    """The most microseconds that tuning can still save a workload."""
    return calls * max(best_us - floor_us, _LEAST_HEADROOM * best_us) if best_us else 0


class Budget:
    """Gives each problem, as its turn comes, a part of the time left in proportion to its possible saving."""

    def __init__(self, deadline: float, weights: Iterable[float], gpus: int) -> None:
        self._deadline, self._gpus = deadline, gpus
        self._open = list(weights)  # of the problems that can still use time
        self._waiting = len(self._open)
        self._finals: list[float] = []
        self._lock = threading.Lock()

    def grant(self, weight: float) -> float:
        """The seconds that a problem may search. The finals that are still to come are allowed for first."""
        with self._lock:
            left = self._deadline - time.monotonic()
            finals = self._waiting * sum(self._finals) / max(len(self._finals), 1)
            self._waiting -= 1
            return min(left, (left * self._gpus - finals) * (weight / sum(self._open) if weight else 0))

    def report(self, weight: float, *, finished: bool, final_seconds: float) -> None:
        """A problem that was cut short keeps its weight, so that the time which others leave can come back to it."""
        with self._lock:
            self._finals.append(final_seconds)
            if finished:
                self._open.remove(weight)
