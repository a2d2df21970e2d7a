"""An operation, as a user describes it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner.core.family import Family, Rule
from tuner.core.problem import Problem
from tuner.core.target import TORCH
from tuner.errors import ArgumentError


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """The definition of an operation: what it computes, and the families that compute it.

    reference: `(problem, **inputs)` -> the outputs in float64 (or their own dtype, if integers).
    families: the first whose default passes its rules gives the operation's default.
    eager: torch's own implementation, called like `reference`, and also given each output that a
        caller may supply, to write into. It runs on CPU tensors, and competes on a GPU as the
        instance `torch`. Without it, CPU tensors get the reference, cast.
    eager_rules: rules that refuse the problems that `eager` cannot compute.
    eager_rounds: `eager` may round even where sums are exact, so it is held to the error bound alone.
    tolerance: the RMS error allowed, relative to the reference's RMS, where the output dtype's own
        bound is too tight (TF32, fp8). A function of the problem may give it, or None.
    arithmetic: `(problem)` -> the least work, where that can take longer than moving the bytes:
        `("fp32", instructions)`, or `(unit, flops)` on the matrix units "tf32", "fp16" or "bf16".
    settings: `()` -> the global settings that `from_call` reads. A change invalidates cached calls.
    """

    name: str
    problem: type[Problem]
    reference: Callable[..., Any]
    families: Sequence[Family]
    eager: Callable[..., Any] | None = None
    eager_rules: Sequence[Rule] = ()
    eager_rounds: bool = False
    tolerance: float | Callable[[Any], float | None] | None = None
    arithmetic: Callable[[Any], tuple[str, int]] | None = None
    settings: Callable[[], Hashable] | None = None

    def __post_init__(self) -> None:
        names = [family.name for family in self.families]
        if not names or len({*names, TORCH.family}) <= len(names):
            raise ArgumentError(f"families: {self.name} needs families with distinct names other than 'torch'")


def as_tuple(outputs: Any) -> tuple[torch.Tensor, ...]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)
