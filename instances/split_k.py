"""What the reducing operations share: kept dims merge to M, reduced dims to K, and K is split between programs."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tuner import ArgumentError, Config, Device, IndexMap, Problem, Rule, TensorSpec
from tuner.instances.common import VECTOR_BYTES, cdiv, last_dim_name, split_refusal, strategy_preference, vector_refusal

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
SPLITS_PER_THREAD = 4  # in the launch that combines the partial results


@dataclass(frozen=True, kw_only=True)
class SplitProblem(Problem):
    """A reduction over `dims` of inputs that all have x's shape."""

    x: TensorSpec
    dims: tuple[int, ...]

    @property
    def kept_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(len(self.x.shape)) if dim not in self.dims)

    @cached_property
    def m(self) -> IndexMap:
        return self._merge(self.kept_dims)

    @cached_property
    def k(self) -> IndexMap:
        return self._merge(self.dims)

    def _merge(self, dims: tuple[int, ...]) -> IndexMap:
        strides = {name: spec.strides for name, spec in self.inputs.items()}
        return IndexMap.merge(shape=self.x.shape, dims=dims, strides=strides)

    def walk(self, split: int) -> int:
        """Return how much of K each of `split` programs reduces. No aligned vector along K straddles two programs."""
        granule = math.gcd(self.k.lengths[-1], VECTOR_BYTES)
        return max(cdiv(self.k.length, split * granule), 1) * granule

    def edges(self) -> list[int]:
        """Return the first and last K position of each program under every split, where kernel bugs are likeliest."""
        starts = {start for split in SPLITS for start in range(0, self.k.length, self.walk(split))}
        return sorted(starts | {(start - 1) % self.k.length for start in starts})

    def at_positions(self, positions: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
        """Return a mask of these positions along K, which broadcasts to `tensor`, an input that is being filled."""
        mask = torch.zeros(self.k.length, dtype=torch.bool, device=tensor.device)
        mask[list(positions)] = True
        mask = mask.view([n if dim in self.dims else 1 for dim, n in enumerate(self.x.shape)])
        return mask[tuple(slice(n) for n in tensor.shape)]

    def fastest_axis(self, *names: str) -> str:
        """Return the axis, "m" or "k", along which the first named input has its smaller stride.

        An input that is a single broadcast value is skipped.
        """
        m, k = ([index_map.strides[name][-1] or math.inf for name in names] for index_map in (self.m, self.k))
        return "k" if k < m else "m"

    def vector_refusal(self, name: str, axis: str, width: int) -> str | None:
        along, across, dims = (self.m, self.k, self.kept_dims) if axis == "m" else (self.k, self.m, self.dims)
        output = name in self.outputs
        return vector_refusal(
            name,
            self.outputs[name] if output else self.inputs[name],
            width,
            length=along.lengths[-1],
            strides=(1,) if output else (*across.strides[name], *along.strides[name]),
            where=last_dim_name(self.x.shape, dims, axis.upper()),
        )


def sorted_dims(dims: Any, rank: int) -> tuple[int, ...]:
    try:
        given = [operator.index(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    except TypeError:
        raise ArgumentError(f"dims: expected an int or a sequence of ints, got {dims!r}") from None
    unique = {dim % rank for dim in given if -rank <= dim < rank}
    if not given or len(unique) < len(given):
        raise ArgumentError(f"dims: expected one or more distinct dims of a rank-{rank} tensor, got {tuple(given)}")
    return tuple(sorted(unique))


def fill_signs(tensor: torch.Tensor) -> None:
    # Fill through a copy, since the elements of a view may overlap.
    tensor.copy_(torch.randint_like(tensor, 0, 2, dtype=torch.int8).mul_(2).sub_(1))


def _split_shortens_walk(problem: SplitProblem, config: Config, device: Device) -> str | None:
    return split_refusal(config["split"], SPLITS, problem.walk, problem.k.length)


def _strategy_is_valid(problem: SplitProblem, config: Config, device: Device) -> str | None:
    return problem.k.refusal(config["strategy"], walk=problem.walk(config["split"]))


def _strategy_matters(problem: SplitProblem, config: Config, device: Device) -> str | None:
    return strategy_preference(config["strategy"], problem.k)


SPLIT_RULES = (Rule(name="split", check=_split_shortens_walk), Rule(name="strategy", check=_strategy_is_valid))
ONE_STRATEGY = Rule(name="one_strategy", check=_strategy_matters)


def filling_preference(
    problem: SplitProblem, device: Device, *, split: int, block: int, m_tile: int, k_tile: int
) -> str | None:
    """Return why a config fills the device badly, or None.

    On an H100 the fastest instances have 250 to 1,500 threads per SM, and tiles that the problem fills.
    """
    programs, walk = cdiv(problem.m.length, m_tile) * split, problem.walk(split)
    threads = programs * block / device.processors
    if k_tile >= 2 * walk:
        return "half of the tile is idle"
    if threads > 1536 and split > 1:
        return "it is split further than fills the device"
    if split < SPLITS[-1] and walk >= 2 * k_tile and (threads < 192 or programs < 0.7 * device.processors):
        return "it leaves the device idle"
    return None


def default_split(problem: SplitProblem, device: Device, *, threads: int, block: int, m_tile: int, k_tile: int) -> int:
    """Return the largest split that gives an SM at most `threads` threads."""
    k_tiles = problem.k.length // k_tile
    if k_tiles <= 4:  # a second launch would cost more than it saves
        return 1
    most = max(min(threads * device.processors // (block * max(cdiv(problem.m.length, m_tile), 1)), k_tiles), 1)
    return max(
        split for split in SPLITS if split <= most and not _split_shortens_walk(problem, {"split": split}, device)
    )


def threads_over_splits(split: int) -> int:
    """Return the K cluster of the launch that combines the splits.

    Five sizes cover all splits, so a new split rarely needs a new binary.
    """
    return next(threads for threads in (2, 8, 32, 128, 256) if SPLITS_PER_THREAD * threads >= split)
