"""What the processes of a recorded program send to the command, over a socket in its private folder.

Kernels travel as pickles, which are never written to a file.
"""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

HARD_CODED, AUTOTUNED, DECORATED = "hard-coded", "triton.autotune", "tuner.autotune"  # the kinds of launch

Grid = tuple[int, ...]  # the buckets of three lengths


class Varied(NamedTuple):
    """One `--vary`. `kernel` is the end of a kernel's name."""

    kernel: str
    name: str
    values: Sequence[Any]

    def names(self, kernel: str) -> bool:
        return f".{kernel}".endswith(f".{self.kernel}")


class Orders(NamedTuple):
    """What the command tells each process that connects."""

    takes_samples: bool
    varied: Sequence[Varied] = ()


class KernelId(NamedTuple):
    name: str
    kind: str
    module: str = ""
    constants: tuple[str, ...] = ()  # the names of its constexpr parameters
    version: tuple[str, str] | None = None  # tells the kernels that one closure makes apart. It is None for a profile


@dataclass
class Tally:
    """The launches from one line of code, with one stored key and one specialisation."""

    kernel: KernelId
    site: str
    grid: Grid
    key: str = ""
    reason: str | None = None  # why no call of it is sampled
    symbol: str = ""  # its binary's name
    calls: int = 0
    captured: int = 0  # further launches, which only went into a CUDA graph
    durations: list[float] = field(default_factory=list)  # of some calls in microseconds, where CUPTI does not run
    sizes: dict[str, int] = field(default_factory=dict)  # the calls with each `Sample.sizes`, under --vary


class Totals(NamedTuple):
    """All that a process has counted so far."""

    tallies: Sequence[Tally]
    gpu_times: Sequence[tuple[str, Grid, int, float]] | None  # see `GpuTimes.totals`
    symbols: Sequence[str]  # of all binaries that Triton has loaded
    notice: str | None


class Definition(NamedTuple):
    """A kernel, with what another process needs to load and compile it as the program does."""

    kernel: KernelId
    pickled: bytes  # its `@triton.jit` function, or its autotuner
    import_path: Sequence[str]
    environment: Mapping[str, str]
    toolchain: str
    gpu: str | None  # the UUID of the GPU that it runs on, or None on the interpreter


@dataclass
class Sample:
    """One call of a key."""

    kernel: KernelId
    key: str
    identity: str  # equal for calls that would be tuned alike
    call: str  # as JSON
    values: bytes | None  # its integer tensors and its small floating ones
    named: bytes | None  # a pickle of the classes and functions among its arguments
    specialisation: str
    sizes: str  # a digest of its exact grid, integers and shapes
    work: tuple[float, float] = (0, 0)  # its number of programs, and the sum of its integer tensors' means
    constant_integers: Sequence[str] = ()  # the inputs that hold only 0, 1 or -1
    uniform_floats: Sequence[str] = ()  # the inputs that have dummy values, if the outputs have too
    is_captured: bool = False


def listening_socket(folder: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with _address(folder) as address:
        listener.bind(address)
    listener.listen(1024)
    return listener


def connect(folder: str) -> Connection:
    with _address(folder) as address, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.setblocking(True)  # whatever default timeout the program has set
        return Connection(connection.detach())


@contextmanager
def _address(folder: str) -> Iterator[str]:
    """Yield the socket's path by way of a descriptor, since the folder's own path may be too long for an address."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
