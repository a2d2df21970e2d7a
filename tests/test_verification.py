"""What the comparison and the exact inputs can tell apart."""

from dataclasses import replace

import pytest
import torch
from support import CONV, DEVICE, DISTANCE, LOCATION, NORM, problem

from tuner.core.plan import TorchPlan
from tuner.instances.norm_bwd_gamma_beta.operation import eager
from tuner.measure.ceiling import ceiling
from tuner.measure.compare import mismatch
from tuner.measure.drawn import DrawnInputs
from tuner.measure.inputs import WrongResult, verify


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_rounding_passes_and_zeros_fail_at_any_scale(dtype):
    for scale in (1e-3, 1, 1e3):
        expected = torch.randn(1000, dtype=torch.float64) * scale
        assert mismatch(expected.to(dtype), expected, exact=True) is None
        assert "error bound" in str(mismatch(torch.zeros(1000, dtype=dtype), expected))


def test_a_small_error_everywhere_fails_the_rms_bound_unless_tolerated():
    expected = torch.randn(1000, dtype=torch.float64)
    actual = (expected * 1.00015).float()
    assert "RMS" in str(mismatch(actual, expected))
    assert mismatch(actual, expected, tolerance=1e-3) is None


def test_nan_and_infinity_pass_only_where_expected():
    expected = torch.tensor([1.0, float("nan"), float("inf"), 1e6], dtype=torch.float64)
    assert mismatch(expected.half(), expected, exact=True) is None
    for at, value in enumerate([float("nan"), 1.0, 1.0, 1.0]):
        actual = expected.half()
        actual[at] = value
        assert f"[{at}]" in str(mismatch(actual, expected))


@pytest.mark.parametrize(
    ("columns", "rows"), [(1, [-1]), (1, [0]), (1, [131072]), (1, [511]), (16, [77777]), (4, range(1000, 1064))]
)
def test_rows_dropped_from_a_long_bf16_sum_are_found(columns, rows):
    long_sum = problem(NORM, shape=f"262144x{columns}", dtype="bf16")
    inputs = DrawnInputs(long_sum, NORM.checks, DEVICE, LOCATION)

    def dropping(problem, dy, **others):
        dy = dy.clone()
        dy[list(rows)] = 0
        return eager(problem, dy, **others)

    verify(inputs, TorchPlan(eager))
    with pytest.raises(WrongResult):
        verify(inputs, TorchPlan(dropping))


def test_an_eager_that_may_round_is_held_to_the_error_bound_alone():
    each = problem(CONV, shape="1x2x4x4", weight_shape="2x2x3x3", precision="ieee")

    def off_by(factor):
        return TorchPlan(lambda problem, x, dy: CONV.operation.reference(problem, x, dy).float() * factor)

    verify(DrawnInputs(each, CONV.checks, DEVICE, LOCATION), off_by(1 + 1e-5))
    with pytest.raises(WrongResult, match="error bound"):
        verify(DrawnInputs(each, CONV.checks, DEVICE, LOCATION), off_by(1 + 1e-3))
    with pytest.raises(WrongResult, match="whose result is exact"):
        verify(DrawnInputs(each, replace(CONV.checks, eager_rounds=False), DEVICE, LOCATION), off_by(1 + 1e-5))


@pytest.mark.gpu
def test_the_ceiling_is_that_of_the_arithmetic_where_it_takes_longer_than_the_bytes():
    for target, flags in (
        (DISTANCE, {"shape": "1024x1024x1024"}),
        (CONV, {"shape": "64x512x14x14", "weight_shape": "512x512x3x3", "dtype": "bf16"}),
    ):
        each = problem(target, **flags)
        assert 0 < ceiling(target.checks.arithmetic, each, LOCATION) < ceiling(None, each, LOCATION)
