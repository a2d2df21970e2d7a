"""How the right result is found with no reference: scratch, partial sums, stale values, rounding and races."""

import random
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks, over, trials

import tuner

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")


def rand(*shape):
    return torch.rand(*shape, device=LOCATION) + 1


def refused(db, parameter):
    """Return the values of one parameter in the configs that were refused."""
    names = {trial.instance for stage in ("search", "final") for trial in trials(db, stage) if trial.reason}
    return sorted(name.partition(f"{parameter}=")[2].partition(",")[0] for name in names)


def ways(*names):
    return [triton.Config({"WAY": way, "NUMBER": at}) for at, way in enumerate(names)]


@triton.jit
def softmax(x, y, scale, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    powers = tl.exp(tl.load(x + row * n + at, at < n, -float("inf")))
    tl.store(y + row * n + at, tl.load(scale + row) * powers / tl.sum(powers), at < n)


def test_the_largest_group_wins_and_rows_with_equal_sums_are_not_partial_sums(db):
    tuner.autotune(blocks(8, 16, 32, 64, 128), [])(softmax)[(2,)](rand(2, 60), rand(2, 60), rand(2), 60)
    assert refused(db, "BLOCK") == ["16", "32", "8"]


def test_a_tensor_that_is_only_written_is_an_output_even_if_all_configs_differ_in_it(db):
    @tuner.autotune(blocks(16, 32, 64), [])
    @triton.jit
    def both(x, y, tag, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at) + (BLOCK == 16))
        tl.store(tag + at, BLOCK)

    both[over(64)](rand(64), rand(64), rand(64), 64)
    assert refused(db, "BLOCK") == ["16", "64"]  # the first config is not among the two that agree on y


def test_an_output_that_is_read_back_on_the_way_is_still_compared(db):
    @tuner.autotune(ways(1, 0, 0), [])
    @triton.jit
    def two_passes(x, y, total, WAY: tl.constexpr, NUMBER: tl.constexpr):
        at = tl.arange(0, 32)
        tl.store(y + at, 2 * tl.load(x + at))
        tl.debug_barrier()
        values = tl.load(y + at)
        tl.store(total, tl.sum(values))
        tl.debug_barrier()
        tl.store(y + at, values * (2 + WAY))

    two_passes[(1,)](rand(32), rand(32), rand(1))
    assert refused(db, "WAY") == ["1"]


def test_a_fault_in_an_output_that_a_function_reads_for_its_result_is_found(db):
    @tuner.autotune(ways("spoils", "right", "right"), [])
    def with_largest(x, out, *, WAY, NUMBER):
        out.copy_(x)
        if WAY == "spoils":
            out[x.argmin()] = 0.5
        return out.max()

    with_largest(rand(32), rand(32))
    assert refused(db, "WAY") == ["spoils"]


@triton.jit
def row_sums(x, y, SPLIT: tl.constexpr):
    row, width = tl.program_id(0), 64 // SPLIT
    part = tl.sum(tl.load(x + row * 64 + tl.program_id(1) * width + tl.arange(0, 64 // SPLIT)))
    if SPLIT == 1:
        tl.store(y + row, part)
    else:
        tl.atomic_add(y + row, part)


@pytest.mark.parametrize("splits", [(1, 2, 4), (2, 1, 4, 8, 16)])
def test_configs_that_add_into_stale_values_lose_to_one_that_overwrites_them(db, splits):
    kernel, x, y = tuner.autotune(tuner.configs(SPLIT=splits), [])(row_sums), rand(4, 64), rand(4)
    kernel[lambda meta: (4, meta["SPLIT"])](x, y)
    assert torch.allclose(y, x.sum(1)) and len(refused(db, "SPLIT")) == len(splits) - 1


def test_restore_value_says_that_the_old_values_matter(db):
    kernel = tuner.autotune(tuner.configs(SPLIT=[1, 2, 4]), [], restore_value=["y"])(row_sums)
    kernel[lambda meta: (4, meta["SPLIT"])](rand(4, 64), rand(4))
    assert refused(db, "SPLIT") == ["1"]


@pytest.mark.parametrize("holds_result", [False, True])
def test_configs_that_drop_a_tail_alike_lose_to_one_that_writes_it(db, holds_result):
    @tuner.autotune(blocks(64, 128, 16), [])
    @triton.jit
    def double(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))

    x = rand(144)
    double[lambda meta: (144 // meta["BLOCK"],)](x, 2 * x if holds_result else rand(144))
    assert refused(db, "BLOCK") == ["128", "64"]


def test_partial_sums_of_a_split_are_compared_by_their_sums(db):
    @tuner.autotune([triton.Config({"SPLIT": split, "LOST": int(split == 8)}) for split in (8, 1, 2, 4)], [])
    def split_sums(x, parts, *, SPLIT, LOST):
        parts[:, : SPLIT - LOST] = x.view(3, SPLIT, -1).sum(2)[:, : SPLIT - LOST]

    split_sums(torch.randn(3, 40, device=LOCATION), rand(3, 8))
    assert refused(db, "SPLIT") == ["8"] and any("the sum of parts" in (trial.reason or "") for trial in trials(db))


@pytest.mark.parametrize("reference", [None, lambda args: 2 * args["x"]])
def test_a_race_does_not_pass_its_own_noise_off_as_rounding(db, reference):
    @tuner.autotune(ways("racy", "right", "right"), [], reference=reference)
    def double(x, *, WAY, NUMBER):
        y = x + x
        y[random.SystemRandom().sample(range(len(x)), len(x) // 3 * (WAY == "racy"))] = 0
        return y

    double(rand(256))
    assert refused(db, "WAY") == ["racy"]


def test_if_no_config_repeats_its_result_only_the_first_runs():
    @tuner.autotune(ways("first", "second", "third"), [])
    def noise(x, *, WAY, NUMBER):
        return x * np.random.default_rng().random()

    with pytest.warns(UserWarning, match=r"(?s)refused.*no config repeats its own return"):
        noise(rand(8))
    assert noise.best_config.kwargs["WAY"] == "first"


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)], ids=str)
@pytest.mark.parametrize("has_reference", [False, True])
def test_an_update_in_place_is_compared_relative_to_its_own_size(db, dtype, rate, has_reference):
    def reference(args):
        return {"w": args["w"].float() + rate * args["g"].float()}

    @tuner.autotune(ways("skips", "adds", "splits"), [], reference=reference if has_reference else None)
    def step(w, g, *, WAY, NUMBER):
        end = 64 if WAY == "skips" else len(w)
        w[:end] = (w.double() + rate * g.double() if WAY == "splits" else w.float() + rate * g.float())[:end]

    step(rand(512).to(dtype), rand(512).to(dtype))
    assert refused(db, "WAY") == ["skips"]


@pytest.mark.parametrize(("result", "expected"), [("rounded", []), ("index", ["other"])])
def test_a_rounded_int8_may_differ_by_one_in_a_rare_element_and_an_index_may_not(db, result, expected):
    @tuner.autotune(ways("usual", "usual", "other"), [])
    def to_int8(x, result, *, WAY, NUMBER):
        if result == "rounded":
            return (x[:, 0] * (40 - 1e-5 * (WAY == "other")) + 0.5).floor().to(torch.int8)
        index = x.argmax(1)
        index[0] += WAY == "other"
        return index.to(torch.int8)

    x = rand(400, 50)
    x[0, 0] = 60.5 / 40 + 1e-7
    to_int8(x, result)
    assert refused(db, "WAY") == expected


def test_all_configs_and_the_reference_get_the_same_random_numbers_of_any_generator(db):
    def noisy(x, WAY=None, NUMBER=None):
        return x * random.random() * np.random.rand() * torch.rand_like(x)

    tuner.autotune(ways("one", "other"), [], reference=lambda args: noisy(args["x"]))(noisy)(rand(8))
    assert not refused(db, "WAY")


@pytest.mark.parametrize(("factor", "is_suggested"), [(1.002, True), (2.0, False)])
def test_a_tolerance_is_suggested_only_for_an_error_of_a_roundings_size(factor, is_suggested):
    @tuner.autotune(ways("right", "right", "off"), [])
    def scale(x, *, WAY, NUMBER):
        return x * (factor if WAY == "off" else 1)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        scale(rand(8))
    assert ("would admit it" in str(said[0].message)) == is_suggested


def test_a_sample_that_grows_can_overturn_its_first_majority(db):
    from tuner.tuning.consensus import shuffled

    configs = [triton.Config({"NUMBER": number}) for number in range(40)]
    names = [f"config:NUMBER={number},num_stages=3,num_warps=4" for number in range(40)]
    wrong = [names.index(name) for name in shuffled(names[1:])[:10]]

    @tuner.autotune(configs, [], do_bench=lambda call, quantiles: 1.0)
    def double(x, *, NUMBER):
        return x * (3 if NUMBER in wrong else 2)

    x = rand(4)
    assert torch.equal(double(x), 2 * x) and sorted(map(int, refused(db, "NUMBER"))) == sorted(wrong)


@pytest.mark.gpu
def test_what_a_function_writes_into_a_cpu_tensor_is_compared(db):
    @tuner.autotune(ways("wrong", "right", "right"), [])
    def to_host(x, out, *, WAY, NUMBER):
        out.copy_(x + (WAY == "wrong"))

    to_host(rand(8), torch.zeros(8))
    assert refused(db, "WAY") == ["wrong"]


def test_the_elements_that_no_config_writes_excuse_no_error_beside_them(db):
    @tuner.autotune(ways("wrong", "right", "right"), [])
    def copy(x, out, *, WAY, NUMBER):
        out[:32] = x + (WAY == "wrong")

    copy(torch.arange(32.0, device=LOCATION) % 2 * 0.5, 1e30 * rand(64))
    assert refused(db, "WAY") == ["wrong"]


@pytest.mark.parametrize(("others", "expected"), [("ssso", ["o"]), ("abcd", [])])
def test_an_output_that_the_reference_leaves_out_is_compared_if_most_configs_agree_on_it(db, others, expected):
    @tuner.autotune(ways(*others), [], reference=lambda args: {"y": args["x"]})
    def copy(x, y, extra, *, WAY, NUMBER):
        y.copy_(x)
        extra.fill_(ord(WAY))

    copy(rand(4), rand(4), rand(4))
    assert refused(db, "WAY") == expected
