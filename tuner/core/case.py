"""What a timing worker is given: one call as plain data, and how its candidates are verified and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.core.problem import Problem
from tuner.core.tensors import TensorSpec

ALIGNMENT = 512  # that of torch's allocator on a GPU


class FilePart(NamedTuple):
    path: str
    offset: int


class GpuMemory(NamedTuple):
    """Memory of the process `owner`. Another opens the allocation by its IPC `handle`, if it has one."""

    owner: int
    address: int
    handle: bytes | None
    offset: int  # in that allocation


class Region(NamedTuple):
    """A run of bytes that holds one tensor, or several that overlap. With no `source`, its values are made again."""

    size: int
    misalignment: int  # its address, modulo `ALIGNMENT`
    source: FilePart | GpuMemory | None = None


class View(NamedTuple):
    """A tensor's place in a snapshot."""

    spec: TensorSpec
    strides: tuple[int, ...]  # as the caller had them, which a kernel may be given
    region: int | None = None  # None if it has no elements
    offset: int = 0  # in bytes


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A decorated target's arguments, and the memory of its tensors."""

    regions: Sequence[Region]
    views: Mapping[str, View]
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor
    function: Callable[..., Any] | None = None  # that gets them, if the target is one
    # For regions with no source: the least and the most that each floating tensor held, and a file with the others.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    values: str | None = None


@dataclass(frozen=True)
class Case:
    """The problem has the key, the tensors' specs and the scalars. With no snapshot, the inputs are drawn."""

    problem: Problem
    snapshot: Snapshot | None = None
    call: str | None = None  # a kernel's call as JSON, from which `Target.saved_case` makes a case again
    skip_reason: str | None = None  # why it cannot be run

    @property
    def is_live(self) -> bool:
        """Whether it has the values of a call that is waiting for it."""
        return bool(self.snapshot and any(each.source for each in self.snapshot.regions))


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
