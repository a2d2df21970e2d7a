"""Under torch.compile a graph holds one config: the stored one, or a predicted one."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch
import triton
import triton.language as tl
from support import LOCATION, ON_GPU
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import wrap_triton
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import DOUBLED, RIGHT, blocks, launch, listed, over, trials, tuned, vector

import tuner
from tuner.cli.main import main
from tuner.core.device import INTERPRETER
from tuner.targets.kernel.target import KernelTarget


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()


def _reveal(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, WIDE: tl.constexpr = True, KIND: tl.constexpr = "a"):
    """What it adds tells which config ran."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + BLOCK, at < n)


def _reveal_for_inductor(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    """The Inductor of torch 2.11 cannot launch a kernel whose call leaves out an argument with a default."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + BLOCK, at < n)


# Dynamo knows no interpreted kernel.
reveal = triton.heuristics({"EVEN": lambda args: args["BLOCK"] > 16})(JITFunction(_reveal))
reveal_for_inductor = triton.heuristics(reveal.values)(JITFunction(_reveal_for_inductor))


def nearest_block():
    """Options by which the block nearest to the length is the fastest."""
    seen = []

    def do_bench(call, quantiles):
        call()
        return [1 + seen[-1]] * 3

    def hook(args, reset_only=False):
        return reset_only or seen.append(abs(args["n"] - args["BLOCK"]))

    return {"pre_hook": hook, "do_bench": do_bench, "verify": False}


def wrapped(kernel):
    def function(x):
        y, n = torch.empty_like(x), x.shape[0]
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
        return y - x

    return function


def test_dynamo_sees_one_config_and_traces_again_only_for_a_key_with_another_winner(db, two_winners):
    kernel, graphs = two_winners, []

    def backend(graph, inputs):
        [config] = configs_in(graph)
        graphs.append(config)
        assert kernel.best_config.kwargs.items() < config.kwargs.items()
        return lambda *inputs: [config.kwargs["BLOCK"]]

    compiled = torch.compile(wrapped(kernel), backend=backend, fullgraph=True, dynamic=True)
    assert [compiled(vector(n)) for n in (29, 30, 31, 60, 30)] == [32, 32, 32, 64, 32]
    assert len(graphs) == 2 and len(trials(db)) == 6


def test_dynamo_traces_again_for_a_pin_and_for_exact_mode(two_winners):
    def backend(graph, inputs):
        [config] = configs_in(graph)
        return lambda *inputs: [config.kwargs["BLOCK"]]

    compiled = torch.compile(wrapped(two_winners), backend=backend, fullgraph=True, dynamic=True)
    blocks = [compiled(vector(60))]
    with two_winners.pin({"BLOCK": 8}):
        blocks.append(compiled(vector(60)))
    blocks.append(compiled(vector(60)))
    tuner.configure(exact=True)
    assert [*blocks, compiled(vector(60))] == [64, 8, 64, 16]


def test_on_the_interpreter_and_with_a_configs_hook_the_call_runs_between_graphs():
    kernel = tuned(blocks(32, 64, pre_hook=lambda args: None))
    tuner.configure(on_miss="predict")
    torch.compile(launch, backend="eager")(kernel)
    assert kernel.best_config is kernel.configs[0]


@pytest.mark.gpu
def test_inductor_runs_the_stored_or_predicted_config_and_benchmarks_nothing(db, monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def bench(self, *args, **kwargs):
        assert "reveal" not in self.fn.__name__ and "add_one" not in self.fn.__name__
        return 1.0

    monkeypatch.setattr(CachingAutotuner, "bench", bench)
    monkeypatch.setattr(torch._inductor.config, "compile_threads", 1)
    kernel = tuned(blocks(16, 32, 64), reveal_for_inductor, **nearest_block())
    above = triton.heuristics({"n": lambda args: args["x"].shape[0]})(kernel)
    for n in (30, 60):
        wrapped(kernel)(vector(n))
    compiled = torch.compile(wrapped(kernel), fullgraph=True)
    assert [compiled(vector(n)).unique().item() for n in (30, 60, 61, 30)] == [32, 64, 64, 32]
    y = vector(60)
    torch.compile(lambda x, y: above[(4,)](x, y), fullgraph=True)(vector(60), y)
    assert y[0] == 65 and len(trials(db)) == 6

    refusing = tuned(listed(DOUBLED, RIGHT, RIGHT))
    with pytest.warns(UserWarning, match="refused"):
        launch(refusing)
    for n in (100, 5000):
        assert torch.compile(wrapped(refusing), fullgraph=True, dynamic=False)(vector(n)).unique().item() == 1


@pytest.mark.gpu
def test_descriptors_and_triton_ops_are_traced(monkeypatch):
    monkeypatch.setattr(torch._inductor.config, "compile_threads", 1)
    kernel = tuned(blocks(16, 32, 64), reveal_for_inductor, **nearest_block())

    @torch.library.triton_op("tuner_tests::reveal", mutates_args=())
    def operation(x: torch.Tensor) -> torch.Tensor:
        return wrapped(torch.library.wrap_triton(kernel))(x)

    assert operation(vector(30))[0] == 32 == torch.compile(lambda x: operation(x), fullgraph=True)(vector(30))[0]

    described = tuned(blocks(8, 16), from_descriptor, verify=False, key=[])

    def function(x):
        y = torch.empty(32, device="cuda")
        described[(1,)](TensorDescriptor.from_tensor(x, [32]), y)
        return y

    assert torch.equal(function(vector(64)), torch.compile(function, fullgraph=True)(vector(64)))


@triton.jit
def from_descriptor(source, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, 32), source.load([0]) + BLOCK)


def test_a_tensor_in_the_key_is_traced_again_for_a_shape_with_another_winner(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(KernelTarget, "place", lambda self: (INTERPRETER, LOCATION))
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    kernel = tuned(blocks(16, 32, 64), reveal, key=["x"], **nearest_block())
    for n in (30, 60):
        kernel.tune(vector(n), vector(n), n, grid=over(n))

    def backend(graph, inputs):
        block = kernel.best_config.kwargs["BLOCK"]
        return lambda *inputs: [block]

    compiled = torch.compile(wrapped(kernel), backend=backend, fullgraph=True, dynamic=True)
    assert [compiled(vector(n)) for n in (30, 31, 60, 30)] == [32, 32, 64, 32]


@pytest.mark.parametrize("below", [reveal, reveal.fn], ids=["heuristics", "jit"])
def test_triton_op_finds_the_kernel_for_its_cache_key(below):
    from torch._library.triton import get_inner_triton_kernels

    kernel = tuned(blocks(16, 32), below)

    def operation(x):
        wrap_triton(kernel)[(1,)](x, x, 1)

    assert [found.fn for found in get_inner_triton_kernels(operation)] == [below]


@pytest.fixture
def two_winners(monkeypatch):
    """A kernel that Dynamo can trace, whose winner is 32 for a length of 30 and 64 for one of 60."""
    if not ON_GPU:
        monkeypatch.setattr(KernelTarget, "place", lambda self: (INTERPRETER, LOCATION))
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    kernel = tuned(blocks(16, 32, 64), reveal, **nearest_block())
    for n in (30, 60):
        kernel.tune(vector(n), vector(n), n, grid=over(n))
    return kernel


def configs_in(graph):
    kernels = [node.kwargs["kernel_idx"] for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
    return [config for at in kernels for config in kernel_side_table.get_kernel(at).configs]


def traced_configs(function, *calls, **options):
    """The configs of each graph that Dynamo makes for these arguments. Nothing is launched."""
    found = []
    compiled = torch.compile(
        function,
        backend=lambda graph, _: found.append(configs_in(graph)) or (lambda *_: [0]),
        fullgraph=True,
        **options,
    )
    for call in calls:
        compiled(call)
    return found


def test_wrap_triton_gives_every_tracer_the_winner_alone_however_it_was_imported(two_winners):
    early = wrap_triton(two_winners)
    for function in (lambda x: wrapped(wrap_triton(two_winners))(x), wrapped(early)):
        for [config] in (
            *traced_configs(function, vector(60)),
            configs_in(make_fx(function, None, "fake")(vector(60))),
        ):
            assert config.kwargs["BLOCK"] == 64


def test_wrap_triton_tunes_an_eager_call():
    launch(wrap_triton(kernel := tuned(blocks(32, 64))))
    assert kernel.select(vector(), vector(), 100, grid=over(100)).source == "tuned"


def test_in_a_graph_a_calls_num_warps_replaces_the_configs_as_for_tritons_autotuner(two_winners):
    def function(x):
        two_winners[(1,)](x, y := torch.empty_like(x), 60, num_warps=2)
        return y

    [[config]] = traced_configs(function, vector(60))
    assert (config.kwargs["BLOCK"], config.num_warps) == (64, 2)


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_graph_takes_any_length_and_has_the_winner_of_its_example(two_winners, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return wrapped(wrap_triton(two_winners))(x)

    length = torch.export.Dim("n", min=2, max=4096)
    program = torch.export.export(Model(), (vector(30),), dynamic_shapes=({0: length},), strict=strict)
    assert [config.kwargs["BLOCK"] for config in configs_in(program.graph_module)] == [32]


def test_an_exported_module_is_traced_for_tritons_own_decorator_with_a_dynamic_length(
    two_winners, tmp_path, monkeypatch
):
    assert main(["export", str(tmp_path / "winners.py")]) == 0
    spec = spec_from_file_location("winners", tmp_path / "winners.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "winners", module)
    pruning = {"early_config_prune": module.prune(two_winners._target.name)}
    stock, other = (triton.autotune(blocks(16, 32, 64), ["n"], pruning)(JITFunction(_reveal)) for _ in range(2))

    def function(x):
        stock[(1,)](x, y := torch.empty_like(x), x.shape[0], EVEN=True)
        other[(1,)](x, y, 58, EVEN=True)
        return y

    graphs = traced_configs(function, *map(vector, (29, 30, 35, 55, 900)), dynamic=True)
    assert [[config.kwargs["BLOCK"] for config in configs] for configs in graphs] == [[32, 64], [64, 64]]
