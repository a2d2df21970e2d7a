"""Kernels in other people's packages: their own tables, their subclasses of Triton's autotuner, and their ranks."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from commanding import Terminal
from forked_python import forked_python
from support import DEVICE
from user_kernels import blocks, keys, launch, over, tuned, vector

import tuner
from tuner.dispatch import ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_packages_table_is_read_after_the_database(simulator, db, tmp_path, capsys):
    def source(n):
        selection = kernel.select(vector(n), vector(n), n, grid=over(n))
        return selection.config.kwargs["BLOCK"], selection.source

    simulator.devices, simulator.time = [DEVICE], lambda problem, plan, device: 1000 / plan.launches[0].args["BLOCK"]
    kernel = tuned(blocks(32, 64), table=tmp_path / "tuned.json")
    with pytest.warns(UserWarning, match="tuned.json does not exist"):
        launch(kernel)
    Terminal(capsys)(f"export {tmp_path}/tuned.json")
    db.unlink()
    tuner.configure()
    launch(kernel)
    assert (source(100), source(90), db.exists()) == ((64, "shipped"), (64, "predicted"), False)
    simulator.time = lambda problem, plan, device: plan.launches[0].args["BLOCK"]
    kernel.tune(vector(), vector(), 100, grid=over(100))
    assert source(100) == (32, "tuned")
    with pytest.raises(tuner.ArgumentError, match=r"table: expected .* \.json"):
        tuned(blocks(32), table="tuned.db")


LIBRARY = """
import torch, triton, triton.language as tl
from triton.runtime.autotuner import Autotuner

class Pinning(Autotuner):
    runs = 0
    def run(self, *args, **kwargs):
        self.runs += 1
        if args[1] == 7:
            self.cache[7, "torch.float32"] = triton.Config({"BLOCK": 8})
        return super().run(*args, **kwargs)

class OwnClock(Autotuner):
    def _bench(self, *args, config, **kwargs):
        return [config.kwargs["BLOCK"]] * 3

def made(kind, fn):
    return kind(fn, fn.arg_names, [triton.Config({"BLOCK": size}) for size in (64, 128)], ["n"], None, None)

@triton.jit
def count(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)

ours, theirs = triton.heuristics({})(made(Pinning, count)), made(OwnClock, count)

def step(kernel, n):
    kernel[(1,)](x := torch.zeros(n, device="cuda" if torch.cuda.is_available() else "cpu"), n)
    assert x.sum() == n
"""
PROGRAM = """
from library import ours, step, theirs
for n in (50, 50, 7):
    step(ours, n), step(theirs, n)
print(ours.fn.runs, ours.fn.best_config.kwargs, theirs.best_config.kwargs, len(ours.fn.cache))
print(len(getattr(ours.fn, "configs_timings", ())))
"""


def test_a_subclass_keeps_its_behaviour_is_tuned_offline_and_one_with_its_own_clock_is_named_once(db, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "program.py").write_text(PROGRAM)
    calls, program = tmp_path / "calls.jsonl", ("-m", "tuner", "run", tmp_path / "program.py")
    out, err = forked_python(*program, TUNER_RECORD=str(calls), TUNER_ON_MISS="default")
    assert out == "3 {'BLOCK': 8} {'BLOCK': 64} 2\n0\n", err
    assert err.count("count is left to Triton's autotuner: OwnClock times") == 1
    forked_python("-m", "tuner", "tune", "--workload", calls, "--import", tmp_path / "library.py", "--patch")
    assert keys(db) == ["n=50 fp32"] and forked_python(*program, TUNER_ON_MISS="error")[0].endswith("2\n2\n")


RANK = """
import json, os, sys, time, torch
from simulated import Simulator
from support import DEVICE
from user_kernels import blocks, launch, tuned, vector
from tuner.workers.executor import using_executor

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
# Each rank has a database of its own, and a clock that favours another config.
def clock(problem, plan, device):
    time.sleep(0.05)
    return plan.launches[0].args["BLOCK"] ** (1 - 2 * rank)

kernel, chosen = tuned(blocks(32, 64, 128)), []
with using_executor(simulator := Simulator(os.environ["TUNER_DB"], clock, [DEVICE])):
    for n in (100, 200, 100 + 200 * rank):
        launch(kernel, vector(n))
        chosen.append(kernel.best_config.kwargs["BLOCK"])
torch.distributed.barrier()
print(json.dumps([chosen[:2], simulator.runs]))
"""


def test_ranks_with_no_database_in_common_tune_each_key_once_and_agree(tmp_path):
    def rank(at):
        own = {"TUNER_DB": f"{tmp_path}/{at}.db", "GLOO_SOCKET_IFNAME": "lo"}
        return json.loads(forked_python("-c", RANK, at, tmp_path / "store", **own)[0].splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        (first, tunings), (second, more) = threads.map(rank, range(2))
    assert first == second and tunings + more == 3
    assert keys(tmp_path / "0.db") == ["n=100 fp32", "n=200 fp32"] == keys(tmp_path / "1.db")[:2]


def test_after_a_restart_one_rank_soon_takes_the_place_of_the_dead_first_one(simulator, monkeypatch):
    class Killed(BaseException):
        pass

    def killed(store, name, *_):
        store.set(f"{name}/heartbeat", repr(time.time()))
        raise Killed

    def restarted(clock):
        monkeypatch.setattr(ranks, "_turns", Counter())
        monkeypatch.setattr(ranks, "_started", time.time())
        tuner.configure(db=f"{simulator.database.name}.{simulator.runs}")
        simulator.devices, simulator.time = (
            [DEVICE],
            lambda problem, plan, device: clock(plan.launches[0].args["BLOCK"]),
        )
        launch(kernel := tuned(blocks(32, 64)))
        return kernel.best_config.kwargs["BLOCK"]

    monkeypatch.setattr(ranks, "job_store", lambda store=torch.distributed.HashStore(): store)  # noqa: B008
    monkeypatch.setattr(ranks, "_RESTART_SECONDS", 0.1)
    with patch.object(ranks, "_choose_and_publish", killed), pytest.raises(Killed):
        restarted(float)
    started = time.monotonic()
    assert restarted(lambda block: 1 / block) == restarted(float) == 64
    assert simulator.runs == 1 and time.monotonic() - started < ranks._SILENCE_SECONDS


@triton.jit
def signal(flags, BLOCK: tl.constexpr):
    tl.atomic_max(flags, 1, scope="sys")


def test_in_a_job_a_kernel_that_talks_to_other_ranks_is_tuned_by_triton_on_every_rank(db, monkeypatch):
    monkeypatch.setattr("tuner.targets.kernel.autotuned.job_store", torch.distributed.HashStore)
    times, flags = iter([2, 1]), vector(1, torch.int32)
    kernel = tuned(blocks(32, 64), signal, key=[], do_bench=lambda call, quantiles: [next(times)] * 3)
    with pytest.warns(UserWarning, match="signal is left to Triton's autotuner: it talks to other ranks"):
        kernel[(1,)](flags)
    for _ in range(3):
        kernel[(1,)](flags)
    assert kernel.best_config.kwargs == {"BLOCK": 64} and not db.exists()
