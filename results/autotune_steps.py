"""The processes of autotune.py: `python autotune_steps.py STEP JSON`. The last line that one prints is its result.

Nothing here imports tuner before a step does, so that its clock covers that.
"""

import contextlib
import functools
import importlib
import itertools
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from wall_clock import seconds_of

SHAPES = [(4096, 4096, 4096), (2048, 768, 3072), (256, 4096, 4096), (128, 11008, 4096), (64, 14336, 4096)]
FOUR = [(128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (64, 128, 64, 4, 4), (64, 64, 128, 4, 4)]
FINALISTS = 8


def config_of(values):
    options = {name: values[name] for name in ("num_warps", "num_stages") if name in values}
    return triton.Config({name: each for name, each in values.items() if name not in options}, **options)


def product(where=None, **values):
    points = (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
    return list(map(config_of, filter(where, points)))


sys.path.append(str(Path(__file__).parents[1] / "examples"))
sys.modules["tuner"] = SimpleNamespace(configs=product, autotune=lambda *_, **__: lambda kernel: kernel)
example = importlib.import_module("matmul")
del sys.modules["tuner"]

NAMES = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"
LISTS = {
    4: [config_of(dict(zip(NAMES, each, strict=True), GROUP=8)) for each in FOUR],
    32: random.Random(0).sample(example.CONFIGS, 32),
    0: example.CONFIGS,
}


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax(x, y, rows, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    start, most, total = tl.program_id(0).to(tl.int64) * COLUMNS, -float("inf"), 0.0
    for column in range(0, COLUMNS, BLOCK):
        values = tl.load(x + start + column + tl.arange(0, BLOCK)).to(tl.float32)
        before, most = most, tl.maximum(most, tl.max(values))
        total = total * tl.exp(before - most) + tl.sum(tl.exp(values - most))
    for column in range(0, COLUMNS, BLOCK):
        at = start + column + tl.arange(0, BLOCK)
        tl.store(y + at, tl.exp(tl.load(x + at).to(tl.float32) - most) / total)


ROW_LISTS = {
    4: product(BLOCK=[2048, 8192], num_warps=[4, 8]),
    24: product(BLOCK=[256, 512, 1024, 2048, 4096, 8192], num_warps=[2, 4, 8, 16]),
}
ROWS = 12208, 8000, 10000, 11008  # of 8,192 bf16 values: 200, 131, 164 and 180 MB


def large_rows(side, count):
    """The seconds of each key's first call of a softmax over two large tensors. The first includes the import."""
    start = time.perf_counter()
    kernel = importlib.import_module(side).autotune(ROW_LISTS[count], key=["rows"])(softmax)
    imported, seconds, timelines = time.perf_counter() - start, [], []
    for rows in ROWS:
        x = torch.randn(rows, 8192, device="cuda", dtype=torch.bfloat16)
        launch = functools.partial(kernel[(rows,)], x, torch.empty_like(x), rows, 8192)
        with watched_jobs() if side == "tuner" else contextlib.nullcontext({}) as jobs:
            seconds.append(seconds_of(launch))
        timelines.append(jobs)
    return {"seconds": [imported + seconds[0], *seconds[1:]], "timeline": timelines[0], "last": timelines[-1]}


def operands(shape):
    m, n, k = shape
    return torch.randn(m, k, device="cuda").bfloat16(), torch.randn(k, n, device="cuda").bfloat16()


def decorated(side, configs):
    """With no reference, as after a change of that one word."""
    return importlib.import_module(side).autotune(configs, key=["M", "N", "K"])(example.matmul_kernel)


def tuning(side, count, shapes=5, starts_cuda=False, only=None):
    """The seconds of each shape's first call, and the positions of the winners. The first includes the import."""
    if starts_cuda:
        torch.zeros(1, device="cuda")
    configs, start = LISTS[count] if only is None else [LISTS[count][only]], time.perf_counter()
    kernel = decorated(side, configs)
    imported, seconds, winners = time.perf_counter() - start, [], []
    for number, (a, b) in enumerate(map(operands, SHAPES[:shapes])):
        with watched_jobs() if side == "tuner" else contextlib.nullcontext({}) as jobs:
            seconds.append(seconds_of(functools.partial(example.matmul, a, b, kernel)))
        if not number:
            timeline = {"import and decoration": [-imported, 0], **jobs, "the call": [0, seconds[0]]}
        winners.append(configs.index(kernel.best_config))
    seconds[0] += imported
    return {"seconds": seconds, "winners": winners, "configs": len(configs), "timeline": timeline, "last": jobs}


@contextlib.contextmanager
def watched_jobs():
    """For each kind of job, when the first began and the last ended."""
    from tuner.workers.worker import Worker

    jobs, start, call = {}, time.perf_counter(), Worker.call

    def watched(worker, timeout, job, *arguments):
        name = (arguments[0] if job.__name__ in ("on_runner", "on_inputs") else job).__name__
        span = jobs.setdefault(name, [time.perf_counter() - start] * 2)
        try:
            return call(worker, timeout, job, *arguments)
        finally:
            span[1] = time.perf_counter() - start

    with patch.object(Worker, "call", watched):
        yield jobs


def operation():
    start = time.perf_counter()
    function = importlib.import_module("tuner.ops").norm_bwd_gamma_beta
    imported = time.perf_counter() - start
    x, statistic = torch.randn(16384, 1024, device="cuda").bfloat16(), torch.rand(16384, 1, device="cuda")
    with watched_jobs() as jobs:
        seconds = seconds_of(lambda: function.tune(x, x.clone(), statistic, statistic.clone(), (0,), quiet=True))
    return {"seconds": [imported + seconds], "timeline": jobs}


def compile_one(at, device):
    """All five shapes share this binary."""
    from tuner import TensorSpec
    from tuner.runtime.triton_api.binary import Binary

    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    target = decorated("tuner", [example.CONFIGS[at]])._target
    arguments = target.arguments((1,), (a, a, a, 4096, 4096, 4096, 4096, 1, 4096, 1), {})
    problem = target.problem(arguments, target.candidates([example.CONFIGS[at]]))
    [launch] = target.plan(problem, target.default(problem, device), device).launches
    Binary(launch, dict.fromkeys("abc", TensorSpec.of(a)), device).compile()


def best(winners):
    """Every config is timed once, the nearest again, and the fastest against the winner by Triton's `do_bench`."""
    from tuner.measure.clock import ColdClock
    from tuner.runtime.devices import running_device
    from tuner.runtime.triton_api.errors import UNFIT

    pinned = [decorated("tuner", [config]) for config in example.CONFIGS]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        device = running_device(torch.device("cuda", 0))
        pool.starmap(compile_one, [(at, device) for at in range(len(example.CONFIGS))], chunksize=1)
    flush, result = torch.zeros(2**26, device="cuda"), {"winner_us": [], "best_us": []}
    for shape, winner in zip(SHAPES, winners, strict=True):
        (a, b), times = operands(shape), {}
        calls = [functools.partial(example.matmul, a, b, kernel) for kernel in pinned]
        for at, call in enumerate(calls):
            with contextlib.suppress(*UNFIT):
                call()
                times[at] = min(ColdClock(call, flush.sum, flush, 1).sample(2))
        near = [at for at, time in times.items() if time < 1.2 * min(times.values())]
        times = {at: statistics.median(ColdClock(calls[at], flush.sum, flush, 1).sample(9)) for at in near}
        samples = {at: [] for at in (*sorted(times, key=times.get)[:FINALISTS], winner)}
        for _ in range(5):
            for at, own in samples.items():
                own.append(triton.testing.do_bench(calls[at], warmup=2, rep=10, return_mode="median"))
        medians = {at: 1000 * statistics.median(own) for at, own in samples.items()}
        result["winner_us"].append(medians[winner])
        result["best_us"].append(min(medians.values()))
    return result


def host():
    """Microseconds of the host for a cached launch: the median of 41 interleaved rounds of 200."""
    importlib.import_module("tuner")
    x, a, grid = torch.ones(1024, device="cuda"), torch.ones(64, 64, device="cuda").bfloat16(), (1,)
    blocks = [triton.Config({"BLOCK": size}) for size in (1024, 2048)]
    arguments = a, a, a.clone(), 64, 64, 64, 64, 1, 64, 1

    def launches(side):
        small, large = sys.modules[side].autotune(blocks, ["n"])(add), decorated(side, LISTS[4])
        return lambda: small[grid](x, x, x, 1024), lambda: large[tiles](*arguments)

    def tiles(meta):
        return (-(-64 // meta["BLOCK_M"]) * -(-64 // meta["BLOCK_N"]),)

    jit, settings = example.matmul_kernel.fn, LISTS[4][-1].all_kwargs() | {"EVEN_K": False}
    plain = lambda: add[grid](x, x, x, 1024, BLOCK=1024), lambda: jit[tiles](*arguments, **settings)
    peers = {"tuner": launches("tuner"), "triton": launches("triton"), "plain": plain}
    samples = {(peer, at): [] for peer in peers for at in range(2)}
    for _ in range(42):
        for (peer, at), own in samples.items():
            call = peers[peer][at]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            own.append(1e6 * (time.perf_counter() - start) / 200)
    return {peer: [statistics.median(samples[peer, at][1:]) for at in range(2)] for peer in peers}


if __name__ == "__main__":
    step = {each.__name__: each for each in (tuning, large_rows, operation, best, host)}[sys.argv[1]]
    print(json.dumps(step(**json.loads(sys.argv[2])) | {"triton_version": triton.__version__}))
