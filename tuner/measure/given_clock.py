"""Times configs with a user's `do_bench`. A slow one is spent only on the configs that could win under it."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.measure.clock import Call

_LONGEST_US = 1e15  # stands for an inf or a NaN from a user's clock. It loses to every real time
# A `do_bench` is slow if it takes this long, and as long as this many calls. Any other gets every config, each time.
_SLOW_SECONDS, _SLOW_CALLS = 0.02, 10
_LEAST_TIMED = 3  # of the configs that are fastest by the tuner's own clock
_NOISE = 1.03  # of that clock


@dataclass
class ClockTimes:
    """What both clocks have given so far, by config."""

    is_slow: bool | None = None
    own: dict[str, float] = field(default_factory=dict)
    given: dict[str, list[float]] = field(default_factory=dict)


class GivenClock:
    """`own_time` times a plan with the tuner's clock, and `call_of` gives what `do_bench` is to call for it.

    The configs that `do_bench` has timed show how far the two clocks differ. One is skipped only if it would lose even
    with twice that difference in its favour, so with clocks that rank otherwise, none is.
    """

    def __init__(
        self, do_bench: Callable[..., Any], own_time: Callable[[Any], float], call_of: Callable[[Any], Call]
    ) -> None:
        self._do_bench, self._own_time, self._call_of = do_bench, own_time, call_of
        self.known = ClockTimes()

    def times(self, plan: Any, sample: Sequence[Any]) -> list[float]:
        """Return a plan's median and outer quantiles in microseconds. `sample` has the plans that are known to work."""
        known = self.known
        if not known.is_slow:
            self._measure(plan)
        while self.compare_clocks(sample):
            pass
        if plan.name in known.given:
            return known.given[plan.name]
        if len(known.given) > _LEAST_TIMED and (estimate := self._losing_time(plan)):
            return [estimate] * 3
        return self._measure(plan)

    def compare_clocks(self, sample: Sequence[Any]) -> bool:
        """Time one more of the plans that our clock finds fastest, or the slowest. Return False if none is left."""
        if self.known.is_slow:
            ranked = sorted(sample, key=self._own_of)
            wanted = [*ranked[:_LEAST_TIMED], *ranked[-1:]]
        else:
            wanted = list(sample[:1]) if self.known.is_slow is None else []
        if plan := next((plan for plan in wanted if plan.name not in self.known.given), None):
            self._measure(plan)
        return plan is not None

    def _losing_time(self, plan: Any) -> float | None:
        """Return the time that a plan would probably get, or None if it might win."""
        given = self.known.given
        ratios = [times[0] / self.known.own[name] for name, times in given.items()]
        best, own = min(times[0] for times in given.values()), self._own_of(plan)
        return own * statistics.median(ratios) if own * min(ratios) ** 2 / max(ratios) > _NOISE * best else None

    def _own_of(self, plan: Any) -> float:
        if plan.name not in self.known.own:
            self.known.own[plan.name] = self._own_time(plan)
        return self.known.own[plan.name]

    def _measure(self, plan: Any) -> list[float]:
        known, call, started = self.known, self._call_of(plan), time.monotonic()
        result = self._do_bench(call, quantiles=(0.5, 0.2, 0.8))
        if known.is_slow is None:
            known.is_slow = time.monotonic() - started > max(_SLOW_SECONDS, _SLOW_CALLS * self._own_of(plan) / 1e6)
        times = (1000 * float(value) for value in (result if isinstance(result, Iterable) else [result]))
        known.given[plan.name] = [max(value, 1e-3) if abs(value) < _LONGEST_US else _LONGEST_US for value in times]
        if known.is_slow:
            self._own_of(plan)
        return known.given[plan.name]
