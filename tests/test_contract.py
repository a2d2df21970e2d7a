"""What the pipeline promises for every kind of target. Each test runs on an operation, a kernel and a function."""

import json
import os
import re
import runpy
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
import triton
import triton.language as tl
from both_targets import AsOperation, block_of
from commanding import alter
from each_target import with_largest_block_fastest
from support import ON_GPU
from user_kernels import DOUBLED, ILLEGAL, LAZY, REFUSES, add_one, vector

import tuner
from tuner import registry
from tuner.cli.main import main
from tuner.workers.executor import local_executor

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:add.* (configs were refused|a stale winner)")

UPGRADE = "update problems set toolchain = 'triton 2'"


@pytest.fixture
def simulator(simulator):
    return with_largest_block_fastest(simulator)


def stored(db, stage="search"):
    return sqlite3.connect(db).execute("select status from trials where stage = ? order by id", [stage]).fetchall()


# The miss policy


def test_a_miss_is_tuned_once_and_every_later_process_has_a_hit(target, simulator):
    first = target([32, 128, 64])
    assert first.select() == (32, "default", False)
    first.call()
    first.call()
    for policy in ("tune", "predict", "default", "error"):
        tuner.configure(on_miss=policy)
        (later := target([32, 128, 64])).call()
        assert later.select() == (128, "tuned", False)
    assert simulator.runs == 1


def test_the_other_policies_predict_only_near_a_tuned_key_and_write_nothing(target, simulator, db):
    (own := target([32, 128])).call()
    before = db.read_bytes()
    for policy, near in (("predict", (128, "predicted", False)), ("default", (32, "default", False))):
        tuner.configure(on_miss=policy)
        own.call(90)
        assert (own.select(90), own.select(100_000)) == (near, (32, "default", False))
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError, match=r"add is not tuned for .*90"):
        own.call(90)
    assert db.read_bytes() == before


def test_reuse_tunes_only_where_no_tuned_key_is_within_a_factor_of_two(target, simulator):
    tuner.configure(on_miss="reuse")
    own = target([32, 128])
    for n, runs in ((100, 1), (200, 1), (50, 1), (201, 2), (400, 2), (49, 3)):
        own.call(n)
        assert simulator.runs == runs
    assert [own.select(n) for n in (100, 150)] == [(128, "tuned", False), (128, "reused", False)]
    assert target([32, 128], kernel=edited).select(150)[1] != "reused" and target([32, 64]).select(150)[1] != "reused"


def test_threads_tune_once(target, simulator):
    targets, barrier = [target([32, 128]) for _ in range(2)], threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: (barrier.wait(), targets[number % 2].call()), range(8)))
    assert simulator.runs == 1


def test_an_exported_table_serves_hits_and_predicts_its_misses(target, simulator, tmp_path):
    target([32, 128]).call()
    assert main(["export", str(tmp_path / "table.json")]) == 0
    tuner.configure(db=tmp_path / "table.json")
    (own := target([32, 128])).call()
    with pytest.warns(UserWarning, match="predicted and not tuned.*is a table"):
        own.call(90)
    assert [own.select(n) for n in (100, 90)] == [(128, "tuned", False), (128, "predicted", False)]


def test_a_case_that_does_not_fit_is_refused_by_tune_and_predicted_on_a_miss(target, simulator, db):
    own, simulator.memory = target([2**15, 2**14] if not ON_GPU else [512, 1024]), lambda location: (2**20, 2**20)
    n = 2**18 if ON_GPU else 2**24 + 2**20
    with pytest.raises(tuner.ArgumentError, match="MiB"):
        own.tune(n)
    with pytest.warns(UserWarning, match="predicted and not tuned.*MiB"):
        own.call(n)
    assert not db.exists()


@pytest.mark.gpu
def test_a_first_call_during_graph_capture_is_tuned_by_a_later_call(target, simulator, db):
    own, x, graph = target([32, 128]), vector(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = own.run(own.run(x))
    graph.replay()
    assert torch.equal(y, x + 2) and not db.exists()
    own.call()
    assert simulator.runs == 1


def test_a_first_call_inside_another_tuning_is_tuned_by_a_later_call(target, simulator, db):
    own = target([32, 128])
    with ThreadPoolExecutor(1, "tuner-time") as timing_thread:
        timing_thread.submit(own.call).result()
    assert not db.exists()
    own.call()
    assert simulator.runs == 1


# Winners follow from trials


@pytest.mark.parametrize("policy", ["tune", "error"])
def test_each_list_gets_its_own_best_and_none_erases_anothers(target, simulator, policy):
    target([8, 16, 32, 512]).call()
    target([8, 16]).call()
    tuner.configure(on_miss=policy)
    for blocks in ([8, 16, 32, 512], [8, 32, 16], [8, 16], [8, 512], [8, 16, 32, 512]) * 2:
        (own := target(blocks)).call()
        assert own.select() == (max(blocks), "tuned", False)
    assert len(stored(simulator.database.name)) == 4 and simulator.runs <= 4


def test_a_better_winner_from_a_shorter_list_serves_the_longer_one(target, simulator):
    target([8, 16]).tune()
    target([4, 64]).tune()
    assert target([4, 8, 16, 64]).select() == (64, "tuned", False)


LARGE, SMALL = 200, 40


@pytest.fixture
def sized(simulator):
    """The largest block is still the fastest, but every time on the small call is below any on the large one."""
    simulator.time = lambda problem, plan, device: problem.inputs["x"].span ** 4 / block_of(plan)
    return simulator


@pytest.mark.parametrize("order", [(LARGE, SMALL), (SMALL, LARGE)])
def test_a_small_call_with_fewer_configs_does_not_take_the_winner_of_the_large_calls(target, sized, order):
    blocks = [1, 2, 4, 8, 16, 32, 64, 128]
    for n in order * 2:
        target(blocks, prunes=True).call(n)
    assert sized.runs == 2
    target(blocks, prunes=True).tune(SMALL, force=True)
    tuner.configure(on_miss="error")
    assert [target(blocks, prunes=True).select(n)[:2] for n in (LARGE, SMALL)] == [(128, "tuned"), (32, "tuned")]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command that has imported a target, and returns its JSON."""

    def run(own, *words, code=0):
        registry.dispatchers.cache_clear()
        monkeypatch.setitem(sys.modules, "imported", module := ModuleType("imported"))
        vars(module).update(vars(own), add_one=add_one)
        assert main([*map(str, words), "--import", "imported", "--json"]) == code
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield run
    registry.dispatchers.cache_clear()


def blocks_named(rows, field="instance"):
    return sorted({int(re.search(r"BLOCK=(\d+)", row[field])[1]) for row in rows})


@pytest.mark.parametrize("prunes", [False, True], ids=["whole", "pruned"])
def test_every_command_names_the_winner_that_dispatch_runs(target, sized, command, prunes, db, tmp_path):
    name = target.__name__  # an operation of an earlier test would hide a kernel with its name
    lengths, table, module = (LARGE, SMALL) if prunes else (LARGE,), tmp_path / "table.json", tmp_path / "picked.py"
    for step, blocks in enumerate(
        ([8, 16, 32, 128], [8, 16], [8, 16, 32, 128], [4, 32, 64], [8, 16], [4, 8, 16, 64, 128])
    ):
        for n in lengths[:: (-1) ** step]:
            target(blocks, prunes=prunes, name=name).call(n)
        own, fastest = (
            target(blocks, prunes=prunes, name=name),
            [max(block for block in blocks if block <= n) for n in lengths],
        )
        assert [own.select(n)[0] for n in lengths] == fastest
        command(own, "export", table)
        command(own, "import", table, "--db", imported := tmp_path / f"{step}.db")
        for source in (table, imported, db):
            tuner.configure(db=source)
            assert [own.select(n)[0] for n in lengths] == fastest
            if target is AsOperation:
                explained = [command(own, "explain", name, "--n", n) for n in lengths]
            else:
                explained = command(own, "explain", name)["keys"]
                command(own, "export", module)
                assert runpy.run_path(str(module))["config"](name, n=LARGE)["BLOCK"] == fastest[0]
            for rows in (explained, command(own, "show")):
                assert blocks_named(rows) == sorted(set(fastest))
        assert blocks_named(command(own, "check", "--strict")) == sorted(set(fastest))
        assert blocks_named(command(own, "report")["gains"], "winner") == sorted(set(fastest))


def test_the_commands_name_the_finalist_that_runs_in_the_place_of_a_removed_winner(target, simulator, command):
    target([8, 16, 128]).call()
    tuner.configure(on_miss="error")
    (own := target([8, 16])).call()
    [shown], [checked] = command(own, "show"), command(own, "check", code=1)
    assert own.select()[0] == shown["config"]["BLOCK"] == 16 and "128" in shown["invalid"]
    assert blocks_named(command(own, "report")["gains"], "winner") == blocks_named([checked], "best") == [16]
    assert checked["verdict"] == "invalid" and "calls run" in checked["reason"]


@pytest.mark.parametrize("status", ["timeout", "resources", "killed", "error"])
@pytest.mark.parametrize("failing", [[128], [32, 128]], ids=["the winner", "all"])
def test_a_failure_that_may_pass_costs_no_winner(target, simulator, status, failing):
    (own := target([32, 128])).tune()
    simulator.failures = dict.fromkeys(failing, status)
    assert own.tune(force=True).instance.config["BLOCK"] == 128
    assert own.select() == (128, "tuned", False)


@pytest.mark.parametrize("status", ["wrong", "crash", "illegal_access"])
def test_a_fault_does(target, simulator, status):
    (own := target([32, 128])).tune()
    simulator.failures = {128: status}
    own.tune(force=True)
    assert own.select() == (32, "tuned", False) and own.select(90)[0] == 32


def test_after_every_candidate_has_failed_the_next_tuning_starts_again(target, simulator):
    own, simulator.failures = target([32, 128]), {32: "timeout", 128: "timeout"}
    with pytest.raises(tuner.TuningError, match="2 x timeout"):
        own.call()
    simulator.failures = {}
    own.call()
    assert own.select() == (128, "tuned", False)


def test_a_candidate_that_was_wrong_here_never_runs(target, simulator):
    own, simulator.failures = target([32, 128]), {32: "wrong", 128: "wrong"}
    with pytest.raises(tuner.TuningError):
        own.call()
    tuner.configure(on_miss="predict")
    with pytest.raises(tuner.TuningError, match="every config has failed"):
        own.call()


@pytest.mark.parametrize("policy", ["tune", "predict", "error"])
def test_a_winner_that_no_longer_compiles_gives_way_to_the_next_with_one_warning(target, simulator, policy):
    (own := target([32, 64, 128], {128: REFUSES})).tune()  # the simulator compiles nothing
    tuner.configure(on_miss=policy)
    with pytest.warns(UserWarning, match="BLOCK=128.* was the tuned winner but cannot run.*refuses to compile"):
        own.call()
    tuner.configure()
    own.call()


def test_so_does_a_prediction(target, simulator):
    (own := target([32, 128], {128: REFUSES})).tune()
    tuner.configure(on_miss="predict")
    with pytest.warns(UserWarning, match="BLOCK=128.* was predicted but cannot run"):
        own.call(90)


def test_after_an_upgrade_a_winner_is_stale_and_its_finalists_are_timed_again_once(target, simulator, db):
    blocks = [4, 8, 16, 32, 64, 128]
    target(blocks).call()
    alter(db, UPGRADE)
    assert target(blocks).select() == (128, "tuned", True)
    simulator.failures = {128: "compile_error"}
    for _ in range(2):
        (own := target(blocks)).call()
    assert own.select() == (64, "tuned", False) and simulator.runs == 2 and len(stored(db)) == len(blocks)


def test_if_no_finalist_survives_an_upgrade_the_search_starts_again(target, simulator, db):
    target([128, 64, 32, 16, 8, 4]).call()
    alter(db, UPGRADE)
    simulator.failures = dict.fromkeys([128, 64, 32, 16], "compile_error")
    (own := target([128, 64, 32, 16, 8, 4])).call()
    assert own.select() == (8, "tuned", False)


def test_a_setting_of_the_compiler_is_part_of_the_toolchain(target, simulator, monkeypatch):
    (own := target([32, 128])).tune()
    monkeypatch.setenv("MLIR_ENABLE_TIMING", "1")
    assert own.select() == (128, "tuned", False)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert own.select() == (128, "tuned", True)


# Fingerprints


@triton.jit
def edited(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 1 + tl.load(x + at, at < n), at < n)


def test_an_edited_kernel_is_a_miss_and_the_earlier_one_stays_a_hit(target, simulator):
    target([32, 128]).call()
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError, match=r"source .* has changed"):
        target([32, 128], kernel=edited).call()
    target([32, 128], kernel=edited).tune()
    assert target([32, 128]).select() == (128, "tuned", False)


def test_a_renamed_reference_changes_nothing_and_another_makes_the_winner_stale(target, simulator):
    def moved(x):
        return x + 1

    target([32, 128]).call()
    assert target([32, 128], expected=moved).select() == (128, "tuned", False)
    for changes in ({"expected": lambda x: 1 + x}, {"tolerance": 0.01}):
        assert target([32, 128], **changes).select() == (128, "tuned", True)


def test_a_corrected_reference_clears_its_verdicts(target, db):
    faults = {128: DOUBLED}
    assert target([32, 128], faults, expected=lambda x: 2 * (x + 1)).tune().instance.config["BLOCK"] == 128
    (own := target([32, 128], faults)).call()
    assert own.select() == (32, "tuned", False)
    assert target([32, 128], faults, tolerance=1e-3).select() == (32, "tuned", True)


# Real workers


def test_wrong_and_crashing_candidates_never_win(target, db):
    tuned = target([256, 512, 1024, 16], {256: DOUBLED, 512: LAZY, 1024: ILLEGAL}).tune()
    assert tuned.instance.config["BLOCK"] == 16 and tuned.new_trials == 4
    statuses = sorted(each["status"] for each in tuned.summary()["failures"])
    assert statuses == ["illegal_access" if ON_GPU else "crash", "wrong", "wrong"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "terminate"])
def test_a_worker_that_is_killed_from_outside_costs_nothing(target, db, tmp_path, number):
    marker = str(tmp_path / "killed")

    def killed_once(x):
        if not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), number)
        return x + 1

    assert target([64, 128], expected=killed_once).tune().summary()["failures"] == [] and os.path.exists(marker)


def test_what_cannot_be_sent_is_tuned_in_process_with_one_warning(target, db):
    lock = threading.Lock()

    def locked(x):
        with lock:
            return x + 1

    own = target([64, 128], {128: DOUBLED}, expected=locked)
    with pytest.warns(UserWarning, match="in this process.*cannot pickle '_thread.lock'"):
        own.call()
    own.call(50)
    assert sorted(stored(db)) == [("ok",)] * 2 + [("wrong",)] * 2


def test_a_miss_compiles_and_takes_its_turn_while_another_run_has_the_pool(target):
    with local_executor.pool([]) as pool, ThreadPoolExecutor(1) as thread:
        thread.submit((own := target([64, 128])).call).result(120)
        assert own.select()[1] == "tuned" and any(pool.tried.values())


def test_runs_on_several_threads_share_the_workers_and_keep_their_own_results(target):
    targets = [target([64, 128], {block: DOUBLED}, name=f"add {block}") for block in (64, 128)]
    with ThreadPoolExecutor(2) as threads:
        tuned = list(threads.map(lambda own: own.tune(), targets))
    assert [each.instance.config["BLOCK"] for each in tuned] == [128, 64]
