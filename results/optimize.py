"""Measure what `tuner optimize` gains on published kernels: `python results/optimize.py OUT.csv [PART ...]`.

The parts are the groups of library_steps.py, and decoder.py. Each starts with an empty database and empty caches, and
is timed before and after in new processes. The file's rows of other parts are kept.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
PARTS = ("steps", "others", "attention", "decoder")
DECODER_SECONDS = 60
TUNER = (sys.executable, "-m", "tuner")


def run(folder, cache, *command):
    """Run a command with the folder's database and one of its compile caches. Returns its output and its start."""
    settings, started = {"TRITON_CACHE_DIR": f"{folder}/{cache}", "TUNER_DB": f"{folder}/tuner.db"}, time.time()
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout, started


def optimize(folder, *words):
    """Print the table of `tuner optimize`, and return its JSON and its seconds."""
    output, started = run(folder, "tuned", *TUNER, "optimize", "--out", f"{folder}/out.json", *words)
    seconds = time.time() - started
    print(output, flush=True)
    return json.loads(Path(folder, "out.json").read_text()), seconds


def difference(tensors, others):
    """Return the largest relative RMS difference between two lists of tensors."""
    pairs = ((tensor.float(), other.float()) for tensor, other in zip(tensors, others, strict=True))
    return max(float((tensor - other).norm() / other.norm()) for tensor, other in pairs)


def group_rows(group, folder):
    script = HERE / "library_steps.py"
    _, started = run(folder, "plain", sys.executable, script, group, f"{folder}/before.pt")
    result, seconds = optimize(folder, script, group)
    run(folder, "tuned", *TUNER, "run", script, group, f"{folder}/after.pt")
    before, after = (torch.load(f"{folder}/{name}.pt") for name in ("before", "after"))
    kernels = {kernel["name"] for kernel in result["kernels"]}
    for step in before["times"]:
        times = [side["times"][step] for side in (before, after)]
        yield step, "Triton's kernels, us", *(sum(side.get(name, 0) for name in kernels) for side in times)
        yield step, "all kernels, us", *(sum(side.values()) for side in times)
        yield step, "difference", 0, difference(after["results"][step], before["results"][step])
    yield "all", "seconds (after: with tuner optimize)", before["ended"] - started, seconds


def decoder_rows(folder):
    def served(*command):
        return json.loads(run(folder, "tuned", *command)[0].splitlines()[0])

    script = HERE / "decoder.py"
    before = served(sys.executable, script, "eager", "graphs")
    times = served(sys.executable, script, "graphs", "--passes", "2", "--profile")["kernels"]
    profiled = served(*TUNER, "profile", "--out", f"{folder}/profile.json", script, "graphs", "--passes", "2")
    yield "graphs", "tokens per second (after: under tuner profile)", before["graphs"], profiled["graphs"]
    for kernel in json.loads(Path(folder, "profile.json").read_text())["kernels"]:
        share = times[kernel["name"]] / sum(times.values())
        yield kernel["name"], "share (before: torch's profiler; after: tuner profile)", share, kernel["share"]
    result, _ = optimize(folder, "--seconds", str(DECODER_SECONDS), script, "eager", "--passes", "1")
    yield "eager", "expected gain", 1, result["expected_gain"]
    for mode, rate in served(*TUNER, "run", script, "eager", "graphs").items():
        yield mode, "tokens per second", before[mode], rate


def main(out, *parts):
    path, card = Path(out), torch.cuda.get_device_name()
    rows = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    for part in parts or PARTS:
        rows = [row for row in rows if row[0] != part]
        with tempfile.TemporaryDirectory() as folder:
            for case, measure, *figures in decoder_rows(folder) if part == "decoder" else group_rows(part, folder):
                rows.append([part, case, measure, *(f"{figure:.5g}" for figure in figures), card])
                print(*rows[-1][1:-1], sep=" | ", flush=True)
        with path.open("w", newline="") as file:
            heading = "part", "case", "measure", "before", "after", "device"
            csv.writer(file, lineterminator="\n").writerows([heading, *rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
