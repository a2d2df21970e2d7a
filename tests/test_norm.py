"""norm_bwd_gamma_beta against its definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    H100,
    LOCATION,
    NORM,
    ON_GPU,
    assert_norm,
    covering_sample,
    layer_norm_arguments,
    problem,
    randn,
    verify_sample,
)
from views import FLOATS, shapes, views

from tuner import ops
from tuner.core.space import ValidInstances
from tuner.instances.norm_bwd_gamma_beta.operation import NormProblem, reference

norm = ops.norm_bwd_gamma_beta

LAYER_NORMS = [(4, 256), (8, 511), (9, 1032), (4, 2048), (1, 8192), (4000, 2000)]
GROUP_NORMS = [
    (1, 1, 1, 1, 1),
    (1, 2, 3, 4, 5),
    (256, 9, 9, 9, 9),
    (1, 64, 64, 32, 10),
    (1, 32, 32, 32, 20),
    (1, 16, 16, 32, 40),
]
CK_CASES = [(shape, False) for shape in LAYER_NORMS] + [
    (shape, first) for shape in GROUP_NORMS for first in (False, True)
]


def ck_arguments(shape, channels_first):
    dy, x = torch.rand(2, *shape, device=LOCATION)
    stats, dims = ((shape[0], 1), (0,)) if len(shape) == 2 else ((shape[0], 1, 1, shape[3], 1), (0, 1, 2))
    tensors = [dy, x, torch.rand(stats, device=LOCATION) - 0.5, torch.rand(stats, device=LOCATION) / 2]
    if channels_first:
        tensors, dims = [tensor.permute(0, 3, 4, 1, 2) for tensor in tensors], (0, 3, 4)
    return *(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors), dims


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "channels_first"), CK_CASES)
def test_ck_shapes_with_every_value_of_every_parameter(shape, channels_first):
    arguments = ck_arguments(shape, channels_first)
    for instance in (None, "torch", *covering_sample(norm.supported(*arguments))):
        assert_norm(norm(*arguments, instance=instance), *arguments)


@pytest.mark.parametrize(("shape", "channels_first"), [case for case in CK_CASES if torch.Size(case[0]).numel() < 5000])
def test_small_ck_shapes_with_the_default(shape, channels_first):
    arguments = ck_arguments(shape, channels_first)
    assert_norm(norm(*arguments), *arguments)


LAYOUTS = {
    "dense": lambda *shape, dtype: randn(*shape, dtype=dtype),
    "transposed": lambda *shape, dtype: randn(*reversed(shape), dtype=dtype).t(),
    "sliced": lambda rows, columns, dtype: randn(2 * rows, columns + 24, dtype=dtype)[::2, 8:-16],
    "stepped": lambda rows, columns, dtype: randn(rows, 2 * columns, dtype=dtype)[:, ::2],
    "misaligned": lambda rows, columns, dtype: randn(rows * columns + 1, dtype=dtype)[1:].view(rows, columns),
    "half_aligned": lambda rows, columns, dtype: randn(rows, columns + 4, dtype=dtype)[:, 2:-2],
}


@pytest.mark.parametrize(
    ("dy", "x"), [*((name, name) for name in LAYOUTS), ("dense", "transposed"), ("transposed", "misaligned")]
)
def test_layouts_in_guarded_memory(dy, x):
    shape = (1048, 264) if ON_GPU else (24, 16)
    tensors = [LAYOUTS[name](*shape, dtype=torch.bfloat16) for name in (dy, x)]
    stats = randn(shape[0], 1, dtype=torch.bfloat16)
    assert verify_sample(NORM, NormProblem.from_call(*tensors, stats, stats, 0), None if ON_GPU else 1)


@settings(max_examples=25)
@given(st.data())
def test_random_ranks_dims_strides_offsets_dtypes_and_empty_dims(data):
    shape = data.draw(shapes(2, 150))
    dims = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    stats = [n if data.draw(st.booleans()) else 1 for n in shape]
    arguments = *(data.draw(views(each, data.draw(FLOATS))) for each in (shape, shape, stats, stats)), dims
    valid = norm.supported(*arguments)
    for instance in (None, valid[data.draw(st.integers(0, len(valid) - 1))]):
        outputs = norm(*arguments, out_dtype=torch.float32, instance=instance)
        assert all(output.is_contiguous() for output in outputs)
        assert_norm(outputs, *arguments)


def test_it_is_autograds_gradient_of_layer_and_group_norm():
    x, dy = randn(3, 8, 2, 4), randn(3, 8, 2, 4)
    for module, view, spread, dims in (
        (torch.nn.LayerNorm(4), (3, 8, 2, 4), (3,), (0, 1, 2)),
        (torch.nn.GroupNorm(2, 8), (3, 2, 4, 2, 4), (2, 3, 4), (0, 3, 4)),
    ):
        module.to(LOCATION)(x).backward(dy)
        variance, mean = torch.var_mean(x.view(view), spread, correction=0, keepdim=True)
        dgamma, dbeta = norm(dy.view(view), x.view(view), mean, (variance + module.eps).rsqrt(), dims)
        torch.testing.assert_close(dgamma.flatten(), module.weight.grad, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(dbeta.flatten(), module.bias.grad, rtol=1e-4, atol=1e-4)


def test_an_infinite_statistic_stays_in_its_own_columns():
    dy, x, _, _, dims = layer_norm_arguments(5, 6)
    mean, inv_std = randn(1, 6), randn(1, 6).abs()
    dy, x, inv_std[0, 2] = dy.abs(), x.abs() + 9, float("inf")
    assert_norm(norm(dy, x, mean, inv_std, dims), dy, x, mean, inv_std, dims)


@pytest.mark.parametrize(
    ("flags", "strategies"),
    [
        ({"shape": "4x7x7x8x16", "dims": "0,1,2", "stats_shape": "4x1x1x8x1"}, {1: 2, 2: 2, 4: 3}),
        ({"shape": "2x8x4x16x16", "dims": "0,3,4", "stats_shape": "2x8x1x1x1"}, {1: 2, 2: 3, 3: 2, 8: 3}),
    ],
)
def test_no_carry_is_valid_only_for_splits_that_stay_within_an_image(flags, strategies):
    group_norm = problem(NORM, **flags)
    base = NORM.default(group_norm, H100).config
    for split, count in strategies.items():
        configs = [{**base, "split": split, "strategy": strategy} for strategy in ("divmod", "magic", "no_carry")]
        refusals = [NORM.refusal(group_norm, NORM.families["tiled"].instance(config), H100) for config in configs]
        assert [refusal is None for refusal in refusals] == [True] * count + [False] * (3 - count)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("stepped", "stride 1 along dim 1, got 2"),
        ("misaligned", "a pointer aligned to 8 bytes, got 2"),
        ("half_aligned", "a pointer aligned to 8 bytes, got 4"),
        (None, "its other strides to be multiples of 4"),
    ],
)
def test_a_vector_rule_names_the_tensor_and_the_cause(layout, words):
    dy, x, *others = layer_norm_arguments(8, 16, torch.bfloat16)
    instance = norm.select(dy, x, *others).instance
    x = LAYOUTS[layout](8, 16, dtype=x.dtype) if layout else randn(8, 18, dtype=x.dtype)[:, :16]
    with pytest.raises(ValueError, match=f"^x: vector width 4 needs {words}"):
        norm(dy, x, *others, instance=instance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dims", "stats"),
    [
        ((2**19 + 8, 4096), (0,), (2**19 + 8, 1)),
        ((4, 4, 8, 2**24 + 64), (0, 3), (4, 4, 1, 1)),
        ((4, 2**29 + 64, 1), (0, 1), (4, 1, 1)),
        ((1, 2**31 + 64), (0,), (1, 1)),
    ],
    ids=["offsets", "channels_first", "long_k", "long_m"],
)
def test_over_2_to_the_31_elements(shape, dims, stats):
    # Zeros but for both ends, so that the sums are exact and a wrapped offset shows.
    x = torch.zeros(shape, dtype=torch.bfloat16, device=LOCATION)
    x.view(-1)[:40].random_(1, 3)
    x.view(-1)[-40:].random_(1, 3)
    mean, inv_std = torch.zeros(stats, device=LOCATION), torch.ones(stats, device=LOCATION)
    large = NormProblem.from_call(x, x, mean, inv_std, dims)
    expected = (x * x).sum(dims), x.sum(dims)
    valid = ValidInstances(NORM, large, DEVICE)
    brisk = [
        each for each in valid[:: len(valid) // 2000 + 1] if each.config.get("split", 0) >= min(large.k.length, 32)
    ]
    for instance in (None, *covering_sample(brisk, 4)):
        assert all(map(torch.equal, norm(x, x, mean, inv_std, dims, instance=instance), expected)), instance
    if large.m.length < 2**20:
        sums = reference(large, dy=x, x=x, mean=mean, inv_std=inv_std)
        assert all(torch.equal(total, wanted.double()) for total, wanted in zip(sums, expected, strict=True))
    del x, expected
    torch.cuda.empty_cache()
