"""Under `TUNER_ON_MISS=background` no call waits for a compile of the search, and a later call tunes."""

import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest
from both_targets import AsFunction, AsKernel, AsOperation, block_of
from each_target import with_largest_block_fastest
from test_winner_checks import launch, scale_groups, tuned
from user_kernels import DOUBLED

import tuner
from tuner import settings
from tuner.dispatch import background
from tuner.tuning.task import Task

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")


@pytest.fixture(autouse=True)
def policy(monkeypatch):
    tuner.configure(on_miss="background")
    monkeypatch.setattr(background, "_next_turn", 0)


@pytest.fixture
def compiles(simulator, monkeypatch):
    """The compiles by block. Each goes on until the test ends it."""
    started, compile_on_a_gpu = {}, Task.compile

    def compile_on_any_device(task, instance):
        compiled = compile_on_a_gpu(task, instance)
        return replace(compiled, binaries=simulator.compile(task.problem, compiled.plan, task.device))

    monkeypatch.setattr(Task, "compile", compile_on_any_device)
    with_largest_block_fastest(simulator)
    simulator.compile = lambda problem, plan, device: [started.setdefault(block_of(plan), Future())]
    yield started
    end(started)


def end(compiles):
    for binary in list(compiles.values()):
        if not binary.done():
            binary.set_result(None)


def call_until(call, condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        call()
        time.sleep(0.01)


@pytest.mark.parametrize("target", [AsOperation, AsKernel])
def test_calls_run_the_default_while_configs_compile_and_only_a_later_call_times_them(target, simulator, compiles):
    own = target([32, 128, 64])
    for _ in range(3):
        own.call()
    assert 32 in compiles and own.select() == (32, "default", False)
    end(compiles)
    time.sleep(0.1)
    assert not simulator.timed
    call_until(lambda: (own.call(), end(compiles)), lambda: own.select()[1] == "tuned")
    timed = len(simulator.timed)
    own.call()
    assert own.select()[0] == 128 and len(simulator.timed) == timed


def test_a_long_search_returns_to_the_program_whenever_it_needs_new_binaries(simulator, compiles):
    configs = tuner.configs(BLOCK=[2**power for power in range(1, 9)], FAULT=[0], num_stages=[1, 2, 3, 4, 5, 6])
    own, asked = AsKernel([2]), []
    own.kernel = tuner.autotune(configs, ["n"], trials=40)(own.kernel.fn)
    simulator.compile = lambda problem, plan, device: [compiles.setdefault(plan.name, Future())]

    def call():
        own.call()
        asked.append(len(compiles))
        end(compiles)

    call_until(call, lambda: own.select()[1] == "tuned")
    assert own.select()[0] == 256 and asked[0] < asked[-1] == len(simulator.timed) == 40


def test_the_program_runs_between_the_tunings_of_two_keys(simulator, compiles):
    own, seconds = AsKernel([32, 128]), 0.5
    simulator.set_up = lambda case: time.sleep(seconds)
    own.call(100), own.call(200)
    end(compiles)
    call_until(own.call, lambda: own.select(100)[1] == "tuned")
    own.call(200)
    assert own.select(200)[1] == "predicted"
    call_until(lambda: own.call(200), lambda: own.select(200)[1] == "tuned")


@pytest.mark.parametrize("target", [AsOperation, AsKernel, AsFunction])
def test_a_later_call_verifies_the_configs_with_real_workers(target):
    own = target([32, 128, 64], faults={128: DOUBLED})
    own.call()
    assert own.select()[1] == "default"
    call_until(own.call, lambda: own.select()[1] == "tuned")
    own.call()
    assert own.select()[0] != 128


def test_calls_that_a_winner_fails_on_are_tuned_at_once():
    kernel = tuned(scale_groups, sizes=(32, 8, 16, 4, 64))
    call_until(lambda: launch(kernel), lambda: launch(kernel) == 64)
    with pytest.warns(UserWarning, match="fails on this one"):
        assert launch(kernel, group=16) == 16


PROGRAM = """
import threading
import time
from both_targets import AsKernel
from tuner.workers import pool
from test_background import slowly

pool.compile_in_process = slowly
AsKernel([32, 128, 64]).call()
print(time.time())
"""


def slowly(state, source):
    time.sleep(40)


@pytest.mark.gpu
def test_a_program_ends_without_waiting_for_its_compiles(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "background")
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parent, capture_output=True, text=True, timeout=100
    )
    assert (ended.returncode, ended.stderr) == (0, "") and time.time() - float(ended.stdout) < 20


def test_a_waiting_call_starts_the_largest_compile_first_and_runs_the_others_meanwhile(compiles, monkeypatch):
    ran = []

    def verify(timer, plan, timeout):
        ran.append(block_of(plan))
        if len(ran) == 2:
            threading.Timer(0.05, end, [compiles]).start()
        return timer.load(plan)

    monkeypatch.setattr("simulated._Timer.verify", verify)
    monkeypatch.setattr("simulated._Timer.preload", lambda _: end({block: compiles[block] for block in (32, 64)}))
    tuner.configure(on_miss="tune")
    (own := AsKernel([32, 256, 64])).call()
    assert list(compiles) == [256, 64, 32] and ran == [32, 64, 256] and own.select()[:2] == (256, "tuned")


def test_half_of_the_cores_are_left_to_the_program_unless_a_number_of_workers_is_set(monkeypatch):
    monkeypatch.delenv("TUNER_WORKERS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert settings.workers() == 8
    monkeypatch.setenv("TUNER_WORKERS", "12")
    assert settings.workers() == 12
