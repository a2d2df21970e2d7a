"""Checks the output tensors that a caller supplies. Overlap depends on addresses, so every call is checked."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from tuner.core.problem import Problem
from tuner.core.tensors import TensorSpec
from tuner.errors import ArgumentError
from tuner.runtime.executable import Run, Tensors

_MOST_WORK = 100_000  # limits numpy's exact search for a shared byte; past it, assume that there is one


def refuse_self_overlap(name: str, spec: TensorSpec) -> None:
    reach = 0
    for stride, length in sorted(zip(spec.strides, spec.shape, strict=True)) if spec.span else ():
        if length > 1 and stride <= reach:
            raise ArgumentError(f"{name}: its elements may overlap one another, with strides {spec.strides}")
        reach += stride * (length - 1)


def guard_destinations(run: Run, problem: Problem, given: Sequence[str]) -> Run:
    """Wrap `run` to refuse outputs that overlap another tensor. It takes the inputs and then the `given` outputs."""
    names, specs = [*problem.inputs, *given], [*problem.inputs.values(), *(problem.outputs[name] for name in given)]
    sizes = [spec.span * spec.dtype.itemsize for spec in specs]
    pairs = [(written, other) for written in range(len(problem.inputs), len(names)) for other in range(written)]
    first_written = len(problem.inputs)

    def guarded(tensors: Tensors) -> Tensors:
        for written, other in pairs:
            gap = tensors[written].data_ptr() - tensors[other].data_ptr()
            if -sizes[written] < gap < sizes[other] and _share_memory(specs[other], specs[written], gap):
                raise ArgumentError(f"{names[written]}: it overlaps {names[other]} in memory")
        torch.autograd.graph.increment_version(tensors[first_written:])
        return run(tensors)

    return guarded


@functools.lru_cache(maxsize=1024)
def _share_memory(first: TensorSpec, second: TensorSpec, gap: int) -> bool:
    """Return whether two views, `gap` bytes apart, share a byte. They may only interleave, as halves of rows do."""
    try:
        arrays = _fake_array(first, 2**60), _fake_array(second, 2**60 + gap)
        return np.shares_memory(*arrays, _MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _fake_array(spec: TensorSpec, address: int) -> np.ndarray:
    """Build an array with this layout at a made-up address. It is never read."""
    size = spec.dtype.itemsize
    strides = tuple(stride * size for stride in spec.strides)
    interface = {"version": 3, "data": (address, True), "typestr": f"|V{size}", "shape": spec.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
