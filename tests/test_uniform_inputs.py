"""Calls whose values cannot tell configs apart are verified on drawn values too."""

import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks, over, total, trials, tuned

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONFIGS = [triton.Config({"BLOCK": 64, "WRONG": True}), *blocks(16, 32)]


@triton.jit
def product(x, w, y, n, BLOCK: tl.constexpr, WRONG: tl.constexpr = False, ROOT: tl.constexpr = False):
    """The wrong config reads the first row of x in the place of each."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + (at % 8 if WRONG else at)) * tl.load(w + at)
    tl.store(y + at, tl.sqrt(values) if ROOT else values)


def full(value):
    return torch.full((8, 8), value, device=LOCATION)


def refused(db):
    return [(trial.instance.split(",")[1], trial.reason.partition(":")[0]) for trial in trials(db) if trial.reason]


@pytest.mark.parametrize(
    ("x", "w", "in_place", "options", "drawn"),
    [
        (lambda: full(0.0), lambda: full(0.0), False, {}, "x, w"),
        (lambda: full(0.0), lambda: full(0.0), True, {}, "x, w, y"),
        (lambda: full(1.0), lambda: full(1.0), False, {"ROOT": True}, "x, w"),
        (lambda: full(float("nan")), lambda: full(1.0).normal_(), False, {}, "x"),
        (lambda: torch.randn(8, device=LOCATION).repeat(8, 1), lambda: full(1.0).normal_(), False, {}, "x"),
        (lambda: full(1.0).normal_(), lambda: full(0.0), False, {}, "w"),
    ],
    ids=["zeros", "in place", "under a root", "NaN", "equal rows", "zero weights"],
)
def test_a_wrong_config_is_refused_and_the_callers_values_stay(db, x, w, in_place, options, drawn):
    x, w = x(), w()
    y, expected = x if in_place else full(0.0), x * w
    with pytest.warns(UserWarning, match="refused"):
        tuned(CONFIGS, product)[over(64)](x, w, y, 64, **options)
    assert refused(db) == [("WRONG=True", f"with drawn values in {drawn}")]
    torch.testing.assert_close(y, expected, equal_nan=True)


def test_with_a_reference_too(db):
    with pytest.warns(UserWarning, match="refused"):
        kernel = tuned(CONFIGS[:2], product, reference=lambda args: {"y": args["x"] * args["w"]})
        kernel[over(64)](full(0.0), full(0.0), full(0.0), 64)
    assert refused(db) == [("WRONG=True", "with drawn values in x, w")]


@pytest.mark.parametrize("raises", [False, True])
def test_a_reference_that_holds_only_for_the_callers_values_refuses_nothing(db, raises):
    def reference(args):
        assert not raises or args["w"].min() == 1
        return {"y": args["x"]}

    tuned(blocks(16, 32), product, reference=reference)[over(64)](full(1.0).normal_(), full(1.0), full(0.0), 64)
    assert refused(db) == []


def test_the_zeros_that_a_sum_starts_from_are_not_drawn(db):
    configs = [*blocks(8, 16, 32), triton.Config({"BLOCK": 64, "ATOMIC": False})]
    tuned(configs, total)[over(64)](full(0.0), torch.zeros(1, device=LOCATION), 64)
    assert refused(db) == [] and len(trials(db)) == 4
