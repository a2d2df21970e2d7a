"""No wrong config wins, and the caller's tensors change once, with no annotation."""

import contextlib
import threading

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, LOCATION, ON_GPU
from user_kernels import (
    DOUBLED,
    FAR,
    ILLEGAL,
    LAZY,
    REFUSES,
    RIGHT,
    SCRIBBLES,
    SLOW,
    SPILLS,
    blocks,
    faults,
    keys,
    launch,
    listed,
    over,
    plus_one,
    total,
    trials,
    tuned,
    vector,
    with_partial_sums,
)

import tuner
from tuner.core.case import Checks
from tuner.measure import snapshot
from tuner.measure.call_memory import CallMemory

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_an_in_place_kernel_and_an_atomic_one_change_the_callers_tensors_once(db):
    x = vector()
    launch(tuned(blocks(32, 64, 128)), x, x)
    out = torch.full((1,), 5.0, device=LOCATION)
    tuned(blocks(32, 64, 128), total)[over(100)](vector(), out, 100)
    assert out.item() == 5055
    assert [trial.reason for trial in trials(db)] == [None] * 6


def test_the_copies_keep_strides_alignment_aliasing_and_values(db):
    storage = vector(400)
    x, y = storage[1:301:3], storage[3:303:3]

    def inspect(args):
        copy, other = args["x"], args["y"]
        assert copy.data_ptr() % 64 == address % 64 and other.data_ptr() - copy.data_ptr() == 8
        assert copy.stride() == other.stride() == (3,) and copy[:2].tolist() == [2, 5]
        return {"y": copy + 1}

    @triton.jit
    def strided(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + 3 * at, tl.load(x + 3 * at, at < n) + 1, at < n)

    address = x.data_ptr()
    launch(tuned(blocks(64, 128), strided, reference=inspect), x, y)
    assert keys(db) == ["n=100 fp32 strided unaligned"] and len(trials(db)) == 2


def test_only_a_margin_of_a_large_storage_is_copied(monkeypatch):
    monkeypatch.setattr(snapshot, "MARGIN_BYTES", 1024)
    storage = vector(2**20).normal_()
    tensors = {"a": storage[5000:5010], "b": storage[5100:5110].view(torch.int32), "c": storage[-3:], "d": storage[:0]}
    with snapshot.CallTensors(tensors, {}).snapshot(large=()) as taken:
        copies = CallMemory(taken, Checks(reference=None, tolerance=None), DEVICE, LOCATION).tensors
    assert len(taken.regions) == 2 and sum(each.size for each in taken.regions) < 4096
    assert all(torch.equal(copies[name], each) for name, each in tensors.items())
    assert torch.equal(copies["a"].as_strided((256,), (1,), copies["a"].storage_offset() - 256), storage[4744:5000])


@pytest.mark.parametrize("reference", [None, plus_one])
def test_wrong_configs_are_refused_and_reported_even_where_the_output_already_holds_the_result(db, reference):
    wrong = [DOUBLED, LAZY, SPILLS, SCRIBBLES, FAR]
    kernel = tuned(listed(*wrong, *[RIGHT] * (1 if reference else 4)), reference=reference)
    storage = vector(101) + 1
    with pytest.warns(UserWarning, match=r"(?s)add_one: configs were refused for n=100 fp32:.*FAULT=2"):
        launch(kernel, vector(), storage[:100])
    assert kernel.best_config.kwargs["FAULT"] == RIGHT and storage[100] == 102
    found = faults(db)
    assert {status for status, _ in found.values()} == {"wrong"} and sorted(found) == sorted(wrong)
    assert found[DOUBLED][1].startswith("y has 100 of 100 elements that are outside the error bound")
    assert found[LAZY][1].startswith("y has 1 of 100 elements left unwritten")
    assert "in their storage" in found[SPILLS][1] and "outside the storage" in found[FAR][1]
    assert found[SCRIBBLES][1].startswith(("x has", "y has"))


def test_an_unwritten_integer_is_found_too(db):
    x = vector(dtype=torch.int32)
    with pytest.warns(UserWarning, match="left unwritten"):
        launch(tuned(listed(LAZY, RIGHT, RIGHT)), x, x + 1)
    assert list(faults(db)) == [LAZY]


def test_a_kernel_that_crashes_on_a_probe_is_still_tuned(db):
    @triton.jit
    def based(x, y, base, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at + (tl.load(base) - 1) * 2**42, at < n) + 1, at < n)

    y = vector()
    tuned(blocks(64, 128), based)[over(100)](vector(), y, vector(1, torch.int64), 100)
    assert torch.equal(y, vector() + 1) and [trial.reason for trial in trials(db)] == [None] * 2


def test_a_reference_overrules_a_majority(db):
    with pytest.warns(UserWarning, match="refused"):
        launch(tuned(listed(DOUBLED, DOUBLED, LAZY, LAZY, RIGHT), reference=plus_one), vector(), vector() + 1)
    assert sorted(faults(db)) == [DOUBLED, LAZY]


def test_configs_that_accumulate_agree_with_one_that_stores(db):
    configs = [triton.Config({"BLOCK": 128, "ATOMIC": False}), *blocks(32, 64)]
    out = torch.zeros(1, device=LOCATION)
    tuned(configs, total)[over(100)](vector(), out, 100)
    assert out.item() == 5050 and not any(trial.reason for trial in trials(db))


def test_partial_sums_may_differ_and_the_rest_is_still_compared(db):
    kernel = tuned(blocks(16, 32, 64, 256), with_partial_sums)
    with pytest.warns(UserWarning, match="refused"):
        for n in (100, 90):
            kernel[over(n)](vector(n), torch.zeros(n, device=LOCATION), torch.zeros(8, device=LOCATION), n)
    assert [trial.instance[:16] for trial in trials(db) if trial.reason] == ["config:BLOCK=256"] * 2


def test_the_first_config_that_works_breaks_a_tie_until_more_configs_change_the_majority(db):
    y = torch.zeros(100, device=LOCATION)
    with pytest.warns(UserWarning, match="refused"):
        tuned(listed(REFUSES, DOUBLED, RIGHT))[over(100)](vector(), y, 100)
    assert torch.equal(y, 2 * (vector() + 1)) and sorted(faults(db)) == [RIGHT, REFUSES]
    with pytest.warns(UserWarning, match="refused"):
        launch(tuned(listed(REFUSES, DOUBLED, RIGHT, RIGHT)))
    assert DOUBLED in faults(db) and RIGHT not in faults(db)


def test_tolerance_and_verify_let_configs_differ(db):
    for options in ({"verify": False}, {"tolerance": 1.5}):
        tuned(listed(RIGHT, DOUBLED), **options)[over(100)](vector(), vector(), 100)
    assert len(trials(db)) == 4 and not faults(db)


def test_if_every_config_fails_the_error_gives_the_reasons_and_nothing_is_launched_or_held_against_them():
    kernel, y = tuned(listed(DOUBLED, REFUSES), reference=plus_one), vector()
    with pytest.raises(tuner.TuningError, match=r"add_one: n=100.*(error bound.*refuses to|refuses to.*error bound)"):
        kernel[over(100)](vector(), y, 100)
    tuner.configure(on_miss="predict")
    with pytest.raises(tuner.TuningError, match="every config has failed"):
        kernel[over(100)](vector(), y, 100)
    assert torch.equal(y, vector())

    tuner.configure(on_miss="tune")
    kernel = tuned(blocks(32, 64), reference=plus_one)
    with pytest.raises(tuner.TuningError, match="left unwritten"):
        kernel[(1,)](vector(), y, 100)
    launch(kernel)  # with the grid put right


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (lambda args: args["x"], "by name, got a Tensor"),
        (lambda args: {"z": args["x"]}, "'z', and the call's tensors are x, y"),
        (lambda args: {"y": args["x"][1:]}, r"shape \(99,\), expected \(100,\)"),
        (lambda args: args["absent"], "KeyError"),
    ],
)
def test_a_faulty_reference_is_named(reference, cause):
    with pytest.raises(tuner.TuningError, match=cause):
        launch(tuned(blocks(128), reference=reference))


def test_a_crash_and_a_hang_cost_only_their_configs(db):
    with pytest.warns(UserWarning, match="refused"):
        launch(tuned(listed(ILLEGAL, RIGHT, SLOW, RIGHT), timeout=8 if ON_GPU else 1.5))
    assert {fault: status for fault, (status, _) in faults(db).items()} == {
        ILLEGAL: "illegal_access" if ON_GPU else "crash",
        SLOW: "timeout",
    }


def test_a_hook_that_cannot_be_sent_runs_in_process_and_leaves_the_random_state_alone(db):
    lock, seen = threading.Lock(), []

    def hook(args):
        with lock:
            seen.append(args["y"].data_ptr())

    kernel, x, state = tuned(listed(RIGHT, DOUBLED, RIGHT, pre_hook=hook)), vector(), torch.get_rng_state()
    with pytest.warns(UserWarning) as said:
        launch(kernel, x, x)
        assert seen.count(x.data_ptr()) == 1 < len(seen)
        launch(kernel, vector(50))
    [warning] = [str(each.message) for each in said if "in this process" in str(each.message)]
    assert "cannot pickle '_thread.lock'" in warning
    assert list(faults(db)) == [DOUBLED] and torch.equal(state, torch.get_rng_state())


def test_a_table_of_addresses_is_tuned_in_process(db):
    @triton.jit
    def through_table(table, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + at, at < n), at < n)

    x, y = vector(2**18), torch.zeros(100, device=LOCATION)
    with pytest.warns(UserWarning, match="in this process.*table holds an address"):
        tuned(blocks(64, 128), through_table)[over(100)](torch.tensor([x.data_ptr()], device=LOCATION), y, 100)
    assert torch.equal(y, x[:100]) and len(trials(db)) == 2


@pytest.mark.gpu
def test_a_miss_during_graph_capture_is_predicted_and_a_later_call_tunes(db):
    kernel, x, y = tuned(blocks(32, 64)), vector(), vector()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[over(100)](x, y, 100)
        kernel[over(100)](y, y, 100)
    graph.replay()
    assert torch.equal(y, x + 2) and not db.exists()
    launch(kernel)
    assert len(trials(db)) == 2


@pytest.mark.gpu
def test_a_prediction_passes_over_a_config_that_does_not_compile():
    tuner.configure(on_miss="predict")
    kernel = tuned(listed(REFUSES, RIGHT))
    launch(kernel)
    assert kernel.best_config.kwargs["FAULT"] == RIGHT


@pytest.mark.gpu
def test_a_config_that_goes_wrong_only_in_a_later_run_is_refused(db):
    runs = []

    def flaky(args):
        runs.append(1)
        if len(runs) > 2:  # a job unpickles the hook anew, and its first two runs are the trial's check
            args["x"][3] += 1

    fast = {"do_bench": lambda call, quantiles: 1.0, "reference": plus_one}
    with pytest.warns(UserWarning, match=r"in run \d"):
        launch(tuned([*blocks(16, 32, 128), *blocks(64, pre_hook=flaky)], **fast))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint32, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_any_dtype_is_compared_whatever_the_untouched_memory_holds(db, dtype):
    @triton.jit
    def copy(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at * (FAULT == 0), at < n), at < n)

    x = (vector(60) % 2).to(dtype)
    y = torch.full((64 * dtype.itemsize,), 0x7B, dtype=torch.uint8, device=LOCATION).view(dtype)  # huge, as floats
    with pytest.warns(UserWarning, match="refused"), torch.inference_mode():
        tuned(listed(DOUBLED, RIGHT, RIGHT), copy)[(1,)](x, y, 60)
    assert list(faults(db)) == [DOUBLED] and torch.equal(y[:60].view(torch.uint8), x.view(torch.uint8))


@pytest.mark.parametrize("lock", [None, threading.Lock()], ids=["in a worker", "in process"])
def test_a_reference_may_launch_another_cold_kernel(db, lock):
    def reference(args, lock=lock):
        return {"y": launch(tuned(blocks(16, 32)), args["x"].clone())}

    with pytest.warns(UserWarning, match="in this process") if lock else contextlib.nullcontext():
        launch(tuned(blocks(64, 128), reference=reference))
    assert len(trials(db)) == 2
