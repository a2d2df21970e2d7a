"""A Gaussian process over a pool: Matérn 3/2, with a length scale for each way in which a parameter can differ."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from tuner.search.pool import Pool

# Prior weights: what a difference adds to the squared distance. They are for the two ends of a number's range,
# for a power of two against another number, and for any two distinct numbers however close.
_RANGE, _POWER, _IDENTITY = 0.6, 0.3, 0.02
_NOISE = 0.02
_PRIOR_DEVIATION = 1.5  # the prior standard deviation of the logarithm of each weight and of the noise
_FIT_STEPS = 15
_MOST_LEVELS = 32  # a parameter with more values shares this many coordinates among them

# The logarithm of the expected improvement, for a mean that is z deviations better than the best.
_Z = np.linspace(-8, 8, 321)
_LOG_GAIN = np.log([z * math.erfc(-z / math.sqrt(2)) / 2 + NormalDist().pdf(z) for z in _Z.tolist()])


class Embedding:
    """Coordinates for each parameter's values, in groups that share a weight."""

    def __init__(self, pool: Pool) -> None:
        self._points = pool.points
        views = [
            (column, table.astype(np.float32), weight)
            for column, values in enumerate(pool.values.values())
            if len(values) > 1
            for table, weight in _views(values, pool.ordered[column])
        ]
        self._tables = [(column, table) for column, table, _ in views]
        self.prior = np.array([weight for _, _, weight in views])

    def gaps(self, rows: np.ndarray) -> np.ndarray:
        """Return each group's squared distances between these rows, with shape [group, row, row]."""
        groups = (table[self._points[rows, column]].astype(float) for column, table in self._tables)
        return np.array([_squared_distances(group, group) for group in groups])

    def coordinates(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        scaled = zip(self._tables, np.sqrt(weights).tolist(), strict=True)
        return np.hstack([table[self._points[rows, column]] * scale for (column, table), scale in scaled])


def _views(values: Sequence[Any], ordered: bool) -> list[tuple[np.ndarray, float]]:
    levels = min(len(values), _MOST_LEVELS)
    identity = np.eye(levels)[np.arange(len(values)) % levels] / math.sqrt(2)
    if not ordered or len(values) == 2:
        return [(identity, _RANGE / 2)]
    numbers = np.array(values, dtype=float)
    line = np.log2(numbers) if numbers[0] > 0 else np.arange(len(values))
    views = [((line - line[0])[:, None] / (line[-1] - line[0]), _RANGE), (identity, _IDENTITY)]
    powers = np.frexp(numbers)[0] == 0.5
    return [*views, (powers[:, None], _POWER)] if numbers[0] > 0 and 0 < powers.mean() < 1 else views


class Posterior:
    """The model's prediction for some untried `rows`, given the trials. `log_times` is infinite for a failure."""

    def __init__(self, embedding: Embedding, tried: np.ndarray, log_times: np.ndarray, rows: np.ndarray) -> None:
        scores, gaps = _scores(log_times), embedding.gaps(tried)
        weights, self._noise = _fit(gaps, scores, embedding.prior)
        covariance = _matern(np.tensordot(weights, gaps, 1)) + self._noise * np.eye(len(tried))
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        white = whiten @ scores
        self._scale = math.sqrt(white @ white / len(tried)) or 1
        self._best = (scores - self._noise * (whiten.T @ white)).min()
        self._rows, self._coordinates = rows, embedding.coordinates(rows, weights)
        across = _matern(_squared_distances(embedding.coordinates(tried, weights), self._coordinates))
        self._basis = whiten.astype(np.float32) @ across
        self._mean = white.astype(np.float32) @ self._basis
        self._variance = 1 - np.square(self._basis).sum(0)

    def log_gains(self, allowed: np.ndarray) -> np.ndarray:
        """Return the logarithm of each row's expected improvement, or -inf where the pool mask `allowed` is False."""
        deviation = self._scale * np.sqrt(np.maximum(self._variance, 1e-6))
        gains = np.log(deviation) + np.interp((self._best - self._mean) / deviation, _Z, _LOG_GAIN)
        return np.where(allowed[self._rows], gains, -np.inf)

    def assume(self, position: int) -> int:
        """Return the row at this position, and assume it gets its predicted time so the next choice lies elsewhere."""
        prior = _matern(_squared_distances(self._coordinates[position : position + 1], self._coordinates))[0]
        update = (prior - self._basis[:, position] @ self._basis) / math.sqrt(
            max(self._variance[position], 0) + self._noise
        )
        self._basis = np.vstack([self._basis, update])
        self._variance = self._variance - update**2
        self._best = min(self._best, self._mean[position])
        return int(self._rows[position])


def _scores(log_times: np.ndarray) -> np.ndarray:
    """Turn log times into the scores that the model fits: half rank and half speed, with lower being better.

    Ranks separate the best few, speeds show a sharp drop in performance, and a failure simply scores worst.
    """
    ordered = np.sort(log_times)
    ranks = (np.searchsorted(ordered, log_times, "left") + np.searchsorted(ordered, log_times, "right")) / 2
    normal = np.array([NormalDist().inv_cdf(rank / len(ranks)) for rank in ranks.tolist()])
    speeds = np.exp(min(ordered[0], 1e3) - log_times)
    return _standard(_standard(normal) - _standard(speeds))


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-9)


def _fit(gaps: np.ndarray, scores: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit the most likely weights and noise, with a few steps that follow only the gradient's signs (Rprop)."""
    centre = np.log(np.append(prior, _NOISE))
    logs, step, last = centre.copy(), np.full(len(centre), 0.4), np.zeros(len(centre))
    flat, eye = gaps.reshape(len(gaps), -1), np.eye(len(scores))
    for _ in range(_FIT_STEPS):
        values = np.exp(logs)
        squares = (values[:-1] @ flat).reshape(eye.shape)
        inverse = np.linalg.inv(_matern(squares) + (values[-1] + 1e-4) * eye)
        solved = inverse @ scores
        # The likelihood's derivative by each covariance, at the best overall scale.
        pull = (np.outer(solved, solved) * len(scores) / (scores @ solved + 1e-9) - inverse) / 2
        slope = -1.5 * np.exp(-np.sqrt(3 * squares))
        gradient = (
            np.append(flat @ (pull * slope).ravel(), np.trace(pull)) * values - (logs - centre) / _PRIOR_DEVIATION**2
        )
        step *= np.where(gradient * last < 0, 0.5, 1.1)
        logs += step * np.sign(gradient)
        last = gradient
    return np.exp(logs[:-1]), math.exp(logs[-1]) + 1e-4


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = -2 * a @ b.T
    squares += np.einsum("ij,ij->i", a, a)[:, None]
    squares += np.einsum("ij,ij->i", b, b)
    return np.maximum(squares, 0, out=squares)


def _matern(squares: np.ndarray) -> np.ndarray:
    root = np.sqrt(3 * squares)
    return (1 + root) * np.exp(-root)
