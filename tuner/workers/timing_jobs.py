"""The jobs of a timing worker, and the names of the ways in which they fail."""

import gc
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from tuner.core.device import Device
from tuner.core.plan import FunctionPlan
from tuner.core.problem import Problem
from tuner.measure.functions import FunctionInputs, Known
from tuner.measure.host_lock import host_lock
from tuner.measure.inputs import Inputs, Mismatch, WrongResult
from tuner.measure.large import NoMemoryForCopy
from tuner.measure.preloading import preload_comparisons
from tuner.measure.runner import TrialRunner
from tuner.runtime.devices import gpu_id
from tuner.runtime.ipc import CannotShare
from tuner.runtime.torch_api import keeping_global_state
from tuner.runtime.triton_api.errors import OutOfResources, error_summary
from tuner.workers.jobs import UNSHARED, Sent, Verdict, WorkerState
from tuner.workers.transport import dumps


class TimingState(WorkerState):
    """The state that a timing worker keeps between jobs."""

    runner: TrialRunner

    def __init__(self) -> None:
        self.location = torch.device("cpu")
        self.gpu: str | None = None

    def exclusive(self) -> AbstractContextManager[None]:
        """Return the GPU's lock. Every job takes it, since even verifying would disturb another run's timing."""
        return host_lock(self.gpu) if self.gpu else nullcontext()

    def keeping_global_state(self) -> AbstractContextManager[None]:
        return keeping_global_state(self.location)

    def classify(self, error: Exception) -> Verdict:
        if isinstance(error, WrongResult):
            return "wrong", str(error), isinstance(error, Mismatch), ""
        if isinstance(error, CannotShare | NoMemoryForCopy):
            return UNSHARED if isinstance(error, CannotShare) else "resources", str(error), True, ""
        reason = error_summary(error)
        if isinstance(error, OutOfResources | torch.OutOfMemoryError):
            return "resources", reason, True, ""
        if any(words in reason for words in ("illegal memory access", "misaligned address", "illegal instruction")):
            return "illegal_access", reason, False, ""
        return super().classify(error)


class MissingBinary(NamedTuple):
    """A binary that a function launches. One with no source is compiled where it is launched."""

    name: str
    source: Sent | None = None
    launcher_key: Hashable = None


def missing_binary(state: TimingState, plan: FunctionPlan, known: Known, isolated: bool) -> MissingBinary | None:
    if (binary := on_inputs(state, FunctionInputs.missing_binary, plan, known)) is None:
        return None
    try:
        source = binary.source
        return MissingBinary(binary.name, dumps(source) if isolated else source, source.launcher_key)
    except Exception:
        return MissingBinary(binary.name)


def attach(state: TimingState, gpu: str) -> None:
    """Make this the timing worker of the GPU with this UUID, whose index may differ from that in the caller."""
    locations = (torch.device("cuda", at) for at in range(torch.cuda.device_count()))
    if (location := next((visible for visible in locations if gpu_id(visible) == gpu), None)) is None:
        raise LookupError(f"it sees no GPU {gpu}")
    torch.cuda.set_device(location)
    torch.cuda.mem_get_info()  # this creates the CUDA context
    state.location, state.gpu = location, gpu


def set_up(
    state: TimingState, problem: Problem, make_inputs: Callable[[Device, torch.device], Inputs], device: Device
) -> float | None:
    """Make a case's inputs. Returns its ceiling, if it has one."""
    clear(state)
    state.runner = TrialRunner(problem, make_inputs(device, state.location), device, state.location)
    if device.is_gpu:
        torch.cuda.synchronize()
    return state.runner.inputs.ceiling(problem)


def preload(state: TimingState) -> None:
    preload_comparisons(state.location)


def clear(state: TimingState) -> None:
    if not hasattr(state, "runner"):
        return
    generation = 2 if state.runner.inputs.has_large_tensors else 1  # a full collection takes a tenth of a second
    del state.runner
    if state.gpu:
        gc.collect(generation)
        torch.cuda.empty_cache()


def on_runner(state: TimingState, method: Callable[..., Any], *arguments: Any) -> Any:
    torch.backends.cudnn.benchmark = True  # torch competes at its best, whatever the caller will have set
    try:
        return method(state.runner, *arguments)
    finally:
        state.runner.inputs.end_job()


def on_inputs(state: TimingState, method: Callable[..., Any], *arguments: Any) -> Any:
    return on_runner(state, lambda runner: method(runner.inputs, *arguments))
