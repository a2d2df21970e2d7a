"""reduce against torch."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    H100,
    LOCATION,
    ON_GPU,
    REDUCE,
    covering_sample,
    interpretable,
    problem,
    randn,
    verify_sample,
)
from views import DTYPES, shapes, views

from tuner import ArgumentError, ops
from tuner.core.plan import TorchPlan
from tuner.core.problem import key_text
from tuner.core.space import Space
from tuner.instances.reduce.operation import KINDS, ReduceProblem
from tuner.measure.drawn import DrawnInputs
from tuner.measure.inputs import verify

NAN, INF = math.nan, math.inf


def in_torch(x, kind, dims):
    """The values, in float64 or int64, and the positions where the kind has them."""
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    flat = x.permute(*kept, *sorted(dims)).flatten(len(kept))
    flat = flat.double() if x.is_floating_point() or kind in ("mean", "norm2") else flat.long()
    return {
        "sum": lambda: (flat.sum(-1), None),
        "mean": lambda: (flat.mean(-1), None),
        "prod": lambda: (flat.prod(-1), None),
        "min": lambda: flat.min(-1),
        "max": lambda: flat.max(-1),
        "absmax": lambda: flat.abs().max(-1),
        "sumsq": lambda: (flat.square().sum(-1), None),
        "norm1": lambda: (flat.abs().sum(-1), None),
        "norm2": lambda: (torch.linalg.vector_norm(flat, dim=-1), None),
    }[kind]()


def check(x, kind, dims, instance=None, index=None, **options):
    values, positions = in_torch(x, kind, dims)
    index = positions is not None if index is None else index
    result = ops.reduce(x, kind, dims, return_index=index, instance=instance, **options)
    y = result[0] if index else result
    bounds = {"rtol": 1e-4, "atol": 1e-3} if y.dtype == torch.float32 else {}
    torch.testing.assert_close(y, values.to(y.dtype), equal_nan=True, msg=lambda text: f"{instance}\n{text}", **bounds)
    assert y.is_contiguous()
    if index:
        assert torch.equal(result[1], positions) and result[1].dtype == torch.int64, instance
    return y


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data())
def test_random_ranks_dims_strides_offsets_dtypes_and_empty_dims(kind, data):
    shape = data.draw(shapes(1, 5000 if ON_GPU else 64))
    dims = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = data.draw(views(shape, data.draw(DTYPES)))
    selects, length = kind in ("min", "max", "absmax"), math.prod(shape[dim] for dim in dims)
    if selects and not length:
        with pytest.raises(ArgumentError, match=r"^dims:"):
            ops.reduce(x, kind, dims)
        return
    if kind == "prod" and length > 60 and x.is_floating_point():  # infinity times 0 depends on the order
        x = x.sign()
    index = selects and data.draw(st.booleans())
    valid = interpretable(ops.reduce.supported(x, kind, dims, return_index=index))
    for instance in (None, valid[data.draw(st.integers(0, len(valid) - 1))], *["torch"] * ON_GPU):
        y = check(x, kind, dims, instance, index)
    fractional = torch.float32 if kind in ("mean", "norm2") else torch.int64
    assert y.dtype == (x.dtype if x.is_floating_point() or selects else fractional)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool])
def test_torchs_instance_and_the_reference_agree_on_the_tuners_inputs(kind, dtype):
    x = torch.ones(3, 5, 41, device=LOCATION).to(dtype)
    each = ReduceProblem.from_call(x, kind, (0, 2), return_index=kind in ("min", "absmax"))
    verify(DrawnInputs(each, REDUCE.checks, DEVICE, LOCATION), TorchPlan(REDUCE.operation.eager))
    x = each.make_inputs(LOCATION)["x"]
    expected = in_torch(x, kind, (0, 2))[0]
    torch.testing.assert_close(REDUCE.operation.reference(each, x)[0].double(), expected.double())


SPECIAL_ROWS = [
    [1, 5, 5, -5, 2],
    [1, NAN, INF, NAN, -INF],
    [-INF] * 5,
    [INF] * 5,
    [-0.0, 0.0, -0.0, 0.0, 0.0],
    [0.0, -0.0, 0.0, -1, -1],
    [2, INF, -INF, INF, -INF],
    [3, 2, 1, 0, -NAN],
]


@pytest.mark.parametrize("kind", ["min", "max", "absmax", "sum"])
@pytest.mark.parametrize("dim", [0, 1])
def test_ties_nan_and_infinities_across_lanes_warps_and_splits(kind, dim):
    x = torch.tensor(SPECIAL_ROWS, dtype=torch.bfloat16, device=LOCATION).repeat_interleave(13, 1)
    x = x if dim else x.t().contiguous()
    valid = interpretable(ops.reduce.supported(x, kind, dim, return_index=kind != "sum"))
    split = [each for each in valid[:: len(valid) // 500 + 1] if 1 < each.config.get("split", 0) <= 3]
    for instance in (None, *covering_sample(split, 3 if ON_GPU else 1)):
        check(x, kind, (dim,), instance)
    check(x, kind, (dim,), index=False)


@pytest.mark.parametrize("length", [1, 7, 9, 17, 263])
def test_rows_at_every_alignment_are_read_in_vectors(length):
    x = randn(8 * (length + 2) + 3, dtype=torch.bfloat16)[3:].view(8, length + 2)[:, :length]
    x.diagonal().fill_(9)
    x[::3, -1] = 10
    for kind in ("max", "sum") if length > 1 else ():
        check(x, kind, (1,), "rows:m_warps=1,k_warps=1,m_tile=8,k_tile=64,width=8,split=1,strategy=divmod")
    check(x, "max", (1,))


def test_a_split_whose_last_parts_are_empty_is_valid_and_changes_no_result():
    rows = "rows:m_warps=1,k_warps=1,m_tile=8,k_tile=32,width={},split=6,strategy=divmod"  # five parts of 3 cover 13
    x = randn(4, 13, dtype=torch.bfloat16)
    x[0], x[1] = -math.inf, math.inf
    for kind, width in (("max", 1), ("max", 8), ("min", 8), ("mean", 8), ("prod", 1)):
        check(x, kind, (1,), rows.format(width))
    narrow = problem(REDUCE, shape="12608x256", dims="0", dtype="bf16")  # every split above 32 leaves some empty
    assert REDUCE.default(narrow, H100).config["split"] >= 128


def test_integers_keep_their_extremes_and_float64_its_precision():
    for dtype in (torch.int8, torch.int32, torch.int64):
        limits = torch.iinfo(dtype)
        x = torch.tensor(
            [[limits.min] * 3, [limits.max] * 3, [0, limits.max, limits.min]], dtype=dtype, device=LOCATION
        )
        for kind in ("min", "max", "sum"):
            check(x, kind, (1,))
    x = torch.tensor([1, 1e-12, 1e-12], dtype=torch.float64, device=LOCATION)
    assert ops.reduce(x, "sum").item() == pytest.approx(1 + 2e-12, abs=1e-15)


def test_input_compute_and_output_dtypes_are_separate():
    x = torch.tensor([2.0**24, 1, 1, 1], device=LOCATION)
    assert ops.reduce(x, "sum", compute_dtype=torch.float64, out_dtype=torch.int32).item() == 2**24 + 3
    assert ops.reduce(x, "sum", out_dtype=torch.float64).item() == 2**24 + 3
    assert ops.reduce(x / 2, "sum", compute_dtype=torch.int32).item() == 2**23
    assert ops.reduce(x.int(), "sum", out_dtype=torch.int8).item() == 3


def test_keepdim_changes_the_shape_and_not_the_key():
    x = randn(2, 3, 4)
    y, index = ops.reduce(x, "max", (0, -1), keepdim=True, return_index=True)
    assert y.shape == index.shape == (1, 3, 1)
    assert ops.reduce(x, "sum").shape == ()
    assert key_text(ReduceProblem.from_call(x, "sum", keepdim=True)) == key_text(problem(REDUCE, shape="2x3x4"))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("x", {"x": 3}),
        ("x", {"x": torch.tensor(1.0)}),
        ("x", {"x": torch.ones(2, dtype=torch.complex64)}),
        ("kind", {"kind": "median"}),
        ("kind", {"kind": ["sum"]}),
        ("dims", {"dims": 2}),
        ("return_index", {"return_index": True}),
        ("compute_dtype", {"compute_dtype": torch.float16}),
        ("compute_dtype", {"kind": "max", "compute_dtype": torch.int32}),
        ("out_dtype", {"kind": "mean", "out_dtype": torch.int32}),
    ],
)
def test_a_wrong_argument_is_named(name, arguments):
    with pytest.raises(ArgumentError, match=f"^{name}:"):
        ops.reduce(**{"x": randn(2, 3), "kind": "sum", **arguments})


def test_no_carry_is_searched_where_its_rule_allows():
    space = Space(REDUCE, "rows", problem(REDUCE, shape="64x64x56x56", dims="0,2,3", dtype="bf16"), H100)
    space.narrow()
    assert {each.config["split"] for each in space if each.config["strategy"] == "no_carry"} == {64, 128}


CK_CASES = [
    ((64, 32), (1,)),
    ((1024, 512), (1,)),
    ((128, 128, 8), (1, 2)),
    ((512, 1024, 16), (2,)),
    ((32, 256, 16, 16), (2, 3)),
    ((16, 32, 32, 128), (1, 2)),
    *(((64, 4, 280, 82), dims) for count in (4, 3, 1) for dims in itertools.combinations(range(4), count)),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dims"), CK_CASES)
def test_ck_shapes(shape, dims):
    x = torch.rand(shape, device=LOCATION)
    for kind in KINDS:
        check(torch.where(x < 0.5, -1.0, 1.0) if kind == "prod" else x, kind, dims)
    assert verify_sample(REDUCE, ReduceProblem.from_call(x.half(), "sum", dims), 2)
    assert verify_sample(REDUCE, ReduceProblem.from_call(x.half(), "max", dims, return_index=True), 2)


@pytest.mark.gpu
def test_over_2_to_the_31_elements():
    x = torch.zeros(2**19 + 8, 4098, dtype=torch.int8, device=LOCATION)
    x[0, 0], x[-1, -3], x[-1, -1] = 1, 7, 7
    y, index = ops.reduce(x, "max", return_index=True)
    assert (y.item(), index.item(), ops.reduce(x, "sum").item()) == (7, x.numel() - 3, 15)
    for dim in (0, 1):
        assert all(map(torch.equal, ops.reduce(x, "max", dim, return_index=True), x.max(dim)))
    assert torch.equal(ops.reduce(x.view(1, -1), "max", 0), x.view(-1))
    del x
    torch.cuda.empty_cache()
