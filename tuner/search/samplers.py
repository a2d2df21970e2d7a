"""Optuna samplers that pick whole candidates from a pool, so no trial goes to a refused or repeated config."""

import copy
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tuner.errors import ArgumentError
from tuner.search.gaussian import Embedding, Posterior
from tuner.search.pool import Pool

_GAUSSIAN_STARTS = 8
_GUIDE_STARTS = 16
_COMPILE_COST = 4  # a compile's cost in timed trials: 0.75 s spread over 16 cores, against 15 ms for a trial
_MOST_OBSERVED = 192
_SHORTLIST = 1500  # rows of each of the three kinds that `_shortlist` takes
_LEADERS = 4


class PoolSampler(BaseSampler):
    """A sampler that picks untried candidates at random. Optuna sees a parameter as a position among its values."""

    weighs_compiles = False

    def __init__(self, pool: Pool, seed: int | None) -> None:
        self.pool = pool
        self.untried = np.ones(len(pool), dtype=bool)
        self.allowed = self.untried  # a mask of the rows that the next trial may pick
        self.rows: dict[int, int] = {}  # by trial number
        self.told: dict[int, float] = {}  # each finished row's value
        self.space: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1) if ordered else CategoricalDistribution(range(len(values)))
            for (name, values), ordered in zip(pool.values.items(), pool.ordered, strict=True)
            if len(values) > 1
        }
        self._columns = [list(pool.values).index(name) for name in self.space]
        self._random = np.random.default_rng(seed)

    def choose(self, study: optuna.Study, trial: FrozenTrial, rows: np.ndarray) -> int:
        return int(self._random.choice(rows))

    def wants_compile(self, compiled: np.ndarray) -> bool:
        """Return whether a new binary promises more gain, for its cost, than the rows that are already compiled."""
        return True

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        rows = np.flatnonzero(self.allowed & self.untried)
        row = self.rows[trial.number] = int(rows[0]) if len(rows) == 1 else self.choose(study, trial, rows)
        self.untried[row] = False

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return dict(zip(self.space, self.pool.points[self.rows[trial.number], self._columns].tolist(), strict=True))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self.sample_relative(study, trial, self.space)[param_name]

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self.told[self.rows[trial.number]] = values[0] if values else math.inf


class GaussianSampler(PoolSampler):
    """A sampler that picks the highest expected improvement, assuming that running trials end as predicted."""

    weighs_compiles = True

    def __init__(self, pool: Pool, seed: int | None) -> None:
        super().__init__(pool, seed)
        self._embedding = Embedding(pool)
        self._posterior: Posterior | None = None

    def choose(self, study: optuna.Study, trial: FrozenTrial, rows: np.ndarray) -> int:
        if posterior := self._current():
            gains = posterior.log_gains(self.allowed & self.untried)
            if gains.max() > -np.inf:
                return posterior.assume(int(gains.argmax()))
        return super().choose(study, trial, rows)

    def wants_compile(self, compiled: np.ndarray) -> bool:
        free, costly = self.untried & compiled, self.untried & ~compiled
        if free.any() and costly.any() and (posterior := self._current()):
            return bool(posterior.log_gains(costly).max() > posterior.log_gains(free).max() + math.log(_COMPILE_COST))
        return not free.any()

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        super().after_trial(study, trial, state, values)
        self._posterior = None

    def _current(self) -> Posterior | None:
        if self._posterior is None and len(self.told) >= _GAUSSIAN_STARTS:
            rows, values = np.array(list(self.told)), np.array(list(self.told.values()))
            order = np.argsort(values, kind="stable")
            # The fit is cubic, so a long search keeps its best trials and a sample of the others.
            kept = np.append(
                order[: _MOST_OBSERVED // 2], self._sample(order[_MOST_OBSERVED // 2 :], _MOST_OBSERVED // 2)
            )
            running = np.array([row for row in self.rows.values() if row not in self.told], dtype=int)
            listed = np.append(running, self._shortlist(rows[order]))
            self._posterior = Posterior(self._embedding, rows[kept], values[kept], listed)
            for position in range(len(running)):
                self._posterior.assume(position)
        return self._posterior

    def _shortlist(self, ranked: np.ndarray) -> np.ndarray:
        """Return the untried rows that are worth scoring.

        In a large pool, these are neighbours of the best rows, rows that share a binary with a trial, and a random
        sample.
        """
        if len(self.pool) <= 3 * _SHORTLIST:
            return np.flatnonzero(self.untried)
        points, binaries = self.pool.points, self.pool.binaries
        near = np.any([(points != points[row]).sum(1, dtype=np.uint8) <= 2 for row in ranked[:_LEADERS]], axis=0)
        kinds = near, np.isin(binaries, binaries[ranked]), True
        parts = [self._sample(np.flatnonzero(self.untried & kind), _SHORTLIST) for kind in kinds]
        return np.unique(np.concatenate(parts))

    def _sample(self, rows: np.ndarray, most: int) -> np.ndarray:
        return rows if len(rows) <= most else self._random.choice(rows, most, replace=False)


class GuidedSampler(PoolSampler):
    """A sampler that lets any Optuna sampler propose a point, then picks and records the nearest untried candidate."""

    def __init__(self, pool: Pool, seed: int | None, guide: BaseSampler) -> None:
        super().__init__(pool, seed)
        self._guide = guide
        self._steps = np.array(
            [math.inf if isinstance(distribution, IntDistribution) else 1 for distribution in self.space.values()]
        )

    def choose(self, study: optuna.Study, trial: FrozenTrial, rows: np.ndarray) -> int:
        if len(self.told) >= _GUIDE_STARTS:
            gaps = np.abs(self.pool.points[rows][:, self._columns] - self._proposal(study, trial))
            distances = np.square(np.minimum(gaps, self._steps)).sum(axis=1)
            rows = rows[distances == distances.min()]
        return super().choose(study, trial, rows)

    def _proposal(self, study: optuna.Study, trial: FrozenTrial) -> list[Any]:
        guide, space = self._guide, self.space.items()
        try:
            joint = guide.sample_relative(study, trial, guide.infer_relative_search_space(study, trial))
            return [joint[n] if n in joint else guide.sample_independent(study, trial, n, d) for n, d in space]
        except ImportError as error:
            raise ArgumentError(f"sampler: {type(guide).__name__} needs a package that is missing: {error}") from None

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._guide.before_trial(study, trial)
        super().before_trial(study, trial)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        super().after_trial(study, trial, state, values)
        self._guide.after_trial(study, trial, state, values)


def _copy(sampler: BaseSampler) -> BaseSampler:
    """Copy a sampler for one family, since a sampler remembers its study. The copies share its uncopyable locks."""
    locks = (value for value in vars(sampler).values() if isinstance(value, type(threading.Lock())))
    return copy.deepcopy(sampler, {id(lock): lock for lock in locks})


def make_sampler(sampler: str | BaseSampler, pool: Pool, seed: int | None) -> PoolSampler:
    if not isinstance(sampler, str):
        return GuidedSampler(pool, seed, _copy(sampler))
    if sampler == "tpe":
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            return GuidedSampler(pool, seed, TPESampler(seed=seed, multivariate=True, constant_liar=True))
    return (GaussianSampler if sampler == "gp" else PoolSampler)(pool, seed)
