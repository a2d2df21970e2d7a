"""Plans: the launches of one instance on one problem, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.core.tensors import TensorSpec


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """A placeholder, in a launch's arguments, for the input, output or workspace tensor of this name."""

    name: str


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One launch of a `@triton.jit` kernel. `options` are Triton's, such as `num_warps`."""

    kernel: Any
    grid: tuple[int, ...]
    args: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Launches in order, and the scratch tensors that they need.

    Each call gets a workspace of its own, with arbitrary contents, so calls on different streams
    and graph replays never share one.
    """

    launches: Sequence[Launch]
    workspace: Mapping[str, TensorSpec] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ConfigPlan(Plan):
    """The plan of a decorated kernel's config: its one launch, and its `pre_hook`."""

    name: str
    hook: Callable[..., Any] | None = None
    grid_is_function: bool = False  # hooks get the grid in the form that the caller gave


@dataclass(frozen=True, kw_only=True)
class FunctionPlan(Plan):
    """The plan of a decorated function's config: the values that it passes. Its launches are found by running it."""

    launches: Sequence[Launch] = ()
    name: str
    values: Mapping[str, Any]
    hook: Callable[..., Any] | None = None


@dataclass(frozen=True)
class TorchPlan:
    """The plan of the `torch` instance: a function of the problem and its inputs that returns the outputs."""

    function: Callable[..., Any]
