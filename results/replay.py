"""Replay each sampler over folders of recorded spaces, and give the share of the optimum that it reaches.

    python results/replay.py FOLDER [FOLDER ...] --out results/replay.csv

The CSV has a row for each space, sampler and seed. docs/benchmarks.md gives the method.
"""

import argparse
import csv
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tuner.cli.spaces import read_space
from tuner.search.replay import CORES, replay

BUDGETS = (32, 64)


def measure(path: Path, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    recording, rows = read_space(path), []
    optimum = np.nanmin(np.concatenate(list(recording.values())))
    for sampler in arguments.samplers:
        for seed in range(arguments.seeds):
            row = {"folder": path.parent.name, "space": path.stem, "sampler": sampler, "seed": seed}
            for trials in BUDGETS:
                start = time.process_time()
                tried = replay(recording, sampler, seed, trials=trials, stops_early=False, cores=arguments.cores)
                row["ask_ms"] = round((time.process_time() - start) / len(tried) * 1e3, 2)
                row[f"share_{trials}"] = round(optimum / min(filter(None, tried.values()), default=np.inf), 4)
            rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, help="each holds recorded spaces as CSV")
    parser.add_argument("--out", type=Path, required=True, help="the CSV to write")
    parser.add_argument("--samplers", nargs="+", default=["gp", "tpe", "random"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cores", type=int, default=CORES, help="compiles in a round")
    arguments = parser.parse_args()
    paths = [path for folder in arguments.folders for path in sorted(folder.glob("*.csv"))]
    if not paths:
        raise SystemExit("found no CSV file in those folders")
    with ProcessPoolExecutor() as processes:
        rows = [row for own in processes.map(partial(measure, arguments=arguments), paths) for row in own]
    with arguments.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
