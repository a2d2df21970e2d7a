"""Recording calls into a workload, reading it back, and warming up from it."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import planted
import pytest
import torch
import triton
import triton.language as tl
from routes import in_torch, on_torch  # noqa: F401
from support import H100, LOCATION, NORM, ROOT, layer_norm_arguments, output_of, problem, python, randn

import tuner
from tuner import ArgumentError, ops
from tuner.core.problem import key_text
from tuner.runtime.triton_api import binary
from tuner.runtime.triton_api.binary import Binary
from tuner.targets.operation import restoring
from tuner.workloads import warmup
from tuner.workloads.reading import read_workload

SAMPLE = ROOT / "tests/data/workload_1.jsonl"


@triton.jit
def tripled(x: tl.tensor):
    return x * 3


@pytest.fixture
def path(tmp_path):
    """The file that this process records into."""
    tuner.configure(record=tmp_path / "calls.jsonl")
    yield tmp_path / "calls.jsonl"
    tuner.configure(record="")


def counts(path):
    return {each.case.problem: each.calls for each in read_workload(path)}


def sample_calls():
    """Views, offsets, broadcasts and options that no flag can describe."""
    x, image = torch.zeros(9, 14)[1:, 1::2], torch.zeros(2, 6, 5, 4).permute(0, 3, 1, 2)
    return [
        (ops.conv2d_bwd_weight, (image, (2, 2, 3, 3), image[:, :2, :3].half().float(), (2, 1), 1), {"groups": 2}),
        (ops.norm_bwd_gamma_beta, (x, x.half(), x[:, :1], x[0, 0], -2), {"out_dtype": torch.bfloat16}),
        (ops.pairwise_distance, (x, x.t().contiguous().t(), "minkowski"), {"p": 1.5}),
        (ops.pairwise_distance_bwd, (x, x, x[:, :1].expand(8, 8)), {}),
        (ops.reduce, (x.expand(3, 8, 7), "absmax", [0, -1]), {"return_index": True}),
        (ops.transfer, (x,), {"out": torch.zeros(7, 9, dtype=torch.int8)[:, 1:].t(), "fn": "relu"}),
    ]


def sample_keys():
    return [key_text(op.operation.problem.from_call(*args, **kwargs)) for op, args, kwargs in sample_calls()]


@in_torch
def test_a_recording_gives_back_the_keys_that_were_called_and_adds_up(path):
    for turn in (1, 2):
        for op, args, kwargs in sample_calls() * 2:
            op(*args, **kwargs)
        tuner.configure()
        assert [(key_text(each), n) for each, n in counts(path).items()] == [(k, 2 * turn) for k in sample_keys()]


def test_a_recording_of_version_1_is_still_read(tmp_path):
    assert [key_text(each) for each in counts(SAMPLE)] == sample_keys()
    (tmp_path / "joined").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n\r\n") * 2)
    assert counts(tmp_path / "joined") == {each: 2 * calls for each, calls in counts(SAMPLE).items()}


@in_torch
def test_threads_lose_no_count_and_the_callers_write_nothing(path, monkeypatch):
    x, writers, rename = torch.zeros(4), set(), os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: writers.add(threading.current_thread().name) or rename(*paths))
    with ThreadPoolExecutor(4, "caller") as threads:
        list(threads.map(lambda _: [ops.reduce(x, "sum") for _ in range(500)], range(4)))
    tuner.configure()
    assert list(counts(path).values()) == [2000]
    assert writers and writers <= {"MainThread", "tuner-record"}


@in_torch
def test_a_call_counts_once_under_autograd_and_a_query_not_at_all(path):
    x = torch.zeros(3, 4, requires_grad=True)
    ops.reduce.select(x, "max")
    ops.pairwise_distance(x, x.detach()).sum().backward()
    tuner.configure()
    called = [(each.target.name, each.calls) for each in read_workload(path)]
    assert called == [("pairwise_distance", 1), ("pairwise_distance_bwd", 1)]


PROCESSES = """
import multiprocessing, os, signal, sys, time, torch
from tuner import ops
from tuner.dispatch import recording

def call(length, times=10):
    for _ in range(times):
        ops.reduce(torch.zeros(length), "sum")
    return length

def call_and_sleep():
    call(2)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so another thread gets it, and this one sleeps on
    called.set()
    time.sleep(500)

call(1)
context = multiprocessing.get_context("fork")
called = context.Event()
children = [context.Process(target=call, args=(1,)) for _ in range(6)]
for step in ("start", "join"):
    for child in children:
        getattr(child, step)()
with context.Pool(2) as pool:  # leaving the block terminates the workers, one of them in a task
    pool.map(call, [2] * 3)
    pool.apply_async(call_and_sleep)
    called.wait()
list(torch.utils.data.DataLoader([3] * 5, None, num_workers=2, collate_fn=call, multiprocessing_context=context))
if not os.fork():
    call(4)
    sys.exit()
os.wait()
recording.SAVE_SECONDS = 0.05
if not os.fork():
    call(5, 1)
    while "[5]" not in open(os.environ["TUNER_RECORD"]).read():  # a process that never ends in good order
        time.sleep(0.01)
    os._exit(0)
os.wait()
call(1)
"""


def test_the_counts_of_many_processes_add_up(tmp_path):
    path = tmp_path / "calls.jsonl"
    output_of(python("-c", PROCESSES, TUNER_RECORD=str(path), TRITON_INTERPRET="0"))
    assert [(each.x.shape[0], calls) for each, calls in counts(path).items()] == [
        (1, 80),
        (3, 50),
        (2, 40),
        (4, 10),
        (5, 1),
    ]
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@in_torch
def test_rows_of_flags_in_the_file_stay(path):
    path.write_text('\ufeff{"operation": "reduce", "shape": [4], "calls": 2}\r\n\r\n')
    ops.reduce(torch.zeros(4), "sum")
    tuner.configure()
    assert list(counts(path).values()) == [3]


@in_torch
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"operation,shape\nreduce,4\n", "line 1: expected a workload in JSON Lines"),
        (b"\xff\xfe", "line 1: expected a workload"),
        (b'\n{"version": 4, "problem": {}}', "line 2: version: .* newer release"),
    ],
)
def test_a_file_that_cannot_take_the_counts_is_refused_and_left_alone(path, content, words):
    path.write_bytes(content)
    with pytest.raises(ArgumentError, match=f"^TUNER_RECORD: .*{words}"):
        ops.reduce(torch.zeros(4), "sum")
    for other in (path.parent, path / "below"):
        tuner.configure(record=other)
        with pytest.raises(ArgumentError, match=r"^TUNER_RECORD: .* that can be written to"):
            ops.reduce(torch.zeros(4), "sum")
    assert path.read_bytes() == content


@in_torch
def test_counts_that_could_not_be_saved_are_saved_later(path):
    ops.reduce(torch.zeros(4), "sum")
    path.write_text("someone else's")
    with pytest.warns(UserWarning, match="not saved"):
        tuner.configure()
    path.unlink()
    tuner.configure()
    assert list(counts(path).values()) == [1]


@pytest.mark.parametrize(
    ("line", "old", "new", "words"),
    [
        (1, '"version":1', '"version":4', "version: .* newer release"),
        (1, '"version":1,', "", "version:"),
        (1, '"calls":2', '"calls":-2', "calls:"),
        (1, '"calls":2', '"count":2', "count:"),
        (1, '"groups":2', '"groups":3', "weight_shape:"),
        (1, '"groups":2', '"groups":"2"', "groups:"),
        (1, '"groups":2', '"group":2', "problem:"),
        (2, '"dims":[0]', '"dims":[-2]', "dims: no call gives"),
        (2, '"bf16"', '"load"', "out_dtype:"),
        (3, '"minkowski"', '"l1"', "p:"),
        (4, '"alignment":4', '"alignment":3', "a: expected an alignment"),
        (5, '"strides":[0,14,2]', '"strides":[0,-14,2]', "x:"),
        (5, '"shape":[3,8,7]', '"shape":[3,8,7.0]', "shape:"),
        (5, '"reduce"', '"softmax"', "operation:"),
        (6, '"relu"', "\"__import__('os')\"", "fn:"),
        (6, '"relu"', '"system@0123456789abcdef"', "fn: no imported module defines the function system"),
    ],
)
def test_a_bad_record_is_refused_with_its_line_and_field(tmp_path, line, old, new, words):
    lines = SAMPLE.read_text().splitlines()
    assert old in lines[line - 1]
    lines[line - 1] = lines[line - 1].replace(old, new, 1)
    (tmp_path / "edited").write_text("\n".join(lines))
    with pytest.raises(ArgumentError, match=f"line {line}: {words}"):
        read_workload(tmp_path / "edited")


def test_a_users_function_is_found_again_among_the_imported_modules(path, monkeypatch):
    ops.transfer(randn(8), fn=tripled)
    tuner.configure()
    assert json.loads(path.read_text())["problem"]["fn"].startswith("tripled@")
    monkeypatch.setattr(restoring, "_keys", {})
    monkeypatch.setattr(restoring, "_functions", {})
    assert [each.fn for each in counts(path)] == [tripled]


@pytest.mark.parametrize("alone", [0, 60])
def test_after_a_warm_up_no_call_selects_or_compiles(path, db, monkeypatch, alone):
    own = tuner.Dispatcher(replace(planted.dispatcher("none").operation, name="made_here"))
    layer, x = tuner.nn.Conv2d(8, 8, 1, groups=8, bias=False, device=LOCATION), randn(2, 8, 2, 2)

    def step():
        own(*layer_norm_arguments(5, 16))
        ops.transfer(randn(3, 9)[:, 1:], out=randn(3, 8), fn=tripled)
        ops.reduce(x, "sum", 1, keepdim=True)
        layer(x).sum().backward()

    step()
    tuner.configure(record="")
    monkeypatch.setattr(binary, "_loaded", {})
    monkeypatch.setattr(warmup, "_ALONE_SECONDS", alone)
    tuner.warmup(path)
    db.write_text("no longer a database")
    monkeypatch.setattr(Binary, "compile", lambda *_: pytest.fail("it compiled"))
    step()


def test_a_warm_up_meets_a_miss_as_a_call_would():
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError, match="conv2d_bwd_weight"):
        tuner.warmup(SAMPLE)


@pytest.mark.gpu
def test_the_workers_leave_a_warm_ups_binaries_in_tritons_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    each = problem(NORM, shape="8x16")
    warmup.compile_all([(NORM, each, NORM.default(each, H100))], H100)
    assert [each.name for each in tmp_path.glob("*/*.cubin")] == ["sum_tiles.cubin"]


def test_the_training_workload_is_read():
    called = {each.target.name for each in read_workload(ROOT / "results/workloads/training.jsonl")}
    assert called == {"conv2d_bwd_weight", "layer_norm", "norm_bwd", "reduce"}
