"""The fastest that this GPU can read its memory, measured."""

import functools

import torch

from tuner.kernels.bandwidth import read_all
from tuner.measure.clock import GraphClock

_BLOCK = 8192  # int32 elements a program


@functools.cache
def read_ceiling(location: torch.device) -> float:
    """Bytes a second, over 2 GiB of random data where there is room."""
    free, _ = torch.cuda.mem_get_info(location)
    programs = min(2**31, free // 4) // (4 * _BLOCK)
    data = torch.empty(programs * _BLOCK, dtype=torch.int32, device=location).random_()
    totals = torch.empty(programs, dtype=torch.int32, device=location)

    def read() -> None:
        read_all[(programs,)](data, totals, _BLOCK, num_warps=8, enable_fp_fusion=True)

    read()
    return data.nbytes / min(GraphClock([read] * 2).sample(5)) * 1e6
