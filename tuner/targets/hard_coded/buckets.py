"""Sorts the launches of a hard-coded kernel by the powers of two that their lengths round up to."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tuner.dispatch.cache import remember
from tuner.runtime.triton_api.kernels import defaults_of
from tuner.targets.decorated.kinds import UNSET, TileClasses
from tuner.targets.kernel.launcher import describer

LARGEST_BUCKET = 2**24  # all larger integers share one bucket, since most of them are seeds. The grid tells the rest


def bucket(length: int) -> int:
    """Round a length up to a power of two."""
    return 0 if length <= 0 else 1 << (min(length, LARGEST_BUCKET + 1) - 1).bit_length()


def grid_buckets(grid: Sequence[Any]) -> tuple[int, ...]:
    return tuple(bucket(operator.index(length)) for length in (*grid, 1, 1)[:3])


class _Buckets(TileClasses):
    """Sorts integers by their buckets and by what Triton specialises on. A kernel cannot see a tensor's shape."""

    def __missing__(self, key: int | torch.Size) -> Hashable:
        return remember(self, key, repr((key == 1, not key & 15, bucket(key))) if isinstance(key, int) else "")

    def of(self, value: Any) -> Hashable:
        return value if type(value) is bool else super().of(value)


class Described(NamedTuple):
    key: Hashable  # equal for the launches that have one binary and one stored key
    grid: Any  # evaluated
    values: list[Any]
    named: dict[str, Any]


class LaunchDescriber:
    def __init__(self, jit: Any) -> None:
        self._describe, self._defaults = describer(jit, (), _Buckets()), defaults_of(jit.fn)

    def __call__(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
        """Describe a launch. One with a mistake may raise any exception."""
        key, values, named = self._describe(*args, **kwargs)
        if callable(grid):
            grid = grid(named | {name: value for name, value in self._defaults.items() if named[name] is UNSET})
        return Described((key, grid_buckets(grid)), grid, values, named)

    @staticmethod
    def sizes(described: Described) -> Hashable:
        """Return a launch's exact grid, integers and shapes."""
        sized = (value for value in described.named.values() if isinstance(value, int | torch.Tensor | tuple))
        return *described.grid, *map(_size, sized)


def _size(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_size, value))
    return value if isinstance(value, int) else getattr(value, "shape", None)
