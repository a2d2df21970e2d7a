"""Extra trees, grown by scikit-learn and kept as plain arrays, which NumPy alone evaluates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

TREES = 24
DEPTH = 16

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


def regressor() -> Any:
    """Its import takes a second. A run with nothing to fit is spared it, and others ask for it while they wait."""
    from sklearn.ensemble import ExtraTreesRegressor

    return ExtraTreesRegressor


def grow(inputs: np.ndarray, targets: np.ndarray) -> Forest:
    """The same inputs give the same forest."""
    model = regressor()(TREES, max_depth=DEPTH, max_features=0.5, random_state=0).fit(inputs, targets)
    trees = [each.tree_ for each in model.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs).ravel())
    return Forest(
        roots=roots,
        column=np.concatenate([tree.feature.clip(0) for tree in trees]),
        threshold=_coarse(np.concatenate([tree.threshold for tree in trees])),
        children=np.concatenate(children),
        value=_coarse(np.concatenate([np.where(tree.feature < 0, tree.value.ravel(), 0) for tree in trees])),
    )


def _coarse(values: np.ndarray) -> np.ndarray:
    """With few bits set, so that an exported forest compresses well."""
    return (np.round(values * 512) / 512).astype(np.float32)
