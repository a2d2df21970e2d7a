"""Measures how alike two problems are, from their tensors, their other fields, and their defaults' families."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.core.tensors import WIDEST_ACCESS, TensorSpec, stored_shape

Features = Mapping[str, float]

# Doubling a length adds about 1 to the distance, and so does changing an option.
NEAR = 2.5
FAR = 5.0


def describe_problem(target: Target, problem: Problem, family: str) -> Features:
    """Return a problem's features, scaled for a Euclidean distance.

    `family` is the family of the default instance, and stands for the kind of layout.
    """
    features = {f"family={family}": FAR, "flops": math.log2(problem.flops + 1) / 2}
    specs = {**problem.inputs, **problem.outputs}
    scale = len(specs) ** -0.5
    for name, spec in specs.items():
        features |= {f"{name}.{key}": scale * value for key, value in _describe_tensor(spec).items()}
    for name, value in target.key_fields(problem).items():
        if type(value) is int:
            features[name] = math.log2(abs(value) + 1) / 2
        elif not isinstance(value, TensorSpec):
            features[f"{name}={getattr(value, '__name__', value)}"] = 0.7
    return features


def _describe_tensor(spec: TensorSpec) -> Features:
    """Return a tensor's features. Every rank has the same ones, so that [8, 1024, 768] is close to [8192, 768]."""
    shape, size = stored_shape(spec), spec.dtype.itemsize
    dims = sorted((stride, n, dim) for dim, (stride, n) in enumerate(zip(spec.strides, shape, strict=True)) if n > 1)
    (stride, length, dim), *outer = dims or [(1, 1, len(shape) - 1)]
    vector = math.gcd(
        WIDEST_ACCESS, spec.alignment, length * size, *(outer_stride * size for outer_stride, _, _ in outer)
    )
    return {
        "elements": math.log2(math.prod(shape) + 1),
        "inner": math.log2(length),
        "next": math.log2(outer[0][1] if outer else 1) / 2,
        "size": 2 * math.log2(size),
        "vector": math.log2(vector if stride == 1 else size) / 3,
        "transposed": 3.0 * any(other > dim for _, _, other in outer),
    }


@dataclass(frozen=True)
class NeighbourIndex:
    """A matrix with a row of features for each problem. A feature that a problem lacks is 0."""

    names: Sequence[str]
    rows: np.ndarray

    @classmethod
    def of(cls, problems: Sequence[Features]) -> Self:
        names = sorted({name for features in problems for name in features})
        rows = np.array([[features.get(name, 0) for name in names] for features in problems], dtype=np.float32)
        return cls(names, rows.reshape(len(problems), len(names)))

    def distances(self, features: Features) -> np.ndarray:
        query = np.array([features.get(name, 0) for name in self.names], dtype=np.float32)
        unknown = sum(value**2 for name, value in features.items() if name not in self.names)
        return np.sqrt(np.square(self.rows - query).sum(1) + unknown)

    def spread(self, most: int) -> list[int]:
        """Choose up to `most` distinct rows, each the farthest from those chosen before it."""
        chosen: list[int] = []
        gaps = np.full(len(self.rows), np.inf)
        while len(chosen) < most and gaps.max(initial=0) > 0:
            chosen.append(int(gaps.argmax()))
            gaps = np.minimum(gaps, np.square(self.rows - self.rows[chosen[-1]]).sum(1))
        return chosen
