import math

import numpy as np
import pytest
import torch
from forked_python import forked_python
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import (
    DEVICE,
    DISTANCE,
    H100,
    LOCATION,
    MI300,
    ON_GPU,
    compile_instance,
    family_defaults,
    interpretable,
    problem,
    randn,
    verify_sample,
)
from views import FLOATS, views

from tuner import ArgumentError, ops
from tuner.core.problem import key_text
from tuner.core.space import ValidInstances
from tuner.instances.pairwise_distance.problem import METRICS, DistanceProblem, eager, reference
from tuner.registry import target_named

every_metric = pytest.mark.parametrize("metric", METRICS)


def order(metric):
    return {"p": 3} if metric == "minkowski" else {}


def by_scipy(a, b, metric):
    rows = (each.double().cpu().numpy() for each in (a, b))
    with np.errstate(all="ignore"):
        return torch.from_numpy(cdist(*rows, "cityblock" if metric == "l1" else metric, **order(metric)))


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=tolerance, atol=0, equal_nan=True)


def defaults(a, b, metric):
    return family_defaults(DISTANCE, DistanceProblem.from_call(a, b, metric, **order(metric)))


@every_metric
def test_nan_infinities_equal_rows_and_zeros_are_as_in_scipy(metric):
    nan, inf = math.nan, math.inf
    special = torch.tensor([[nan, 1, 2], [1, 2, nan], [inf, 1, 2], [-inf, 0, inf], [0, 0, 0], [0.1, -0.0, 1e4]])
    a = torch.cat([special, torch.zeros(6, 6), special], 1).to(LOCATION)
    b = torch.cat([a, randn(1, 12)])
    expected, each = by_scipy(a, b, metric), DistanceProblem.from_call(a, b, metric, **order(metric))
    assert expected[4, 4] == expected[5, 5] == 0  # with no absolute tolerance, ours must be exactly 0 too
    for default in defaults(a, b, metric):
        for split in (1, 2):
            instance = DISTANCE.families[default.family].instance({**default.config, "split": split})
            assert_close(ops.pairwise_distance(a, b, metric, **order(metric), instance=instance), expected)
    assert_close(eager(each, a, b), expected)
    assert_close(reference(each, a, b).float(), expected)


@settings(max_examples=25 if ON_GPU else 20)
@given(st.data())
def test_any_views_match_scipy(data):
    m, n, k = (data.draw(st.sampled_from([1, 3, 4, 8, 12, 0])) for _ in range(3))
    a, b = (data.draw(views((rows, k), data.draw(FLOATS))) for rows in (m, n))
    metric = data.draw(st.sampled_from(list(METRICS)))
    valid = interpretable(ops.pairwise_distance.supported(a, b, metric, **order(metric)))[::101]
    instance = data.draw(st.sampled_from([None, *valid]))
    assert_close(ops.pairwise_distance(a, b, metric, **order(metric), instance=instance), by_scipy(a, b, metric))


@pytest.mark.parametrize("flags", [{"metric": "hamming"}, {"metric": "canberra"}, {"metric": "minkowski", "p": "60"}])
def test_the_tuners_own_inputs_suit_each_metric(flags):
    verify_sample(DISTANCE, problem(DISTANCE, shape="9x8x12", **flags), 0)
    each = problem(DISTANCE, shape="9x8x12", **flags)
    assert len(reference(each, **each.make_inputs(LOCATION)).unique()) > 3


def test_minkowskis_special_orders_share_the_entries_of_their_own_names():
    a = randn(2, 3)
    for p, name in ((1, "l1"), (None, "euclidean"), (2.0, "euclidean"), (math.inf, "chebyshev")):
        assert key_text(DistanceProblem.from_call(a, a, "minkowski", p=p)) == key_text(
            problem(DISTANCE, shape="2x2x3", metric=name)
        )


def test_a_large_output_gets_no_workspace():
    for instance in ValidInstances(DISTANCE, each := problem(DISTANCE, shape="2048x2048x4096"), H100)[:-1:997]:
        assert not DISTANCE.plan(each, instance, H100).workspace


def test_without_gluon_a_rule_says_so_and_the_plain_family_goes_on():
    script = """
import sys
import triton
sys.modules["triton.experimental.gluon.language"] = None
from support import DISTANCE, H100, problem
each = problem(DISTANCE, shape="64x64x64")
gluon = DISTANCE.families["gluon"]
print(DISTANCE.default(each, H100).family, len(DISTANCE.families))
print(DISTANCE.refusal(each, gluon.instance(gluon.default(each, H100)), H100))
"""
    default, refusal = forked_python("-c", script)[0].splitlines()
    assert default == "plain 3" and "cannot build this family" in refusal


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("a", {"a": [[1.0]]}),
        ("a", {"a": randn(3)}),
        ("a", {"a": randn(2, 3, dtype=torch.float64)}),
        ("b", {"b": randn(2, 4)}),
        ("metric", {"metric": "cosine"}),
        ("metric", {"metric": ["l1"]}),
        ("p", {"p": 3}),
        ("p", {"metric": "minkowski", "p": 0}),
        ("p", {"metric": "minkowski", "p": math.nan}),
        ("p", {"metric": "minkowski", "p": "3"}),
    ],
)
def test_a_wrong_argument_is_named(name, arguments):
    with pytest.raises(ArgumentError, match=f"^{name}:"):
        ops.pairwise_distance(**{"a": randn(2, 3), "b": randn(4, 3), **arguments})


@pytest.mark.gpu
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(
    "shape", [(1024, 1024, 32), (1024, 32, 1024), (32, 1024, 1024), (1024, 1024, 1024), (1021, 1021, 1021)], ids=str
)
def test_cuvs_shapes(shape, column_major):
    """scipy checks the float64 reference on some rows, and that checks every distance."""
    m, n, k = shape
    a, b = (randn(k, rows).T if column_major else randn(rows, k) for rows in (m, n))
    for metric in METRICS:
        if metric == "hamming":
            a, b = a.round(), b.round()
        expected = reference(DistanceProblem.from_call(a, b, metric, **order(metric)), a, b).cpu()
        torch.testing.assert_close(expected[::31], by_scipy(a[::31], b, metric))
        for instance in defaults(a, b, metric):
            assert_close(ops.pairwise_distance(a, b, metric, **order(metric), instance=instance), expected, 2e-5)


@pytest.mark.gpu
def test_over_2_to_the_31_distances_need_memory_for_the_output_alone():
    a, b = randn(48000, 1), randn(48000, 1)
    for instance in defaults(a, b, "l1"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        distances = ops.pairwise_distance(a, b, instance=instance)
        assert torch.cuda.max_memory_allocated() - before < distances.nbytes + 2**21
        for first in range(0, len(a), 2000):
            assert torch.equal(distances[first : first + 2000], (a[first : first + 2000] - b.T).abs())
        assert_close(distances[-3:], by_scipy(a[-3:], b, "l1"))
        del distances
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_split_sum_is_bitwise_repeatable():
    a, b = randn(64, 4096), randn(48, 4096)
    assert DISTANCE.default(DistanceProblem.from_call(a, b), DEVICE).config["split"] > 1
    first = ops.pairwise_distance(a, b)
    assert all(torch.equal(ops.pairwise_distance(a, b), first) for _ in range(50))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (5, 19, 6)])
def test_the_gradient_takes_empty_matrices_views_and_splits(m, n, k):
    a, b, dy = randn(m, 2 * k + 1, dtype=torch.float16)[:, 1::2], randn(k, n).t(), randn(1, n).expand(m, n)
    expected = (dy[:, :, None] * 2 * (a[:, None] - b)).sum(1)
    for split in (1, 3) if n > 16 else (1,):
        instance = f"plain:m_slice=2,n_slice=2,m_threads=16,n_threads=4,k_step=4,split={split}"
        actual = ops.pairwise_distance_bwd(a, b, dy, "sqeuclidean", instance=instance)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("device", "wrt"), [(H100, "a"), (MI300, "b")])
def test_the_gradient_compiles_and_stays_in_registers(device, wrt):
    target = target_named("pairwise_distance_bwd")
    each = problem(target, shape="256x64x64", wrt=wrt)
    assert compile_instance(target, each, target.default(each, device), device)[0]["shared"] == 0
