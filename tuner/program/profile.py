"""Shares the GPU time of a recorded program among its launches, and sums up the rest by where it comes from."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.program.collector import ProcessRecord
from tuner.program.messages import DECORATED, Grid, KernelId, Tally

# What is not the tuner's to tune, by the names of its kernels. The first match counts.
_OTHERS = {
    "Inductor's kernels": r"^triton_(poi|red|per|tem|for|spl|mix|mm|bmm)?_",
    "copies and fills of memory": r"^Memcpy$",
    "NCCL": r"nccl",
    "attention libraries": r"flash|fmha|sdpa",
    "cuDNN": r"cudnn|convolve|fprop|dgrad|wgrad",
    "cuBLAS and CUTLASS": r"nvjet|cublas|cutlass|gemm|gemv|xmma|splitKreduce",
    "torch's kernels": r"^_ZN2at|at_cuda_detail",
    "other CUDA kernels": r"",
}


@dataclass
class Launches:
    """The launches of one key from one line, in all processes. `calls` includes the replays of CUDA graphs."""

    kernel: KernelId
    site: str | None  # None for a binary that was launched past Triton's `kernel[grid]`
    key: str = ""
    reason: str | None = None
    calls: float = 0
    gpu_us: float = 0
    sizes: Counter[str] = field(default_factory=Counter)


@dataclass
class Profile:
    launches: list[Launches]  # those with the most time first
    others: dict[str, tuple[int, float]]  # the calls and microseconds of each kind of kernel that is not Triton's
    notices: list[str]

    @property
    def total_us(self) -> float:
        return sum(launches.gpu_us for launches in self.launches) + sum(time for _, time in self.others.values())


def profile_of(processes: Sequence[ProcessRecord]) -> Profile:
    merged: dict[tuple[object, ...], Launches] = {}
    others: dict[str, tuple[int, float]] = {}
    for process in processes:
        tallies, unmatched = _timed_tallies(process)
        for name, calls, time in unmatched:
            kind = next(kind for kind, pattern in _OTHERS.items() if re.search(pattern, name))
            if name in process.totals.symbols and not name.startswith("triton_"):
                tallies.append((Tally(KernelId(name, DECORATED), "", ()), calls, time))
            else:
                others[kind] = others.get(kind, (0, 0))[0] + calls, others.get(kind, (0, 0))[1] + time
        for tally, count, time in tallies:
            new = Launches(tally.kernel, tally.site or None, tally.key)
            launches = merged.setdefault((tally.kernel, tally.site, tally.key), new)
            launches.calls, launches.gpu_us = launches.calls + count, launches.gpu_us + time
            launches.reason, launches.sizes = launches.reason or tally.reason, launches.sizes + Counter(tally.sizes)
    notices = list(dict.fromkeys(process.totals.notice for process in processes if process.totals.notice))
    by_time = sorted(merged.values(), key=lambda launches: -launches.gpu_us)
    return Profile(by_time, dict(sorted(others.items(), key=lambda item: -item[1][1])), notices)


def _timed_tallies(process: ProcessRecord) -> tuple[list[tuple[Tally, float, float]], list[tuple[str, int, float]]]:
    """Return each tally with its calls and its time, and the same for the GPU's kernels that match no tally.

    The GPU's records have only a name and a grid. Tallies that share those share the time by their calls, and the
    launches that no Python code has made go to those that were captured in a graph.
    """
    totals = process.totals
    known = {(tally.kernel, tally.site, tally.key) for tally in totals.tallies if tally.calls or tally.captured}
    tallies = [tally for tally in totals.tallies if tally.calls or tally.captured]
    tallies += [tally for tally in process.new if (tally.kernel, tally.site, tally.key) not in known]
    counts, times, unmatched = [0.0] * len(tallies), [0.0] * len(tallies), []
    positions: dict[tuple[str, Grid | None], list[int]] = defaultdict(list)
    for at, tally in enumerate(tallies):
        positions[tally.symbol, tally.grid].append(at)
        positions[tally.symbol, None].append(at)
        times[at] = tally.calls * statistics.median(tally.durations or [0])
    for name, grid, calls, time in totals.gpu_times or ():
        if not name or not (group := positions.get((name, grid)) or positions.get((name, None))):
            unmatched.append((name, calls, time))
            continue
        eager, captured = (sum(getattr(tallies[at], count) for at in group) for count in ("calls", "captured"))
        replays = max(calls - eager, 0) / captured if captured else 0
        weights = {at: tallies[at].calls + tallies[at].captured * replays for at in group}
        for at, weight in weights.items():
            counts[at] += calls * weight / sum(weights.values())
            times[at] += time * weight / sum(weights.values())
    return [(tally, max(counts[at], tally.calls), times[at]) for at, tally in enumerate(tallies)], unmatched
