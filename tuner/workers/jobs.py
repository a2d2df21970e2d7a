"""The jobs that workers do, and the names of the ways in which they fail."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from tuner.measure.bench import Bench
from tuner.measure.gpu_lock import gpu_lock
from tuner.measure.verifier import WrongResult
from tuner.registry.device import Device
from tuner.registry.operation import Operation
from tuner.registry.plan import Launch, Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.registry.tensors import TensorSpec
from tuner.runtime.triton_api import Binary, OutOfResources


class WorkerState:
    """What a worker keeps between jobs."""

    bench: Bench

    def __init__(self) -> None:
        self.location = torch.device("cpu")
        self.gpu: str | None = None

    def exclusive(self) -> AbstractContextManager[None]:
        """All work on a GPU takes its lock: verifying would disturb another run's timing too."""
        return gpu_lock(self.gpu) if self.gpu else nullcontext()


def compile_launch(state: WorkerState, launch: Launch, specs: dict[str, TensorSpec], device: Device) -> None:
    """Leave the binary in Triton's cache on disk, where the timing worker finds it."""
    Binary(launch, specs, device).compile()


def attach(state: WorkerState, location: torch.device) -> None:
    """Make this the timing worker of a device."""
    state.location = location
    torch.default_generator.seed()  # a fork has its parent's random state
    if location.type == "cuda":
        torch.cuda.set_device(location)
        torch.cuda.seed()
        state.gpu = str(torch.cuda.get_device_properties(location).uuid)


def prepare(state: WorkerState, operation: Operation, problem: Problem, device: Device) -> float | None:
    """Draw fresh inputs for a problem. Returns its ceiling, on a GPU."""
    if vars(state).pop("bench", None) and device.is_gpu:
        gc.collect(1)
        torch.cuda.empty_cache()
    state.bench = Bench(operation, problem, device, state.location)
    if device.is_gpu:
        torch.cuda.synchronize()
    return state.bench.ceiling


def trial(state: WorkerState, plan: Plan | TorchPlan) -> tuple[float, bool]:
    return state.bench.trial(plan)


def look_for_races(state: WorkerState, plan: Plan | TorchPlan) -> None:
    state.bench.look_for_races(plan)


def final(state: WorkerState, plans: Sequence[Plan | TorchPlan]) -> list[list[float]]:
    return state.bench.final(plans)


def classify(error: Exception) -> tuple[str, str]:
    """A trial's status and reason."""
    if isinstance(error, WrongResult):
        return "wrong", str(error)
    if isinstance(error, OutOfResources | torch.OutOfMemoryError):
        return "resources", _summary(error)
    if any(words in str(error) for words in ("illegal memory access", "misaligned address", "illegal instruction")):
        return "illegal_access", _summary(error)
    return "error", _summary(error)


def _summary(error: BaseException) -> str:
    # Triton wraps an error once for each device function that it passes through.
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"
