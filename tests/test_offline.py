"""Decorated kernels away from their program: recorded, tuned from the file, shipped, warmed up and checked again."""

import enum
import json
import runpy
import shutil
import sqlite3
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from both_targets import block_of
from commanding import Terminal
from forked_python import forked_python
from support import DEVICE
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import LOCATION, add_one, blocks, doubled, launch, over, scaled, trials, tuned, vector

import tuner
from tuner.measure.call_memory import CallMemory
from tuner.targets.decorated import saved_values
from tuner.workloads.reading import read_rows, read_workload

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODEL = """
import torch, triton, triton.language as tl, tuner

@tuner.autotune(tuner.configs(BLOCK=[16, 32, 64]), ["n"], reference=lambda a: {"y": 2 * a["x"][a["index"]]})
@triton.jit
def gather(x, index, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + tl.load(index + at, at < n, 0)), at < n)

def step(n=50):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, index, y = torch.randn(9, device=device), torch.arange(n, device=device) % 9, torch.zeros(n, device=device)
    gather[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, index, y, n)
    assert torch.equal(y, 2 * x[index])

if __name__ == "__main__":
    import sys
    if sys.argv[1:]:
        tuner.warmup(sys.argv[1])
    try:
        step(), step()
        print(gather.best_config.kwargs["BLOCK"])
    except tuner.NotTunedError as error:
        print(error)
"""


def test_record_tune_export_serve_edit_and_check(db, tmp_path):
    model, calls, table = tmp_path / "model.py", tmp_path / "calls.jsonl", tmp_path / "tuned.json"

    def command(line, code=0):
        return "".join(forked_python("-m", "tuner", *line.split(), code=code))

    def serve():
        return forked_python(model, TUNER_DB=str(table), TUNER_ON_MISS="error")[0]

    model.write_text(MODEL)
    assert forked_python(model, TUNER_RECORD=str(calls), TUNER_ON_MISS="default")[0] == "16\n" and not db.exists()
    [summary] = json.loads(command(f"tune --workload {calls} --import {model} --json").partition("\n]")[0] + "]")
    assert (summary["operation"], summary["trials"], summary["failures"]) == ("__main__.gather", 3, [])
    command(f"export {table}")
    db.unlink()
    assert f"BLOCK={serve().strip()}," in summary["instance"]

    check = f"check --db {table} --import {model} --max-slowdown 1e6"
    model.write_text(MODEL.replace("2 * tl.load(x +", "tl.load(x +"))
    assert "the source of its kernel has changed" in serve()
    assert "needs the values of index" in command(f"{check} --strict", 1)
    assert "wrong: __main__.gather" in command(f"{check} --workload {calls}", 1)
    model.write_text(MODEL.replace("2 * tl.load(x +", "2.0 * tl.load(x +"))
    assert "1 ok" in command(f"{check} --workload {calls} --strict") and not db.exists()


@pytest.fixture
def path(tmp_path):
    tuner.configure(record=tmp_path / "calls.jsonl", on_miss="default")
    yield tmp_path / "calls.jsonl"
    tuner.configure(record="")


@pytest.fixture
def run(capsys):
    return Terminal(capsys)


def recorded(path, read=read_rows):
    tuner.configure()
    return read(path)


def named(request, configs=None, kernel=add_one, **options):
    return tuned(configs or blocks(32, 64), kernel, name=request.node.name, **options)


@pytest.mark.parametrize("policy", ["tune", "reuse", "background", "predict", "default", "error"])
def test_calls_are_counted_under_every_policy(request, path, simulator, policy):
    simulator.devices, simulator.time, kernel = [DEVICE], lambda *_: 1, named(request)
    tuner.configure(on_miss=policy)
    for n in (100, 100, 100, 7):
        try:
            launch(kernel, vector(n))
        except tuner.NotTunedError:
            assert policy == "error"
    assert [(each.case.problem.label, each.calls) for each in recorded(path)] == [("n=100 fp32", 3), ("n=7 fp32", 1)]


def test_a_key_has_a_row_for_each_specialisation_also_those_that_only_another_config_would_need(request, path):
    even = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    kernel = named(request, blocks(32, 64), even(scaled), key=())
    for n in (1, 17, 19, 48, 80, 32, 96, 64, 128):
        kernel[over(n)](vector(128), vector(128), n)
    rows = recorded(path)
    assert [(each.case.problem.arguments["n"], each.calls) for each in rows if each.calls == 1] == [(1, 1)]
    assert sorted(each.case.problem.arguments["n"] for each in rows) == [1, 17, 32, 48, 64]
    assert [each.calls for each in read_workload(path)] == [9]


class Mode(enum.Enum):
    FAST = 1


class Pair(NamedTuple):
    first: torch.Tensor
    step: int


@triton.jit
def anything(x, a, b, c, D: tl.constexpr, E: tl.constexpr, F: tl.constexpr, G: tl.constexpr, BLOCK: tl.constexpr):
    pass


def test_a_saved_call_gives_back_its_arguments_aliasing_integers_and_ranges(request, path):
    storage, index = torch.rand(64, 32, device=LOCATION) - 5, vector(12, torch.int16).view(3, 4).t().expand(2, 4, 3)
    x, descriptor = storage[1:, 3:].t(), TensorDescriptor.from_tensor(vector(64).view(8, 8), [4, 8])
    constants = {"D": tl.bfloat16, "E": Mode.FAST, "F": doubled, "G": (None, "text", -float("inf"), torch.half)}
    kernel = named(request, kernel=anything, key=["x"])
    with pytest.raises(tuner.NotTunedError):
        tuner.configure(on_miss="error")
        kernel[(2, 3)](x, Pair(index, 7), descriptor, c=(storage[0], index[:0] > 0), **constants)
    [case] = (each.case for each in recorded(path))
    arguments, tensors = (
        case.problem.arguments,
        CallMemory(case.snapshot, kernel._target.checks, DEVICE, LOCATION).tensors,
    )
    assert {name: arguments[name] for name in constants} == constants and type(arguments["a"]) is Pair
    assert (arguments["a"].step, arguments["b"].block_shape, case.skip_reason) == (7, [4, 8], None)
    assert case.problem.plan(next(iter(case.problem.candidates))).launches[0].grid == (2, 3)
    assert torch.equal(tensors["a[0]"], index) and tensors["a[0]"].stride() == index.stride()
    assert (tensors["x"].shape, tensors["x"].stride(), tensors["c[1]"].shape) == (x.shape, x.stride(), (0, 4, 3))
    assert tensors["x"].data_ptr() - tensors["c[0]"].data_ptr() == 4 * 35
    assert -5.01 <= tensors["x"].min() < -4.8 and -4.2 < tensors["x"].max() <= -3.99


def test_what_cannot_be_recorded_says_why_once_and_the_rest_is_kept(request, path, run, monkeypatch):
    kernel, others = named(request, kernel=anything, key=["D"]), {"E": 0, "F": 0, "G": 0}
    monkeypatch.setattr(saved_values, "MOST_VALUES_BYTES", 100)
    with pytest.warns(UserWarning, match="not recorded, because of its argument D: a range cannot be saved"):
        kernel[(1,)](vector(), 1, 1, 1, D=range(1), **others)
    with pytest.warns(UserWarning, match="without the values of x, so it can be warmed up but not tuned.*limit"):
        kernel[(1,)](vector(100, torch.int32), 1, 1, 1, D=1, **others)
    kernel[(1,)](vector(), 1, 1, 1, D=range(2), **others)
    kernel[(0,)](vector(), 1, 1, 1, D=2, **others)
    assert [each.case.problem.label for each in recorded(path)] == ["D=1 int32"]
    tuner.warmup(path)
    assert "needs the values of x" in run(f"tune --workload {path}", code=1).err


@triton.jit
def picked(x, index, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + (at % 2 if FAULT else tl.load(index + at, at < n, 0))), at < n)


def pick(kernel, n=40):
    kernel[over(n)](vector(5), vector(n, torch.int32) % 5, torch.zeros(n, device=LOCATION), n)


def test_offline_tuning_verifies_on_the_saved_integers_and_a_second_run_has_nothing_to_do(request, path, run, db):
    kernel = named(request, [*blocks(16, 32), triton.Config({"BLOCK": 64, "FAULT": 1})], picked)
    pick(kernel), launch(alone := tuned(blocks(128), name="alone"))
    tuner.configure(on_miss="error")
    out, err = run(f"tune --workload {path} --json")
    [summary] = json.loads(out)
    assert [each["status"] for each in summary["failures"]] == ["wrong"] and "1 of 2 keys have a single config" in err
    assert run.json(f"tune --workload {path}")[0]["new_trials"] == 0 and len(trials(db)) == 3
    tuner.warmup(path)
    assert len(kernel.cache) == 1 and alone.best_config is alone.configs[0]
    pick(kernel)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path, file: file.write_bytes(file.read_bytes()[:-1] + b"\7"), "is damaged"),
        (lambda path, file: file.unlink(), "cannot be read: No such file"),
        (lambda path, file: replace(path, '"values":"', '"values":"../'), "values: expected null or a file"),
        (lambda path, file: replace(path, '"operation":"', '"operation":"other.'), "is not defined here, so --import"),
        (lambda path, file: replace(path, '"offset": 0', '"offset": 4000'), "ends outside its region"),
        (lambda path, file: replace(path, '"shape": [40]', '"shape": [39]'), "tensors of another call"),
        (lambda path, file: replace(path, ", 40]", ', {"function": "os:system"}]'), "is no argument"),
        (lambda path, file: replace(path, "[[16], [3]]", "[[16], [-3]]"), "expected a grid"),
    ],
)
def test_a_damaged_recording_is_refused_in_one_sentence_and_left_alone(path, run, db, spoil, words):
    pick(kernel := tuned(blocks(16, 32), picked, name="damaged"))
    tuner.configure()
    spoil(path, next(path.with_name("calls.jsonl.tensors").iterdir()))
    before = path.read_bytes()
    assert words in run.refuses(f"tune --workload {path}") and "line 1" in run.refuses(f"check --workload {path}")
    assert path.read_bytes() == before and not db.exists() and kernel


def test_recording_again_replaces_values_that_were_deleted(request, path):
    kernel = named(request, kernel=picked)
    for step in (1, 2):
        kernel[over(9)](vector(5), vector(9, torch.int32) * step % 5, vector(9), 9)
        assert [each.calls for each in recorded(path)] == [step]
        shutil.rmtree(path.with_name("calls.jsonl.tensors"))


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_recording_follows_new_buckets_and_says_which_new_configs_it_cannot_serve(request, path):
    kernel = named(request)
    for n in (70, 100, 200):
        launch(kernel, vector(n))
    configs = [*blocks(32, 64, 128), triton.Config({"BLOCK": 32}, num_warps=2)]
    kernel = tuner.autotune(configs, lambda args: {"n": triton.next_power_of_2(args["n"])}, name=request.node.name)(
        add_one
    )
    with pytest.warns(UserWarning, match="some configs are left out.*record it again"):
        cases = [(each.case.problem, each.calls) for each in recorded(path, read_workload)]
    assert sorted((each.label, len(each.candidates), calls) for each, calls in cases) == [
        ("n=128 fp32", 3, 2),
        ("n=256 fp32", 3, 1),
    ]
    launch(kernel, vector(70))
    assert {len(each.case.problem.candidates) for each in recorded(path, read_workload)} == {3, 4}


def test_the_budget_goes_by_traffic(request, path, run, simulator):
    simulator.devices, simulator.time, kernel = [DEVICE], lambda *_: 1, named(request)
    for n in (90, 100, 100, 100, 110):
        launch(kernel, vector(n))
    tuner.configure()
    out, err = run(f"tune --workload {path} --seconds 1e-6 --json")
    assert [each["problem"] for each in json.loads(out)] == ["n=100 fp32"]
    assert err.startswith("reading") and "2 of 3 problems were not reached" in err
    path.write_text(path.read_text() * 1000 + "never read")
    out, err = run(f"tune --workload {path} --seconds 1e-6 --json")
    assert [each["problem"] for each in json.loads(out)] == ["n=110 fp32"] and "only up to line 2,000" in err


@triton.jit
def one_more(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 1 + tl.load(x + at, at < n), at < n)


@triton.jit
def one_more_to_64(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 1 + tl.load(x + at, at < n), at < (64 if BLOCK == 64 else n))


def test_a_live_tuning_saves_enough_to_check_a_kernel_of_floats_with_no_workload(request, run, db):
    def verdicts(flags="", code=0):
        return [(each["verdict"], each["stale"]) for each in run.json(f"check --max-slowdown 1e6 {flags}", code)]

    launch(kernel := named(request, blocks(32, 64, 128)))
    assert verdicts("--strict") == [("current", None)]
    kernel = named(request, blocks(32, 64, 128), one_more_to_64)
    assert verdicts(code=1) == [("wrong", "source")]
    kernel = named(request, blocks(32, 64, 128), one_more)
    assert verdicts("--update") == [("ok", "source")] and verdicts() == [("current", None)]
    tuner.configure(on_miss="error")
    launch(kernel)
    kernel = named(request, [each for each in kernel.configs if each is not kernel.best_config], one_more)
    assert verdicts(code=1) == [("invalid", None)]
    sqlite3.connect(db).executescript("delete from saved_calls; update winners set fingerprint = '0' || fingerprint")
    assert verdicts() == verdicts("--strict", 1) == [("unchecked", "source")]


@pytest.mark.gpu
def test_after_a_warm_up_no_recorded_specialisation_compiles(request, path, run, monkeypatch):
    def make():
        even = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
        return named(request, blocks(32, 64), even(triton.jit(scaled.fn)), key=())

    kernel, compiled = make(), []
    for n in (1, 17, 32, 48, 64):
        kernel[over(n)](vector(128), vector(128), n, scale=2.0)
    tuner.configure(record="", on_miss="error")
    run(f"tune --workload {path}")
    kernel = make()
    tuner.warmup(path)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    for n in (1, 19, 96, 80, 128):
        kernel[over(n)](vector(128), y := torch.zeros(128, device=LOCATION), n, scale=3.0)
        assert torch.equal(y[:n], 3 * vector(n))
    assert compiled == []


@pytest.mark.gpu
def test_a_call_in_a_graph_is_recorded_and_gets_its_values_from_a_later_one(request, path):
    kernel, x, index, y = named(request, kernel=picked), vector(5), vector(40, torch.int32) % 5, vector(40)
    with pytest.warns(UserWarning, match="while a CUDA graph is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        kernel[over(40)](x, index, y, 40)
    kernel[over(40)](x, index, y, 40)
    assert [(each.case.skip_reason, each.calls) for each in recorded(path)] == [(None, 2)]


STOCK = """
import sys
sys.modules["tuner"] = None
import torch, triton, triton.language as tl
import tuned_configs

@triton.autotune(
    [triton.Config({"BLOCK": size, "KIND": kind}) for size in (32, 64, 128) for kind in ("a b", tl.float16)],
    ["n"],
    prune_configs_by={"early_config_prune": tuned_configs.prune("copy")},
    do_bench=lambda *args, **kwargs: [0.0] * 3 if triton.__version__ < "3.7" else 1 / 0,
)
@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr, KIND: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n), at < n)

for n, dtype in ((100, torch.float32), (900, torch.float32), (100, torch.float16)):
    x = torch.ones(n, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")
    copy[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y := torch.zeros_like(x), n)
    assert torch.equal(x, y)
    print(*copy.best_config.kwargs.values())
print(tuned_configs.config("copy", n=2000), tuned_configs.config("copy", n=100, x=torch.float16)["BLOCK"])
"""


@triton.jit
def copied(x, y, n, BLOCK: tl.constexpr, KIND: tl.constexpr):
    pass


def test_an_exported_module_drives_tritons_own_decorator_without_this_package(run, simulator, tmp_path):
    def time(problem, plan, device):
        wanted = (
            (64, "a b") if "fp16" in problem.label else (32, "a b") if "n=100 " in problem.label else (128, tl.float16)
        )
        return 1 + (repr(wanted) != repr((plan.launches[0].args["BLOCK"], plan.launches[0].args["KIND"])))

    simulator.devices, simulator.time, module = [DEVICE], time, tmp_path / "tuned_configs.py"
    kernel = tuned(tuner.configs(BLOCK=[32, 64, 128], KIND=["a b", tl.float16]), copied, name="copy")
    for x in (vector(100), vector(1000), vector(100, torch.float16)):
        kernel.tune(x, x, len(x), grid=(1,))
    assert run.json(f"export {module}")["entries"] == run.json(f"export {module}")["entries"] == 3
    (tmp_path / "stock.py").write_text(STOCK)
    assert forked_python(tmp_path / "stock.py")[0].splitlines() == [
        *("32 a b", "128 fp16", "64 a b"),
        "{'BLOCK': 128, 'KIND': 'fp16', 'num_stages': 3, 'num_warps': 4} 64",
    ]
    assert runpy.run_path(str(module))["config"]("copy", n=100, x=torch.float32)["KIND"] == "a b"
    assert (
        "left as it is" in run.refuses(f"export {tmp_path}/stock.py") and (tmp_path / "stock.py").read_text() == STOCK
    )


@triton.jit
def headed(x, n, BLOCK: tl.constexpr, HEAD: tl.constexpr = 64, scale=2):
    pass


def test_an_exported_module_leaves_one_config_only_for_calls_like_a_tuned_one(run, simulator, tmp_path):
    kernel, x = tuned(blocks(16, 32, 64, 128), headed, key=["n", "HEAD", "scale"], name="headed"), vector(64).view(8, 8)
    calls = {16: (x.t(), {}), 32: (x, {"HEAD": 128}), 64: (x, {"HEAD": 64, "scale": 2}), 128: (x[:, ::2], {})}
    for block, (tensor, given) in calls.items():
        simulator.devices, simulator.time = [DEVICE], lambda _, plan, __, b=block: 1 + (block_of(plan) != b)
        kernel.tune(tensor, 100, grid=(1,), **given)
    run.json(f"export {tmp_path}/winners.py")
    prune = runpy.run_path(str(tmp_path / "winners.py"))["prune"]("headed")

    def left(tensor, given):
        return [config.kwargs["BLOCK"] for config in prune(kernel.configs, {"x": tensor, "n": 170}, **given)]

    assert [left(*call) for call in (*calls.values(), (x, {}))] == [[16], [32], [64], [128], [64]]
    assert len(left(x.double(), {})) == len(left(x, {"HEAD": 256})) == 4


def test_a_kernel_takes_no_flags_and_patch_needs_an_import(request, run):
    kernel = named(request)
    assert "is a kernel, so record its calls" in run.refuses(f"tune {request.node.name}") and kernel
    assert "--patch needs --import" in run.refuses("show --patch")
