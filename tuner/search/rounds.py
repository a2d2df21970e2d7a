"""The search, in rounds: ask for as many new binaries as can be compiled at once, and tell the results in order.

Nothing depends on which compile finishes first, so a seed and the timings decide every trial.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optuna

from tuner.search import stopping
from tuner.search.pool import Pool
from tuner.search.samplers import make_sampler

_FREE_TRIALS = 8  # in a round, of candidates whose binary exists
_LEAST_COMPILES, _MOST_COMPILES = 4, 32
_SWEEP = 128  # a round's trials when all will be tried anyway
_FAIR_TRIALS = 8
_IMPATIENCE = 4  # a family that takes r times as long as the best gets r^-4 of its trials


class Pick(NamedTuple):
    pool: Pool
    row: int

    @property
    def config(self) -> dict[str, Any]:
        return self.pool.config(self.row)

    @property
    def binary(self) -> tuple[str, int]:
        return self.pool.family, int(self.pool.binaries[self.row])


# Each pick's time, or None for a failure, in order. It may end early, and that ends the search.
Measure = Callable[[list[Pick]], Iterable[float | None]]


class _Study:
    """One family's part of the search, as an Optuna study in memory."""

    def __init__(self, pool: Pool, sampler: Any, seed: int | None) -> None:
        self.pool, self.sampler = pool, make_sampler(sampler, pool, seed)
        self.best = math.inf
        self.built = np.zeros(pool.binaries.max() + 1, dtype=bool)  # for each binary, whether it exists
        self._running: dict[int, optuna.Trial] = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self.sampler)
        optuna.logging.set_verbosity(verbosity)

    def untried(self, compiled: bool | None = None) -> np.ndarray:
        """A mask of the untried rows: all, or those with a binary, or those without."""
        untried = self.sampler.untried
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

    def claim(self, best: float) -> float:
        """The family with the least has the next turn. Being behind counts for more as its trials add up."""
        behind = min(self.best / best, 4) if best < math.inf else 1
        return (len(self.sampler.rows) + 1) * behind ** (_IMPATIENCE * min(len(self.sampler.told) / _FAIR_TRIALS, 1))


class Search:
    """Up to `trials`, of which earlier runs have `spent` some. With a `patience`, it may stop early."""

    def __init__(
        self,
        pools: Sequence[Pool],
        sampler: Any,
        seed: int | None,
        *,
        trials: float,
        spent: int = 0,
        patience: int | None,
        cores: int,
    ) -> None:
        self.floor = 0.0  # the least possible time, once it is known
        self._studies = {pool.family: _Study(pool, sampler, seed) for pool in pools}
        self._allowed, self._patience = trials - spent, patience
        # A short search needs several rounds to learn from, more than it needs every core.
        self._width = int(max(min(cores, trials / 4, _MOST_COMPILES), _LEAST_COMPILES))
        self._sweep = sampler == "exhaustive"
        self._starts: list[Pick] = []
        self._trials: list[tuple[tuple[str, int], float]] = []

    def recall(self, pick: Pick, time: float | None) -> None:
        """Learn from a trial of an earlier run."""
        study = self._studies[pick.pool.family]
        if study.untried()[pick.row]:
            study.insist(pick.row)
            self._tell(pick, time)
            self.has_binary(pick)

    def start_with(self, picks: Iterable[Pick]) -> None:
        self._starts += picks

    def has_binary(self, pick: Pick) -> None:
        family, binary = pick.binary
        self._studies[family].built[binary] = True

    def needs_no_binaries(self) -> None:
        for study in self._studies.values():
            study.built[:] = True

    @property
    def remaining(self) -> int:
        """The most trials that are still to come."""
        if self._patience is not None and (
            stopping.at_ceiling(self._best, self.floor) or stopping.stalled(self._trials, self._patience)
        ):
            return 0
        return int(max(min(self._allowed, sum(int(each.untried().sum()) for each in self._studies.values())), 0))

    def run(self, measure: Measure, go_on: Callable[[], bool] = lambda: True) -> bool:
        """Search until `go_on` declines a round. Returns whether the search has come to its own end."""
        while remaining := self.remaining:
            if not go_on():
                return False
            picks = self._round(remaining)
            times = list(measure(picks))
            self._allowed -= len(picks)
            for pick, time in zip(picks, times, strict=False):
                self._tell(pick, time)
            if len(times) < len(picks):
                return False
        return True

    @property
    def _best(self) -> float:
        return min((study.best for study in self._studies.values()), default=math.inf)

    def _tell(self, pick: Pick, time: float | None) -> None:
        self._trials.append((pick.binary, time or math.inf))
        self._studies[pick.pool.family].tell(pick.row, time or math.inf)

    def _round(self, most: int) -> list[Pick]:
        picks: list[Pick] = []
        compiles = 0
        while self._starts and len(picks) < most:
            pick = self._starts.pop(0)
            study = self._studies[pick.pool.family]
            if study.untried()[pick.row]:
                study.insist(pick.row)
                compiles += not study.built[pick.binary[1]]
                self.has_binary(pick)
                picks.append(pick)

        def fill(count: int, compiled: bool | None) -> None:
            for _ in range(min(count, most - len(picks))):
                if (study := self._next_study(compiled)) is None:
                    return
                picks.append(study.ask(study.untried(compiled)))
                self.has_binary(picks[-1])

        leader = self._next_study(None)
        if leader is None or not leader.sampler.weighs_compiles:
            fill((_SWEEP if self._sweep else self._width) - len(picks), None)
            return picks
        # One compile takes as long as one on every core, so a round has a full set of them or none.
        # Its free trials go first, and are timed while the compilers work.
        compiling = compiles > 0 if picks else leader.sampler.wants_compile(leader.untried(True))
        if self._trials or not compiling:
            fill(_FREE_TRIALS - len(picks), True)
        if compiling:
            fill(self._width - compiles, False)
        return picks

    def _next_study(self, compiled: bool | None) -> _Study | None:
        best = self._best
        turns = sorted(self._studies.values(), key=lambda study: study.claim(best))
        return next((study for study in turns if study.untried(compiled).any()), None)
