"""Counts a decorated call's arithmetic for `flops=`, and says which units of the GPU set its ceiling."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from tuner.core.problem import Problem
from tuner.core.tensors import dtype_name, stored_bytes
from tuner.errors import ArgumentError
from tuner.runtime.triton_api.errors import error_summary


def counted_flops(flops: Callable[[dict[str, Any]], float], arguments: Mapping[str, Any]) -> int:
    try:
        count = flops(dict(arguments))
    except Exception as error:
        raise ArgumentError(f"flops: it raised {error_summary(error)}") from error
    if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ArgumentError(f"flops: expected it to return a number from 0 up, got {count!r:.60}")
    return round(float(count))


def on_fp32_units(problem: Problem) -> tuple[str, int]:
    """Return the unit and its instructions, each of which can multiply and add."""
    return "fp32", problem.flops // 2


def on_tensor_cores(problem: Problem) -> tuple[str, int]:
    """Return the unit for the large tensors' narrowest dtype, and its work. 8 bits count as twice bf16's rate."""
    specs = problem.inputs.values()
    largest = max(map(stored_bytes, specs))
    dtype = min((spec.dtype for spec in specs if 64 * stored_bytes(spec) >= largest), key=lambda dtype: dtype.itemsize)
    if dtype.itemsize == 1:
        return "bf16", problem.flops // 2
    return dtype_name(dtype) if dtype_name(dtype) in ("fp16", "bf16") else "tf32", problem.flops
