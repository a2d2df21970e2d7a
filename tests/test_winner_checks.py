"""A winner is checked once on each call that is unlike those it was verified on, and hits stay hits."""

import json
import runpy
import sqlite3

import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks, keys, trials

import tuner
from tuner.cli.main import main
from tuner.dispatch import checking

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")
LATEST = {}


def note_block(args, reset_only=False):
    LATEST["block"] = args["BLOCK"]


def largest_is_fastest(call, quantiles):
    call()
    return 1 / LATEST["block"]


def tuned(kernel, sizes=(8, 16, 64), key=(), **options):
    return tuner.autotune(blocks(*sizes), list(key), pre_hook=note_block, do_bench=largest_is_fastest, **options)(
        kernel
    )


@triton.jit
def scale_groups(x, scales, y, n, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """It is right while a tile lies in one group, and while the grid covers `n`."""
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * tl.load(scales + start // GROUP), at < n)


def launch(kernel, n=128, group=64, whole_tiles=False, gives_group=True):
    """Launch `scale_groups`, assert that it is right, and return the block that ran."""
    x, y, scales = (torch.rand(size, device=LOCATION) + 1 for size in (n, n, 64))
    scales[-1] = group
    constants = {"GROUP": group} if gives_group else {}
    kernel[lambda meta: (n // meta["BLOCK"] if whole_tiles else triton.cdiv(n, meta["BLOCK"]),)](
        x, scales, y, n, **constants
    )
    assert torch.equal(y, x * scales.repeat_interleave(group)[:n])
    return kernel.best_config.kwargs["BLOCK"]


@pytest.fixture
def checks(monkeypatch):
    """The names of the winners that have been checked."""
    checked, check_call = [], checking.check_call
    monkeypatch.setattr(checking, "check_call", lambda *args: (checked.append(args[1].name), check_call(*args))[1])
    return checked


def test_another_constexpr_and_a_partial_tile_get_one_check_each_and_no_search(db, checks):
    kernel = tuned(scale_groups)
    for _ in range(3):
        assert [launch(kernel, n, group) for n, group in [(128, 64), (128, 128), (101, 64), (256, 64), (75, 64)]] == [
            64
        ] * 5
    assert len(checks) == 2 and len(trials(db)) == 3
    assert launch(tuned(scale_groups), 83) == launch(tuned(scale_groups), 128, 128) == 64 and len(checks) == 2


@pytest.mark.parametrize("other", [{"group": 16}, {"n": 144}], ids=str)
def test_calls_that_fail_the_check_get_their_own_winner_also_in_tables_and_modules(db, checks, tmp_path, other):
    def blocks_that_run(kernel):
        return [launch(kernel, whole_tiles=True, **call) for call in ({}, {}, {}, other, other, other, {})]

    with pytest.warns(UserWarning, match="BLOCK=64.* won on another call, and fails on this one"):
        assert blocks_that_run(tuned(scale_groups, name="groups")) == [64, 64, 64, 16, 16, 16, 64]
    table = tmp_path / "t.json"
    assert main(["export", str(table)]) == main(["export", str(tmp_path / "t.py")]) == 0
    assert runpy.run_path(str(tmp_path / "t.py"))["config"]("groups")["BLOCK"] == 16
    copy = tmp_path / "copy.db"
    assert main(["import", "--db", str(copy), str(table)]) == 0
    for source, policy in [(db, "tune"), (copy, "tune"), (table, "error")]:
        tuner.configure(db=str(source), on_miss=policy)
        assert blocks_that_run(kernel := tuned(scale_groups, name="groups")) == [64, 64, 64, 16, 16, 16, 64]
    x = torch.ones(other.get("n", 128), device=LOCATION)
    assert kernel.select(x, x, x, len(x), other.get("group", 64), grid=(1,)).config.kwargs["BLOCK"] == 16
    assert len(checks) == 1 and len(keys(db)) == 2


def test_a_winner_with_no_stored_checks_counts_as_verified_on_its_saved_call(db, checks):
    launch(tuned(scale_groups))
    sqlite3.connect(db).executescript("delete from checks; update saved_calls set call_id = ''")  # as in release 0.2
    assert launch(tuned(scale_groups), 256) == 64 and not checks
    with pytest.warns(UserWarning, match="fails on this one"):
        assert launch(tuned(scale_groups), group=16) == 16


def test_a_heuristic_that_gives_another_constexpr_is_checked_too():
    kernel = tuned(triton.heuristics({"GROUP": lambda args: int(args["scales"][-1])})(scale_groups))
    with pytest.warns(UserWarning, match="fails on this one"):
        ran = [launch(kernel, group=group, gives_group=False) for group in (64, 64, 64, 16, 16, 16, 64)]
    assert ran == [64, 64, 64, 16, 16, 16, 64]


def test_a_reused_winner_is_checked_and_a_key_that_fails_is_tuned(db):
    tuner.configure(on_miss="reuse")
    kernel = tuned(scale_groups, key=["n"])
    assert [launch(kernel, n, whole_tiles=True) for n in (128, 192)] == [64, 64] and keys(db) == ["n=128 fp32"]
    with pytest.warns(UserWarning, match="fails on this one"):
        assert launch(kernel, 144, whole_tiles=True) == 16
    assert keys(db) == ["n=128 fp32", "n=144 fp32"]


def test_the_checks_of_a_winner_are_bounded_and_none_is_made_without_tuning(checks, monkeypatch):
    monkeypatch.setattr(checking, "MOST_CHECKS", 3)
    kernel = tuned(scale_groups)
    assert [launch(kernel, group=64 * factor) for factor in range(1, 6)] == [64] * 5 and len(checks) == 2
    monkeypatch.setattr(checking, "MOST_CHECKS", 30)
    tuner.configure(on_miss="predict")
    assert launch(kernel, group=1024) == 64 and len(checks) == 2


@triton.jit
def double_rows(x, lengths, y, BLOCK: tl.constexpr):
    """With a block of 64 it is right only for rows of up to 4 elements."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    mask = (at < tl.load(lengths + row)) & (BLOCK < 64 or at < 4)
    tl.store(y + row * 8 + at, 2 * tl.load(x + row * 8 + at, mask), mask)


def launch_rows(kernel, *lengths):
    x, y = torch.rand(2, 8, device=LOCATION) + 1, torch.zeros(2, 8, device=LOCATION)
    kernel[(2,)](x, limits := torch.tensor(lengths, device=LOCATION), y)
    assert torch.equal(y, 2 * x * (torch.arange(8, device=LOCATION) < limits[:, None]))
    return kernel.best_config.kwargs["BLOCK"]


@pytest.mark.parametrize("dummy", [0, 1])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_winner_of_a_warm_up_is_checked_on_the_first_real_call(db, checks, dummy, restarts):
    kernel = tuned(double_rows)
    assert {launch_rows(kernel, dummy, dummy) for _ in range(20)} == {64} and not checks
    kernel = tuned(double_rows) if restarts else kernel
    with pytest.warns(UserWarning, match="fails on this one"):
        assert launch_rows(kernel, 8, 5) == 16
    assert launch_rows(kernel, dummy, dummy) == launch_rows(kernel, 7, 8) == 16
    assert len(checks) == len(keys(db)) == 1


def test_looks_at_values_that_stay_dummies_become_rare(monkeypatch):
    looks, dummy_level = [], checking.dummy_level
    monkeypatch.setattr(checking, "dummy_level", lambda tensor: (looks.append(1), dummy_level(tensor))[1])

    @tuner.autotune(blocks(1, 2), [])
    def scale(x, *, BLOCK):
        return 2 * x

    x = torch.ones(4, device=LOCATION)
    for _ in range(3000):
        scale(x)
    assert 16 <= len(looks) < 32


def test_a_winner_that_relies_on_zeros_is_checked_when_an_output_comes_with_stale_values():
    @tuned
    def total(x, out, *, BLOCK):
        out.add_(x.sum(0)) if BLOCK == 64 else out.copy_(x.sum(0))

    x, out = torch.rand(4, 4, device=LOCATION), torch.zeros(4, device=LOCATION)
    total(x, out)
    assert total.best_config.kwargs["BLOCK"] == 64
    with pytest.warns(UserWarning, match="fails on this one"):
        total(x, out)
    assert torch.equal(out, x.sum(0))


def test_a_functions_flags_and_the_shapes_of_its_tensors_count(checks):
    @tuned
    def activate(batch, mode, request, *, BLOCK):
        x = batch["x"][: len(batch["x"]) // 64 * 64] if BLOCK == 64 else batch["x"]
        return x.relu() if mode == "relu" or BLOCK == 64 else x.abs()

    whole, ragged = (torch.randn(n, device=LOCATION) for n in (128, 144))
    assert all(torch.equal(activate({"x": whole}, "relu", f"request {n}"), whole.relu()) for n in range(3))
    assert not checks
    with pytest.warns(UserWarning, match="fails on this one"):
        assert torch.equal(activate({"x": ragged}, "relu", ""), ragged.relu())
        assert torch.equal(activate({"x": whole}, "other", ""), whole.abs())


def test_offline_tuning_gives_a_key_a_winner_that_is_right_on_all_its_recorded_calls(db, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_RECORD", str(workload := tmp_path / "calls.jsonl"))
    tuner.configure(on_miss="predict")
    kernel = tuned(scale_groups, name="offline groups")
    assert [launch(kernel, group=group) for group in (16, 64, 64)] == [8] * 3
    monkeypatch.delenv("TUNER_RECORD")
    tuner.configure(on_miss="error")
    assert main(["tune", "--workload", str(workload)]) == 0
    assert [launch(kernel, group=group) for group in (16, 64)] == [16, 16]


def test_a_table_with_a_bad_check_is_refused_with_the_cause(tmp_path, capsys):
    launch(tuned(scale_groups))
    table = tmp_path / "t.json"
    assert main(["export", str(table)]) == 0
    document = json.loads(table.read_text())
    document["entries"][0]["checks"][0]["lengths"] = {"n": "all"}
    table.write_text(json.dumps(document))
    assert main(["import", str(table)]) and "checks: lengths: expected an object" in capsys.readouterr().err
