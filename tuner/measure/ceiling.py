"""Estimates the fastest that this GPU can run a problem, from its measured bandwidth and arithmetic rates."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tuner.core.problem import Problem
from tuner.core.tensors import stored_bytes
from tuner.errors import ArgumentError
from tuner.kernels.ceiling_probes import add_all, copy_all, read_all
from tuner.measure.clock import Call, GraphClock

_READ_BLOCK, _COPY_BLOCK = 8192, 1024  # int32 elements per program
_ADD_BLOCK, _ADD_ROUNDS, _ADDS_A_ROUND = 2048, 128, 64
_MATRIX_SIDE = 4096
_MATRIX_UNITS = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def ceiling(arithmetic: Callable[[Any], tuple[str, int]] | None, problem: Problem, location: torch.device) -> float:
    """Return the problem's bytes per second at the least time that both its bytes and its arithmetic allow.

    Each byte written is paired with one byte read, and both move at the copy rate. The rest move at the read rate.
    """
    read, copy = _memory_rates(location)
    size = max(problem.min_bytes, 1)
    copied = copied_share(problem) * size
    seconds = copied / copy + (size - copied) / read
    if arithmetic:
        unit, work = arithmetic(problem)
        seconds = max(seconds, work / (_fp32_rate(location) if unit == "fp32" else _matrix_rate(unit, location)))
    return size / seconds


def copied_share(problem: Problem) -> float:
    """Return the share of a problem's bytes that move as in a copy: those written, and as many that are read."""
    return min(2 * sum(map(stored_bytes, problem.outputs.values())) / max(problem.min_bytes, 1), 1)


def ceilings(location: torch.device) -> dict[str, tuple[str, float]]:
    """Return the unit and value of each measured rate that a ceiling may use, by name."""
    read, copy = _memory_rates(location)
    return {
        "read": ("gb_per_s", read / 1e9),
        "copy": ("gb_per_s", copy / 1e9),
        "fp32": ("ginstructions_per_s", _fp32_rate(location) / 1e9),
        **{unit: ("gflop_per_s", _matrix_rate(unit, location) / 1e9) for unit in _MATRIX_UNITS},
    }


def _least_seconds(call: Call) -> float:
    call()
    return min(GraphClock([call] * 2).sample(5)) / 1e6


@functools.cache
def _memory_rates(location: torch.device) -> tuple[float, float]:
    """Measure the read and copy rates in bytes per second, over 2 GiB of random data if enough memory is free."""
    free, _ = torch.cuda.mem_get_info(location)
    programs = min(2**31, free // 4) // (4 * _READ_BLOCK)
    data = torch.empty(programs * _READ_BLOCK, dtype=torch.int32, device=location).random_()
    totals = torch.empty(programs, dtype=torch.int32, device=location)
    source, target = data.chunk(2)

    def read() -> None:
        read_all[(programs,)](data, totals, _READ_BLOCK, num_warps=8, enable_fp_fusion=True)

    def copy() -> None:
        copy_all[(len(source) // _COPY_BLOCK,)](source, target, _COPY_BLOCK, num_warps=8, enable_fp_fusion=True)

    return data.nbytes / _least_seconds(read), data.nbytes / _least_seconds(copy)


@functools.cache
def _fp32_rate(location: torch.device) -> float:
    """Measure the fp32 instructions per second, summed over all threads."""
    programs = 16 * torch.cuda.get_device_properties(location).multi_processor_count
    data = torch.randn(programs * _ADD_BLOCK, device=location)

    def add() -> None:
        add_all[(programs,)](data, _ADD_ROUNDS, _ADDS_A_ROUND, _ADD_BLOCK, num_warps=8, enable_fp_fusion=True)

    return len(data) * _ADD_ROUNDS * _ADDS_A_ROUND / _least_seconds(add)


@functools.cache
def _matrix_rate(unit: str, location: torch.device) -> float:
    """Measure the FLOPs per second of torch's product of two random matrices."""
    if unit not in _MATRIX_UNITS:
        raise ArgumentError(f"arithmetic: expected the unit fp32, {', '.join(_MATRIX_UNITS)}, got {unit!r}")
    a, b, c = torch.randn(3, _MATRIX_SIDE, _MATRIX_SIDE, dtype=_MATRIX_UNITS[unit], device=location)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        return 2 * _MATRIX_SIDE**3 / _least_seconds(lambda: torch.mm(a, b.T, out=c))
    finally:
        matmul.fp32_precision = before
