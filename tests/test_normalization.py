"""Layer, RMS and group norm against torch in float64, with their gradients."""

import itertools
from dataclasses import replace

import pytest
import torch
from routes import fresh_dynamo, in_torch, on_a_gpu_or_torch, on_torch  # noqa: F401
from support import DEVICE, H100, LOCATION, MI300, ON_GPU, compile_instance, family_defaults, problem, randn
from torch.nn import functional

from tuner import ArgumentError, ops
from tuner.instances.normalization.torch_operator import norm_bwd
from tuner.measure.compare import mismatch
from tuner.registry import target_named
from tuner.runtime.executable import bind

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def torchs(name, x, size, *affine, activation=None, **options):
    if name == "rms_norm":
        options.setdefault("eps", torch.finfo(FP32).eps)
    if len(affine) == 2 and affine[0] is None:  # torch 2.11's group norm has no derivative for a bias alone
        affine = torch.ones_like(affine[1]).detach(), affine[1]
    y = getattr(functional, name)(x, size, *affine, **options)
    return functional.silu(y) if activation else y


def with_gradients(function, dy, *inputs):
    inputs = [each if each is None else each.detach().requires_grad_() for each in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, [each for each in inputs if each is not None], dy.to(y.dtype))


def assert_like_float64(name, x, size, *affine, dy=None, instance=None, element_factor=2, **options):
    dy = randn(*x.shape, dtype=x.dtype) if dy is None else dy
    function = getattr(ops, name)
    actual = with_gradients(lambda x, *own: function(x, size, *own, instance=instance, **options), dy, x, *affine)
    exact = (each if each is None else each.double().contiguous() for each in (dy, x, *affine))
    expected = with_gradients(lambda x, *own: torchs(name, x, size, *own, **options), *exact)
    for each, wanted, given in zip(
        actual, expected, [x, x, *(each for each in affine if each is not None)], strict=True
    ):
        assert (
            each.dtype == given.dtype
            and mismatch(each.detach(), wanted.detach(), element_factor=element_factor) is None
        )
    return actual


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


CALLS = {
    "layer": lambda: ("layer_norm", randn(2, 3, 24, dtype=BF16), (24,), randn(24, dtype=BF16), randn(24, dtype=BF16)),
    "fp32 weights": lambda: ("layer_norm", randn(3, 16, dtype=FP16), [16], randn(16), randn(16)),
    "a bias alone": lambda: ("layer_norm", randn(3, 2, 5), (2, 5), None, randn(5, 2).t()),
    "one row": lambda: ("layer_norm", randn(13), (13,)),
    "transposed": lambda: ("layer_norm", randn(12, 8).t(), (12,), randn(24)[::2], randn(1).expand(12)),
    "unaligned rms": lambda: ("rms_norm", randn(3, 17, dtype=BF16)[:, 1:], (16,), randn(17, dtype=BF16)[1:]),
    "plain rms": lambda: ("rms_norm", channels_last(randn(2, 3, 2, 4)), (3, 2, 4)),
    "groups": lambda: ("group_norm", randn(2, 6, 3, 4, dtype=BF16), 3, randn(6), randn(6)),
    "groups of a volume": lambda: ("group_norm", channels_last(randn(1, 8, 2, 3, 2)), 2, randn(8)),
    "groups of vectors": lambda: ("group_norm", randn(3, 12), 2, None, randn(12)),
    "groups of a sequence": lambda: ("group_norm", channels_last(randn(2, 8, 12, dtype=FP16)), 2),
}


@pytest.mark.parametrize("on_the_cpu", [False, True], ids=["kernels", "torch"])
@pytest.mark.parametrize("call", CALLS)
def test_outputs_and_gradients_match(call, on_the_cpu, request):
    name, x, *rest = CALLS[call]()
    if on_the_cpu and not ON_GPU:
        request.getfixturevalue("on_torch")
    options = {"activation": "silu"} if name == "group_norm" and x.dim() > 3 else {"eps": 0.1}
    y, dx, *_ = assert_like_float64(name, x, *rest, **options, instance="torch" if on_the_cpu else None)
    is_last = x.dim() > 3 and x.stride(1) == 1
    assert y.stride() == dx.stride() == (x.stride() if is_last else x.contiguous().stride())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_each_family_keeps_a_spread_of_1_around_a_mean_of_1000(dtype, layout):
    x = (randn(2, 8, *((48, 40) if ON_GPU else (6, 8))) + 1000).to(dtype, memory_format=layout)
    x[0, 0, 0, 0] = 0  # no first element may be trusted to be near the mean
    target = ops.group_norm._target
    defaults = family_defaults(target, target.operation.problem.from_call(x, 2))
    assert [each.family for each in defaults] == ["rows", "split", "loops", "exchange"]
    splits = [target.families[each.family].instance({**each.config, "split": 3}) for each in defaults[1::2]]
    # fp16 has a dozen values there. Their results repeat, and leave no typical size to hold one near 0 against.
    bound = {"element_factor": 2 if dtype == FP32 else 1e4}
    for instance in (*defaults, *splits):
        assert_like_float64("group_norm", x, 2, randn(8), randn(8), instance=instance, **bound)
    assert_like_float64("layer_norm", x.flatten(1), (x[0].numel(),), randn(x[0].numel()), **bound)


def exchanging(x, groups, *affine, polls=None, **changes):
    """A call of `exchange` that bypasses its rules and its lists of values."""
    target = ops.group_norm._target
    own, family = target.operation.problem.from_call(x, groups, *affine), target.families["exchange"]
    plan = family.plan(own, {**family.default(own, DEVICE), **changes}, DEVICE)
    clearing, main = plan.launches
    main = replace(main, args={**main.args, "POLLS": polls or main.args["POLLS"]})
    executable = bind(own, replace(plan, launches=[clearing, main]), DEVICE, LOCATION)
    return lambda: executable([x, *affine])


@pytest.mark.parametrize(
    ("layout", "channels", "changes"),
    [
        (channels_last, 12, {"m_cluster": 2, "k_cluster": 16, "m_slice": 4, "k_slice": 1, "width": 4}),
        (torch.clone, 6, {"m_cluster": 2, "k_cluster": 16, "m_slice": 2, "k_slice": 1, "width": 1}),
    ],
    ids=["last", "first"],
)
def test_programs_exchange_the_moments_of_groups_that_straddle_tiles_with_any_lag(layout, channels, changes):
    x, weight = layout(randn(1, channels, 5, 7) + 3 * randn(channels, 1, 1)), randn(channels)
    results = [exchanging(x, 2, weight, **changes, split=2, lag=lag)() for lag in (0, 3)]
    variance, mean = torch.var_mean(x.reshape(2, -1), 1, correction=0)
    torch.testing.assert_close(results[0], [functional.group_norm(x, 2, weight), mean, (variance + 1e-5).rsqrt()])
    assert all(map(torch.equal, *results))


def test_a_backward_instance_that_was_named_without_stages_has_one():
    name = "rows:m_cluster=1,k_cluster=128,m_slice=2,k_slice=8,width=8,split=512,prefetch=2"
    assert norm_bwd._target.resolve(name).config["stages"] == 1


@pytest.mark.parametrize("stages", [1, 2])
def test_backward_programs_share_the_rows_however_many_they_are(stages):
    dy, x, weight = randn(11, 24), randn(11, 24), randn(24)
    variance, mean = torch.var_mean(x, 1, correction=0)
    arguments = dy, x, mean, (variance + 1e-5).rsqrt(), weight, weight, (24,), 0, True, None, False
    _, *expected = with_gradients(lambda x, *affine: functional.layer_norm(x, (24,), *affine), dy, x, weight, weight)
    for split in (2, 4):  # of three tiles
        name = f"rows:m_cluster=4,k_cluster=8,m_slice=1,k_slice=4,width=4,split={split},prefetch=0,stages={stages}"
        torch.testing.assert_close(list(norm_bwd(*arguments, instance=name)), expected)


def test_a_gradient_of_any_layout_is_read_as_it_is():
    x, weight = randn(2, 4, 3, 4), randn(4)
    for dy in (randn(1).expand(x.shape), channels_last(randn(*x.shape))):
        assert_like_float64("group_norm", x, 2, weight, dy=dy, activation="silu")
        assert_like_float64("rms_norm", x, (4,), weight, dy=dy)


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("layer_norm", (0, 4), (4,)),
        ("rms_norm", (3, 0), (0,)),
        ("group_norm", (0, 4, 3), 2),
        ("group_norm", (2, 4, 0), 2),
    ],
)
def test_an_empty_input_gives_zero_gradients(name, shape, size):
    x, weight = randn(*shape), randn(shape[1])
    y, dx, dweight = with_gradients(lambda x, weight: getattr(ops, name)(x, size, weight), x, x, weight)
    assert y.shape == dx.shape == shape and dweight.shape == weight.shape and not dweight.any()


def test_a_nan_stays_in_its_own_group():
    x = randn(2, 4, 6)
    x[1, 0, 2] = torch.nan
    for instance in family_defaults(
        ops.group_norm._target, problem(ops.group_norm._target, shape="2x4x6", num_groups="2")
    ):
        assert ops.group_norm(x, 2, instance=instance).isnan().equal(functional.group_norm(x, 2).isnan())


@pytest.mark.parametrize(
    ("call", "start"),
    [
        (lambda x: ops.layer_norm(x, (4,)), "normalized_shape: expected the last lengths"),
        (lambda x: ops.layer_norm(x, ()), "normalized_shape"),
        (lambda x: ops.rms_norm(x, "3"), "normalized_shape"),
        (lambda x: ops.layer_norm(x, (3,), x[0]), r"weight: expected shape \(3,\)"),
        (lambda x: ops.layer_norm(x, (3,), None, x[0, 0].half()), "bias: expected one of the dtypes float32"),
        (lambda x: ops.layer_norm(x, (3,), 1.0), "weight: expected a tensor"),
        (lambda x: ops.rms_norm(x.int(), (3,)), "x: expected one of the dtypes"),
        (lambda x: ops.layer_norm(x, (3,), eps=None), "eps"),
        (lambda x: ops.group_norm(x, 3), "num_groups: expected a divisor of the 4 channels"),
        (lambda x: ops.group_norm(x, 0), "num_groups"),
        (lambda x: ops.group_norm(x, 2.0), "num_groups"),
        (lambda x: ops.group_norm(x[0, 0], 1), "x: expected a batch"),
        (lambda x: ops.group_norm(x[:1, :, 0], 4), "x: expected more than one value"),
        (lambda x: ops.group_norm(x, 2, activation="gelu"), "activation"),
    ],
)
def test_what_torch_refuses_gets_an_error_that_names_the_argument(call, start):
    with pytest.raises(ArgumentError, match=f"^{start}"):
        call(randn(2, 4, 3))


@in_torch
def test_keywords_frozen_inputs_and_second_derivatives_work_as_in_torch():
    def outcomes(home):
        y = home.group_norm(x, num_groups=2, bias=bias, weight=bias.detach()) + home.layer_norm(
            x, normalized_shape=[3], weight=frozen
        )
        y = y * home.rms_norm(x.detach(), normalized_shape=[3], weight=weight, eps=0.5)
        y = home.layer_norm(y, [3], weight, weight)  # which has made its input too
        first = torch.autograd.grad(y.sin().sum(), (x, weight, bias), retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), (x, weight, bias), create_graph=True)
        return first, again, torch.autograd.grad(sum(each.square().sum() for each in again), (x, weight, bias))

    frozen, (x, weight, bias) = torch.randn(3), (torch.randn(each, requires_grad=True) for each in ((2, 4, 3), 3, 4))
    torch.testing.assert_close(outcomes(ops), outcomes(functional), rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("on_a_gpu_or_torch")
def test_a_compiled_step_has_the_eager_results_for_every_batch():
    def function(x, weight, bias):
        y = ops.group_norm(x, 2, weight, bias, activation="silu")
        return ops.rms_norm(ops.layer_norm(y.permute(0, 2, 3, 1), (4,), None, bias), 4, weight)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    for batch in (2, 3):
        inputs = randn(batch, 5, 6, 4), channels_last(randn(batch, 4, 5, 6)), randn(4), randn(4)
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_untuned_calls_that_torch_would_win_run_torch(simulator):
    layer = ops.layer_norm._target
    for target, each, family in (
        (layer, problem(layer, shape="4096x768"), "rows"),
        (layer, layer.operation.problem.from_call(torch.empty(768, 4096, device="meta").t(), (768,)), "torch"),
        (norm_bwd._target, problem(norm_bwd._target, shape="4096x16384"), "torch"),
        (norm_bwd._target, problem(norm_bwd._target, shape="2x1000000"), "split"),
    ):
        assert simulator.select(target, each).instance.family == family


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("layer_norm", {"shape": "4096x4096"}),
        ("norm_bwd", {"shape": "4096x4096"}),
        ("group_norm", {"shape": "1x128x64x64", "activation": "silu"}),
        ("norm_bwd", {"shape": "8x320x64x64", "kind": "group", "layout": "nhwc", "activation": "silu"}),
    ],
    ids=str,
)
def test_the_compiled_kernels_move_x_in_the_widest_vectors(name, flags):
    target = target_named(name)
    own = problem(target, dtype="bf16", **flags)
    for device in (H100, MI300) if name != "norm_bwd" else (H100,):
        default = target.default(own, device)
        launches = compile_instance(target, own, default, device, launches=slice(default.family == "exchange", None))
        sizes = [default.config[f"{axis}_cluster"] for axis in ("km" if default.config.get("axis") == "m" else "mk")]
        assert "x{}x{}x8xbf16".format(*sizes) in launches[0]["ttgir"]
        if device is H100:
            assert "ld.global.v4.b32" in launches[0]["ptx"] and any(
                "st.global.v4.b32" in each["ptx"] for each in launches
            )
            assert ("prefetch.global.L2" in launches[0]["ptx"]) == ("prefetch" in default.config)


def test_an_fp32_row_stays_in_its_threads_registers():
    target = target_named("layer_norm")
    own = problem(target, shape="8192x768")
    [launch] = compile_instance(target, own, target.default(own, H100))
    assert launch["ptx"].count("st.shared") < 32


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm"])
def test_autocast_gives_torchs_dtypes_eagerly_and_compiled(name):
    def function(home, x, weight):
        with torch.autocast("cuda", BF16):
            return getattr(home, name)(x, 2 if name == "group_norm" else (8,), weight, eps=1e-5)

    dy, x, weight = randn(4, 8, 8, dtype=BF16), randn(4, 8, 8, dtype=BF16), randn(8)
    expected = with_gradients(lambda *inputs: function(functional, *inputs), dy, x, weight)
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        actual = with_gradients(lambda *inputs: each(ops, *inputs), dy, x, weight)  # noqa: B023
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [("layer_norm", (5000, 1001), (1001,)), ("rms_norm", (3, 300000), (300000,)), ("group_norm", (3, 96, 100, 77), 4)],
)
def test_large_calls_match_and_give_the_same_bits_each_time(name, shape, size):
    for dtype, layout in itertools.product((BF16, FP32), (torch.clone, channels_last)):
        dy, x, weight = layout(randn(*shape, dtype=dtype)), layout(randn(*shape, dtype=dtype)), randn(shape[1])
        first, second = (assert_like_float64(name, x, size, weight, dy=dy) for _ in range(2))
        assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
def test_programs_that_stop_waiting_for_each_other_give_the_same_bits(layout):
    x, weight = layout(randn(3, 320, 96, 96, dtype=BF16) + 5), randn(320)
    patient, hasty = (exchanging(x, 32, weight, polls=polls, lag=0) for polls in (None, 1))
    expected, streams, results = patient(), [torch.cuda.Stream() for _ in range(4)], []
    assert mismatch(expected[0], functional.group_norm(x.double(), 32, weight.double())) is None
    torch.cuda.synchronize()
    for stream, call in itertools.product(streams * 5, (patient, hasty)):
        with torch.cuda.stream(stream):
            results.append(call())
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for each in results for pair in zip(each, expected, strict=True))


@pytest.mark.gpu
def test_a_group_with_more_programs_than_run_at_once_finishes():
    x = randn(1, 2, 2**21)
    y, _, _ = exchanging(x, 1, k_cluster=512, k_slice=8, split=512, lag=0)()
    assert mismatch(y, functional.group_norm(x.double(), 1)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_several_waves_keep_a_spread_of_1_around_a_mean_of_1000(dtype, layout):
    x = layout((randn(4, 320, 128, 128) + 1000).to(dtype))
    target = ops.group_norm._target
    instance = family_defaults(target, target.operation.problem.from_call(x, 32))[-1]
    assert instance.config["lag"]
    # The saved mean is an fp32. Through SiLU, dx has its rounding error times the square of the weight.
    weight, bound = 0.5 + torch.rand(320, device=LOCATION), {"element_factor": 2 if dtype == FP32 else 1e4}
    assert_like_float64("group_norm", x, 32, weight, randn(320), instance=instance, activation="silu", **bound)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "size"), [("layer_norm", (1024,)), ("group_norm", 8)])
def test_over_2_to_the_31_elements(name, size):
    def results(repeats):
        tensors = (each.repeat(repeats, 1, 1) for each in (dy, x))
        return with_gradients(lambda *inputs: getattr(ops, name)(inputs[0], size, inputs[1]), *tensors, weight)

    (dy, x), weight, repeats = randn(2, 1, 1024, 1024, dtype=BF16), randn(1024), 2**11 + 1
    (y, dx, dweight), expected = results(repeats), results(1)
    for at in (0, -1):
        torch.testing.assert_close((y[at], dx[at]), (expected[0][0], expected[1][0]))
    torch.testing.assert_close(dweight / repeats, expected[2], rtol=1e-3, atol=1e-2)
