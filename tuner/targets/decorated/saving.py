"""A live call of a kernel as JSON, and the values of its integer tensors as a file."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from tuner.core.tensors import TensorSpec, dtype_name, stored_bytes, stored_shape
from tuner.dispatch.records import VALUES_FOLDER
from tuner.files import replace_file
from tuner.measure.guarded import bits
from tuner.measure.snapshot import CallTensors
from tuner.targets.decorated.argument_json import CannotSave, encode
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.grids import grid_table
from tuner.targets.decorated.target import DecoratedTarget

MOST_VALUES_BYTES = 64 * 2**20  # of one call
_SAMPLE = 4096  # elements of a floating tensor that are looked at


def saved_call(target: DecoratedTarget, arguments: Arguments, configs: Sequence[triton.Config]) -> dict[str, Any]:
    """It reads no tensor's values. Raises `CannotSave`."""
    layout, given = CallTensors(arguments.tensors, {}).layout, {}
    for name, value in arguments.portable(arguments.given).items():
        try:
            given[name] = encode(value)
        except CannotSave as error:
            raise CannotSave(f"{name}: {error}") from None
    tensors = {
        name: {
            "dtype": dtype_name(spec.dtype),
            "shape": spec.shape,
            "strides": strides,
            "region": region,
            "offset": offset,
        }
        for name, (spec, strides, region, offset) in layout.views.items()
    }
    every = {id(each): each for each in (*configs, *target.autotuner.configs)}.values()
    return {
        "args": [given[name] for name in given if name not in arguments.kwargs],
        "kwargs": {name: given[name] for name in arguments.kwargs},
        "grid": grid_table(arguments, every, target.plain),
        "tensors": tensors,
        "regions": [[each.size, each.misalignment] for each in layout.regions],
    }


def add_ranges(call: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """The least and the most in a sample of each floating tensor, so that a gate is drawn below 0 if it was."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            steps, left = [], _SAMPLE
            for length in reversed(tensor.shape):
                steps.append(slice(taken := min(length, left, 64)))
                left //= taken
            sample = tensor.detach()[tuple(reversed(steps))].cpu().double()
            least, most = (float(f"{float(each):.3g}") for each in (sample.min(), sample.max()))
            if math.isfinite(least) and math.isfinite(most):
                call["tensors"][name]["range"] = [least, most]


def integer_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those whose values cannot be drawn, with each broadcast dim counted once."""
    found = {name: each for name, each in tensors.items() if not each.is_floating_point() and each.numel()}
    return {name: each.as_strided(stored_shape(TensorSpec.of(each)), each.stride()) for name, each in found.items()}


def save_values(tensors: Mapping[str, torch.Tensor], workload: Path) -> str:
    """Beside the workload, under the digest of the contents. Returns that name. Raises `CannotSave`."""
    from safetensors.torch import save

    if (size := sum(stored_bytes(TensorSpec.of(each)) for each in tensors.values())) > MOST_VALUES_BYTES:
        raise CannotSave(f"they take {size >> 20:,} MiB, and the limit is {MOST_VALUES_BYTES >> 20}")
    data = save({name: bits(each).cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()})
    name = f"{workload.name}{VALUES_FOLDER}/{hashlib.sha256(data).hexdigest()[:32]}.safetensors"
    try:
        (workload.parent / name).parent.mkdir(exist_ok=True)
        replace_file(workload.parent / name, [data])
    except OSError as error:
        raise CannotSave(f"{workload.parent / name}: {error.strerror}") from None
    return name
