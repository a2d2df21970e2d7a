"""A simple, slow kernel for the normalisation problem, and faster copies of it with planted faults."""

import triton
import triton.language as tl

import tuner
from tuner.core.plan import TorchPlan
from tuner.instances.norm_bwd_gamma_beta.operation import NormProblem, eager, reference


@triton.jit
def kernel(dy, x, mean, inv_std, dgamma, dbeta, rows, spins, M: tl.constexpr, K: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(FAULT != "no_compile", "planted compile error")
    m = tl.arange(0, M)
    if FAULT == "last_row":
        rows -= 1
    gamma, beta, start = tl.zeros((M,), tl.float32), tl.zeros((M,), tl.float32), 0
    while start < rows:
        k = start + tl.arange(0, K)[:, None]
        g = tl.load(dy + k * M + m[None, :], k < rows, 0.0).to(tl.float32)
        v = tl.load(x + k * M + m[None, :], k < rows, 0.0).to(tl.float32)
        gamma += tl.sum(g * (v - tl.load(mean + k, k < rows, 0.0)) * tl.load(inv_std + k, k < rows, 0.0), 0)
        beta += tl.sum(g, 0)
        start += K
    spun = 0
    while spun < spins:
        spun += 1 + (tl.load(inv_std, volatile=True) == -7.0).to(tl.int32)
    if FAULT == "second_output":
        beta *= 1.125
    if FAULT == "reads_outside":
        beta += 0.0 * tl.load(dy + rows * M).to(tl.float32)
    tl.store(dgamma + m, gamma, m < (M // 2 if FAULT == "half_written" else M))
    tl.store(dbeta + m, beta)
    if FAULT == "out_of_bounds":
        tl.store(dbeta + M, 0.0)
    if FAULT == "changes_input":
        tl.store(x, 5.0)
    if FAULT == "illegal_access":
        tl.store(dbeta + 2**45, 0.0)


class Host:
    """Faults that a kernel cannot be made to show on demand."""

    def __init__(self, fault):
        self.fault, self.calls = fault, 0

    def __call__(self, problem, **inputs):
        import os

        import torch

        self.calls += 1
        if self.fault == "abort":
            os.abort()
        if self.fault == "killed":
            os.kill(os.getpid(), 9)
        if self.fault == "out_of_memory":
            raise torch.OutOfMemoryError("planted shortage")
        dgamma, dbeta = eager(problem, **inputs)
        return dgamma, dbeta + (self.calls == 12) * 1000


def plan(problem, config, device):
    fault = config["fault"]
    if fault == "bad_plan":
        raise KeyError("planted")
    if fault in ("abort", "killed", "out_of_memory", "race"):
        return TorchPlan(Host(fault))
    # A hang is a long spin that ends by itself: about a minute, on a GPU and on the interpreter alike.
    spins = {"hang": 200_000_000 if device.is_gpu else 300_000, "none": 1000 if device.is_gpu else 120}.get(fault, 0)
    arguments = {name: tuner.Buffer(name=name) for name in (*problem.inputs, *problem.outputs)}
    rows, columns = problem.x.shape
    arguments |= {"rows": rows, "spins": spins * config["effort"], "M": columns, "FAULT": fault}
    arguments["K"] = 256 if device.is_gpu else triton.next_power_of_2(rows)
    return tuner.Plan(launches=[tuner.Launch(kernel=kernel, grid=(1,), args=arguments)])


def dispatcher(*faults, efforts=(1,)):
    """The first fault is the default. `effort` multiplies the time that the correct kernel wastes."""
    family = tuner.Family(
        name="planted",
        parameters={"fault": faults, "effort": efforts},
        default=lambda problem, device: {"fault": faults[0], "effort": efforts[0]},
        plan=plan,
    )
    operation = tuner.Operation(name="planted", problem=NormProblem, reference=reference, families=[family])
    return tuner.Dispatcher(operation)
