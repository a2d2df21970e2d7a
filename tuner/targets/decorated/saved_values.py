"""Saves what a call's tensors hold: a range for the floating ones, and the values of those that cannot be drawn."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.core.tensors import TensorSpec, stored_bytes, stored_shape
from tuner.dispatch.records import write_values
from tuner.errors import ArgumentError
from tuner.measure.guarded import bits
from tuner.targets.decorated.argument_json import CannotSave

MOST_VALUES_BYTES = 64 * 2**20  # the most that one call's saved tensors may take
_SMALL_BYTES = 64 * 2**10  # of a floating tensor that may hold scales or gates, whose values matter
_SAMPLE, _SAMPLE_SIDE = 4096, 64  # elements of a floating tensor that are looked at, in all and along one dim


def float_samples(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a few elements from all over each floating-point tensor, on the CPU and with the tensor's dims."""
    samples = {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            steps, left = [], _SAMPLE
            for dim, length in reversed(list(enumerate(tensor.shape))):
                taken = min(length, _SAMPLE_SIDE, max(left >> dim, 2))
                steps.append(slice(None, None, -(-length // taken)))
                left //= taken
            samples[name] = tensor.detach()[tuple(reversed(steps))].cpu().double()
    return samples


def add_ranges(call: dict[str, Any], samples: Mapping[str, torch.Tensor]) -> None:
    """Add to a saved call the minimum and maximum of each of its `float_samples`.

    Inputs are later drawn from that range, so that a gate that was negative, for example, stays negative.
    """
    for name, sample in samples.items():
        least, most = (float(f"{float(bound):.3g}") for bound in (sample.min(), sample.max()))
        if math.isfinite(least) and math.isfinite(most):
            call["tensors"][name]["range"] = [least, most]


def with_signs_only(call: str) -> str:
    """Return a saved call that says which floating tensors keep to one side of 0, and nothing else of their values."""
    fields = json.loads(call)
    for tensor in fields["tensors"].values():
        least, most = tensor.pop("range", (0, 0))
        if least >= 0 < most or least < 0 >= most:
            tensor["range"] = [0, 1] if most > 0 else [-1, 0]
    return json.dumps(fields)


def integer_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors whose values cannot be drawn at random, with each broadcast dim counted once."""
    return _stored({name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()})


def small_floats(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    floats = _stored({name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()})
    return {name: tensor for name, tensor in floats.items() if tensor.nbytes <= _SMALL_BYTES}


def _stored(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: tensor.detach().as_strided(stored_shape(TensorSpec.of(tensor)), tensor.stride())
        for name, tensor in tensors.items()
        if tensor.numel()
    }


def host_copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy the bits of tensors to the CPU, or raise `CannotSave` if they are too large."""
    if (size := sum(stored_bytes(TensorSpec.of(tensor)) for tensor in tensors.values())) > MOST_VALUES_BYTES:
        raise CannotSave(f"they take {size >> 20:,} MiB, and the limit is {MOST_VALUES_BYTES >> 20}")
    return {name: bits(tensor).cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def values_data(copies: dict[str, torch.Tensor]) -> bytes:
    """Return the contents of a file with these `host_copies`."""
    from safetensors.torch import save

    return save(copies)


def save_values(tensors: Mapping[str, torch.Tensor], workload: Path) -> str:
    """Save tensors beside the workload and return the file's relative path, or raise `CannotSave`."""
    try:
        return write_values(values_data(host_copies(tensors)), workload)
    except OSError as error:
        raise CannotSave(f"{error.filename}: {error.strerror}") from None


def check_values(path: Path, specs: Mapping[str, TensorSpec], needed: Collection[str]) -> None:
    """Raise `ArgumentError` unless a file is whole, has the `needed` tensors, and has only tensors of this call."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            if not hashlib.file_digest(file, "sha256").hexdigest().startswith(path.stem):
                raise ArgumentError(f"values: {path} is damaged, since its contents do not match its name")
        with safe_open(path, "pt") as saved:
            shapes = {name: tuple(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
    except OSError as error:
        raise ArgumentError(f"values: {path} cannot be read: {error.strerror}") from None
    except SafetensorError as error:
        raise ArgumentError(f"values: {path} is damaged: {error}") from None
    if shapes != {name: stored_shape(spec) for name, spec in specs.items() if name in needed or name in shapes}:
        raise ArgumentError(f"values: {path} has the tensors of another call")
