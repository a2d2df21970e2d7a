"""Timing a tuned problem and its torch peers by one method, which docs/benchmarks.md describes."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

from tuner import ops
from tuner.bench.figures import Figure
from tuner.core.device import CPU, Device
from tuner.core.family import Instance
from tuner.core.operation import as_tuple
from tuner.core.target import TORCH
from tuner.instances.peers import Expression, as_passed, plain_expression, single_call
from tuner.measure.ceiling import ceiling, ceilings
from tuner.measure.clock import (
    Call,
    GraphClock,
    WallClock,
    copies_to_overflow_cache,
    interleave,
    spread,
    time_once,
)
from tuner.measure.compare import mismatch
from tuner.runtime.executable import bind
from tuner.tuning.result import Tuned
from tuner.tuning.task import Request

_ROUNDS = 25
_FEW_ROUNDS = 5  # for a call that outlasts a whole graph, and on the interpreter
_GRAPH_US = 2000
_HOST_CALLS = 500


def fastest_triton(request: Request, tuned: Tuned) -> Instance:
    """Return the winner or, if torch won, the fastest Triton finalist, since torch is timed as a peer anyway."""
    finals = [trial for trial in tuned.trials if trial.stage == "final"]
    times = {trial.instance: trial.time_us for trial in finals if trial.instance != TORCH.name}
    ranked = sorted((time, name) for name, time in times.items() if time)
    return request.target.resolve(ranked[0][1]) if tuned.instance == TORCH and ranked else tuned.instance


def time_problem(
    request: Request,
    instance: Instance,
    device: Device,
    location: torch.device,
    *,
    compiled: bool,
    say: Callable[[str], None],
) -> Iterator[Figure]:
    """Verify, then time, the tuner and each peer. A peer that cannot run is left out, and `say` is told why."""
    checks, problem = request.target.checks, request.case.problem
    figure = partial(Figure, request.target.name, problem.label)
    count = copies_to_overflow_cache(problem.min_bytes, location) if device.is_gpu else 1
    copies = [problem.make_inputs(location) for _ in range(count)]
    assert checks.reference is not None
    expected = as_tuple(checks.reference(problem, **copies[0]))
    tolerance = checks.tolerance_for(problem)
    inputs = [as_passed(problem, copy) for copy in copies]
    calls = {}
    for side, function in _sides(request, instance, device, location, compiled).items():
        try:
            outputs = as_tuple(function(*inputs[0]))
        except Exception as error:
            if side == "tuner":
                raise
            say(f"{problem.label}: {side} is left out, since it raised {type(error).__name__}: {str(error)[:300]}")
            continue
        calls[side] = [partial(function, *arguments) for arguments in inputs]
        order = 1 if outputs[0].is_floating_point() else -1  # a peer's argmax returns no value
        pairs = zip(outputs[::order], expected[::order], strict=False)
        if fault := next(filter(None, (mismatch(*pair, tolerance=tolerance) for pair in pairs)), None):
            say(f"{problem.label}: the result of {side} {fault}")
            yield figure(side, "wrong", 1)
    yield figure("", "bytes", problem.min_bytes)
    if device.is_gpu:
        floor = 1e6 * max(problem.min_bytes, 1) / ceiling(checks.arithmetic, problem, location)
        yield figure("ceiling", "time_us", floor)
        times = in_graphs(calls, math.ceil(_GRAPH_US / (max(floor, 1) * count)))
    else:
        times = {side: WallClock(side_calls[0]).sample(_FEW_ROUNDS) for side, side_calls in calls.items()}
    for side, samples in times.items():
        name = instance.name if side == "tuner" else ""
        yield figure(side, "time_us", statistics.median(samples), name)
        yield figure(side, "spread_us", spread(samples), name)


def _sides(
    request: Request, instance: Instance, device: Device, location: torch.device, compiled: bool
) -> dict[str, Expression]:
    target, problem = request.target, request.case.problem

    def launcher(instance: Instance) -> Expression:
        """Return a function that launches the instance as a dispatcher would."""
        executable = bind(problem, target.plan(problem, instance, device), device, location)
        return lambda *inputs: executable(inputs)

    sides = {"tuner": launcher(instance)}
    if target.usable(TORCH.name, problem, device if device.is_gpu else CPU):
        sides["eager"] = single_call(problem) or launcher(TORCH)
    if compiled and (expression := plain_expression(problem)):
        torch.compiler.reset()
        sides["compiled"] = torch.compile(expression, mode="max-autotune-no-cudagraphs", dynamic=False)
    return sides


def in_graphs(calls: Mapping[str, Sequence[Call]], turns: int) -> dict[str, list[float]]:
    # One call of `torch.cdist` outlasts the others' whole graphs, and would let the GPU cool between their replays.
    long = [side for side, side_calls in calls.items() if min(time_once(side_calls[0]) for _ in range(2)) > _GRAPH_US]
    clocks = {side: GraphClock([*side_calls] * turns) for side, side_calls in calls.items() if side not in long}
    times = dict(zip(clocks, interleave(list(clocks.values()), _ROUNDS), strict=True))
    return times | {side: GraphClock(calls[side][:1]).sample(_FEW_ROUNDS) for side in long}


def time_ceilings(location: torch.device) -> Iterator[Figure]:
    for name, (unit, rate) in ceilings(location).items():
        yield Figure("", name, "ceiling", unit, rate)


def time_host(location: torch.device) -> Iterator[Figure]:
    """Measure the host time of a cached call and of `torch.sum`. The GPU keeps up, so no call waits for it."""
    x = torch.randn(64, 64, device=location)
    calls = {"tuner": lambda: ops.reduce(x, "sum", dims=(1,)), "eager": lambda: torch.sum(x, dim=(1,))}
    samples: dict[str, list[float]] = {side: [] for side in calls}
    for _ in range(_ROUNDS):
        for side, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                call()
            samples[side].append(1e6 * (time.perf_counter() - start) / _HOST_CALLS)
    for side, times in samples.items():
        yield Figure("reduce", "sum 64x64 fp32 dims 1", side, "host_us", statistics.median(times))
