"""`tuner bench`: tune the built-in operations, and time them beside eager torch and torch.compile."""

import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from tuner import bench, settings
from tuner.bench.figures import SIDES, Figure, mean_speedup, overview, write_figures
from tuner.bench.timing import fastest_triton, time_ceilings, time_host, time_problem
from tuner.cli.shared import output_file, print_json
from tuner.core.device import INTERPRETER, Device
from tuner.errors import ArgumentError, TuningError
from tuner.measure.host_lock import host_lock
from tuner.registry import target_named
from tuner.runtime.devices import default_location, gpu_id, running_device, toolchain
from tuner.storage.database import Database
from tuner.tuning.display import INTERPRETER_NOTE, compact_table, console, optional
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import default_executor
from tuner.workloads.reading import read_workload

SHAPES = Path(bench.__file__).with_name("shapes.csv")

_UNITS = {"gb_per_s": "TB/s", "ginstructions_per_s": "T instructions/s", "gflop_per_s": "TFLOP/s"}


def run_bench(arguments: Namespace) -> None:
    options, requests, location = Options(seed=0, trials=arguments.trials), _requests(arguments), default_location()
    workload = arguments.workload or str(SHAPES)
    out = arguments.out and output_file(
        "--out", arguments.out, {"the workload": workload, "the database": arguments.db}
    )
    device = running_device(location)
    if not device.is_gpu and not (device == INTERPRETER and arguments.workload):
        raise ArgumentError("bench needs a GPU; to try it without one, give TRITON_INTERPRET=1 and a small --workload")
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as scratch:
        database = arguments.db or f"{scratch}/bench.db"
        outcomes = tune(requests, default_executor(), [location], Database(database), options, quiet=False)
        settings.configure(db=database, on_miss="default")
        try:
            for figure in _measure(requests, outcomes, device, location, compiled=not arguments.no_compile):
                figures.append(figure._replace(device=device.name, toolchain=toolchain(device)))
        finally:
            if out and overview(figures):  # keep the figures measured so far, even after Ctrl-C
                write_figures(out, figures)
    if arguments.json:
        print_json([figure._asdict() for figure in figures])
    else:
        _print(figures, device)
    failures = [str(outcome) for outcome in outcomes if isinstance(outcome, TuningError)]
    failures += [f"{figure.problem}: our result is wrong" for figure in figures if figure[2:4] == ("tuner", "wrong")]
    if failures:
        raise TuningError("\ntuner: ".join(failures))


def _requests(arguments: Namespace) -> list[Request]:
    requests = read_workload(Path(arguments.workload or SHAPES))
    chosen = list(map(target_named, arguments.operations))
    for target in chosen:
        if all(request.target is not target for request in requests):
            source = arguments.workload or "the benchmark"
            raise ArgumentError(f"{source} has no problem of {target.name}; give some with --workload")
    return [request for request in requests if not chosen or request.target in chosen]


def _measure(
    requests: Sequence[Request],
    outcomes: Sequence[Tuned | TuningError],
    device: Device,
    location: torch.device,
    *,
    compiled: bool,
) -> Iterator[Figure]:
    say, seen = console(stderr=True).print, Counter[tuple[str, str]]()
    torch.backends.cudnn.benchmark = True
    with host_lock(gpu_id(location)) if device.is_gpu else nullcontext():
        if device.is_gpu:
            yield from time_ceilings(location)
            yield from time_host(location)
        for number, (request, tuned) in enumerate(zip(requests, outcomes, strict=True), 1):
            if isinstance(tuned, TuningError):
                continue
            seen[key := (request.target.name, request.case.problem.label)] += 1
            label = request.case.problem.label + f" ({seen[key]})" * (seen[key] > 1)  # two layouts can have one label
            say(f"[{number}/{len(requests)}] {label}: timing it beside its peers")
            instance = fastest_triton(request, tuned)
            for figure in list(time_problem(request, instance, device, location, compiled=compiled, say=say)):
                yield figure._replace(problem=label)


def _print(figures: Sequence[Figure], device: Device) -> None:
    out, rows = console(), overview(figures)
    for operation in dict.fromkeys(row["operation"] for row in rows):
        operation_rows = [row for row in rows if row["operation"] == operation]
        table = compact_table(operation)
        table.columns[0].overflow = "fold"
        for heading in (*SIDES, "speed-up", "of ceiling"):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in operation_rows:
            times = (optional("{:,.1f}", row[f"{side}_us"]) for side in SIDES)
            ratios = optional("{:.2f}x", row["speedup_over_peers"]), optional("{:.0%}", row["share_of_ceiling"])
            table.add_row(row["problem"] + (f" (wrong: {row['wrong']})" if row["wrong"] else ""), *times, *ratios)
        table.add_row("geometric mean", *[""] * len(SIDES), optional("{:.2f}x", mean_speedup(operation_rows)))
        out.print(table, soft_wrap=False)
    out.print(f"Microseconds on {device.name} ({toolchain(device)}). The speed-up is over the faster peer.")
    if device.is_gpu:
        rates = (
            f"{figure.problem} {figure.value / 1e3:.3g} {_UNITS[figure.measure]}"
            for figure in figures
            if not figure.operation
        )
        host = {figure.implementation: figure.value for figure in figures if figure.measure == "host_us"}
        out.print(f"Ceilings: {', '.join(rates)}.")
        out.print("A cached sum takes {tuner:.1f} us of the host, and torch.sum {eager:.1f}.".format(**host))
    else:
        out.print(INTERPRETER_NOTE)
