"""Whether a case fits the device, with the copies that tuning makes."""

import torch

from tuner.core.problem import Problem
from tuner.errors import NotEnoughMemory
from tuner.workers.executor import Executor

INTERPRETER_BYTES = 8 * 2**20
_DRAWN_COPIES = 4  # three sets to verify on, and one at least to time on
_CALL_COPIES = 5  # the original, the one to run on, their difference, and two configs' results
_WORKER_BYTES = 2**30  # a CUDA context, and what flushes L2


def check_drawn_size(problem: Problem, executor: Executor, location: torch.device) -> None:
    size = sum(spec.span * spec.dtype.itemsize for spec in (*problem.inputs.values(), *problem.outputs.values()))
    if executor.device(location).is_gpu:
        limit, where = executor.memory(location)[1] // _DRAWN_COPIES, "on this GPU"
    else:
        limit, where = INTERPRETER_BYTES, "without a GPU"
    if size > limit:
        raise NotEnoughMemory(
            f"{problem.label}: its tensors take {size >> 20:,} MiB, and tuning {where} is limited to {limit >> 20:,}"
        )


def check_copied_size(problem: Problem, size: int, executor: Executor, location: torch.device) -> None:
    """The caller's own tensors stay on the GPU, so only its free memory counts, with what torch holds in reserve."""
    needed = _CALL_COPIES * size + _WORKER_BYTES
    if not executor.device(location).is_gpu:
        if size > 8 * INTERPRETER_BYTES:
            raise NotEnoughMemory(f"{problem.label}: its tensors take {size >> 20:,} MiB, too much for the interpreter")
    elif executor.memory(location)[0] < needed:
        torch.cuda.empty_cache()
        if (free := executor.memory(location)[0]) < needed:
            lack = f"the copies of its tensors need {needed >> 20:,} MiB, and {free >> 20:,} are free"
            raise NotEnoughMemory(f"{problem.label}: {lack}")
