"""A tuning in the background is spread over many calls, and carries over only what holds on the next one."""

import time
from collections import Counter
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from both_targets import AsFunction, AsKernel, AsOperation
from each_target import with_largest_block_fastest
from test_background import call_until
from user_kernels import LOCATION, over, trials

import tuner
from tuner.dispatch import background
from tuner.tuning import turns

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")

BLOCKS, N = (8, 16, 32, 64, 128, 256), 64


@pytest.fixture
def one_step_a_turn(monkeypatch):
    tuner.configure(on_miss="background")
    monkeypatch.setattr(turns.Turns, "is_over", lambda self, share=1: self.has_time_limit)
    monkeypatch.setattr(background.Pending, "is_due", lambda self: not self._is_compiling)


@triton.jit
def copy(x, length, y, BLOCK: tl.constexpr, MOST: tl.constexpr):
    """A config with a small `MOST` is wrong on large values."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(length)
    tl.store(y + at, tl.minimum(tl.load(x + at, inside), MOST), inside)


def logged_clock(log, call, quantiles):
    """A slow clock, which finds each config slower than the one before."""
    call()
    time.sleep(0.3)
    with log.open("a") as file:
        return file.write("x") + file.tell()


class Program:
    def __init__(self, most=(), **options):
        configs = [triton.Config({"BLOCK": block, "MOST": dict(most).get(block, 1e9)}) for block in BLOCKS]
        self.kernel = tuner.autotune(configs, [], **options)(copy)

    def arguments(self, scale=1, length=N):
        x = scale * (1 + torch.rand(N, device=LOCATION))
        return x, torch.tensor([length], dtype=torch.int32, device=LOCATION), torch.zeros_like(x)

    def call(self, **values):
        self.kernel[over(N)](*self.arguments(**values))

    def is_tuned(self):
        return self.kernel.select(*self.arguments(), grid=over(N)).source == "tuned"


def test_a_slow_clock_times_one_config_a_call_and_none_twice(one_step_a_turn, tmp_path, db):
    (log := tmp_path / "log").touch()
    program, counts = Program({32: 1}, do_bench=partial(logged_clock, log)), [0]
    with pytest.warns(UserWarning, match="(?s)configs were refused.*BLOCK=32"):
        call_until(lambda: (program.call(), counts.append(len(log.read_text()))), program.is_tuned)
    assert {later - earlier for earlier, later in pairwise(counts)} == {0, 1}
    assert 4 <= counts[-1] <= len(BLOCKS) - 1 and len(trials(db)) == len(BLOCKS)
    assert program.kernel.best_config.kwargs["BLOCK"] == 8 and program.kernel.bench_time > 0.3 * counts[-1]


@pytest.mark.parametrize(("first", "later"), [({"length": 20}, {}), ({"scale": 0}, {}), ({}, {"scale": 0})])
def test_a_call_with_other_lengths_or_with_dummy_values_times_all_configs_again(first, later, one_step_a_turn, db):
    program = Program()
    call_until(partial(program.call, **first), lambda: len(trials(db)) == 2)
    before = trials(db)
    call_until(partial(program.call, **later), lambda: trials(db) != before)
    assert program.is_tuned() and len(set(trials(db)) - set(before)) == len(BLOCKS)


def test_a_config_that_was_wrong_stays_refused_when_the_search_starts_again(one_step_a_turn, db):
    program = Program({256: 10})
    call_until(partial(program.call, scale=100, length=20), lambda: len(trials(db)) == 2)
    with pytest.warns(UserWarning, match="(?s)configs were refused.*BLOCK=256"):
        call_until(program.call, program.is_tuned)
    assert [trial.status for trial in trials(db) if "BLOCK=256" in trial.instance] == ["wrong"]


def test_a_baseline_that_is_wrong_on_a_later_calls_values_loses_a_new_vote(one_step_a_turn, db):
    program = Program({8: 10})
    call_until(program.call, lambda: trials(db))
    assert not any(trial.reason for trial in trials(db))
    call_until(partial(program.call, scale=100), program.is_tuned)
    refused = [trial.instance for trial in trials(db) if trial.status == "wrong"]
    assert len(refused) == 2 and "BLOCK=8," in refused[-1]
    assert program.kernel.best_config.kwargs["BLOCK"] != 8


@pytest.mark.parametrize("target", [AsOperation, AsKernel, AsFunction])
def test_each_call_goes_on_where_the_last_one_ended(target, simulator, one_step_a_turn, db):
    with_largest_block_fastest(simulator)
    own, counts = target(BLOCKS), []
    call_until(lambda: (own.call(), counts.append(len(simulator.timed))), lambda: own.select()[1] == "tuned")
    assert own.select()[0] == 256 and set(counts) == set(range(len(BLOCKS) + 1))
    assert set(Counter(trial.instance for trial in trials(db)).values()) == {1}


def test_a_config_that_was_added_to_a_tuned_list_gets_its_final(simulator, one_step_a_turn):
    with_largest_block_fastest(simulator)
    AsKernel(BLOCKS[:-1]).tune()
    own = AsKernel(BLOCKS)
    call_until(own.call, lambda: own.select()[0] == 256)


@pytest.mark.parametrize(("progress", "first_step", "seconds"), [(None, 0.3, 0.4), ("some", 0.1, 0.4), ("some", 1, 2)])
def test_a_turn_is_short_unless_resuming_would_be_most_of_it(progress, first_step, seconds, monkeypatch):
    now = SimpleNamespace(seconds=0, monotonic=lambda: now.seconds)
    monkeypatch.setattr(turns, "time", now)
    (timed := turns.Turns(progress=progress)).begin()
    for now.seconds, is_over in ((first_step, False), (seconds - 0.01, False), (seconds, True)):
        assert timed.is_over() == is_over
