"""The arguments of one call and the memory of its tensors, as plain data that can be sent to a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.core.borrowed import Borrowed
from tuner.core.tensors import TensorSpec

ALIGNMENT = 512  # bytes, as in torch's GPU allocator


class FilePart(NamedTuple):
    path: str
    offset: int


class GpuMemory(NamedTuple):
    """GPU memory of the process `owner`. Another process opens the allocation by its IPC `handle`, if it has one."""

    owner: int
    address: int
    handle: bytes | None
    offset: int  # in bytes, from the start of the allocation


class Region(NamedTuple):
    """A run of bytes that holds one tensor, or several that overlap. With no `source`, the worker makes its values."""

    size: int
    misalignment: int  # its address, modulo `ALIGNMENT`
    source: FilePart | GpuMemory | None = None


class View(NamedTuple):
    """A tensor's place among the regions of a snapshot."""

    spec: TensorSpec
    strides: tuple[int, ...]  # as the caller had them, since a kernel may be given them as arguments
    region: int | None = None  # None for a tensor with no elements
    offset: int = 0  # in bytes


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The arguments of a call of a decorated kernel or function, and the memory of its tensors."""

    regions: Sequence[Region]
    views: Mapping[str, View]
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor
    # To fill regions with no source: each floating tensor's min and max, and a file with the other tensors' values.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    values: str | None = None
    borrowed: Borrowed = field(default_factory=Borrowed, compare=False)
