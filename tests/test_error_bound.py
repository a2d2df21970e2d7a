"""The error bound on outputs of mixed scale: it finds a planted fault, and admits every order of a sum."""

import re
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from user_kernels import LOCATION, over, trials, tuned

import tuner
from tuner.measure import compare
from tuner.measure.compare import ACCUMULATION, differs_by_few_roundings, largest_moves, mismatch, perturb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class MixedSums:
    """Sums of random terms, in rows of unlike scale. Some may be masked, some huge, and one row may cancel."""

    def __init__(self, data):
        self.random = torch.Generator().manual_seed(data.draw(st.integers(0, 2**30)))
        self.dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
        self.rows, self.columns = data.draw(st.integers(2, 24)), data.draw(st.sampled_from([16, 33, 64, 100, 257]))
        decades = min(data.draw(st.sampled_from([0, 2, 6, 12])), 2 if self.dtype == torch.float16 else 12)
        scales = 10 ** (decades * (2 * self.uniform(self.rows, 1, 1) - 1))
        self.terms = scales * torch.randn(self.rows, self.columns, 48, generator=self.random)
        if (cancelled := data.draw(st.sampled_from([None, 0]))) is not None:
            self.terms[0, :, 24:] = -self.terms[0, :, :24]
        self.first_row = int(cancelled is not None)
        share = data.draw(st.sampled_from([0, 0.1, 0.5, 0.8]))
        self.masked = self.uniform(self.rows, self.columns) < share
        self.masked[:, [0, 1, 2, -3, -2, -1]] = False
        self.mask_value = max(data.draw(st.sampled_from([-1e4, -1e9, -3e38])), torch.finfo(self.dtype).min)
        if not share and self.dtype != torch.float16 and data.draw(st.booleans()):
            self.terms[:, 5] *= 1e6
        self.expected = self.output(self.terms.double().sum(2))

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.random)

    def output(self, sums):
        return sums.masked_fill(self.masked, self.mask_value)

    def in_another_order(self):
        terms = self.terms[..., torch.randperm(48, generator=self.random)]
        return self.output(sum(terms.unbind(2))).to(self.dtype)

    def verify(self, actual):
        def move(draw):
            perturb([terms := self.terms.clone()], ACCUMULATION, draw)
            return self.output(terms.double().sum(2)) - self.expected

        return mismatch(actual, self.expected, sensitivity=lambda: largest_moves(move))


@settings(max_examples=300)
@given(st.data())
def test_a_reordered_sum_passes_and_one_planted_fault_does_not(data):
    sums = MixedSums(data)
    actual = sums.in_another_order()
    assert sums.verify(actual) is None
    row = data.draw(st.integers(sums.first_row, sums.rows - 1))
    match data.draw(st.sampled_from(["dropped tail", "zeroed region", "scaled row"])):
        case "dropped tail":
            actual[row] = sums.output(sums.terms[..., :40].sum(2))[row]
        case "zeroed region":
            region = row, data.draw(st.sampled_from([slice(3), slice(-3, None)]))
            actual[region] = 0
        case "scaled row":
            actual[row] = sums.output(actual * data.draw(st.sampled_from([0.5, 1.25, -1])))[row]
    assert "outside the error bound" in str(sums.verify(actual))


@settings(max_examples=100)
@given(st.data(), st.sampled_from([0, 0.003, 0.03, 0.3]))
def test_a_look_at_a_sample_first_changes_no_verdict(data, noise):
    sums = MixedSums(data)
    actual = sums.in_another_order() * (1 + noise * sums.uniform(sums.rows, sums.columns)).to(sums.dtype)
    with patch.multiple(compare, SAMPLED_FROM=1, _MANY=1):
        sampled = sums.verify(actual)
    assert bool(sampled) == bool(whole := sums.verify(actual))
    assert not whole or sampled.suggests_tolerance == whole.suggests_tolerance


def test_a_large_result_that_is_plainly_another_is_refused_on_a_sample():
    actual, expected = torch.randn(2, compare.SAMPLED_FROM)
    assert "many elements that are far outside" in str(mismatch(actual, expected, sensitivity=pytest.fail))


def test_a_row_that_has_cancelled_passes_though_its_terms_dwarf_the_other_rows():
    terms = torch.randn(2, 16, 24) * torch.tensor([1e3, 1e-3])[:, None, None]
    terms = torch.cat([terms, terms * torch.tensor([-1, 1])[:, None, None]], 2)
    expected, actual = terms.double().sum(2), sum(terms[..., torch.randperm(48)].unbind(2))

    def move(draw):
        perturb([moved := terms.clone()], ACCUMULATION, draw)
        return moved.double().sum(2) - expected

    assert mismatch(actual, expected) and not mismatch(actual, expected, sensitivity=lambda: largest_moves(move))
    for row, offset in ((0, 100), (1, 1e-3)):
        wrong = actual.index_add(0, torch.tensor([row]), torch.full((1, 16), float(offset)))
        assert mismatch(wrong, expected, sensitivity=lambda: largest_moves(move))


@pytest.mark.parametrize("spread", [1, 10])
@pytest.mark.parametrize("function", [torch.nn.functional.gelu, lambda x: (1 + x.exp()).log(), lambda x: x.softmax(1)])
def test_tails_that_have_lost_their_digits_beside_ordinary_values_pass(function, spread):
    x = spread * torch.randn(256, 512)
    assert mismatch(function(x), function(x.double())) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("noise", [0.01, 0.02])
def test_the_tolerance_that_a_refusal_gives_admits_it_and_half_of_it_does_not(dtype, noise):
    expected = torch.randn(50, 200, dtype=torch.float64) * torch.logspace(-3, 3, 50)[:, None]
    actual = (expected + noise * expected.std(1, keepdim=True) * torch.randn(50, 200)).to(dtype)
    tolerance = float(re.search(r"tolerance=(\S+) would admit it", str(mismatch(actual, expected)))[1])
    assert mismatch(actual, expected, tolerance=tolerance) is None
    assert mismatch(actual, expected, tolerance=tolerance / 2)


@triton.jit
def scores(x, y, n, fill, BLOCK: tl.constexpr, BROKEN: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n) * tl.where(BROKEN & (at >= n - 64), 0, 2)
    tl.store(y + at, tl.where(at % 4 == 3, fill, values), at < n)


def expected_scores(args):
    return {"y": (2 * args["x"]).index_fill(1, torch.arange(3, 64, 4, device=LOCATION), args["fill"])}


@pytest.mark.parametrize("reference", [None, expected_scores])
@pytest.mark.parametrize(("fill", "last_row"), [(-1e9, 1), (0.0, 1e-7)], ids=["a mask", "a small row"])
def test_a_config_that_zeroes_a_row_beside_far_larger_values_is_refused(db, reference, fill, last_row):
    x, y = torch.randn(2, 4, 64, device=LOCATION)
    x[-1] *= last_row
    configs = tuner.configs(BROKEN=[True, False], BLOCK=[64, 256], where=lambda c: c["BLOCK"] > 64 or not c["BROKEN"])
    with pytest.warns(UserWarning, match=r"BROKEN=True.*48 of 256 elements"):
        tuned(configs, scores, reference=reference)[over(256)](x, y, 256, fill)
    assert torch.equal(y, expected_scores({"x": x, "fill": fill})["y"])


@pytest.mark.parametrize("reference", [None, lambda args: {"y": args["x"].double().sum(0)}])
def test_a_row_that_cancels_to_rounding_noise_is_no_fault(db, reference):
    @triton.jit
    def column_sums(x, y, n, START: tl.constexpr):
        at, total = tl.arange(0, 64), tl.zeros((64,), tl.float32)
        for step in range(n):
            total += tl.load(x + (START + step) % n * 64 + at)
        tl.store(y + at, total)

    x, y = torch.randn(6, 4, 16, device=LOCATION), torch.zeros(4, 16, device=LOCATION)
    x[3:, 0] = -x[:3, 0]
    tuned(tuner.configs(START=[0, 1, 2]), column_sums, reference=reference)[(1,)](x, y, 6)
    assert [trial.reason for trial in trials(db)] == [None] * 3


@triton.jit
def split_k(a, c, K, SPLIT: tl.constexpr, SKIPPED: tl.constexpr = 0):
    at, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for k in range(tl.program_id(0), K - SKIPPED, SPLIT):
        total += tl.load(a + k * 1024 + at)
    tl.atomic_add(c + at, total.to(tl.float16))


@pytest.mark.parametrize("reference", [None, lambda args: {"c": args["a"].double().sum(0)}])
def test_atomics_into_fp16_may_round_often_but_not_skip_a_term(db, reference):
    a, c = torch.randn(32, 1024, device=LOCATION), torch.zeros(1024, dtype=torch.float16, device=LOCATION)
    configs = [*tuner.configs(SPLIT=[1, 16, 32]), triton.Config({"SPLIT": 2, "SKIPPED": 1})]
    with pytest.warns(UserWarning, match="refused"):
        tuned(configs, split_k, ["K"], reference=reference)[lambda meta: (meta["SPLIT"],)](a, c, 32)
    assert ["SKIPPED" in trial.instance for trial in trials(db) if trial.reason] == [True]


def test_the_tolerance_that_a_kernels_refusal_gives_admits_all_of_its_outputs(db):
    @triton.jit
    def rough(x, y, z, n, ERROR: tl.constexpr):
        values = tl.load(x + tl.arange(0, 64))
        tl.store(y + tl.arange(0, 64), values * (1 + ERROR))
        tl.store(z + tl.arange(0, 64), values * (1 + 10 * ERROR))

    def run(**options):
        kernel = tuned(
            tuner.configs(ERROR=[0, 0.001]), rough, reference=lambda a: dict.fromkeys("yz", a["x"]), **options
        )
        kernel[(1,)](*torch.randn(3, 64, device=LOCATION), 64)

    with pytest.warns(UserWarning, match="would admit it") as said:
        run()
    run(tolerance=float(re.search(r"tolerance=(\S+)", str(said[0].message))[1]))


def test_what_a_kernel_uses_is_read_from_its_code_and_not_from_its_text():
    from triton.language import dot as product

    @triton.jit
    def mentions(x):
        """No tl.dot(a, b), and no atomic_add."""
        dot = tl.load(x)
        tl.store(x, dot)

    @triton.jit
    def inner(a):
        return product(a, a)

    @triton.jit
    def uses(x):
        x.atomic_add(inner(tl.load(x)))

    checks = [tuned([], kernel)._target.checks for kernel in (mentions, uses)]
    assert [(each.multiplies, each.atomics) for each in checks] == [(False, set()), (True, {"atomic_add"})]


@pytest.mark.parametrize(
    ("factor", "places", "is_known", "is_accepted"),
    [
        (1 + 5e-4, slice(7, 90), True, True),
        (1 + 2e-3, slice(7, 8), True, False),
        (float("nan"), slice(7, 8), True, False),
        (1 + 5e-4, slice(7, 8), False, False),
        (1 + 5e-4, slice(None), True, False),
    ],
)
def test_the_one_pass_comparison_accepts_only_a_few_roundings(factor, places, is_known, is_accepted):
    expected, among = 1 + torch.rand(2**16), torch.ones(2**16, dtype=torch.bool)
    actual, among[places] = expected.clone(), is_known
    actual[places] *= factor
    assert differs_by_few_roundings(actual, expected, 1e-3, among) == is_accepted
