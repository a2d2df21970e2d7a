"""Times everything that this process runs on its GPUs, graph replays included, with NVIDIA's CUPTI.

torch's profiler keeps every event until it stops. This keeps only totals, so it can run for as long as a server does.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tuner.runtime.triton_api.compiler import build_c_module

_KINDS = (1, 2, 10, 22)  # the activities that gpu_times.c adds up


def cupti() -> ctypes.CDLL:
    """Load the CUPTI that torch uses, which matches its CUDA. Raises `OSError` if there is none, as on AMD."""
    return ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")


class GpuTimes:
    """The GPU time of each kernel name and grid, from now until `stop`. A process can have only one."""

    def __init__(self, library: Any) -> None:
        source = Path(__file__).with_suffix(".c")
        self._library, self._module = library, build_c_module("tuner_gpu_times", source.read_text(), str(source.parent))
        self._lock, self._pauses, self.is_running = threading.Lock(), 0, True
        callbacks = self._module.callbacks(ctypes.cast(library.cuptiActivityGetNextRecord, ctypes.c_void_p).value)
        statuses = [library.cuptiActivityRegisterCallbacks(*map(ctypes.c_void_p, callbacks))]
        if status := next(filter(None, statuses + list(map(library.cuptiActivityEnable, _KINDS))), 0):
            raise OSError(f"CUPTI gave the error {status}, as it does under another profiler")

    def totals(self) -> list[tuple[str, tuple[int, ...], int, float]]:
        """Return each name with its grid's buckets, its calls and its microseconds. What still runs comes later."""
        with self._lock:
            if self.is_running:
                self._library.cuptiActivityFlushAll(0)
        return [(name.decode(errors="replace"), *rest) for name, *rest in self._module.totals()]

    def stop(self) -> None:
        with self._lock:
            if self.is_running:
                self.is_running = False
                for kind in _KINDS:
                    self._library.cuptiActivityDisable(kind)
                self._library.cuptiActivityFlushAll(1)

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """Leave out the work that the enclosed code gives to the current stream. This waits for that stream."""
        torch.cuda.current_stream().synchronize()
        self._pause(1)
        try:
            yield
        finally:
            torch.cuda.current_stream().synchronize()
            self._pause(-1)

    def _pause(self, step: int) -> None:
        with self._lock:
            if not self._pauses or not self._pauses + step:
                self._library.cuptiGetTimestamp(ctypes.byref(now := ctypes.c_uint64()))
                self._module.toggle(now.value)
            self._pauses += step
