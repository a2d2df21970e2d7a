"""A recorded process's connection to the command, and the clock of its GPUs."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.util import Finalize
from typing import Any

from tuner.program.messages import Orders, Tally, Totals, connect
from tuner.runtime.gpu_times import GpuTimes, cupti
from tuner.runtime.torch_api import before_profiling
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.launching import watch_loads

_SEND_SECONDS = 0.5  # so a process that is killed loses no more than this


class Sender:
    """Sends a process's totals twice a second and when it ends. If the command is gone, the program runs on."""

    def __init__(self, folder: str, tallies: Callable[[], Sequence[Tally]]) -> None:
        self._tallies, self._lock, self._symbols = tallies, threading.Lock(), set[str]()
        self._gpu_times: GpuTimes | None = None
        self._notice: str | None = None
        self.orders, self.is_connected = Orders(takes_samples=False), False
        with suppress(OSError, EOFError):
            self._connection = connect(folder)
            self.orders, self.is_connected = self._connection.recv(), True
            watch_loads(self._symbols.add)
            threading.Thread(target=self._keep_sending, name="tuner-profile", daemon=True).start()
            Finalize(None, self._finish, exitpriority=0)  # unlike `atexit`, it also runs in multiprocessing's children

    @property
    def times_the_gpu(self) -> bool:
        return bool(self._gpu_times)

    def time_the_gpu(self) -> None:
        try:
            self._gpu_times = GpuTimes(cupti()) if self.is_connected else None
        except Exception as error:
            self._notice = f"Only Triton's kernels were timed, on some of their calls: {error_summary(error)}."
        before_profiling(self._give_way)

    def not_counting(self) -> AbstractContextManager[None]:
        return self._gpu_times.not_counting() if self._gpu_times and self._gpu_times.is_running else nullcontext()

    def send(self, message: Any) -> None:
        with self._lock:
            try:
                if self.is_connected:
                    self._connection.send(message)
            except OSError:
                self.is_connected = False

    def send_totals(self) -> None:
        gpu_times = self._gpu_times.totals() if self._gpu_times else None
        self.send(Totals(self._tallies(), gpu_times, list(self._symbols), self._notice))

    def leave_to_parent(self) -> None:
        """Close the connection in a forked child, which makes its own."""
        if self.is_connected:
            self.is_connected = False
            self._connection.close()

    def _give_way(self) -> None:
        if self._gpu_times and self._gpu_times.is_running:
            self._gpu_times.stop()
            self._notice = "The GPU's time was counted only until the program started torch's profiler."

    def _keep_sending(self) -> None:
        while self.is_connected:
            time.sleep(_SEND_SECONDS)
            self.send_totals()

    def _finish(self) -> None:
        if self._gpu_times:
            self._gpu_times.stop()
        self.send_totals()
