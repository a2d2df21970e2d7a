"""Measure `tuner moe` on the installed engines from a cold cache: `python results/moe.py OUT.csv [RUN ...]`.

A new process then times the configs that it chose beside the engine's own. The rows of other runs are kept.
"""

import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import triton

QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "moe_intermediate_size": 768}
SCHEMES = {"bf16": ["--dtype", "bf16"], "fp8": ["--dtype", "fp8_w8a8", "--block-shape", "128,128"]}
RUNS = [f"{engine}-{scheme}" for engine in ("vllm", "sglang") for scheme in SCHEMES]
COLUMNS = "run", "tokens", "ours", "file", "default", "device"
TURNS = 7


def words_of(run, folder):
    engine, scheme = run.split("-")
    return ["moe", folder, "--for", engine, "--tp", "2", *SCHEMES[scheme], "--out", f"{folder}/out", "--json"]


def replayer(moe, layer, choice):
    """Return a call that replays a layer's two products as a CUDA graph."""
    configs, graph = moe.launched(layer, choice), torch.cuda.CUDAGraph()
    for context in (nullcontext(), torch.cuda.graph(graph)):
        with context:
            _ = [moe.launcher(layer, product, config) for product, config in enumerate(configs)]
    return graph.replay


def timed_again(run, folder):
    """Time each side as a CUDA graph, by Triton's `do_bench`. Sides with the same configs are timed once."""
    from tuner.cli.grammar import make_parsers
    from tuner.cli.moe_layer import engine_of
    from tuner.cli.routing import uniform_routing
    from tuner.recipes.moe.engine import nearest
    from tuner.recipes.moe.tuning import MoeTuner

    moe = MoeTuner(engine := engine_of(make_parsers()[0].parse_args(words_of(run, folder))), None)
    shipped = engine.installed()
    for row in json.loads(Path(folder, "answer.json").read_text())["tokens"]:
        count = row["tokens"]
        choices = {"ours": tuple(row["configs"]), "default": (engine.default(count),)}
        if row["installed_us"]:
            choices["file"] = tuple(nearest(table or shipped[0], count) for table in shipped)
        layer = moe.layer(uniform_routing(engine.model, count), choices.values())
        names = {side: json.dumps(moe.launched(layer, choice), sort_keys=True) for side, choice in choices.items()}
        calls = {names[side]: replayer(moe, layer, choice) for side, choice in choices.items()}
        samples = {name: [] for name in calls}
        for _, name in itertools.product(range(TURNS), calls):
            samples[name].append(1000 * triton.testing.do_bench(calls[name], warmup=1, rep=6, return_mode="median"))
        yield (
            count,
            *(f"{statistics.median(samples[names[side]]):.1f}" if side in names else "" for side in COLUMNS[2:5]),
        )


def measured(run, folder):
    Path(folder, "config.json").write_text(json.dumps(QWEN))
    output = partial(subprocess.check_output, env=os.environ | {"TRITON_CACHE_DIR": folder}, text=True)
    start = time.perf_counter()
    answer = output([sys.executable, "-m", "tuner", *words_of(run, folder), "--db", f"{folder}/moe.db"])
    rows = [("seconds", f"{time.perf_counter() - start:.0f}", "", "")]
    Path(folder, "answer.json").write_text(answer)
    found, device = json.loads(output([sys.executable, __file__, "--time", run, folder]))
    return [(run, *row, device) for row in rows + found]


def main(out, *runs):
    path = Path(out)
    rows = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    for run in runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            found = measured(run, folder)
        print(run, *("/".join(map(str, row[1:-1])) for row in found), flush=True)
        rows = [*(row for row in rows if row[0] != run), *found]
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


if __name__ == "__main__":
    if sys.argv[1] == "--time":
        print(json.dumps([list(timed_again(*sys.argv[2:])), torch.cuda.get_device_name()]))
    else:
        main(*sys.argv[1:])
