"""`tuner shortlist`, and the rates that `flops=` gives."""

import itertools
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
import triton
from both_targets import AsFunction, AsKernel, AsOperation, block_of
from commanding import Terminal, alter
from support import DEVICE, ON_GPU
from user_kernels import add_one, blocks, launch, plus_one, tuned, vector

import tuner
from tuner import registry
from tuner.search.cover import best_cover, loss_of
from tuner.workers.worker import Failure

BLOCKS = [2**power for power in range(1, 11)]
LENGTHS = (4, 8, 256, 512)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "imported", ModuleType("imported"))
    registry.dispatchers.cache_clear()
    yield Terminal(capsys)
    registry.dispatchers.cache_clear()


@pytest.fixture
def simulator(simulator):
    """A block is the faster the nearer it is to the length. `wrong` has the (block, length) pairs that fail."""

    def time(problem, plan, device):
        if (pair := (block_of(plan), problem.inputs["x"].span)) in simulator.wrong:
            raise Failure("wrong", "planted")
        return pair[1] * (1 + abs(np.log2(pair[0] / pair[1])) / 10)

    simulator.devices, simulator.time, simulator.wrong = [DEVICE], time, set()
    return simulator


def imported(target, name):
    vars(sys.modules["imported"]).update(vars(own := target(BLOCKS, name=name)), add_one=add_one)
    return own


@pytest.mark.parametrize("target", [AsOperation, AsKernel, AsFunction])
def test_it_times_what_it_lacks_and_covers_the_keys_by_their_traffic(run, simulator, target, db):
    own, command = imported(target, f"short{target.__name__}"), f"shortlist short{target.__name__} --import imported"
    for n in LENGTHS:
        own.tune(n)
    alter(
        db,
        "delete from trials where instance not in (select instance from winners where problem_id = trials.problem_id)",
    )
    found = run.json(f"{command} -n 2")
    assert found["new_trials"] and found["loss"] == pytest.approx(0.05) and len(found["configs"]) == 2
    every = run.json(f"{command} -n 9")
    assert sorted(config["BLOCK"] for config in every["configs"]) == list(LENGTHS) and every["loss"] == 0
    tuner.configure(record="calls.jsonl", on_miss="tune")
    runs = simulator.runs
    for n in (*LENGTHS, *[8] * 300):
        own.call(n)
    tuner.configure(record="")
    [config] = run.json(f"{command} -n 1 --workload calls.jsonl")["configs"]
    assert config["BLOCK"] == 8 and simulator.runs == runs
    line = run(f"{command} -n 1 --workload calls.jsonl").out.splitlines()[0]
    if target is AsOperation:
        assert line == 'instance="f:BLOCK=8",'
    else:
        assert eval(f"[{line}]", {"triton": triton})[0].all_kwargs() == config | {"num_ctas": 1}


def test_a_config_that_is_wrong_on_any_key_is_left_out(run, simulator):
    own = imported(AsKernel, "short")
    own.tune(4), own.tune(512, trials=1)
    simulator.wrong = {(block, 512) for block in (4, 8)}
    found = run.json("shortlist short --import imported")
    assert {config["BLOCK"] for config in found["configs"]} == {2, 512}


def test_bad_requests_get_one_sentence(run, simulator):
    own = imported(AsKernel, "short")
    own.tune(4)
    assert "-n: expected a whole number" in run.refuses("shortlist short -n 0")
    assert "takes the name" in run.refuses("shortlist") and "has nothing under" in run.refuses("shortlist other")


def test_the_cover_is_the_best_of_all_combinations():
    random = np.random.default_rng(0)
    for _ in range(20):
        slowdowns, weights = 1 + random.exponential(0.3, (7, 12)), random.random(7)
        slowdowns[random.random(slowdowns.shape) < 0.2] = np.inf
        slowdowns /= slowdowns.min(axis=1, keepdims=True)
        costs = (weights @ slowdowns[:, chosen].min(axis=1) for chosen in itertools.combinations(range(12), 3))
        loss, losses = loss_of(slowdowns, weights, best_cover(slowdowns, weights, 3))
        assert loss == pytest.approx(min(costs) / weights.sum() - 1) and np.isfinite(losses).all()


def test_flops_give_a_rate_also_to_a_key_that_is_tuned_and_the_reference_is_the_peer(run):
    launch(tuned(blocks(64, 128), name="rated", reference=plus_one))
    [before] = run.json("show")
    assert before["gflop_per_s"] == 0 and before["speedup_over_torch"] > 0 and "TFLOP/s" not in run("show").out
    launch(tuned(blocks(64, 128), name="rated", reference=plus_one, flops=lambda args: 1e6 * args["n"]))
    [row], table = run.json("show"), run("show").out
    assert row["gflop_per_s"] == pytest.approx(1e5 / row["time_us"]) and bool(row["share_of_ceiling"]) == ON_GPU
    assert "TFLOP/s" in table and "vs reference" in table
    report = run.json("report")
    assert (
        report["roofline"][0]["flop_per_byte"] == 1e8 / 800 and "as fast as the reference" in report["answers"]["gains"]
    )


def test_a_function_has_a_rate_and_bad_flops_are_refused(run):
    def function(flops):
        return tuner.autotune(blocks(1, 2), ["x"], flops=flops, name="f")(lambda x, BLOCK: x @ x)

    function(lambda args: 2 * len(args["x"]) ** 3)(x := torch.ones(64, 64, device=vector().device))
    [row] = run.json("show")
    assert row["gflop_per_s"] == pytest.approx(2 * 64**3 / row["time_us"] / 1000)
    for flops, words in (
        (lambda args: -1, "a number from 0 up"),
        (lambda args: args["y"], "raised KeyError"),
        (2, "function"),
    ):
        with pytest.raises(tuner.ArgumentError, match=f"flops: .*{words}"):
            function(flops)(x)
