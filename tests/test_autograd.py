"""An operation gives the right gradients, or an error."""

import pytest
import torch
from routes import in_torch, on_torch  # noqa: F401
from support import ON_GPU, randn
from torch.autograd import forward_ad
from torch.nn import functional
from user_kernels import doubled

from tuner import ArgumentError, ops
from tuner.instances.reduce.operation import KINDS
from tuner.instances.transfer.operation import FUNCTIONS


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same_gradients(ours, theirs, *inputs, **tolerances):
    outputs = ours(*inputs), theirs(*inputs)
    dy = torch.randn_like(outputs[0])
    actual, expected = (torch.autograd.grad(y, inputs, dy.to(y.dtype)) for y in outputs)
    torch.testing.assert_close(actual, expected, **tolerances)


@in_torch
@pytest.mark.parametrize("kind", KINDS)
def test_each_reduction_has_first_and_second_derivatives(kind):
    for options in ({"dims": (0, -1)}, {"dims": 1, "keepdim": True}, {}):
        assert torch.autograd.gradcheck(lambda x, o=options: ops.reduce(x, kind, **o), leaf(2, 2, 3))
    assert torch.autograd.gradgradcheck(lambda x: ops.reduce(x, kind, (0, 2)), leaf(2, 2, 2))


@in_torch
@pytest.mark.parametrize(
    ("kind", "options", "theirs"),
    [
        ("max", {}, lambda x: x.amax(1)),
        ("min", {"out_dtype": torch.float32}, lambda x: x.amin(1)),
        ("absmax", {}, lambda x: x.abs().amax(1)),
        ("max", {"return_index": True}, lambda x: x.max(1).values),
        ("absmax", {"return_index": True}, lambda x: x.abs().max(1).values),
        ("prod", {}, lambda x: x.prod(1)),
        ("norm1", {}, lambda x: x.norm(1, 1)),
        ("norm2", {}, lambda x: x.norm(2, 1)),
        ("mean", {"out_dtype": torch.float32}, lambda x: x.mean(1, dtype=torch.float32)),
        ("sum", {"compute_dtype": torch.int32}, lambda x: x.trunc().sum(1)),
    ],
)
def test_ties_and_zeros_get_the_gradients_that_torch_gives(kind, options, theirs):
    def ours(x):
        outputs = ops.reduce(x, kind, 1, **options)
        return outputs[0] if options.get("return_index") else outputs

    x = torch.tensor([[2, -2, 2, 1], [0, 0, 0, 0], [-3, 0, -3, 2], [0, 1, 0, 4]], dtype=torch.bfloat16)
    assert_same_gradients(ours, theirs, x.requires_grad_())


@in_torch
def test_an_index_among_several_dims_takes_the_gradient_to_its_element():
    assert torch.autograd.gradcheck(lambda x: ops.reduce(x, "min", (0, 2), return_index=True)[0], leaf(2, 2, 3))


@in_torch
@pytest.mark.parametrize("fn", [None, *FUNCTIONS])
def test_each_named_function_of_a_transfer_has_first_and_second_derivatives(fn):
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: ops.transfer(x.t(), fn=fn), leaf(2, 3))


@in_torch
def test_a_result_can_be_changed_in_place():
    x = leaf(3, 4)
    assert_same_gradients(lambda x: ops.reduce(x, "sum", 0, keepdim=True).mul_(3), lambda x: x.sum(0, True) * 3, x)


@in_torch
def test_autocast_changes_no_dtype():
    with torch.autocast("cpu", torch.bfloat16):  # which runs `prod` in fp32
        assert ops.reduce(torch.ones(3).bfloat16(), "prod").dtype == torch.bfloat16


def test_gradients_flow_through_the_kernels():
    def ours(x):
        return ops.reduce(ops.transfer(x.t(), fn="silu", out_dtype=torch.float16), "norm2", 1, out_dtype=torch.float32)

    x = randn(6, 8).requires_grad_()
    assert_same_gradients(ours, lambda x: functional.silu(x.t()).norm(2, 1), x, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("metric", "p", "theirs"),
    [
        ("minkowski", 1, lambda a, b: torch.cdist(a, b, 1)),
        ("sqeuclidean", None, lambda a, b: (a[:, None] - b).square().sum(2)),
        ("euclidean", None, lambda a, b: torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")),
    ],
)
def test_distances_have_the_gradients_that_torch_gives(metric, p, theirs):
    a, b = (randn(300, 72), randn(1000, 72)) if ON_GPU else (randn(7, 5), randn(6, 5))
    b[0], b[1, 2] = a[0], a[1, 2]  # equal rows, and one equal coordinate
    inputs = a.requires_grad_(), b.requires_grad_()
    assert_same_gradients(lambda a, b: ops.pairwise_distance(a, b, metric, p=p), theirs, *inputs, rtol=1e-3, atol=1e-3)


@in_torch
def test_points_that_are_both_sides_get_both_gradients_in_their_own_dtype():
    def theirs(x):
        return torch.cdist(x.float(), x.float(), compute_mode="donot_use_mm_for_euclid_dist")

    x = leaf(5, 3, dtype=torch.float16)
    assert_same_gradients(lambda x: ops.pairwise_distance(x, x, "euclidean"), theirs, x, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("name", "dy", "metric"), [("dy", (3, 2), "l1"), ("metric", (2, 3), "euclidean")])
def test_a_wrong_argument_of_the_distances_gradient_is_named(name, dy, metric):
    with pytest.raises(ArgumentError, match=f"^{name}:"):
        ops.pairwise_distance_bwd(randn(2, 4), randn(3, 4), randn(*dy), metric)


def second_derivative(x):
    return torch.autograd.grad(ops.pairwise_distance(x, x.detach()).sum(), x, create_graph=True)[0]


@in_torch
@pytest.mark.parametrize(
    ("words", "function"),
    [
        ("metric canberra", lambda x: ops.pairwise_distance(x, x, "canberra")),
        ("metric minkowski", lambda x: ops.pairwise_distance(x, x, "minkowski", p=3)),
        ("pairwise_distance_bwd", second_derivative),
        ("conv2d_bwd_weight", lambda x: ops.conv2d_bwd_weight(x[None, None], (1, 1, 1, 1), x[None, None])),
        ("transfer with out=", lambda x: ops.transfer(x.detach(), out=x * 2)),
    ],
)
def test_a_backward_pass_with_no_derivative_raises(words, function):
    x = leaf(3, 4, dtype=torch.float32)
    y = function(x)
    with pytest.raises(NotImplementedError, match=f"{words} has no derivative"):
        (y.sum() + x.sum()).backward()


def test_a_transfer_through_a_users_function_raises_in_its_backward_pass():
    x = randn(8).requires_grad_()
    y = ops.transfer(x, fn=doubled)
    torch.testing.assert_close(y, 2 * x)
    with pytest.raises(NotImplementedError, match="fn=doubled has no derivative"):
        y.sum().backward()


@in_torch
def test_forward_mode_raises_even_where_the_call_is_cached():
    x = torch.randn(3, 4)
    expected = ops.reduce(x, "sum")
    with forward_ad.dual_level(), torch.no_grad():
        assert ops.reduce(x, "sum") == expected
        with pytest.raises(NotImplementedError, match="reduce has no forward-mode derivative"):
            ops.reduce(forward_ad.make_dual(x, x), "sum")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.transfer(x), (x,), (x,))
