"""The jobs that workers do, and the names of the ways in which they fail."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tuner.core.device import Device
from tuner.core.plan import Launch
from tuner.core.tensors import TensorSpec
from tuner.measure.bench import BaseBench
from tuner.measure.host_lock import host_lock
from tuner.measure.verifier import Mismatch, WrongResult
from tuner.runtime.devices import gpu_id
from tuner.runtime.triton_api import Binary, OutOfResources

UNSENT = "unsent"  # the status of a job that never reached its worker. A trial stores it as "error".

MakeBench = Callable[[Device, torch.device], BaseBench]


class WorkerState:
    """What a worker keeps between jobs."""

    bench: BaseBench

    def __init__(self) -> None:
        self.location = torch.device("cpu")
        self.gpu: str | None = None

    def exclusive(self) -> AbstractContextManager[None]:
        """All work on a GPU takes its lock: verifying would disturb another run's timing too."""
        return host_lock(self.gpu) if self.gpu else nullcontext()


def compile_launch(state: WorkerState, launch: Launch, specs: dict[str, TensorSpec], device: Device) -> None:
    """Leave the binary in Triton's cache on disk, where the timing worker finds it."""
    Binary(launch, specs, device).compile()


def attach(state: WorkerState, location: torch.device) -> None:
    """Make this the timing worker of a device."""
    state.location = location
    if location.type == "cuda":
        torch.cuda.set_device(location)
        state.gpu = gpu_id(location)


def prepare(state: WorkerState, make_bench: MakeBench, device: Device) -> float | None:
    """Make the bench of a problem. Returns its ceiling, if it has one."""
    clear(state)
    state.bench = make_bench(device, state.location)
    if device.is_gpu:
        torch.cuda.synchronize()
    return state.bench.ceiling


def clear(state: WorkerState) -> None:
    if vars(state).pop("bench", None) and state.gpu:
        gc.collect(1)
        torch.cuda.empty_cache()


def on_bench(state: WorkerState, method: str, *arguments: Any) -> Any:
    return getattr(state.bench, method)(*arguments)


def classify(error: Exception) -> tuple[str, str, bool]:
    """A trial's status and reason, and whether the worker can be trusted after it."""
    if isinstance(error, WrongResult):
        return "wrong", str(error), isinstance(error, Mismatch)
    if isinstance(error, OutOfResources | torch.OutOfMemoryError):
        return "resources", summary(error), True
    if any(words in str(error) for words in ("illegal memory access", "misaligned address", "illegal instruction")):
        return "illegal_access", summary(error), False
    return "error", summary(error), False


def summary(error: BaseException) -> str:
    # Triton wraps an error once for each device function that it passes through.
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"
