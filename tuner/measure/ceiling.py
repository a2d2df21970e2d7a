"""The fastest that this GPU can move a problem's bytes, from a measured read and a measured copy."""

import functools

import torch

from tuner.kernels.bandwidth import copy_all, read_all
from tuner.measure.clock import GraphClock
from tuner.registry.problem import Problem
from tuner.registry.tensors import stored_bytes

_READ_BLOCK, _COPY_BLOCK = 8192, 1024  # int32 elements a program


def ceiling(problem: Problem, location: torch.device) -> float:
    """Bytes a second. Each byte written, with one read, goes at the copy's rate; the rest at the read's."""
    read, copy = _rates(location)
    copied = min(2 * sum(map(stored_bytes, problem.outputs.values())) / max(problem.min_bytes, 1), 1)
    return 1 / (copied / copy + (1 - copied) / read)


@functools.cache
def _rates(location: torch.device) -> tuple[float, float]:
    """Over 2 GiB of random data, where there is room."""
    free, _ = torch.cuda.mem_get_info(location)
    programs = min(2**31, free // 4) // (4 * _READ_BLOCK)
    data = torch.empty(programs * _READ_BLOCK, dtype=torch.int32, device=location).random_()
    totals = torch.empty(programs, dtype=torch.int32, device=location)
    source, target = data.chunk(2)

    def read() -> None:
        read_all[(programs,)](data, totals, _READ_BLOCK, num_warps=8, enable_fp_fusion=True)

    def copy() -> None:
        copy_all[(len(source) // _COPY_BLOCK,)](source, target, _COPY_BLOCK, num_warps=8, enable_fp_fusion=True)

    read()
    copy()
    read_rate, copy_rate = (data.nbytes / min(GraphClock([each] * 2).sample(5)) * 1e6 for each in (read, copy))
    return read_rate, copy_rate
