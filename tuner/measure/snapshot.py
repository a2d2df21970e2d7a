"""The memory of one call's tensors, written to a file in RAM, from which a worker makes its copies.

Strides, alignment and aliasing survive, since each tensor keeps its place in the storage around it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tuner.core.case import Snapshot, View
from tuner.core.tensors import TensorSpec
from tuner.measure.guarded import GUARD_BYTES

MARGIN_BYTES = 64 * 2**20  # of a storage, at each end of a view: a kernel may use one as a mere base address
_ALIGNMENT = 512  # that of torch's allocator on a GPU
_GUARD = 0xFF  # a NaN in nearly every floating-point format


def load_snapshot(snapshot: Snapshot, location: torch.device) -> torch.Tensor:
    mapped = torch.from_file(snapshot.path, shared=True, size=snapshot.size, dtype=torch.uint8, device="cpu")
    return mapped.to(location, copy=True)


class SnapshotLayout:
    """Where the tensors go in a snapshot. Making one copies nothing."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._pieces: list[tuple[int, torch.Tensor]] = []
        self._views = {name: View(0, (*each.shape,), each.stride(), each.dtype) for name, each in tensors.items()}
        self._guards: list[tuple[int, int]] = []
        sources = {name: _storage_around(each) for name, each in tensors.items() if each.numel()}
        used = shift = reached = 0
        for name in sorted(sources, key=lambda name: sources[name].data_ptr()):
            source, tensor = sources[name], tensors[name]
            start, end = source.data_ptr(), source.data_ptr() + len(source)
            if start >= reached:  # it shares no memory with those before it
                reached, offset = start, used + GUARD_BYTES + (start - used - GUARD_BYTES) % _ALIGNMENT
                shift = offset - start
                self._guards.append((used, offset))
            if end > reached:
                self._pieces.append((reached + shift, source[reached - start :]))
                reached, used = end, end + shift
            self._views[name] = View(tensor.data_ptr() + shift, (*tensor.shape,), tensor.stride(), tensor.dtype)
        self.size = used + GUARD_BYTES + -used % _ALIGNMENT
        self._guards.append((used, self.size))

    @contextmanager
    def snapshot(self, arguments: Mapping[str, Any]) -> Iterator[Snapshot]:
        descriptor = os.memfd_create("instance-tuner")
        try:
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            memory = torch.from_file(path, shared=True, size=self.size, dtype=torch.uint8, device="cpu")
            for start, end in self._guards:
                memory[start:end] = _GUARD
            for offset, source in self._pieces:
                memory[offset : offset + len(source)] = source
            yield Snapshot(
                path=path, size=self.size, views=self._views, guards=tuple(self._guards), arguments=arguments
            )
        finally:
            os.close(descriptor)


def _storage_around(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of its storage, up to the margin."""
    storage, first = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    start = max(first - MARGIN_BYTES, 0)
    end = min(first + TensorSpec.of(tensor).span * tensor.itemsize + MARGIN_BYTES, storage.nbytes())
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, start, (end - start,), (1,))
