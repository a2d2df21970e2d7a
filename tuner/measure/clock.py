"""Times calls, with CUDA events on a GPU and the wall clock on the interpreter. Times are in microseconds."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

Call = Callable[[], object]

LAUNCH_US = 100.0  # what the host may add to the time of a single launch
_MOST_COPIES = 64


class Clock(Protocol):
    def sample(self, count: int) -> list[float]:
        """Return `count` measurements of the time of one call."""


def _captured(calls: Sequence[Call], stream: torch.cuda.Stream, pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time.
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


class FunctionGraphs:
    """Captures a function's configs as CUDA graphs. They share one memory pool, since nobody reads their outputs."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._last: torch.cuda.CUDAGraph | None = None  # it keeps the pool alive

    def replay_of(self, call: Call) -> Call | None:
        """Capture a call and return the function that replays it, or None if torch finds that the call synchronizes.

        Any other obstacle to the capture raises, and may damage the process.
        """
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):  # libraries set themselves up for each stream
                call()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        self._last = _captured([call], self._stream, self._last and self._last.pool())
        return self._last.replay


class GraphClock:
    """Replays `calls` as one graph, which takes the host's launch time out of the measurement."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._graph = len(calls), _captured(calls, torch.cuda.Stream())

    def sample(self, count: int) -> list[float]:
        # The first replay is not timed: it warms up, and lets the host get ahead of the GPU.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        # A problem with no elements launches nothing, and no time may be 0.
        return [max(1000 * start.elapsed_time(end), 1) / self._calls for start, end in itertools.pairwise(events)]


class ColdClock:
    """Times launches one by one, each after `reset` and with L2 flushed. A sample is the mean of `launches`."""

    def __init__(self, call: Call, reset: Call, flush: torch.Tensor, launches: int) -> None:
        self._call, self._reset, self._flush, self._launches = call, reset, flush, launches

    def sample(self, count: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count * self._launches)]
        stream = torch.cuda.current_stream()
        self._flush.sum()  # this one lets the host get ahead of the GPU
        for start, end in pairs:
            self._reset()
            self._flush.sum()  # a read leaves no dirty lines for the launch to write back
            start.record(stream)
            self._call()
            end.record(stream)
        stream.synchronize()
        times = [max(1000 * start.elapsed_time(end), 0.1) for start, end in pairs]
        return [statistics.fmean(times[at : at + self._launches]) for at in range(0, len(times), self._launches)]


class StoredClock:
    """Cycles through times that were taken before."""

    def __init__(self, times: Sequence[float]) -> None:
        self._times = itertools.cycle(times)

    def sample(self, count: int) -> list[float]:
        return list(itertools.islice(self._times, count))


class WallClock:
    def __init__(self, call: Call, reset: Call = lambda: None) -> None:
        self._call, self._reset = call, reset

    def sample(self, count: int) -> list[float]:
        times = []
        for _ in range(count):
            self._reset()
            start = time.perf_counter()
            self._call()
            times.append(1e6 * (time.perf_counter() - start))
        return times


def time_once(call: Call) -> float:
    """Time one call on the GPU. The result is an upper bound, since it includes the launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def interleave(clocks: Sequence[Clock], rounds: int) -> list[list[float]]:
    """Take one sample per round from each clock, in a rotating order, so that drift affects all alike."""
    samples: list[list[float]] = [[] for _ in clocks]
    for turn in range(rounds):
        for step in range(len(clocks)):
            at = (turn + step) % len(clocks)
            samples[at] += clocks[at].sample(1)
    return samples


def spread(samples: Sequence[float]) -> float:
    """Return the interquartile range."""
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return high - low


def copies_to_overflow_cache(size: int, location: torch.device) -> int:
    """Return how many sets of tensors of `size` bytes to rotate through, so that no call finds its data in L2."""
    cache = torch.cuda.get_device_properties(location).L2_cache_size
    return min(math.ceil(4 * cache / max(size, 1)), _MOST_COPIES)
