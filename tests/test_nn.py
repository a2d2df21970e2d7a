"""The layers against torch's, and `convert`."""

import copy
import pickle

import pytest
import torch
from routes import fresh_dynamo, in_torch, on_a_gpu_or_torch, on_torch  # noqa: F401
from support import CONV, LOCATION, ON_GPU, randn
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tuner
from tuner import ops
from tuner.workloads.reading import read_workload

LAYERS = [
    ("LayerNorm", (8,), {}, (2, 3, 8)),
    ("LayerNorm", ((3, 4),), {"bias": False, "eps": 0.1}, (2, 3, 4)),
    ("LayerNorm", (4,), {}, (4,)),
    ("LayerNorm", (4,), {}, (2, 3, 5, 4)),
    ("LayerNorm", (4,), {}, (0, 4)),
    ("LayerNorm", (4,), {"elementwise_affine": False}, (3, 4)),
    ("LayerNorm", (4,), {"dtype": torch.float64}, (3, 4)),
    ("RMSNorm", (8,), {}, (2, 3, 8)),
    ("RMSNorm", ((3, 4),), {"eps": 0.1, "elementwise_affine": False}, (2, 3, 4)),
    ("GroupNorm", (2, 6), {"eps": 0.1}, (2, 6, 3, 4)),
    ("GroupNorm", (2, 6), {}, (3, 6)),
    ("GroupNorm", (1, 4), {}, (2, 4, 2, 3, 2)),
    ("GroupNorm", (2, 4), {"affine": False}, (2, 4, 3)),
    ("Conv2d", (3, 4, 3), {"stride": 2, "padding": 1}, (2, 3, 6, 5)),
    ("Conv2d", (4, 4, 3), {"groups": 4, "dilation": (2, 1), "bias": False}, (2, 4, 6, 5)),
    ("Conv2d", (4, 6, (2, 3)), {"groups": 2, "padding": "same"}, (2, 4, 5, 5)),
    ("Conv2d", (2, 3, 3), {"padding": "same", "dilation": 2}, (2, 5, 5)),
    ("Conv2d", (2, 3, 3), {"padding": "valid"}, (2, 2, 3, 3)),
    ("Conv2d", (2, 1, 1), {}, (2, 2, 3, 3)),
    ("Conv2d", (2, 3, 2), {"padding": "same", "padding_mode": "reflect"}, (2, 2, 4, 4)),
    ("Conv2d", (2, 3, 3), {"padding": (1, 2), "padding_mode": "circular"}, (2, 4, 4)),
    ("Conv2d", (2, 3, 3), {"padding": 1, "padding_mode": "replicate"}, (1, 2, 4, 4)),
    ("Conv2d", (2, 3, 1), {}, (0, 2, 4, 4)),
]


def small_model():
    """For images of [N, 8, H, 4]."""
    layers = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1), nn.LayerNorm(4)
    return randomised(nn.Sequential(*layers))


def randomised(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return module


def results(module, x, autocast=None):
    """The output, then the gradients of the input and the parameters that need one."""
    with torch.autocast(x.device.type, autocast, enabled=bool(autocast)):
        y = module(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, [each for each in (x, *module.parameters()) if each.requires_grad], dy)


def assert_like_torch(ours, theirs, x, autocast=None, bound=1e-4):
    actual, expected = results(ours, x, autocast), results(theirs, x, autocast)
    if not any(isinstance(each, nn.GroupNorm if x.is_cuda else nn.RMSNorm) for each in theirs.modules()):
        assert actual[0].stride() == expected[0].stride()  # torch's own differ between devices for those
    for each, wanted in zip(actual, expected, strict=True):
        scale = float(wanted.detach().abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(each, wanted, rtol=bound, atol=bound * max(scale, 1))


def converted(model):
    return tuner.nn.convert(copy.deepcopy(model))


@in_torch
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS, ids=str)
def test_each_option_gives_torchs_results(name, arguments, options, shape):
    theirs, ours = (getattr(home, name)(*arguments, **options) for home in (nn, tuner.nn))
    ours.load_state_dict(randomised(theirs).state_dict())
    x = torch.randn(shape, dtype=options.get("dtype"))
    for view in (x, x.movedim(min(1, x.dim() - 1), -1).contiguous().movedim(-1, min(1, x.dim() - 1))):
        assert_like_torch(ours, theirs, view.detach().requires_grad_())


@pytest.mark.parametrize(
    ("dtype", "autocast", "layout"),
    [(torch.bfloat16, None, torch.channels_last), (torch.float32, torch.bfloat16, torch.contiguous_format)],
    ids=["bf16", "autocast"],
)
def test_the_kernels_give_torchs_gradients(dtype, autocast, layout, tmp_path):
    model = small_model().to(LOCATION, dtype, memory_format=layout)
    x = randn(2, 8, 3, 4, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    tuner.configure(record=tmp_path / "calls.jsonl")
    try:
        ours, theirs = results(converted(model), x, autocast), results(model, x, autocast)
    finally:
        tuner.configure(record="")
    for own, other, exact in zip(ours, theirs, results(model.double(), x.double()), strict=True):
        assert own.dtype == other.dtype
        assert (own - exact).norm() <= 3 * (other - exact).norm() + 0.03 * max(exact.norm(), 1)  # some cancel to 0
    called = [each.target.name for each in read_workload(tmp_path / "calls.jsonl") for _ in range(each.calls)]
    assert sorted(called) == sorted(["group_norm", "layer_norm", *["conv2d_bwd_weight", "norm_bwd", "reduce"] * 2])


@in_torch
@pytest.mark.parametrize("frozen", ["weight", "bias", "input"])
def test_what_is_frozen_gets_no_gradient_and_the_rest_gets_torchs(frozen):
    model = small_model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(frozen))
    assert_like_torch(converted(model), model, torch.randn(2, 8, 3, 4, requires_grad=frozen != "input"))


@in_torch
def test_each_output_can_be_changed_in_place():
    model = nn.Sequential(*(each for layer in small_model() for each in (layer, nn.ReLU(inplace=True))))
    assert_like_torch(converted(model), model, torch.randn(2, 8, 3, 4))


@in_torch
def test_a_gradient_penalty_has_torchs_gradients():
    def penalised(model):
        first = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(each.square().mean() for each in first), list(model.parameters()))

    model, x = small_model(), torch.randn(2, 8, 3, 4, requires_grad=True)
    torch.testing.assert_close(penalised(converted(model)), penalised(model), rtol=1e-3, atol=1e-3)


@in_torch
def test_function_transforms_checkpoints_and_fx_work_as_on_torchs_layers():
    def outcomes(model):
        per_sample = torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sin().sum()))(x)
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
        return per_sample, torch.func.jvp(model, (x,), (x,)), gradients, torch.fx.symbolic_trace(model[2:])(x)

    model, x = small_model(), torch.randn(2, 8, 3, 4)
    torch.testing.assert_close(outcomes(converted(model)), outcomes(model), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("autocast", "dynamic"), [(None, True), (torch.bfloat16, False)], ids=["dynamic", "autocast"])
@pytest.mark.usefixtures("on_a_gpu_or_torch")
def test_a_converted_model_compiles_to_one_graph(autocast, dynamic):
    model, backend = small_model().to(LOCATION), "inductor" if ON_GPU and dynamic else "aot_eager"
    compiled = torch.compile(converted(model), fullgraph=True, dynamic=dynamic, backend=backend)
    x = randn(2, 8, 3, 4).requires_grad_()
    assert_like_torch(compiled, model, x, autocast, bound=3e-2 if autocast or ON_GPU else 1e-4)


@in_torch
def test_convert_keeps_parameters_hooks_and_subclasses():
    class Scaled(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) * 2

    model, seen = nn.Sequential(small_model(), nn.LayerNorm(4), Scaled(4)), []
    model[1].weight = model[0][3].weight
    model[1].register_forward_hook(lambda *_: seen.append("forward"))
    model[1].bias.register_hook(lambda _: seen.append("backward"))
    before = dict(model.named_parameters(remove_duplicate=False))
    assert tuner.nn.convert(model) is model
    kinds = [type(each) for each in (*model[0][:2], *model[1:])]
    assert kinds == [tuner.nn.Conv2d, tuner.nn.GroupNorm, tuner.nn.LayerNorm, Scaled]
    assert all(each is before[name] for name, each in model.named_parameters(remove_duplicate=False))
    model(torch.randn(2, 8, 3, 4)).sum().backward()
    assert seen == ["forward", "backward"]
    for restored in (copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[0]))):
        assert list(map(type, restored)) == list(map(type, model[0]))
        torch.testing.assert_close(restored.state_dict(), model[0].state_dict())
    with pytest.raises(tuner.ArgumentError, match=r"^model:"):
        tuner.nn.convert(before)


def test_on_a_gpu_an_untuned_convolution_runs_on_torch_unless_its_groups_have_few_channels(simulator):
    for channels, groups, dtype, is_ours in (
        (3, 1, torch.bfloat16, True),
        (3, 1, torch.float32, False),
        (8, 1, torch.bfloat16, False),
        (8, 8, torch.float32, True),
    ):
        x = randn(2, channels, 4, 4, dtype=dtype)
        problem = CONV.operation.problem.from_call(x, (channels, channels // groups, 1, 1), x, groups=groups)
        assert (simulator.select(CONV, problem).instance.family != "torch") == is_ours


class ResnetBlock2D(nn.Module):
    """With the names and the one SiLU of diffusers' block."""

    __module__ = "diffusers.models.resnet"

    def __init__(self, time_embedding_norm):
        super().__init__()
        self.norm1, self.norm2, self.nonlinearity = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8), nn.SiLU()
        self.time_embedding_norm = time_embedding_norm

    def forward(self, x):
        embedding = self.nonlinearity(x.mean((2, 3)))[:, :, None, None]
        y = self.norm2(self.nonlinearity(self.norm1(x)) + embedding)
        return self.nonlinearity(y * embedding if self.time_embedding_norm == "scale_shift" else y)


@in_torch
def test_convert_fuses_a_silu_that_alone_reads_a_group_norm():
    silu, (fused, shared, hooked, apart) = nn.SiLU(), (nn.GroupNorm(2, 8) for _ in range(4))
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    blocks = ResnetBlock2D("default"), ResnetBlock2D("scale_shift")
    model = randomised(nn.Sequential(fused, silu, shared, silu, hooked, silu, shared, apart, nn.Tanh(), silu, *blocks))
    ours, x = tuner.nn.convert(converted(model)), torch.randn(2, 8, 3, 4, requires_grad=True)
    names = [name for name, each in ours.named_modules() if getattr(each, "activation", None)]
    assert names == ["0", "10.norm1", "10.norm2"] and list(ours.state_dict()) == list(model.state_dict())
    assert_like_torch(ours, model, x, bound=1e-3)
    torch.testing.assert_close(ours.double()(x.double()), model.double()(x.double()))  # which runs on torch


def test_a_group_norm_takes_an_activation():
    layer, x = tuner.nn.GroupNorm(2, 4, activation="silu", device=LOCATION), randn(2, 4, 3)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), nn.functional.silu(nn.functional.group_norm(x, 2)))
    assert repr(layer).endswith("activation='silu')")
    with pytest.raises(tuner.ArgumentError, match=r"^activation:"):
        tuner.nn.GroupNorm(2, 4, activation="relu")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_that_would_miss_a_launch_get_torchs_operators():
    model, (x, other) = converted(small_model()).to(LOCATION), randn(2, 2, 8, 3, 4)
    with torch.no_grad():
        for traced in (torch.jit.trace(model, x, check_trace=False), make_fx(model)(x)):
            torch.testing.assert_close(traced(other), model(other), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*(torch.jit.trace|nested tensors)")
@pytest.mark.parametrize(("name", "arguments"), [("LayerNorm", (4,)), ("RMSNorm", (4,)), ("GroupNorm", (2, 8))])
def test_a_cached_launch_serves_only_the_calls_that_the_first_one_would(name, arguments):
    class Subclass(torch.Tensor):
        pass

    def outcomes(layer):
        with torch.no_grad():
            traced = torch.jit.trace(layer, x, check_trace=False), make_fx(layer)(x), torch.fx.symbolic_trace(layer)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(layer(torch.autograd.forward_ad.make_dual(x, other)))
        assert type(layer(x.as_subclass(Subclass))) is Subclass
        return [each(other) for each in traced], tuple(dual), torch.func.vmap(lambda n: n * layer(x))(other[0, 0, 0])

    theirs, (x, other) = randomised(getattr(nn, name)(*arguments, device=LOCATION)), randn(2, 2, 8, 3, 4)
    ours, channels_last = converted(theirs), x.contiguous(memory_format=torch.channels_last)
    for _ in range(2):
        assert_like_torch(ours, theirs, x)
    torch.testing.assert_close(outcomes(ours), outcomes(theirs), rtol=1e-3, atol=1e-3)
    if name == "LayerNorm":
        assert not ops.layer_norm(channels_last, (4,), ours.weight, ours.bias, ours.eps).is_contiguous()
        assert ours(channels_last).is_contiguous()
        nested = torch.nested.nested_tensor([x[0, 0], x[0, :2, 0]])
        torch.testing.assert_close(ours(nested).unbind(), theirs(nested).unbind())
    for autocast in (None, torch.bfloat16) * 2:
        assert_like_torch(ours.bfloat16(), theirs.bfloat16(), x.bfloat16(), autocast, bound=3e-2)


def test_under_error_a_layer_that_was_not_tuned_raises():
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError, match="layer_norm"):
        tuner.nn.LayerNorm(4, device=LOCATION)(randn(3, 4))


@pytest.mark.gpu
def test_a_training_step_is_captured_in_a_graph():
    model = small_model().to(LOCATION, torch.bfloat16)
    ours, x = converted(model), randn(2, 8, 3, 4, dtype=torch.bfloat16)

    def step(model):
        return torch.autograd.grad(model(x).float().sin().sum(), list(model.parameters()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)  # cuDNN sets itself up
    with torch.cuda.graph(graph, stream=stream):
        gradients = step(ours)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(gradients, step(ours), rtol=2e-2, atol=2e-2)
