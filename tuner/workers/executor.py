"""Executors, which supply a tuning run with its devices and its workers."""

import os
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.core.target import Target
from tuner.runtime.devices import tuning_device
from tuner.runtime.preparing import prepare_launches
from tuner.workers.helper import import_path, start_helpers
from tuner.workers.pool import WorkerPool
from tuner.workers.worker import worker_environment

IDLE_SECONDS = 30.0  # idle workers then exit, which frees the timing worker's CUDA context


class Executor(Protocol):
    def gpus(self) -> list[torch.device]: ...

    def device(self, location: torch.device) -> Device:
        """Return the device that times the candidates for tensors at `location`."""

    def memory(self, location: torch.device) -> tuple[int, int]:
        """Return a GPU's free bytes and its total bytes."""

    def start(self, location: torch.device) -> None:
        """Start what the workers will need, without waiting for it."""

    def pool(self, targets: Collection[Target]) -> AbstractContextManager[WorkerPool]:
        """Provide the workers for a run on these targets. Other runs may submit to them meanwhile."""


class LocalExecutor:
    """Worker processes on this host. They outlast a run, since a model's first step tunes one kernel after another."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Reset to having no pool. A forked child also calls this, since it must leave its parent's workers alone."""
        self._lock = threading.Lock()  # held only while runs are counted
        self._shared: _SharedPool | None = None

    def gpus(self) -> list[torch.device]:
        return [torch.device("cuda", at) for at in range(torch.cuda.device_count())]

    def device(self, location: torch.device) -> Device:
        return tuning_device(location)

    def memory(self, location: torch.device) -> tuple[int, int]:
        return torch.cuda.mem_get_info(location)

    def start(self, location: torch.device) -> None:
        start_helpers(interpret=not self.device(location).is_gpu)
        prepare_launches(location)

    @contextmanager
    def pool(self, targets: Collection[Target]) -> Iterator[WorkerPool]:
        """Provide the shared pool. It is replaced after an error, or if a target's code or the environment changes."""
        definitions = {target.name: target.definition for target in targets}
        with self._lock:
            if self._shared and not self._shared.serves(definitions):
                self._retire(self._shared)
            shared = self._shared = self._shared or _SharedPool()
            shared.definitions |= definitions
            shared.runs += 1
            if shared.idle_timer:
                shared.idle_timer.cancel()
        has_failed = True
        try:
            yield shared.pool
            has_failed = False
        finally:
            shared.pool.forget_failures()
            with self._lock:
                shared.runs -= 1
                shared.environment = _environment()  # again, since a run's own imports add to it
                if has_failed or shared is not self._shared:
                    self._retire(shared)
                elif not shared.runs:
                    shared.idle_timer = threading.Timer(IDLE_SECONDS, self._retire_if_idle, [shared])
                    shared.idle_timer.daemon = True
                    shared.idle_timer.start()

    def close(self) -> None:
        """End the workers now, or when the runs that use them have ended."""
        with self._lock:
            if self._shared:
                self._retire(self._shared)

    def _retire(self, shared: "_SharedPool") -> None:
        if shared is self._shared:
            self._shared = None
        if not shared.runs:
            shared.pool.close()

    def _retire_if_idle(self, shared: "_SharedPool") -> None:
        with self._lock:
            if shared.idle_timer is threading.current_thread() and not shared.runs:
                self._retire(shared)


class InProcessExecutor(LocalExecutor):
    """An executor whose workers are threads of this process, for a case that cannot be sent to another process."""

    def start(self, location: torch.device) -> None:
        pass

    @contextmanager
    def pool(self, targets: Collection[Target]) -> Iterator[WorkerPool]:
        with closing(WorkerPool(settings.workers(), isolated=False)) as pool:
            yield pool


class _SharedPool:
    """A pool, with the number of runs that use it and with the code and environment that its workers have."""

    def __init__(self) -> None:
        self.pool, self.runs = WorkerPool(settings.workers(), isolated=True), 0
        self.environment = _environment()
        self.definitions: dict[str, Hashable] = {}
        self.idle_timer: threading.Timer | None = None

    def serves(self, definitions: Mapping[str, Hashable]) -> bool:
        is_same_code = all(self.definitions.get(name, new) == new for name, new in definitions.items())
        return is_same_code and self.environment == _environment()


def _environment() -> object:
    return worker_environment(), import_path(), os.getcwd()


local_executor = LocalExecutor()
os.register_at_fork(after_in_child=local_executor._start_afresh)

_executors: list[Executor] = [local_executor]


def default_executor() -> Executor:
    """Return the executor that commands and tuned calls use for their runs."""
    return _executors[-1]


@contextmanager
def using_executor(executor: Executor) -> Iterator[None]:
    _executors.append(executor)
    try:
        yield
    finally:
        _executors.remove(executor)


def first_location(executor: Executor) -> torch.device:
    return next(iter(executor.gpus()), torch.device("cpu"))


def device_locations(executor: Executor) -> dict[Device, torch.device]:
    """Map each GPU model to its first GPU, and the interpreter to the CPU."""
    return {executor.device(location): location for location in (*reversed(executor.gpus()), torch.device("cpu"))}
