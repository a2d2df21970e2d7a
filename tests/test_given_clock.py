"""A user's `do_bench` times the kernel alone, decides the winner, and is spent only where it can."""

import time
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks

import tuner
from tuner.measure import given_clock
from tuner.runtime.torch_api import DispatchMode

OWN = {f"config {at}": own for at, own in enumerate([130, 100, 101, 400, 102, 150, 200, 250, 104, 300])}


def timed(given, seconds, monkeypatch):
    """Return the times of all configs, and the names of those that `do_bench` was called for."""
    now, called = [0.0], []
    monkeypatch.setattr(given_clock, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def do_bench(call, quantiles):
        now[0] += seconds
        called.append(call())
        return given(called[-1]) / 1000

    plans = [SimpleNamespace(name=name) for name in OWN]
    clock = given_clock.GivenClock(do_bench, lambda plan: OWN[plan.name], lambda plan: lambda: plan.name)
    return {plan.name: clock.times(plan, plans)[0] for plan in plans * 2}, called


def test_a_slow_clock_that_agrees_with_ours_times_only_the_contenders_and_each_once(monkeypatch):
    times, called = timed(lambda name: 2 * OWN[name], 0.1, monkeypatch)
    assert sorted(OWN[name] for name in called) == [100, 101, 102, 130, 400]
    assert times == pytest.approx({name: 2 * own for name, own in OWN.items()})


@pytest.mark.parametrize(
    "given",
    [lambda name: 1e5 / OWN[name], lambda name: 50 if name == "config 6" else 100, lambda name: abs(OWN[name] - 210)],
)
def test_a_clock_that_ranks_otherwise_decides(given, monkeypatch):
    times, _ = timed(given, 0.1, monkeypatch)
    assert min(times, key=times.get) == min(OWN, key=given)


def test_a_quick_clock_times_every_config_each_time(monkeypatch):
    assert len(timed(OWN.get, 0.001, monkeypatch)[1]) == 2 * len(OWN)


class CopiedBytes(DispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += args[0].nbytes if function is torch.ops.aten.copy_.default else 0
        return function(*args, **kwargs or {})


@triton.jit
def append(x, counter, out, BLOCK: tl.constexpr):
    """A second run with no reset of the counter writes past the end."""
    at = tl.arange(0, 8)
    tl.store(out + 8 * tl.atomic_add(counter, 1) + at, tl.load(x + at))
    tl.store(x + at, tl.load(x + at) + 1)


def copied_kilobytes(call, quantiles):
    with CopiedBytes() as copied:
        call()
    for _ in range(3):
        call()
    time.sleep(0.03)
    return 1 + copied.count / 1024


def test_only_the_integers_that_decide_the_work_are_restored_inside_the_timed_call():
    kernel = tuner.autotune(blocks(8, 16, 32, 64, 128), [], do_bench=copied_kilobytes)(append)
    x, counter = torch.rand(2**18, device=LOCATION), torch.zeros(1, dtype=torch.int32, device=LOCATION)
    kernel[(1,)](x, counter, torch.empty(8, device=LOCATION))
    fastest = min(times[0] for times in kernel.configs_timings.values())
    assert counter.item() == 1
    with CopiedBytes() as alone:  # the interpreter makes copies of its own
        append[(1,)](x, counter.zero_(), torch.empty(8, device=LOCATION), 8)
    assert fastest - alone.count / 1024 < x.nbytes / 1024 / 2
