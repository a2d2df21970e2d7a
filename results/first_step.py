"""Measure the first step of an autotuned library: `python results/first_step.py OUT.csv`.

Each run is a new process. It needs mamba-ssm and fla-core, whose backward pass on Hopper needs Triton 3.7.1 or later.
Rows that the file holds are kept, unless they are measured again.
"""

import argparse
import csv
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import library_steps
import torch
from optimize import difference
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench
from wall_clock import seconds_of

LIBRARIES = "fla_delta", "mamba2"
MOST_SECONDS = 120  # for all keys to be tuned in the background


def made(library, *, patched):
    if patched:
        import tuner

        tuner.patch()
    torch.manual_seed(0)
    return getattr(library_steps, library)()


def gpu_us(step):
    return sum(library_steps.gpu_times(step).values())


def tuned_keys():
    from tuner.storage.database import Database

    return len(Database(os.environ["TUNER_DB"]).winners())


def our_launches(step):
    """Run a step. Returns its results, and each autotuned launch's kernel, config and plain call with no config."""
    from tuner.targets.kernel.autotuned import Autotuned

    launches, launcher = [], Autotuned.__getitem__

    def launch(kernel, grid, /, *args, **kwargs):
        launcher(kernel, grid)(*args, **kwargs)
        launches.append((kernel, kernel.best_config, partial(kernel.fn[grid], *args, **kwargs)))

    with patch.object(Autotuned, "__getitem__", lambda kernel, grid: partial(launch, kernel, grid)):
        return step(), launches


def stored_over_alone(launches):
    """Return each winner's stored time, over what `do_bench` gives for its plain launch with the same arguments.

    That is the least of several medians, since a host that falls behind the GPU makes one too long.
    """
    ratios = []
    for kernel, config, plain in {launch[0]: launch for launch in launches}.values():
        if hasattr(kernel, "configs_timings"):
            alone = min(do_bench(partial(plain, **config.all_kwargs()), rep=20, return_mode="median") for _ in range(5))
            ratios.append(kernel.configs_timings[config][0] / alone)
            print(
                f"{kernel.base_fn.__name__}: {1000 * alone * ratios[-1]:.1f} of {1000 * alone:.1f} us", file=sys.stderr
            )
    return ratios


def as_graph(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def one_config(library, _):
    """Triton, with the first config that runs of each pruned list, and no timing."""
    bench, settled = Autotuner._bench, []

    def first_that_runs(kernel, *args, **kwargs):
        if settled and settled[-1] is kernel.nargs:
            return [math.inf] * 3
        kernel.do_bench = lambda call, quantiles: [call(), [0, 0, 0]][1]
        if (times := bench(kernel, *args, **kwargs))[0] == 0:
            settled[:] = [kernel.nargs]
        return times

    Autotuner._bench = first_that_runs
    return {"seconds": seconds_of(made(library, patched=False))}


def tune(library, _):
    return {"seconds": seconds_of(step := made(library, patched=True)), "keys": tuned_keys(), "GPU us": gpu_us(step)}


def background(library, keys):
    """The steps follow each other with no pause, until there are as many winners as under `tune`."""
    step, started, later = made(library, patched=True), time.monotonic(), []
    first = seconds_of(step)
    while tuned_keys() < keys and time.monotonic() < started + MOST_SECONDS:
        later += [seconds_of(step) for _ in range(20)]
    found = {"seconds": first, "seconds until all are tuned": time.monotonic() - started, "keys": tuned_keys()}
    print("longest steps:", *(f"{each:.2f}" for each in sorted(later)[-16:]), file=sys.stderr)
    return found | {"longest later step": max(later), "GPU us": gpu_us(step)}


def first_step(library, _, *, patched):
    return {"seconds": seconds_of(made(library, patched=patched))}


def triton_picks(library, _):
    """Let Triton tune, and save the step's results and the config of each launch beside the database."""
    step, picks, run = made(library, patched=False), [], Autotuner.run

    def noted(kernel, *args, **kwargs):
        run(kernel, *args, **kwargs)
        picks.append(kernel.best_config.all_kwargs())

    found = {"seconds": seconds_of(step)}
    with patch.object(Autotuner, "run", noted):
        torch.save(([tensor.detach() for tensor in step()], picks), f"{os.environ['TUNER_DB']}.pt")
    return found


def beside_triton(library, _):
    """Compare the results with Triton's, and time both configs in turns wherever it picked another."""
    results, launches = our_launches(made(library, patched=True))
    (expected, picks), ratios = torch.load(f"{os.environ['TUNER_DB']}.pt"), [1]
    found = {"difference": difference([tensor.detach() for tensor in results], expected), "launches": len(picks)}
    for (kernel, config, plain), pick in zip(launches, picks, strict=True):
        if config.all_kwargs() != pick:
            calls = [as_graph(partial(plain, **settings)) for settings in (config.all_kwargs(), pick)]
            turns = [[do_bench(call, warmup=2, rep=10, return_mode="median") for call in calls] for _ in range(9)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            ratios.append(ours / theirs)
            print(f"{kernel.base_fn.__name__}: {1000 * ours:.1f} and {1000 * theirs:.1f} us", file=sys.stderr)
    if library == "fla_delta":  # it passes its own `do_bench`
        stored = stored_over_alone(launches)
        found |= {"least stored over alone": min(stored), "most stored over alone": max(stored)}
    return found | {"other picks": len(ratios) - 1, "most time over Triton's": max(ratios)}


# Each run's function, and the run whose compile cache and database it has.
RUNS = {
    "one_config": (one_config, "one_config"),
    "tune": (tune, "tune"),
    "background": (background, "background"),
    "second_process": (partial(first_step, patched=True), "tune"),
    "triton_with_our_binaries": (triton_picks, "tune"),
    "beside_triton": (beside_triton, "tune"),
    "triton_second_process": (partial(first_step, patched=False), "tune"),
}


def read(path):
    rows = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    return {tuple(row[:3]): row[3] for row in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--folder", help="one in which the caches and databases are left")
    arguments = parser.parse_args()
    with nullcontext(arguments.folder) if arguments.folder else tempfile.TemporaryDirectory() as folder:
        for library, run in itertools.product(arguments.libraries, arguments.only):
            if run.endswith("second_process") and library != "fla_delta":  # only fla has Triton keep its results
                continue
            place, keys = f"{folder}/{library}-{RUNS[run][1]}", read(arguments.out).get((library, "tune", "keys"), "0")
            settings = {"TRITON_CACHE_DIR": place, "TUNER_DB": f"{place}.db"}
            settings["TUNER_ON_MISS"] = "background" if run == "background" else "tune"
            command = [sys.executable, __file__, "--run", run, library, keys]
            done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
            print(library, run, done.stdout, end="")
            if not done.returncode:
                found = json.loads(done.stdout.splitlines()[-1])
                rows = read(arguments.out) | {(library, run, name): f"{value:.4g}" for name, value in found.items()}
                with arguments.out.open("w", newline="") as file:
                    table = [("library", "run", "measure", "value"), *((*key, value) for key, value in rows.items())]
                    csv.writer(file, lineterminator="\n").writerows(table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        print(json.dumps(RUNS[sys.argv[2]][0](sys.argv[3], int(sys.argv[4]))))
    else:
        main()
