"""Hands one call's tensors to a worker, which copies the small ones and shares the memory of the large ones.

Strides, alignment and aliasing survive, since each tensor keeps its place in the storage around it.
"""

import ctypes
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.snapshot import ALIGNMENT, FilePart, Region, Snapshot, View
from tuner.core.tensors import TensorSpec
from tuner.errors import TuningError
from tuner.measure.guarded import checksum
from tuner.runtime.ipc import open_shared, share, share_for_copy

_CLOSE_ON_EXEC = 1
MARGIN_BYTES = 64 * 2**20  # storage kept at each end of a view, since a kernel may use a view as a mere base address


def large_bytes(device: Device) -> int:
    """Return the span in bytes above which a tensor counts as large."""
    return 2**30 if device.is_gpu else 2**23


def large_regions(snapshot: Snapshot, checks: Checks, device: Device) -> set[int]:
    """Return the indices of the large regions.

    A region that is reset to zero never counts, since a large region's runs start from the caller's own memory.
    """
    least, views = large_bytes(device), snapshot.views
    large = {view.region for view in views.values() if view.spec.span * view.spec.dtype.itemsize > least}
    zeroed = {views[name].region for name in checks.reset_to_zero if name in views}
    return {region for region in large - zeroed if region is not None}


class CallTensors:
    """A call's tensors, grouped into regions without reading their values. `layout` is a snapshot with no sources."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]) -> None:
        self._pieces: list[list[torch.Tensor]] = []  # for each region, its bytes in order
        views = {name: View(TensorSpec.of(tensor), tensor.stride()) for name, tensor in tensors.items()}
        sources = {name: _storage_around(tensor) for name, tensor in tensors.items() if tensor.numel()}
        first = reached = 0
        for name in sorted(sources, key=lambda name: sources[name].data_ptr()):
            source = sources[name]
            start, end = source.data_ptr(), source.data_ptr() + len(source)
            if start >= reached:  # it shares no memory with those before it
                first = reached = start
                self._pieces.append([])
            if end > reached:
                self._pieces[-1].append(source[reached - start :])
                reached = end
            views[name] = views[name]._replace(region=len(self._pieces) - 1, offset=tensors[name].data_ptr() - first)
        regions = [Region(sum(map(len, pieces)), pieces[0].data_ptr() % ALIGNMENT) for pieces in self._pieces]
        self.layout = Snapshot(regions=regions, views=views, arguments=arguments)

    @contextmanager
    def snapshot(self, large: Collection[int]) -> Iterator[Snapshot]:
        """Yield a snapshot that a worker can read. On exit, raises `TuningError` if shared memory has changed."""
        regions, descriptor, used = list(self.layout.regions), _memory_file(), 0
        shared: dict[int, torch.Tensor] = {}
        try:
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            on_gpu = {at for at in large if self._pieces[at][0].is_cuda}
            for at in set(range(len(regions))) - on_gpu:
                regions[at] = regions[at]._replace(source=share_for_copy(self._pieces[at][0], regions[at].size))
            # The file is mapped once, since torch writes a zero to the start of a file that it makes longer.
            size = sum(region.size for at, region in enumerate(regions) if at not in on_gpu and not region.source)
            file = torch.from_file(path, shared=True, size=size + 1, dtype=torch.uint8, device="cpu")
            for at, pieces in enumerate(self._pieces):
                if at in on_gpu:
                    regions[at] = regions[at]._replace(source=(source := share(pieces[0])))
                    shared[at] = open_shared(source, regions[at].size, pieces[0].device)
                elif not regions[at].source:
                    regions[at] = regions[at]._replace(source=FilePart(path, used))
                    for piece in pieces:
                        file[used : used + len(piece)] = piece
                        used += len(piece)
            before = {at: int(checksum(memory)) for at, memory in shared.items()}
            yield replace(self.layout, regions=regions)
        finally:
            os.close(descriptor)
        for name, view in self.layout.views.items():
            if view.region in shared and int(checksum(shared[view.region])) != before[view.region]:
                cause = "a config has written far outside its tensors, or another thread has changed it"
                raise TuningError(f"{name} was shared with the tuning and no longer holds its values: {cause}")


def _memory_file() -> int:
    """Create a file in memory and return its descriptor. It calls libc, as conda's Python has no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"instance-tuner", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), "no file in memory can be made for a call's tensors")
    return descriptor


def _storage_around(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes of a tensor's storage, up to `MARGIN_BYTES` before and after the tensor."""
    storage, first = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    start = max(first - MARGIN_BYTES, 0)
    end = min(first + TensorSpec.of(tensor).span * tensor.itemsize + MARGIN_BYTES, storage.nbytes())
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, start, (end - start,), (1,))
