"""Giving another process a view of this one's GPU memory, through the CUDA driver.

torch's own sharing counts references, and would keep the caller's memory for ever after a worker has crashed.
"""

import ctypes
import functools
import os
import weakref
from contextlib import suppress
from typing import Any

import torch

from tuner.core.snapshot import ALIGNMENT, GpuMemory

_LAZY_PEER_ACCESS = 1
_LEAST_COPIED = 2**20  # bytes. A smaller tensor is sent faster through a file

_copies = True


class CannotShare(Exception):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def share(memory: torch.Tensor) -> GpuMemory:
    """Export GPU memory. The result has no IPC handle on AMD or for virtual memory, as under `expandable_segments`."""
    address, base, handle = memory.data_ptr(), ctypes.c_uint64(), _Handle()
    with suppress(CannotShare, OSError), torch.cuda.device(memory.device):
        torch.cuda.current_stream().query()  # this gives the thread its context
        _call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(address))
        _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        return GpuMemory(os.getpid(), address, bytes(handle), address - base.value)
    return GpuMemory(os.getpid(), address, None, 0)


def share_for_copy(memory: torch.Tensor, size: int) -> GpuMemory | None:
    """Export GPU memory for a worker to copy `size` bytes of, or return None if they should go through a file."""
    source = share(memory) if _copies and memory.is_cuda and size >= _LEAST_COPIED else None
    return source if source and source.handle else None


def stop_copying() -> bool:
    """Send copies through files from now on, since a handle failed to open. Return whether that is a change."""
    global _copies
    before, _copies = _copies, False
    return before


def open_shared(source: GpuMemory, size: int, location: torch.device) -> torch.Tensor:
    """Open shared GPU memory as a byte tensor whose storage is aligned. It stays open while any view of it is alive."""
    array, address = _Array(), source.address
    if source.owner != os.getpid():
        if source.handle is None:
            raise CannotShare("a large tensor's memory has no CUDA IPC handle, as under expandable_segments")
        base, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(source.handle)
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _LAZY_PEER_ACCESS)
        weakref.finalize(array, _driver().cuIpcCloseMemHandle, base)
        address = base.value + source.offset
    lead = address % ALIGNMENT
    array.__cuda_array_interface__ = {
        "shape": (lead + size,),
        "typestr": "|u1",
        "data": (address - lead, False),
        "version": 2,
    }
    return torch.as_tensor(array, device=location)[lead:]


class _Array:
    __cuda_array_interface__: dict[str, Any]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        raise CannotShare(f"a large tensor cannot be shared: {name} failed with CUDA error {status}")
