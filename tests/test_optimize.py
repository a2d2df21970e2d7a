"""`tuner optimize` and `tuner run` on whole programs. The interpreter ignores options, so there they vary a block."""

import json
import os
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commanding import Terminal

import tuner

ON_GPU = torch.cuda.is_available()
interpreted = pytest.mark.skipif(ON_GPU, reason="only on the interpreter is the largest block sure to win")

SERVER = """
import enum, multiprocessing, os, sys

def make_kernels():
    global tl, LIMITS, FACTOR, doubled  # the interpreter sees no closure's variables
    import torch, triton, triton.language as tl
    LIMITS = torch.finfo(torch.float32)
    FACTOR = tl.constexpr(2)

    class Mode(enum.IntEnum):
        PLAIN = 0

    @triton.jit
    def doubled(values):
        return values * FACTOR

    @triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
    @triton.jit
    def gather(x, index, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, MODE: tl.constexpr,
               MOST: tl.constexpr = LIMITS.max):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, doubled(tl.load(x + tl.load(index + at, at < n, 0))), at < n)

    def first_is_fastest(call, quantiles):
        return [1.0] * 3

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], ["n"], do_bench=first_is_fastest)
    @triton.jit
    def negate(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, -tl.load(x + at, at < n), at < n)

    return gather, negate, Mode.PLAIN

def work(sizes):
    import torch, triton
    gather, negate, mode = make_kernels()
    for n in sizes:
        x, y, blocks = torch.full((abs(n),), 31337.0) + torch.rand(abs(n)), torch.empty(abs(n)), []
        index = torch.randperm(n) if n > 0 else torch.zeros(n := -n, dtype=torch.int64)
        def grid(meta):
            blocks.append(meta["BLOCK"])
            return (triton.cdiv(n, meta["BLOCK"]),)
        gather[grid](x, index, y, n, 16, MODE=mode, num_warps=2)
        assert torch.equal(y, 2 * x[index])
        print("block", blocks[-1], flush=True)
    negate[lambda meta: (triton.cdiv(60, meta["BLOCK"]),)](x, y, 60)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work, args=[list(map(int, sys.argv[1:]))])
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


def command(*words, code=0, **settings):
    done = subprocess.run(
        [sys.executable, "-m", "tuner", *map(str, words)], capture_output=True, text=True, env=os.environ | settings
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def blocks(done):
    return [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("block ")]


def kernels(file):
    return {kernel["name"]: kernel for kernel in json.loads(file.read_text())["kernels"]}


@interpreted
def test_the_whole_loop_on_a_spawned_worker(db, tmp_path, capsys):
    """A negative size is a warm-up's call, whose indices are all 0."""
    (program := tmp_path / "server.py").write_text(SERVER)
    (private := tmp_path / "temporary").mkdir()
    varied = "--vary", "gather.BLOCK=64,256", "--vary", "gather.ABSENT=1"
    out, sizes = tmp_path / "out.json", (-500, -500, -100, 500, 500)
    done = command("optimize", *varied, "--out", out, program, *sizes, code=2, TMPDIR=str(private))
    assert blocks(done) == [16] * 5 and done.stderr.endswith("gather has no tl.constexpr parameter ABSENT\n")
    gather, negate = kernels(out)["gather"], kernels(out)["negate"]
    line = SERVER.splitlines().index("        gather[grid](x, index, y, n, 16, MODE=mode, num_warps=2)") + 1
    assert (gather["site"], gather["calls"], gather["change"]) == (f"{program}:{line}", 5, {"BLOCK": 256})
    assert gather["same_bits"] and gather["after_us"] < gather["before_us"] / 2 and "warm-up" in gather["reason"]
    assert not negate["change"] and "Triton's choice" in negate["reason"]
    assert "BLOCK=256 for 1 of 2 keys" in done.stdout and "--enforce-eager" in done.stdout
    assert not list(private.glob("tuner-*")) and "31300.0" not in "".join(sqlite3.connect(db).iterdump())

    # The autotuned kernel is a hit too. A varied constexpr holds only for the sizes that it was verified on.
    assert blocks(command("run", program, 500, 502, 100, 500, TUNER_ON_MISS="error")) == [256, 16, 16, 256]
    Terminal(capsys)(f"export {tmp_path}/table.json")
    assert blocks(command("run", "--db", tmp_path / "table.json", program, 500)) == [256]
    program.write_text(SERVER.replace("values * FACTOR", "values * FACTOR * 1"))
    done = command("run", program, 500)
    assert blocks(done) == [16] and "has changed since `tuner optimize`" in done.stderr


LIBRARY = """
import torch, triton, triton.language as tl

@triton.jit
def scale(x, factors, y, lengths, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    for start in range(0, 512, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * 512 + at, at < tl.load(lengths + row), 0.0)
        tl.store(y + row * 512 + at, values * tl.load(factors + row))

def step(lengths):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, factors = torch.randn(2, 512, device=device), torch.tensor([3.0, 5.0], device=device)
    scale[(2,)](x, factors, torch.empty_like(x), torch.tensor(lengths, device=device), BLOCK=32)

if __name__ == "__main__":
    for lengths in ([1, 1], [100, 512], [7, 300]):
        step(lengths)
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    (folder / "scaling.py").write_text(LIBRARY)
    words = "--vary", "scale.BLOCK=256", "--db", folder / "first.db", "--out", folder / "out.html"
    done = command("optimize", *words, folder / "scaling.py", TUNER_RECORD=str(folder / "calls.jsonl"))
    assert "tuner tune --workload" in done.stderr
    return folder


def test_a_kept_recording_has_the_real_calls_and_is_private(recording):
    from safetensors.torch import load_file

    lines = list(map(json.loads, (recording / "calls.jsonl").read_text().splitlines()))
    saved = [load_file(recording / line["values"]) for line in lines]
    assert {tuple(values["lengths"].tolist()) for values in saved} == {(100, 512), (7, 300)}
    assert all(values["factors"].view(torch.float32).tolist() == [3, 5] for values in saved)
    files = [recording / "calls.jsonl", *(recording / "calls.jsonl.tensors").iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert f"{recording}/scaling.py:15" in (recording / "out.html").read_text()


def test_a_kept_recording_is_tuned_checked_and_warmed_up(recording, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run, given = Terminal(capsys), f"--workload {recording}/calls.jsonl --import {recording}/scaling.py"
    winners = run.json(f"tune {given}")
    assert len(winners) == 2 and (ON_GPU or [winner["config"] for winner in winners].count({"BLOCK": 256}) == 1)
    assert {entry["verdict"] for entry in run.json(f"check --strict {given}")} == {"current"}
    sqlite3.connect(os.environ["TUNER_DB"]).executescript("update problems set toolchain = 'triton 3.0'")
    assert {entry["verdict"] for entry in run.json(f"check --strict --max-slowdown 1000 {given}")} == {"ok"}
    tuner.warmup(recording / "calls.jsonl")
    if ON_GPU:
        assert sys.modules["scaling"].scale.device_caches[0][0]


@pytest.mark.skipif("TUNER_TEST_RAY" not in os.environ, reason="needs a Ray instance")
def test_a_kept_recording_is_tuned_on_ray(recording):
    given = "--workload", recording / "calls.jsonl", "--import", recording / "scaling.py"
    winners = json.loads(command("tune", *given, "--ray", os.environ["TUNER_TEST_RAY"], "--json").stdout)
    assert [winner["interpreted"] for winner in winners] == [not ON_GPU] * 2
    assert ON_GPU or {"BLOCK": 256} in [winner["config"] for winner in winners]


ON_THE_GPU = """
import json, sys, torch, triton, triton.language as tl

@triton.jit
def product(a, b, c, N: tl.constexpr):
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, N, 64):
        inner = start + tl.arange(0, 64)
        total = tl.dot(tl.load(a + rows[:, None] * N + inner), tl.load(b + inner[:, None] * N + columns), total)
    tl.store(c + rows[:, None] * N + columns, total)

def make(factor):
    @triton.jit
    def counts_threads(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at) * tl.extra.cuda.num_threads() * factor)
    return counts_threads

counts_threads = make(tl.constexpr(2))

@triton.jit
def only_captured(x):
    tl.store(x + tl.arange(0, 128), 1.0)

torch.manual_seed(0)
a, b, c = (torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16) for _ in range(3))
y = torch.empty_like(a)

def step():
    counts_threads[(256,)](a, y, 16384, num_warps=2)
    return product[lambda meta: (meta["N"] // 128, 16)](a, b, c, 2048, num_warps=8, num_stages=1)

stages = {step().metadata.num_stages for _ in range(4)}
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    stages.add(step().metadata.num_stages)
    only_captured[(1,)](torch.empty(128, device="cuda"))
c.zero_()
for _ in range(100):
    graph.replay()
torch.testing.assert_close(c, a @ b, atol=1, rtol=0.02)
assert torch.equal(y, a * 128)
print(json.dumps(list(stages)))
"""


@pytest.mark.gpu
def test_options_are_found_verified_and_replayed_on_the_gpu(tmp_path):
    (program := tmp_path / "program.py").write_text(ON_THE_GPU)
    done = command("optimize", "--exact", "--out", out := tmp_path / "out.json", program)
    print(done.stdout, done.stderr)
    product, threads, captured = map(kernels(out).get, ("product", "counts_threads", "only_captured"))
    assert (product["calls"], threads["calls"], captured["calls"]) == (104, 104, 100)
    assert product["change"]["num_stages"] > 1 and product["same_bits"]
    assert threads["change"].keys() == {"maxnreg"} or "keeps its num_warps" in threads["reason"]
    assert "CUDA graph" in captured["reason"]
    assert "cuBLAS and CUTLASS" in [other["name"] for other in json.loads(out.read_text())["others"]]
    assert json.loads(command("run", program).stdout) == [product["change"]["num_stages"]]


def test_the_startup_folder_holds_nothing_that_could_hide_a_programs_module():
    assert {file.name for file in Path(tuner.__file__).with_name("startup").glob("*.py")} == {
        "__init__.py",
        "sitecustomize.py",
    }
