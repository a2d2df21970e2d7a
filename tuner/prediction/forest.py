"""Extra trees (Geurts, Ernst and Wehenkel, 2006) as plain arrays: growing them, and their evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

TREES = 24
DEPTH = 16

_CELLS = 2**19  # inputs that are looked at in one step. Trees grow side by side as far as that allows.
_MOST_ROWS = 4096  # that one tree sees
_NOISE = 0.005  # targets that differ by less are not told apart
_MOST_LOSS = 100


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees. A leaf's children are itself, so every walk may take `DEPTH` steps."""

    roots: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # of node n: at 2n the one for values up to the threshold, at 2n + 1 the other
    value: np.ndarray

    def __post_init__(self) -> None:
        for name in ("roots", "column", "children"):  # or each step would convert its indices
            object.__setattr__(self, name, getattr(self, name).astype(np.intp))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        flat, starts = inputs.ravel(), np.arange(len(inputs)) * inputs.shape[1]
        nodes = np.repeat(self.roots[:, None], len(inputs), axis=1)
        for _ in range(DEPTH):
            above = flat.take(self.column.take(nodes) + starts) > self.threshold.take(nodes)
            nodes = self.children.take(2 * nodes + above)
        return self.value.take(nodes).mean(0, dtype=np.float64)

    def is_sound(self, columns: int) -> bool:
        """Whether every walk over inputs of so many columns stays within the arrays, and ends in a usable number."""
        nodes = self.value.size
        indices = (self.roots, nodes), (self.children, nodes), (self.column, columns)
        return (
            [each.shape for each in vars(self).values()] == [(TREES,), (nodes,), (nodes,), (2 * nodes,), (nodes,)]
            and all(0 <= each.min() <= each.max() < end for each, end in indices)
            and bool(np.abs(self.value).max() < _MOST_LOSS)
        )


def grow(inputs: np.ndarray, targets: np.ndarray) -> Forest:
    """The same inputs give the same forest."""
    columns, random = np.ascontiguousarray(inputs.T, dtype=np.float32), np.random.default_rng(0)
    together = max(_CELLS // inputs.size, 1)
    roots: list[int] = []
    levels: list[tuple[np.ndarray, ...]] = []
    while len(roots) < TREES:
        samples = [random.permutation(len(inputs))[:_MOST_ROWS] for _ in range(min(together, TREES - len(roots)))]
        first = sum(len(level[0]) for level in levels)
        roots += range(first, first + len(samples))
        levels += _levels(columns, targets, samples, first, random)
    return Forest(np.array(roots), *map(np.concatenate, zip(*levels, strict=True)))


def _levels(
    columns: np.ndarray, targets: np.ndarray, samples: list[np.ndarray], first: int, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, ...]]:
    """The columns, thresholds, children and values of the nodes at each depth, which are numbered from `first`."""
    rows, sizes = np.concatenate(samples), np.array(list(map(len, samples)))  # a node's rows are adjacent
    for depth in range(DEPTH + 1):
        starts, own, nodes = np.cumsum(sizes) - sizes, targets[rows], np.arange(len(sizes))
        means, node = np.add.reduceat(own, starts) / sizes, nodes.repeat(sizes)
        splits = (np.maximum.reduceat(own, starts) - np.minimum.reduceat(own, starts) > _NOISE) & (depth < DEPTH)
        column, threshold, open_rows = np.zeros_like(sizes), np.zeros(len(sizes), np.float32), splits[node]
        if splits.any():
            errors = (own - means[node])[open_rows].astype(np.float32)
            found = _cuts(columns.take(rows[open_rows], axis=1), errors, sizes[splits], random)
            column[splits], threshold[splits], splits[splits.copy()] = found
        left = 2 * (np.cumsum(splits) - 1)  # among the next level's nodes
        children = np.where(splits[:, None], len(sizes) + left[:, None] + (0, 1), nodes[:, None])
        yield column, threshold, first + children.ravel(), _coarse(np.where(splits, 0, means))
        if not splits.any():
            return
        first, rows, node = first + len(sizes), rows[splits[node]], node[splits[node]]
        child = left[node] + (columns[column[node], rows] > threshold[node])
        rows, sizes = rows[np.argsort(child, kind="stable")], np.bincount(child)


def _cuts(
    columns: np.ndarray, errors: np.ndarray, sizes: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each node, the best of a random cut in about half of the columns, and whether any cut parts its rows."""
    starts = np.cumsum(sizes) - sizes
    low, high = np.minimum.reduceat(columns, starts, axis=1), np.maximum.reduceat(columns, starts, axis=1)
    cuts = _coarse(low + (high - low) * random.random(low.shape, dtype=np.float32))
    above = (columns > cuts.repeat(sizes, axis=1)).astype(np.float32)
    counts = np.add.reduceat(above, starts, axis=1)
    balance = counts * (sizes.astype(np.float32) - counts)
    gains = np.square(np.add.reduceat(above * errors, starts, axis=1)) / np.maximum(balance, 1)
    # A column that was not drawn is taken only where no drawn one varies.
    merits = np.where(balance > 0, np.where(random.random(low.shape, dtype=np.float32) < 0.5, gains, -1), -2)
    best = merits.argmax(0), np.arange(len(sizes))
    return best[0], cuts[best], balance[best] > 0


def _coarse(values: np.ndarray) -> np.ndarray:
    """With few bits set, so that an exported forest compresses well."""
    return (np.round(values * 512) / 512).astype(np.float32)
