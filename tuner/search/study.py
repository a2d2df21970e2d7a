"""One family's part of the search, as an Optuna study in memory."""

import math
from typing import Any

import numpy as np
import optuna

from tuner.search.pool import Pick, Pool
from tuner.search.samplers import make_sampler

_FAIR_TRIALS = 8  # a family's slowness counts in full after this many trials
_SLOWNESS_EXPONENT = 4  # a family r times as slow as the best family gets r^-4 times as many trials


class Study:
    def __init__(self, pool: Pool, sampler: Any, seed: int | None) -> None:
        self.pool, self.sampler = pool, make_sampler(sampler, pool, seed)
        self.best = math.inf
        self.built = np.zeros(pool.binaries.max() + 1, dtype=bool)  # for each binary, whether it exists
        self._may_fit = np.ones(len(pool), dtype=bool)
        self._running: dict[int, optuna.Trial] = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self.sampler)
        optuna.logging.set_verbosity(verbosity)

    def untried(self, compiled: bool | None = None) -> np.ndarray:
        """Return a mask of the untried rows: all of them, or only those that are or are not `compiled`.

        Rows that are probably too large for the GPU are left out until no others remain.
        """
        untried = self.sampler.untried
        if (self._may_fit & untried).any():
            untried = self._may_fit & untried
        return untried if compiled is None else untried & (self.built[self.pool.binaries] == compiled)

    def ask(self, allowed: np.ndarray) -> Pick:
        self.sampler.allowed = allowed
        trial = self._study.ask(self.sampler.space)
        row = self.sampler.rows[trial.number]
        self._running[row] = trial
        return Pick(self.pool, row)

    def insist(self, row: int) -> None:
        only = np.zeros(len(self.pool), dtype=bool)
        only[row] = True
        self.ask(only)

    def tell(self, row: int, time: float) -> None:
        self.best = min(self.best, time)
        self._study.tell(self._running.pop(row), math.log(time))

    def is_too_large(self, row: int) -> None:
        """Mark this row as too large for the GPU, and as probably so every row that differs only by larger numbers."""
        points, ordered = self.pool.points, np.array(self.pool.ordered, dtype=bool)
        self._may_fit &= ~np.where(ordered, points >= points[row], points == points[row]).all(1)

    def claim(self, best: float) -> float:
        """Return this family's rank for the next trial; the lowest goes next.

        The rank grows with the family's trials and with its gap to the `best` time. The gap weighs more as trials end.
        """
        behind = min(self.best / best, 4) if best < math.inf else 1
        return (len(self.sampler.rows) + 1) * behind ** (
            _SLOWNESS_EXPONENT * min(len(self.sampler.told) / _FAIR_TRIALS, 1)
        )
