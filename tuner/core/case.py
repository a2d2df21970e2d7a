"""What a timing worker is given: one call as plain data, and how its candidates are verified and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner.core.problem import Problem


@dataclass(frozen=True)
class View:
    """A tensor's place in a snapshot. Views overlap where the call's tensors do."""

    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A call's arguments, with the memory of its tensors in a file."""

    path: str
    size: int
    views: Mapping[str, View]
    guards: tuple[tuple[int, int], ...]  # the ranges of bytes that belong to no storage
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor


@dataclass(frozen=True)
class Case:
    """The problem has the key, the tensors' specs and the scalars. With no snapshot, the inputs are drawn."""

    problem: Problem
    snapshot: Snapshot | None = None


@dataclass(frozen=True, kw_only=True)
class Checks:
    """How a target's candidates are verified and timed. `Operation` and `autotune` describe the fields."""

    reference: Callable[..., Any] | None  # with none, the result that most candidates agree on is the right one
    tolerance: float | Callable[[Any], float | None] | None
    verify: bool = True
    eager_rounds: bool = False
    arithmetic: Callable[[Any], tuple[str, int]] | None = None
    multiplies: bool = False  # it has a `tl.dot`, and so may round its intermediate values to the operands' dtype
    loops: bool = False  # it has a `while`, and so may spin on an integer that it was given
    atomics: frozenset[str] = frozenset()  # those that it uses, such as "atomic_add"
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    reset_to_zero: Sequence[str] = ()
    do_bench: Callable[..., Any] | None = None

    def tolerance_for(self, problem: Problem) -> float | None:
        return self.tolerance(problem) if callable(self.tolerance) else self.tolerance
