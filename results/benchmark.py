"""Tune the built-in operations from a cold cache, then time them beside eager torch and torch.compile.

    python results/benchmark.py results/h100.csv

The CSV has one measurement a row. docs/benchmarks.md gives the method.
"""

import argparse
import csv
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tuner
from tuner import ops
from tuner.cli.workload import read_workload
from tuner.measure.ceiling import ceiling
from tuner.measure.clock import GraphClock, copies_to_overflow_cache, interleave, spread, time_once
from tuner.measure.compare import mismatch
from tuner.registry.operation import as_tuple
from tuner.runtime.devices import running_device, toolchain
from tuner.storage.database import Database
from tuner.tuning.entries import describe
from tuner.tuning.run import Request
from tuner.tuning.shipped import SWITCH

HERE = Path(__file__).parent
WORKLOADS = {
    "norm_bwd_gamma_beta": HERE.parent / "examples/models.csv",
    "reduce": HERE / "workloads/reduce.csv",
    "transfer": HERE / "workloads/transfer.csv",
    "pairwise_distance": HERE / "workloads/pairwise_distance.csv",
    "conv2d_bwd_weight": HERE / "workloads/conv2d_bwd_weight.csv",
}
COLUMNS = ("operation", "problem", "implementation", "measure", "value", "instance", "device", "toolchain")
GPU = torch.device("cuda", 0)
ROUNDS = 25
GRAPH_US = 2000

Row = dict[str, Any]


def calls(name: str, problem: Any) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]:
    """Ours, what an eager program would call, and what torch.compile is given. Each takes the inputs in order."""
    if name == "pairwise_distance":
        return ops.pairwise_distance, partial(torch.cdist, p=1), lambda a, b: (a[:, None] - b[None]).abs().sum(2)
    if name == "conv2d_bwd_weight":

        def gradient(x: torch.Tensor, dy: torch.Tensor, **forced: str) -> torch.Tensor:
            window = problem.stride, problem.padding, problem.dilation, problem.groups
            return ops.conv2d_bwd_weight(x, problem.weight_shape, dy, *window, **forced)

        # Inductor has no kernel of its own for it, and calls cuDNN too.
        return gradient, partial(ops.conv2d_bwd_weight.operation.eager, problem), None
    if name == "norm_bwd_gamma_beta":

        def expression(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            dy, x, mean, inv_std = (each.float() for each in inputs)
            return (dy * (x - mean) * inv_std).sum(0).bfloat16(), dy.sum(0).bfloat16()

        native = partial(ops.norm_bwd_gamma_beta.operation.eager, problem)
        return partial(ops.norm_bwd_gamma_beta, dims=problem.dims), native, expression
    if name == "reduce":
        dims = problem.dims
        ours = partial(ops.reduce, kind=problem.kind, dims=dims, return_index=problem.return_index)
        peers = {"sum": lambda x: x.sum(dims), "max": lambda x: x.amax(dims), "argmax": lambda x: x.argmax(dims[0])}
        peer = peers["argmax" if problem.return_index else problem.kind]
        return ours, peer, peer
    return ops.transfer, lambda src: src.contiguous(), lambda src: src.contiguous()


def tune_cold(workload: Path, database: str) -> float:
    """Seconds for the whole command, with an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        command = [sys.executable, "-m", "tuner", "tune", "--workload", str(workload), "--db", database, "--seed", "0"]
        subprocess.run(command, env={**os.environ, "TRITON_CACHE_DIR": cache}, check=True)
        return time.perf_counter() - start


def fastest_triton(request: Request, database: str) -> tuple[str, bool]:
    """The fastest Triton instance of the final, and whether it is the stored winner. Otherwise torch won."""
    catalogue, store = request.catalogue, Database(database)
    subject = describe(catalogue, request.problem, running_device(GPU))
    [(_, winner)] = store.winners(subject)
    if winner.instance != "torch":
        return winner.instance, True
    trials = store.history(subject, list(catalogue.fingerprints.values())).trials
    finalists = [t for t in trials if t.stage == "final" and t.time_us and t.instance != "torch"]
    return min(finalists, key=lambda trial: trial.time_us).instance, False


def measure(request: Request, database: str) -> Iterator[Row]:
    operation, problem = request.catalogue.operation, request.problem
    about = {"operation": operation.name, "problem": problem.label}
    instance, won = fastest_triton(request, database)
    ours, eager, expression = calls(operation.name, problem)
    torch.compiler.reset()
    functions = {"tuner": ours if won else partial(ours, instance=instance), "eager": eager}
    if expression:
        functions["compiled"] = torch.compile(expression, mode="max-autotune-no-cudagraphs", dynamic=False)
    copies = [problem.make_inputs(GPU) for _ in range(copies_to_overflow_cache(problem.min_bytes, GPU))]
    expected = as_tuple(operation.reference(problem, **copies[0]))
    # As a model passes them: a broadcast dim has length 1.
    inputs = [[t[tuple(slice(None if s else 1) for s in t.stride())] for t in each.values()] for each in copies]
    for name, function in functions.items():
        for actual, wanted in zip(reversed(as_tuple(function(*inputs[0]))), reversed(expected), strict=False):
            if fault := mismatch(actual, wanted, exact=False):
                print(f"WRONG: {problem.label}: the result of {name} {fault}")
                yield about | {"implementation": name, "measure": "wrong", "value": 1}

    floor = 1e6 * problem.min_bytes / ceiling(operation, problem, GPU)
    turns = math.ceil(GRAPH_US / (floor * len(inputs)))
    graphs = {name: [partial(function, *each) for each in inputs] * turns for name, function in functions.items()}
    # One call of `torch.cdist` outlasts the others' whole graphs, and would let the GPU cool between their replays.
    once = {name: min(time_once(each[0]) for _ in range(2)) for name, each in graphs.items()}
    long = {name: graphs.pop(name)[:1] for name in functions if once[name] > GRAPH_US}
    times = dict(zip(graphs, interleave([GraphClock(each) for each in graphs.values()], ROUNDS), strict=True))
    times |= {name: GraphClock(each).sample(5) for name, each in long.items()}
    yield about | {"measure": "bytes", "value": problem.min_bytes}
    yield about | {"implementation": "ceiling", "measure": "time_us", "value": floor}
    for name, samples in times.items():
        row = about | {"implementation": name, "instance": instance if name == "tuner" else ""}
        yield row | {"measure": "time_us", "value": statistics.median(samples)}
        yield row | {"measure": "spread_us", "value": spread(samples)}


def host_times() -> Iterator[Row]:
    """The time that the CPU spends in a cached call. The GPU keeps up, so no call waits for it."""
    x = torch.randn(64, 64, device=GPU)
    functions = {"tuner": lambda: ops.reduce(x, "sum", dims=(1,)), "eager": lambda: torch.sum(x, dim=(1,))}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    tuner.configure(on_miss="default")
    for _ in range(ROUNDS):
        for name, function in functions.items():
            function()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(500):
                function()
            samples[name].append((time.perf_counter() - start) / 500 * 1e6)
    for name, each in samples.items():
        about = {"operation": "reduce", "problem": "sum 64x64 fp32 dims 1", "implementation": name}
        yield about | {"measure": "host_us", "value": statistics.median(each)}


def print_summary(rows: list[Row]) -> None:
    value = {(r["operation"], r.get("problem"), r.get("implementation"), r["measure"]): r["value"] for r in rows}
    for operation in dict.fromkeys(row["operation"] for row in rows if row["measure"] == "tune_s"):
        print(f"\n| {operation} | MiB | tuner | eager | compiled | speed-up | of ceiling |\n{'| --- ' * 7}|")
        speedups = []
        for problem in (r["problem"] for r in rows if r["operation"] == operation and r["measure"] == "bytes"):
            names = "tuner", "eager", "compiled", "ceiling"
            ours, eager, compiled, floor = (value.get((operation, problem, name, "time_us"), 0) for name in names)
            speedups.append(min(eager, compiled or eager) / ours)
            size = value[operation, problem, None, "bytes"] / 2**20
            times = f"{ours:.1f} | {eager:.1f} | {format(compiled, '.1f') if compiled else '-'}"
            print(f"| {problem} | {size:.0f} | {times} | {speedups[-1]:.2f}x | {floor / ours:.1%} |")
        seconds = value[operation, None, "tuner", "tune_s"]
        print(f"geometric mean {statistics.geometric_mean(speedups):.3f}x, tuned in {seconds:.1f} s")
    print(
        "host time:", ", ".join(f"{r['implementation']} {r['value']:.2f} us" for r in rows if r["measure"] == "host_us")
    )


def write(path: Path, rows: list[Row]) -> None:
    device = running_device(GPU)
    where = {"device": device.name, "toolchain": toolchain(device)}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | where | {"value": round(row["value"], 3)} for row in rows)


def main() -> None:
    os.environ[SWITCH] = ""  # the shipped tables would give these searches a head start
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the operations to measure"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")
    torch.backends.cudnn.benchmark = True
    rows = list(host_times())
    with tempfile.TemporaryDirectory() as folder:
        database = f"{folder}/tuner.db"
        tuner.configure(db=database, on_miss="error")
        for name in arguments.only:
            seconds = tune_cold(WORKLOADS[name], database)
            rows.append({"operation": name, "implementation": "tuner", "measure": "tune_s", "value": seconds})
            for request in read_workload(WORKLOADS[name]):
                rows += measure(request, database)
            write(arguments.out, rows)
    print_summary(rows)


if __name__ == "__main__":
    main()
