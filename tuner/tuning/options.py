"""The options of a tuning run."""

import math
import time
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from tuner.errors import ArgumentError

SAMPLERS = ("gp", "tpe", "random", "exhaustive")
GPU_TRIALS = 128
INTERPRETER_TRIALS = 12
SHORT_LIST = 32  # in a list of up to this many configs, all are compared and all are timed
TIMEOUT_SECONDS = 30.0
_LEAST_SECONDS, _MOST_SECONDS = 0.001, 1_000_000
_ENUMERATES = 'most points of a grid are not valid instances; "exhaustive" tries all that are'
_UNUSABLE = {
    "GridSampler": _ENUMERATES,
    "BruteForceSampler": _ENUMERATES,
    "PartialFixedSampler": "a sampler only proposes a point, and the nearest valid instance may have other values",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    trials: int | None = None
    seconds: float | None = None
    seed: int | None = None
    sampler: Any = SAMPLERS[0]  # a name, or an Optuna sampler
    force: bool = False
    timeout: float = TIMEOUT_SECONDS
    exact: bool = False  # also choose the config for exact mode

    def __post_init__(self) -> None:
        if self.trials is not None and not (isinstance(self.trials, Integral) and self.trials >= 1):
            raise ArgumentError(f"trials: expected a whole number from 1 up, got {self.trials!r}")
        if self.seed is not None and not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise ArgumentError(f"seed: expected a whole number from 0 to 2^32 - 1, got {self.seed!r}")
        for name, value in (("seconds", 1 if self.seconds is None else self.seconds), ("timeout", self.timeout)):
            if not (isinstance(value, Real) and 0 < value <= _MOST_SECONDS):
                raise ArgumentError(f"{name}: expected a number above 0 and up to {_MOST_SECONDS:,}, got {value!r}")
        if self.sampler not in SAMPLERS and not hasattr(self.sampler, "sample_relative"):
            raise ArgumentError(f"sampler: expected {', '.join(SAMPLERS)} or an Optuna sampler, got {self.sampler!r}")
        for kind in type(self.sampler).__mro__:
            if kind.__name__ in _UNUSABLE:
                raise ArgumentError(f"sampler: {kind.__name__} cannot be used, since {_UNUSABLE[kind.__name__]}")

    @property
    def stops_early(self) -> bool:
        """Whether the search may stop once it no longer improves. An explicit number of trials is run in full."""
        return self.trials is None and self.sampler == "gp"

    def with_seconds_left(self, started: float) -> Self:
        """Return these options with `seconds` reduced by the time since `started`, a `time.monotonic` value."""
        if not self.seconds:
            return self
        return replace(self, seconds=max(self.seconds - (time.monotonic() - started), _LEAST_SECONDS))

    def trial_limit(self, on_gpu: bool) -> float:
        if self.trials is not None:
            return self.trials
        if self.seconds is not None or self.sampler == "exhaustive":
            return math.inf
        return GPU_TRIALS if on_gpu else INTERPRETER_TRIALS
