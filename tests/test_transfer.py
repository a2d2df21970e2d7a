"""transfer against torch, and the inter-row exchange against a NumPy model."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from support import H100, LOCATION, ON_GPU, TRANSFER, covering_sample, interpretable, problem, randn, verify_sample
from user_kernels import doubled
from views import DTYPES, shapes, views

from tuner import ArgumentError, ops
from tuner.core.space import Space
from tuner.instances.common import ALL_DTYPES
from tuner.instances.transfer.operation import EXACT_FUNCTIONS, FUNCTIONS, TransferProblem
from tuner.language import inter_row_exchange


def whole_storage(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@settings(max_examples=14)
@given(data=st.data())
def test_random_ranks_strides_offsets_dtypes_and_empty_dims(dtype, data):
    shape = data.draw(shapes(0, 5000 if ON_GPU else 128))
    src, out_dtype = data.draw(views(shape, dtype)), data.draw(DTYPES)
    fn = None if src.dtype == torch.bool else data.draw(st.sampled_from([None, None, *EXACT_FUNCTIONS]))
    if out_dtype == torch.uint8 and src.is_floating_point():  # a negative float has no uint8
        fn = "abs"
    expected = (FUNCTIONS[fn](src) if fn else src).to(out_dtype)
    dense = ops.transfer(src, out_dtype=out_dtype, fn=fn)
    assert dense.is_contiguous() and dense.dtype == out_dtype and torch.equal(dense, expected)

    out = data.draw(views(shape, out_dtype, broadcast=False))
    valid = interpretable(ops.transfer.supported(src, out=out, fn=fn))
    wanted = whole_storage(out).clone()
    wanted.as_strided(shape, out.stride(), out.storage_offset()).copy_(expected)
    assert ops.transfer(src, out=out, fn=fn, instance=valid[data.draw(st.integers(0, len(valid) - 1))]) is out
    assert torch.equal(whole_storage(out), wanted)


@pytest.mark.parametrize("channels", range(2, 9))
@pytest.mark.parametrize("packed", ["src", "out"])
def test_lanes_packs_and_unpacks_every_channel_count(channels, packed):
    pixels = 1028 if ON_GPU else 68
    src = randn(2, pixels, channels) if packed == "src" else randn(2, channels, pixels)
    src = src.transpose(1, 2)
    lanes = [each for each in ops.transfer.supported(src) if each.family == "lanes"]
    assert ops.transfer.select(src).instance in lanes
    for instance in covering_sample(
        [each for each in lanes if ON_GPU or each.config["width"] == 2], 2 if ON_GPU else 1
    ):
        assert torch.equal(ops.transfer(src, instance=instance), src)


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_named_functions_and_rounding(fn):
    src = torch.cat([randn(500) * 3, torch.tensor([float("nan"), 0.0], device=LOCATION)])
    torch.testing.assert_close(ops.transfer(src, fn=fn), FUNCTIONS[fn](src), equal_nan=True)
    if fn in EXACT_FUNCTIONS:
        expected = FUNCTIONS[fn](src).bfloat16()
        torch.testing.assert_close(
            ops.transfer(src, fn=fn, out_dtype=torch.bfloat16), expected, rtol=0, atol=0, equal_nan=True
        )


def shifted(amount):
    if amount == 1:

        @triton.jit
        def shift(x):
            return x * 0.5 + 1

    else:

        @triton.jit
        def shift(x):
            return x * 0.5 + 2

    return shift


def test_a_users_function_is_applied_tuned_and_told_from_another_of_its_name():
    src, one, two = randn(24, 16, dtype=torch.bfloat16).t(), shifted(1), shifted(2)
    tuned = ops.transfer.tune(src, fn=one, trials=2, quiet=True)
    assert tuned.summary()["failures"] == []
    assert [ops.transfer.select(src, fn=fn).source for fn in (one, shifted(1), two)] == ["tuned", "tuned", "predicted"]
    for fn, amount in ((one, 1), (two, 2)):
        assert torch.equal(ops.transfer(src, fn=fn, instance=tuned.instance), (src.float() * 0.5 + amount).bfloat16())
    assert "torch" not in {each.family for each in ops.transfer.supported(src, fn=one)}


def test_overlap_is_refused_on_every_call_and_interleaving_is_not():
    buffer = randn(6, 16)
    before = buffer.clone()
    ops.transfer(buffer[:, :8], out=randn(6, 16)[:, 4:12])  # the same key as the first call below
    for src, out in ((buffer[:, :8], buffer[:, 4:12]), (buffer, buffer), (buffer[:, :6].t(), buffer[:, :6])):
        with pytest.raises(ArgumentError, match=r"^out: it overlaps src"):
            ops.transfer(src, out=out)
    assert torch.equal(buffer, before)
    ops.transfer(buffer[:, :8], out=buffer[:, 8:])
    assert torch.equal(buffer, before[:, :8].repeat(1, 2))


def test_autograd_learns_that_out_has_changed():
    weight, saved = randn(4).requires_grad_(), randn(4)
    loss = (weight * saved).sum()
    ops.transfer(randn(4), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(NotImplementedError, match="transfer"):
        ops.transfer(weight, out=saved).sum().backward()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("src", lambda: {"src": [1]}),
        ("src", lambda: {"src": randn(2, 3, dtype=torch.complex64)}),
        ("out", lambda: {"out": randn(3, 2)}),
        ("out", lambda: {"out": randn(1, 3).expand(2, 3)}),
        ("out", lambda: {"out": randn(4).unfold(0, 3, 1)}),
        ("out_dtype", lambda: {"out": randn(2, 3), "out_dtype": torch.float16}),
        ("fn", lambda: {"fn": "swish"}),
        ("fn", lambda: {"fn": torch.relu}),
        ("fn", lambda: {"src": randn(2, 3, dtype=torch.int32), "fn": "exp"}),
    ],
)
def test_a_wrong_argument_is_named(name, arguments):
    with pytest.raises(ArgumentError, match=f"^{name}:"):
        ops.transfer(**{"src": randn(2, 3), **arguments()})


def test_flags_give_the_problem_of_the_call_and_no_carry_is_searched():
    each = problem(TRANSFER, shape="16x64x32x128", permute="0,2,1,3")
    assert each == TransferProblem.from_call(torch.empty(16, 64, 32, 128).permute(0, 2, 1, 3))
    space = Space(TRANSFER, "tiles", each, H100)
    space.narrow()
    assert {instance.config["strategy"] for instance in space} == {"divmod", "magic", "no_carry"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        {"shape": "1000x1048", "permute": "1,0"},
        {"shape": "4x256x56x56", "permute": "0,2,3,1"},
        {"shape": "2x256x32x128", "permute": "0,2,1,3", "out_dtype": "fp32", "fn": "gelu"},
        {"shape": "4x224x224x3", "permute": "0,3,1,2"},
    ],
    ids=str,
)
def test_model_layouts_with_every_value_of_every_parameter(flags):
    assert verify_sample(TRANSFER, problem(TRANSFER, dtype="bf16", **flags))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**19 + 8, 4098), (2**30 + 16, 2), (1, 2**31 + 5)])
def test_over_2_to_the_31_elements(shape):
    src = torch.empty(shape, dtype=torch.int8, device=LOCATION).random_().t()
    assert torch.equal(ops.transfer(src), src)
    del src
    torch.cuda.empty_cache()


@triton.jit
def exchange_kernel(
    src, out, LOW: tl.constexpr, HIGH: tl.constexpr, SWIZZLE: tl.constexpr, FN: tl.constexpr, V: tl.constexpr
):
    lanes = tl.arange(0, 64)[:, None]
    values = inter_row_exchange(tl.load(src + lanes * V + tl.arange(0, V)[None, :]), LOW, HIGH, SWIZZLE, FN)
    tl.store(out + lanes * 2 * V + tl.arange(0, 2 * V)[None, :], values)


def exchange_model(values, low, high, swizzle):
    rows = values.reshape(-1, 2, 16, values.shape[1])
    if swizzle:
        rows = rows[:, :, [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15]]
    named = [word >> shift & 15 for word in (low, high) for shift in range(0, 32, 4)]
    first = np.concatenate([rows[:, 0], rows[:, 1][:, named]], -1)
    second = np.concatenate([rows[:, 0][:, named], rows[:, 1]], -1)
    return np.stack([first, second], 1).reshape(len(values), -1)


@pytest.mark.parametrize(
    ("low", "high", "swizzle", "fn", "width"),
    [
        (0x76543210, 0xFEDCBA98, False, None, 1),
        (0x76543210, 0xFEDCBA98, True, doubled, 4),
        (0xB3A29180, 0xF7E6D5C4, False, doubled, 2),
        (0xFFFF0000, 0x0123ABCD, True, None, 8),
    ],
)
def test_the_inter_row_exchange_matches_its_model(low, high, swizzle, fn, width):
    src, out = randn(64, width), randn(64, 2 * width)
    exchange_kernel[(1,)](src, out, low, high, swizzle, fn, width, num_warps=2, enable_fp_fusion=True)
    expected = exchange_model(src.cpu().numpy() * (2 if fn else 1), low, high, swizzle)
    np.testing.assert_array_equal(out.cpu().numpy(), expected)
