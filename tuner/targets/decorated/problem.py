"""One call of a decorated kernel as plain data."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tuner.core.problem import Problem
from tuner.core.tensors import TensorSpec


class ConfigLaunch(NamedTuple):
    """What a config makes of a call, with the heuristics and the grid evaluated."""

    grid: tuple[int, ...]
    values: Mapping[str, Any]  # the arguments and options that it adds or changes
    hook: Callable[..., Any] | None
    grid_is_function: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoratedProblem(Problem):
    key: Mapping[str, Any]  # the values of the decorator's `key`
    shown: Mapping[str, str]  # the same, for the label
    tensor_kinds: tuple[str, ...]  # what the tensors add to the key
    tensors: Mapping[str, TensorSpec]  # their lengths are no part of the key, but tell which calls are alike
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor
    candidates: Collection[str]  # the names of the configs that pruning has left, in order
    launches: Callable[[str], ConfigLaunch]  # for a candidate's name

    def __getstate__(self) -> dict[str, Any]:
        """A worker is given plans, and so needs neither of these."""
        return vars(self) | {"candidates": (), "launches": None}

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return dict(self.tensors) or {"none": TensorSpec.dense((0,), torch.uint8)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {}

    @property
    def flops(self) -> int:
        return 0

    @property
    def label(self) -> str:
        words = [word for kind in self.tensor_kinds for word in kind.split(" ", 1)[1:]]
        return " ".join(
            [*(f"{name}={value}" for name, value in self.shown.items()), "/".join(dict.fromkeys(words))]
        ).strip()
