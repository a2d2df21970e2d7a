"""Chooses a few configs that together come closest to each problem's best time.

`slowdowns` has a row for each problem and a column for each config, with the config's time over the problem's best.
It is NaN where the config was not timed, and infinite where it cannot run.
"""

import numpy as np

_MOST_TIMED = 64  # configs that are timed on every problem
_UNTRIED = 1.3  # the slowdown that is assumed for a config that was not timed, when choosing which to time
_UNCOVERED = 1e6  # the slowdown of a problem that no chosen config runs


def worth_timing(slowdowns: np.ndarray, weights: np.ndarray) -> list[int]:
    """Return the configs to time on every problem: those that do well on average, and each problem's fastest."""
    shares = (weights + weights.mean() / 100) / weights.sum()
    by_mean = np.argsort(shares @ np.nan_to_num(slowdowns, nan=_UNTRIED, posinf=2 * _UNTRIED), kind="stable")
    by_rank = np.argsort(slowdowns[np.argsort(-weights, kind="stable")], axis=1, kind="stable").T.flatten()
    ordered = dict.fromkeys([*by_mean[: _MOST_TIMED // 4].tolist(), *by_rank.tolist()])
    return [config for config in ordered if np.isfinite(slowdowns[:, config]).any()][:_MOST_TIMED]


def best_cover(slowdowns: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Return up to `count` configs, the most useful first. A problem with no weight must still be covered."""
    known = np.nan_to_num(slowdowns, nan=_UNCOVERED, posinf=_UNCOVERED)
    shares = weights / weights.sum() + 1 / _UNCOVERED

    def costs_with(chosen: list[int]) -> np.ndarray:
        """Return the mean slowdown of these configs together with each further one."""
        best = known[:, chosen].min(axis=1, initial=_UNCOVERED, keepdims=True)
        return shares @ np.minimum(known, best)

    def improved(chosen: list[int]) -> tuple[float, list[int]]:
        """Add the best config while there is room, then replace each by the best other until that gains nothing."""
        while len(chosen) < count:
            chosen = [*chosen, int(costs_with(chosen).argmin())]
        cost = np.inf
        while cost > (cost := float(costs_with(chosen[1:])[chosen[0]])):
            for _ in range(count):
                chosen = [*chosen[1:], int(costs_with(chosen[1:]).argmin())]
        return cost, chosen

    count = min(count, len(known))
    _, left = min(improved([int(start)]) for start in np.argsort(costs_with([]), kind="stable")[:_MOST_TIMED])
    ordered: list[int] = []
    while left:
        costs = costs_with(ordered)
        left.remove(best := min(left, key=lambda config: costs[config]))
        if not ordered or costs[best] < costs[ordered[0]]:
            ordered.append(best)
    return ordered


def loss_of(slowdowns: np.ndarray, weights: np.ndarray, chosen: list[int]) -> tuple[float, np.ndarray]:
    """Return the share of time that these configs add over all problems that they run, and on each problem."""
    losses = np.nan_to_num(slowdowns[:, chosen], nan=np.inf, posinf=np.inf).min(axis=1) - 1
    runs = np.isfinite(losses)
    return float(weights[runs] @ losses[runs] / (weights[runs].sum() or 1)), losses
