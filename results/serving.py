"""Measure users' kernels as a server runs them: `python results/serving.py OUT.csv`.

Each step runs in a new process. One with `cold` in its name has an empty Triton cache.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

import tuner
from tuner.storage.database import Database

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import attention as example

HEADS, SIZE = 32, 128
LENGTHS = random.Random(0).choices(range(128, 8193), k=200)
COMPARED = LENGTHS[:10]
GIB = 2**30


def tunings():
    return len(Database(os.environ["TUNER_DB"]).winners())


def by_length(name):
    return tuner.autotune(example.CONFIGS, ["N", "D"], name=name)(example.attention_kernel.fn)


def serve(kernel, lengths=LENGTHS):
    """Each call's seconds."""
    memory, seconds = torch.randn(3, HEADS * 8192 * SIZE, device="cuda").bfloat16(), []
    for n in lengths:
        q, k, v = (each[: HEADS * n * SIZE].view(HEADS, n, SIZE) for each in memory)
        torch.cuda.synchronize()
        start = time.perf_counter()
        example.attention(q, k, v, kernel)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def attention_cold(folder):
    """Buckets and `reuse`, each beside a tuning of that very length, by Triton's `do_bench` in turns."""
    kernels, found = {"buckets": example.attention_kernel, "reuse": by_length("reused"), "each": by_length("each")}, {}
    for name, lengths in (("buckets", LENGTHS), ("reuse", LENGTHS), ("each", COMPARED)):
        recording = f"{folder}/calls.jsonl" if name == "buckets" else ""
        tuner.configure(on_miss="reuse" if name == "reuse" else "tune", record=recording)
        before, seconds = tunings(), serve(kernels[name], lengths)
        found |= {f"{name}: tunings": tunings() - before, f"{name}: seconds in all": sum(seconds)}
    tuner.configure(on_miss="reuse")
    ratios = {"buckets": [], "reuse": []}
    for n in COMPARED:
        q, k, v = torch.randn(3, HEADS, n, SIZE, device="cuda").bfloat16()
        times = {name: [] for name in kernels}
        for _ in range(5):
            for name, kernel in kernels.items():
                call = lambda: example.attention(q, k, v, kernel)  # noqa: B023, E731
                times[name].append(triton.testing.do_bench(call, warmup=2, rep=15, return_mode="median"))
        for name, own in ratios.items():
            own.append(statistics.median(times[name]) / statistics.median(times["each"]))
    for name, own in ratios.items():
        found |= {f"{name}: time over each's": statistics.geometric_mean(own), f"{name}: at worst": max(own)}
    return found


def warm_up_cold(folder):
    """On the database and the recording of the step before."""
    tuner.configure(on_miss="error")
    start, compiles = time.perf_counter(), []
    tuner.warmup(f"{folder}/calls.jsonl")
    found = {"warmup: seconds": time.perf_counter() - start}
    triton.knobs.runtime.jit_cache_hook = lambda **about: compiles.append(about)
    before, seconds = tunings(), serve(example.attention_kernel)
    after = {"compiles": len(compiles), "tunings": tunings() - before, "longest call in ms": 1000 * max(seconds)}
    return found | {f"after warmup: {name}": value for name, value in after.items()}


# The last config makes an illegal access.
PAGED = [*tuner.configs(BLOCK=[256, 1024], AWAY=[0], num_warps=[4, 8]), triton.Config({"BLOCK": 512, "AWAY": 2**44})]
PAGE = 2**15


@tuner.autotune(PAGED, [])
@triton.jit
def gather_pages(cache, pages, out, PAGE: tl.constexpr, BLOCK: tl.constexpr, AWAY: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(cache + tl.load(pages + tl.program_id(0)) * PAGE + at)
    tl.store(out + tl.program_id(0) * PAGE + at + AWAY, values)


@tuner.autotune(PAGED, [])
@triton.jit
def add_to_rows(pool, rows, x, PAGE: tl.constexpr, BLOCK: tl.constexpr, AWAY: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = pool + tl.load(rows + tl.program_id(0)) * PAGE + at
    tl.store(row, tl.load(row) + tl.load(x + tl.program_id(0) * PAGE + at + AWAY))


def large_step(kernel, size, count):
    """A page's checksum stands for its values. The count of pages that differ from what is expected must be 0."""
    large = torch.empty(size * GIB // PAGE // 2, PAGE, dtype=torch.bfloat16, device="cuda").normal_()
    rows, small = torch.randperm(len(large), device="cuda")[:count], torch.randn_like(large[:count])
    sums, expected = large.view(torch.int64).sum(1), large[rows]
    if kernel is add_to_rows:
        sums[rows] = (expected + small).view(torch.int64).sum(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    kernel[lambda meta: (len(rows), PAGE // meta["BLOCK"])](large, rows, small, PAGE)
    torch.cuda.synchronize()
    name, seconds = f"{size} GiB, {kernel.base_fn.__name__}", time.perf_counter() - start
    wrong = (large.view(torch.int64).sum(1) != sums).sum() + (kernel is gather_pages and (small != expected).sum())
    timed = sum(each[0] < float("inf") for each in kernel.configs_timings.values())
    return {f"{name}: seconds": seconds, f"{name}: configs timed": timed, f"{name}: wrong": int(wrong)}


# Each step's function, and the name of its database.
STEPS = {
    "attention_cold": (attention_cold, "attention"),
    "warm_up_cold": (warm_up_cold, "attention"),
    "large_read_cold": (lambda _: large_step(gather_pages, 60, 512), "large"),
    "large_written_cold": (lambda _: large_step(add_to_rows, 30, 4), "large"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    arguments, found, cache = parser.parse_args(), {}, "cache"
    with tempfile.TemporaryDirectory() as folder:
        for step in arguments.only:
            cache = step if "cold" in step else cache
            settings = {"TRITON_CACHE_DIR": f"{folder}/{cache}", "TUNER_DB": f"{folder}/{STEPS[step][1]}.db"}
            command = [sys.executable, __file__, "--step", step, folder]
            done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
            print(f"{step}: {done.stdout}", end="")
            if not done.returncode:
                found |= json.loads(done.stdout.splitlines()[-1])
                with arguments.out.open("w", newline="") as file:
                    rows = [(name, f"{value:.4g}") for name, value in found.items()]
                    csv.writer(file, lineterminator="\n").writerows([("measure", "value"), *rows])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        print(json.dumps(STEPS[sys.argv[2]][0](sys.argv[3])))
    else:
        main()
