"""Decorated functions: what is verified of them, where they may live, and how they are called."""

import copy
import dataclasses
import inspect
import pickle
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import triton
from commanding import Terminal
from each_target import with_largest_block_fastest
from forked_python import forked_python
from support import DEVICE, H100, in_compiling_worker
from triton.runtime import JITFunction
from user_kernels import (
    DOUBLED,
    ILLEGAL,
    LAZY,
    LOCATION,
    REFUSES,
    RIGHT,
    SCRIBBLES,
    add_one,
    blocks,
    keys,
    over,
    total,
    trials,
    vector,
    with_partial_sums,
)

import tuner
from tuner.core.plan import FunctionPlan
from tuner.measure.functions import first_missing_binary
from tuner.measure.snapshot import large_bytes
from tuner.runtime.triton_api.shared_memory import TooLarge
from tuner.workers.pool import WorkerPool
from tuner.workers.timing_jobs import MissingBinary
from tuner.workers.transport import dumps
from tuner.workers.worker import Failure

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")


def refused(db):
    return {trial.instance.split("=")[1].split(",")[0]: trial.reason for trial in trials(db) if trial.reason}


def ways(*names):
    return tuner.configs(WAY=names)


@dataclasses.dataclass
class Result:
    values: torch.Tensor
    count: int


@pytest.mark.parametrize("has_reference", [False, True])
def test_all_that_it_returns_is_verified_and_its_private_buffers_are_not(db, has_reference):
    def reference(args):
        return {"total": args["x"].double().sum()}, [Result(args["x"].double(), 100), None]

    wrong = ["nested", "unwritten", "shape", "dtype", "missing", "number"]
    right = ["a", "bb", "ccc", "dddd", "eeeee", "ffffff", "ggggggg"]

    @tuner.autotune(ways(*right, *wrong), [], reference=reference if has_reference else None)
    def summed(x, *, WAY):
        block = 2 ** (1 + len(WAY) % 7)
        sums, values = x.new_empty(triton.cdiv(len(x), block)), torch.empty_like(x)
        with_partial_sums[(len(sums),)](x, values, sums, len(x) - (WAY == "unwritten"), block)
        values = values.view(10, 10) if WAY == "shape" else values.double() if WAY == "dtype" else values
        rest = [Result(values, len(x) + (WAY == "number")), None][: 2 - (WAY == "missing")]
        return {"total": x.sum() if WAY == "unwritten" else sums.sum() * (1 + (WAY == "nested"))}, rest

    assert summed(vector())[0]["total"] == 5050 and sorted(reasons := refused(db)) == sorted(wrong)
    assert reasons["nested"].startswith("return[0]['total']") and reasons["unwritten"].startswith("return[1][0].values")
    assert "is of shape (10, 10) fp32" in reasons["shape"] and "return[1][1] is missing" in reasons["missing"]


@pytest.mark.parametrize("reference", [None, lambda args: {"return": args["x"].sum(), "x": args["x"] + 1}])
def test_the_arguments_that_it_changes_are_verified_and_change_once(db, reference):
    @tuner.autotune(tuner.configs(FAULT=[DOUBLED, LAZY, ILLEGAL]) + blocks(16, 32, 64), [], reference=reference)
    def in_place(x, /, *more, BLOCK=128, FAULT=RIGHT):
        before = x.sum()
        add_one[over(100)](x, x, 100, BLOCK=BLOCK, FAULT=FAULT)
        return before

    assert in_place(x := vector(), 1, 2) == 5050 and torch.equal(x, vector() + 1)
    assert sorted(refused(db)) == [str(each) for each in (DOUBLED, LAZY, ILLEGAL)]


def test_a_config_that_changes_an_input_is_refused_and_random_numbers_are_the_same_for_all(db):
    @tuner.autotune(tuner.configs(FAULT=[SCRIBBLES]) + blocks(16, 32), [])
    def noisy(x, BLOCK=128, FAULT=RIGHT):
        add_one[over(100)](x, y := torch.empty_like(x), 100, BLOCK=BLOCK, FAULT=FAULT)
        return y[1:] * torch.rand_like(y[1:])

    noisy(vector())
    assert list(refused(db)) == [str(SCRIBBLES)]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(100, 1, device=LOCATION)
        self.register_buffer("seen", torch.zeros((), device=LOCATION))

    @tuner.autotune(ways("matmul", "sum", "twice"), ["x"])
    def forward(self, x, *, WAY):
        """Its docstring."""
        self.seen += 1 + (WAY == "twice")
        return x @ self.inner.weight[0] if WAY == "matmul" else (x * self.inner.weight[0]).sum()


def test_a_method_is_tuned_on_copies_of_its_objects_tensors(db):
    layer = Layer()
    layer(vector()).backward()
    assert layer.seen == 1 and torch.equal(layer.inner.weight.grad[0], vector())
    assert refused(db)["twice"].startswith("self.seen") and len(refused(db)) == 1
    assert layer.forward.select(vector()).source == "tuned" and layer.forward.best_config in Layer.forward.configs
    assert layer.forward.tune(vector()).new_trials == 0 and copy.deepcopy(layer)(vector()) == layer(vector())
    assert Layer.forward.__doc__ == "Its docstring." and "WAY" in inspect.signature(Layer.forward).parameters
    assert pickle.loads(pickle.dumps(Layer.forward)) is Layer.forward


SCRIPT = """
import warnings
warnings.simplefilter("error", UserWarning)
import torch, triton, triton.language as tl, tuner

@tuner.autotune(tuner.configs(BLOCK=[32, 64]), ["n"])
@triton.jit
def doubled(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

class Model:
    @tuner.autotune(tuner.configs(USE=["kernel", "torch"]), ["x"])
    def run(self, x, depth, USE):
        x = self.run(x, depth - 1) if depth and not self.offset.numel() else x
        if USE == "torch":
            return tuner.ops.reduce(2 * x, "sum") + self.offset
        doubled[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y := torch.empty_like(x), len(x))
        return y.sum() + self.offset

model = Model()
model.offset = torch.ones((), device="cuda" if torch.cuda.is_available() else "cpu")
print(model.run(model.offset.repeat(50), 1).item(), len(model.run.configs_timings))
"""


def test_a_method_in_a_script_calls_itself_a_tuned_kernel_and_an_operation(tmp_path, db):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert forked_python(tmp_path / "script.py")[0] == "101.0 2\n" and not refused(db)


def test_it_gets_the_options_that_it_has_parameters_for_and_lacking_one_is_an_error_at_once():
    tuner.configure(on_miss="default")
    configs = tuner.configs(BLOCK=[8, 16], num_warps=[2])
    assert tuner.autotune(configs, [])(lambda BLOCK, num_warps, maxnreg=7: (BLOCK, num_warps, maxnreg))() == (8, 2, 7)
    everything = tuner.autotune(configs, ["n"])(lambda **given: given)
    assert everything(n=3) == {"n": 3, "BLOCK": 8, "num_warps": 2, "num_ctas": 1, "num_stages": 3}
    for function, name in ((lambda num_warps: 0, "BLOCK"), (lambda BLOCK: 0, "num_warps")):
        with pytest.raises(tuner.ArgumentError, match=f"configs: one names {name}, but <lambda> has no such parameter"):
            tuner.autotune(configs, [])(function)
    function = tuner.autotune(blocks(8, 16), [])(lambda x, BLOCK: BLOCK)
    assert function(1) == 8
    with pytest.raises(tuner.ArgumentError, match="BLOCK: given by the call"):
        function(1, 4)
    with pytest.raises(TypeError, match="takes no grid"):
        function[(1,)]


@pytest.fixture
def simulator(simulator):
    return with_largest_block_fastest(simulator)


def test_the_key_has_the_named_values_and_each_tensors_kind(simulator, db):
    function = tuner.autotune(blocks(8, 16), ["x", "mode"])(lambda x, pair, mode="a", other=0, *, BLOCK: BLOCK)
    x = vector().view(10, 10)
    for _ in range(2):
        function(x, (x, 1)), function(x, (x, 2), other=[3]), function(x=x, pair=[x, 1], mode="a")
        function(x[1:3], (x, 1)), function(x, (x.half(), 1)), function(x.t(), (x, 1)), function(x, (x, 1), "b")
    assert simulator.runs == len(keys(db)) == 5 and "x=10x10 mode=b fp32" in keys(db)


def test_a_config_that_cannot_compile_is_not_replaced_once_an_argument_has_changed(simulator):
    @tuner.autotune([*blocks(32), triton.Config({"BLOCK": 128, "FAULT": REFUSES})], [])
    def twice(x, BLOCK, FAULT=RIGHT):
        add_one[over(100)](x, x, 100, BLOCK=BLOCK)
        add_one[over(100)](x, x, 100, BLOCK=BLOCK, FAULT=FAULT)

    with pytest.raises(Exception, match="refuses to compile"):
        twice(x := vector())
    assert torch.equal(x, vector() + 1)


def test_it_works_in_an_autograd_function_and_in_one_compiled_graph(simulator):
    @tuner.autotune(blocks(2, 3), ["x"])
    def scaled(x, BLOCK):
        return x * BLOCK

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda context, x: scaled(x))
        backward = staticmethod(lambda context, gradient: scaled(gradient.contiguous()))

    Scale.apply(x := vector().requires_grad_()).sum().backward()
    assert x.grad.tolist() == [3] * 100 and simulator.runs == 1
    simulator.time = lambda problem, plan, device: (
        1 + (plan.values.get("WAY") != "sum" and plan.values.get("BLOCK") != 2)
    )
    (layer := Layer())(vector(100)), scaled(vector(1000))
    compiled = torch.compile(lambda x: scaled(x) + 1, fullgraph=True, backend="aot_eager")
    assert [compiled(vector(n))[0] for n in (100, 90, 1000, 100)] == [4, 4, 3, 4]
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(vector()), layer(vector()))
    assert simulator.runs == 3


def test_it_is_recorded_tuned_offline_warmed_up_and_checked(request, tmp_path, db, capsys):
    def make(step):
        @tuner.autotune(ways("right", "also", "wrong"), ["x"], name=request.node.name)
        def picked(x, index, options, WAY):
            calls.append(WAY)
            return x[index % 2 if WAY == "wrong" else index] * options["scale"] + step

        return picked

    calls, run, path = [], Terminal(capsys), tmp_path / "calls.jsonl"
    tuner.configure(record=path, on_miss="default")
    function = make(0)
    for n in (16, 32, 5):
        function(vector(9), vector(n, torch.int32) % 9, {"scale": 2.0})
    tuner.configure(record="", on_miss="error")
    assert run.json(f"tune --workload {path}")[0]["trials"] == 3 and list(refused(db)) == ["wrong"]
    calls.clear()
    tuner.warmup(path)
    assert calls == [function.select(vector(9), vector(5, torch.int32), {}).config.kwargs["WAY"]] * 2
    function = make(1)
    [finding] = run.json(f"check --workload {path} --strict --max-slowdown 1e6")
    assert (finding["stale"], finding["verdict"]) == ("source", "ok")


def test_a_large_tensor_is_copied_when_a_config_turns_out_to_write_it(db):
    @tuner.autotune(ways("torch", "kernel", "also", "wrong"), [])
    def update(pool, cache, WAY):
        row = pool[1000:1100]
        if WAY == "kernel":
            add_one[(1,)](row, row, 100, 128)
        else:
            row += 1 + (WAY == "wrong")
        return cache[-5:] * 2

    pool, cache = (torch.zeros(large_bytes(DEVICE) // 4 + 1, device=LOCATION) for _ in range(2))
    update(pool, cache)
    assert pool.sum() == 100 and list(refused(db)) == ["wrong"]


# Compiling a function's kernels side by side


def _first_missing(state):
    kernel, x, reached = JITFunction(total.fn), torch.zeros(100), []

    def run():
        try:
            kernel[(1,)](x, x[1:], 100, BLOCK=128, num_warps=2)
        except Exception:
            reached.append("the handler")
        reached.append("the end")

    binary = first_missing_binary(run, {}, H100)
    stopped = [*reached]
    first_missing_binary(run, {binary.name: TooLarge(2, 1)}, H100)
    return stopped, reached, binary.source.options["num_warps"], dumps(binary.source)


def test_a_function_is_stopped_before_a_launch_with_no_binary_which_another_worker_can_compile():
    stopped, too_large, warps, sent = in_compiling_worker(_first_missing)
    assert (stopped, too_large, warps) == ([], ["the handler", "the end"], 2)
    asked = []

    def missing_binary(plan, known, timeout):
        asked.append(plan.name)
        future, needed = Future(), [MissingBinary("shared", sent), MissingBinary(plan.name, b"no source")]
        if plan.name == "crashes":
            future.set_exception(Failure("crash", "planted"))
        else:
            future.set_result(next((each for each in needed if each.name not in known), None))
        return future

    pool, timer = WorkerPool(1, isolated=True), SimpleNamespace(missing_binary=missing_binary)
    try:
        plans = (FunctionPlan(name=name, values={}) for name in ("first", "second", "crashes"))
        failures = [pool.compile_function(timer, H100, each, 1).exception(120) for each in plans]
        assert [each and each.status for each in failures] == [None, None, "crash"]
        failed = {name: bool(binary.exception()) for (_, name), [binary] in pool._binaries.items()}
        assert failed == {"shared": False, "first": True, "second": True}
    finally:
        pool.close()
    assert asked == ["first"] * 3 + ["second"] * 2 + ["crashes"]


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [None, "item", "synchronize"])
def test_configs_are_timed_in_graphs_unless_one_waits_for_the_gpu(tmp_path, waits):
    log = str(tmp_path / "captured")

    @tuner.autotune(blocks(32, 64, 128), [])
    def function(x, BLOCK):
        if BLOCK == 64 and waits:
            x[0].item() if waits == "item" else torch.cuda.synchronize()
        with open(log, "a") as file:
            print(BLOCK, torch.cuda.is_current_stream_capturing(), file=file)
        add_one[over(100)](x, y := torch.empty_like(x), 100, BLOCK=BLOCK)
        return y

    x = vector()
    assert function.tune(x).summary()["failures"] == []
    with open(log) as file:
        assert ("128 True" in file.read()) == (waits is None)
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x) if not waits or function.best_config.kwargs["BLOCK"] != 64 else x + 1
    graph.replay()
    assert torch.equal(y, x + 1)


@pytest.mark.gpu
def test_inductor_compiles_a_function_with_its_kernel_in_one_graph():
    @tuner.autotune(blocks(32, 64), ["x"])
    def function(x, lengths, BLOCK):
        add_one[(triton.cdiv(len(x), BLOCK),)](x, y := torch.empty_like(x), len(x), BLOCK, RIGHT)
        return y * len(lengths)

    assert torch.equal(function(vector(), torch.ones(2)), 2 * vector() + 2)
    assert torch.equal(torch.compile(function, fullgraph=True)(vector(), torch.ones(2)), 2 * vector() + 2)
