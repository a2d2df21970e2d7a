"""Checks and arithmetic that the built-in operations share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tuner import ArgumentError, Device, IndexMap, TensorSpec

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ALL_DTYPES = (*FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
VECTOR_BYTES = 16
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # by NVIDIA architecture; all others have 99

Value = TypeVar("Value")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def powers_of_two(most: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(most.bit_length()))


def spec_of(name: str, tensor: Any) -> TensorSpec:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    return TensorSpec.of(tensor)


def dense_in_order(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> TensorSpec:
    """Describe a dense, aligned tensor whose dims lie in memory in `order`, the fastest last."""
    strides = TensorSpec.dense([shape[dim] for dim in order], dtype).strides
    return TensorSpec(
        shape=tuple(shape), strides=tuple(strides[order.index(dim)] for dim in range(len(shape))), dtype=dtype
    )


def chosen(name: str, choice: Any, choices: Mapping[str, Value]) -> Value:
    if not isinstance(choice, str) or choice not in choices:
        raise ArgumentError(f"{name}: expected one of {', '.join(choices)}, got {choice!r}")
    return choices[choice]


def check_shape(shape: Sequence[int], least: int, most: int) -> None:
    if not least <= len(shape) <= most or min(shape) < 0:
        raise ArgumentError(f"shape: expected {least} to {most} lengths, none negative, got {tuple(shape)}")


def check_dtypes(dtypes: Mapping[str, torch.dtype], allowed: Sequence[torch.dtype]) -> None:
    for name, dtype in dtypes.items():
        if dtype not in allowed:
            names = ", ".join(str(choice).removeprefix("torch.") for choice in allowed)
            raise ArgumentError(f"{name}: expected one of the dtypes {names}, got {dtype!r}")


def vector_refusal(
    name: str, spec: TensorSpec, width: int, *, length: int, strides: Sequence[int], where: str
) -> str | None:
    """Return why a tensor cannot be accessed in vectors of `width` elements, or None if it can.

    The vectors run along a dim of `length`, whose stride is the last of `strides`.
    """
    if width == 1:
        return None
    size, needs = width * spec.dtype.itemsize, f"{name}: vector width {width} needs"
    if size > VECTOR_BYTES:
        return f"{needs} {size} bytes of {spec.dtype}, and a vector is at most {VECTOR_BYTES}"
    if length % width:
        return f"{needs} a length divisible by {width} along {where}, got {length}"
    if strides[-1] != 1:
        return f"{needs} stride 1 along {where}, got {strides[-1]}"
    if spec.alignment % size:
        return f"{needs} a pointer aligned to {size} bytes, got {spec.alignment}"
    if any(stride % width for stride in strides[:-1]):
        return f"{needs} its other strides to be multiples of {width}, got strides {spec.strides}"
    return None


def last_dim_name(shape: Sequence[int], dims: Sequence[int], otherwise: str) -> str:
    """Name the last of `dims` that is longer than 1, which vectors run along, for use in an error message."""
    return next((f"dim {dim}" for dim in reversed(dims) if shape[dim] > 1), otherwise)


def grid_refusal(name: str, programs: int) -> str | None:
    return f"{name}: it needs {programs} programs, and a grid has under 2^31" if programs >= 2**31 else None


def split_refusal(split: int, splits: Sequence[int], walk: Callable[[int], int], length: int) -> str | None:
    """Refuse a split that gives each program as much of K as the next smaller split does.

    `walk(split)` is a program's share of K. It is rounded up to whole vectors, so the last shares may be empty, which
    is allowed.
    """
    if split > 1 and walk(split) == walk(fewer := splits[splits.index(split) - 1]):
        return f"split: {fewer} parts of {walk(split)} already cover K = {length}, so {split} only add empty ones"
    return None


def shared_limit(device: Device) -> int:
    """Return the most bytes of shared memory that a block may use."""
    return 1024 * (64 if device.backend == "hip" else _SHARED_KIB.get(int(device.arch), 99))


def shared_refusal(name: str, size: int, device: Device) -> str | None:
    if size > (limit := shared_limit(device)):
        return f"{name}: the tiles need {cdiv(size, 1024)} KiB of shared memory, and a block has {limit >> 10}"
    return None


def strategy_preference(strategy: str, *maps: IndexMap) -> str | None:
    if strategy != "divmod" and all(len(index_map.lengths) == 1 for index_map in maps):
        return "there is nothing to unravel"
    return None


def default_strategy(*maps: IndexMap) -> str:
    merged = any(len(index_map.lengths) > 1 for index_map in maps)
    return "magic" if merged and not any(index_map.refusal("magic", walk=1) for index_map in maps) else "divmod"


def needs_wide_indices(*reaches: int) -> bool:
    # Positions run past the end by up to a tile before they are masked.
    return max(reaches) + 2**16 >= 2**31


def can_overlap(device: Device) -> bool:
    """Return whether a launch can start while the previous kernel is finishing (programmatic dependent launch)."""
    return device.backend == "cuda" and int(device.arch) >= 90


def launch_options(threads: int, device: Device) -> dict[str, Any]:
    return {"num_warps": threads // device.warp_size, **({"launch_pdl": True} if can_overlap(device) else {})}


def loads_first(device: Device, registers: int = 128) -> dict[str, Any]:
    """Return the launch option that keeps a thread's loads in flight together.

    Without a register limit, ptxas saves registers by waiting for each load before it issues the next.
    """
    return {"maxnreg": registers} if device.backend == "cuda" else {}
