"""A kernel's keys: buckets, and the commands that list, explain and forget them."""

import gc
import math

import pytest
import torch
import triton
import triton.language as tl
from commanding import Terminal, alter
from support import DEVICE, output_of, python
from user_kernels import LOCATION, add_one, blocks, keys, launch, over, scaled, tuned, vector

import tuner
from tuner.workers.worker import Failure

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")


@pytest.fixture
def simulator(simulator):
    """The largest block is the fastest, and one of 8 is wrong."""

    def time(problem, plan, device):
        if (block := plan.launches[0].args["BLOCK"]) == 8:
            raise Failure("wrong", "planted")
        return 1024 / block

    simulator.devices, simulator.time = [DEVICE], time
    return simulator


@pytest.fixture
def run(simulator, capsys):
    return Terminal(capsys)


def test_a_key_function_sees_defaults_and_is_asked_on_every_call(simulator, db):
    def bucket(args):
        return {"n": triton.next_power_of_2(args["n"]), "scale": args["scale"], "shape": args["x"].shape[1:]}

    kernel = tuner.autotune(blocks(32, 64), bucket)(scaled)
    for n, more in ((70, {}), (99, {}), (130, {}), (71, {}), (70, {"scale": 2.0})):
        kernel[over(n)](vector(n), vector(n), n, **more)
    assert [each.split(" shape")[0] for each in keys(db)] == ["n=128 scale=1.0", "n=128 scale=2.0", "n=256 scale=1.0"]
    assert simulator.runs == 3 and kernel.select(vector(), vector(), 200, grid=(1,)).source == "tuned"


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (lambda args: {"n": args["x"]}, "returned a tensor as n"),
        (lambda args: {"n": (1, args["x"].sum())}, r"returned a tensor as n\[1\]"),
        (lambda args: args["x"], "a dict of values by name, got a tensor"),
        (lambda args: (args["n"],), "a dict of values by name, got a tuple"),
    ],
)
def test_a_key_function_that_returns_something_else_is_refused_before_the_launch(db, key, words):
    with pytest.raises(tuner.ArgumentError, match=f"^key: .*{words}"):
        tuner.autotune(blocks(32, 64), key)(add_one)[over(100)](vector(), y := vector(), 100)
    assert torch.equal(y, vector()) and not db.exists()


def test_reuse_takes_shapes_for_lengths_and_needs_constants_to_be_equal(simulator):
    tuner.configure(on_miss="reuse")
    kernel = tuned(blocks(32, 64), scaled, key=["x", "EVEN"])
    for n, even, runs in ((64, 4, 1), (128, 4, 1), (64, 5, 2), (192, 4, 3)):
        kernel[over(n)](vector(n), vector(n), n, EVEN=even)
        assert simulator.runs == runs


def test_configs_timings_are_as_in_triton(simulator):
    kernel = tuned(blocks(32, 8, 64))
    assert not hasattr(kernel, "configs_timings")
    launch(kernel)
    timings = kernel.configs_timings
    assert [timings[each] for each in kernel.configs] == [[0.032] * 3, [math.inf] * 3, [0.016] * 3]
    assert min(timings, key=timings.get) is kernel.best_config


FIRST_TUNING = """
import gc
from torch.multiprocessing.reductions import StorageWeakRef
from user_kernels import ILLEGAL, RIGHT, listed, over, tuned, vector

gc.disable()
tuned(listed(RIGHT, RIGHT, ILLEGAL)).tune(x := vector(), vector(), 100, grid=over(100))
memory = StorageWeakRef(x.untyped_storage())
del x
print(memory.expired())
"""


def test_even_a_first_tuning_keeps_none_of_the_calls_tensors_though_a_config_crashes():
    assert output_of(python("-c", FIRST_TUNING)) == "True\n"


def test_explain_gives_each_key_and_trial_from_the_database_alone(run):
    kernel = tuned(blocks(32, 8, 64), name="mylib.explained")
    launch(kernel), launch(kernel, vector(7))
    del kernel
    gc.collect()
    small, large = run.json("explain explained")["keys"]
    assert (small["problem"], large["problem"]) == ("n=7 fp32", "n=100 fp32") and "BLOCK=64" in large["instance"]
    assert (
        large["reason"]
        == "it won the final with 16.0 us, against 32.0 for the next, and is 2.00x as fast as the first config"
    )
    rows = [
        (each["final_us"], each["registers"], each["spills"], each["shared_bytes"], each["reason"])
        for each in large["trials"]
    ]
    assert rows == [(16, 40, 2, 4096, None), (32, 40, 2, 4096, None), (None, None, None, None, "planted")]
    assert "wrong: planted" in run("explain mylib.explained").out and "nothing under 'other'" in run.refuses(
        "explain other"
    )
    edited = tuned(blocks(32, 64), scaled, name="mylib.explained")
    assert "its kernel has changed since" in run("explain explained").out and edited


def test_forget_deletes_one_name_or_the_keys_with_whole_words(run, db):
    kernel, other = tuned(blocks(32, 64), name="a.first"), tuned(blocks(32, 64), name="b.first")
    for each, n in ((kernel, 10), (kernel, 100), (other, 10)):
        launch(each, vector(n))
    assert "may be a.first or b.first" in run.refuses("forget first") and "takes the name" in run.refuses("forget")
    assert "no key of a.first has 'n=1'" in run.refuses("forget a.first --key n=1")
    assert run.json("forget a.first --key n=10") == {"operation": "a.first", "forgotten": ["n=10 fp32"]}
    run("forget b.first")
    assert keys(db) == ["n=100 fp32"] and other.select(vector(10), vector(10), 10, grid=(1,)).source == "default"
    assert other.tune(vector(10), vector(10), 10, grid=(1,)).new_trials == 2


def test_show_sums_up_a_long_list(run):
    kernel = tuned(blocks(32, 64), name="long")
    for n in range(1, 52):
        kernel.tune(vector(n), vector(n), n, grid=(1,))
    launch(tuned(blocks(32, 128), name="short"))
    rows = [line.split() for line in run("show").out.splitlines()]
    assert len(rows) < 12 and [row[-4:] for row in rows if row[:1] == ["long"]] == [["51", "0", "0", "2.00x"]]
    assert run("show long").out.count("triton.Config(") == 51 and len(run.json("show")) == 52
    assert [each["speedup_over_default"] for each in run.json("show short")] == [4]


def test_the_report_gives_the_gain_over_the_first_config(run):
    launch(tuned(blocks(32, 128)))
    assert "4.00x as fast as the default" in run("report --json").out


@triton.jit
def take(x, index, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + tl.load(index + at, at < 8, 0)), at < 8)


def test_a_slice_of_a_small_index_tensor_is_a_hit_also_for_a_winner_that_was_stored_with_its_alignment(db):
    kernel, x = tuner.autotune(tuner.configs(BLOCK=[8, 16]), [])(take), torch.rand(12, device=LOCATION)
    index, y = torch.randperm(12, dtype=torch.int32, device=LOCATION), torch.empty(8, device=LOCATION)
    kernel[(1,)](x, index, y)
    tuner.configure(on_miss="error")
    kernel[(1,)](x, index[1:], y)
    assert torch.equal(y, x[index[1:9]])
    alter(db, "update problems set problem = replace(problem, 'index int32', 'index int32 unaligned')")
    tuner.configure()
    assert kernel.select(x, index[1:], y, grid=(1,)).source == "tuned"
    assert kernel.select(x, index, y, grid=(1,)).source == "default"
