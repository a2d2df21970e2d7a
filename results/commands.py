"""Time `tuner --help`, and `tuner report` on a large database: `python results/commands.py OUT.csv`.

The database is made up. It has the built-in operations' own problems and instances, and a long reason of its own for
each tenth trial.
"""

import argparse
import csv
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from sqlalchemy import create_engine, insert

from tuner.core.space import ValidInstances
from tuner.history.history import problem_key
from tuner.registry import target_named
from tuner.runtime.devices import default_location, tuning_device
from tuner.storage import schema
from tuner.storage.database import Database
from tuner.workloads.flags import problem_from_texts

PROBLEMS, TRIALS = 1000, 100
DEVICE = tuning_device(default_location())
SHAPES = {
    "norm_bwd_gamma_beta": {"shape": "{}x1024"},
    "reduce": {"shape": "{}x1024", "dims": "0"},
    "transfer": {"shape": "{}x1024", "permute": "1,0"},
    "pairwise_distance": {"shape": "{}x1024x128"},
    "conv2d_bwd_weight": {"shape": "{}x64x28x28", "weight_shape": "64x64x3x3"},
}


def fill(path: Path) -> None:
    chance, keys, trials, winners = random.Random(0), [], [], []
    for name, flags in SHAPES.items():
        target = target_named(name)
        own = [
            problem_from_texts(target, flags | {"shape": flags["shape"].format(64 * size)})
            for size in range(1, PROBLEMS // len(SHAPES) + 1)
        ]
        valid = [each for each in chance.sample(ValidInstances(target, own[-1], DEVICE), 1000) if each.config]
        for problem in own:
            keys.append(problem_key(target, problem, DEVICE))
            floor, timed = problem.min_bytes / 3e6, []
            for at, instance in enumerate(chance.sample(valid, TRIALS)):
                row = {"problem_id": len(keys), "instance": instance.name}
                fingerprint = str(target.fingerprint(problem, instance, DEVICE))
                row |= {"fingerprint": fingerprint, "time_us": None, "reason": None}
                if at % 10 == 9:
                    row |= {"status": "compile_error", "reason": "".join(chance.choices(string.ascii_letters, k=400))}
                else:
                    timed.append(row := row | {"status": "ok", "time_us": 2 + floor * (1 + chance.expovariate(1))})
                trials.append(row | {"search": 1, "stage": "search", "elapsed_s": at / 30})
            best = min(timed, key=lambda row: row["time_us"])
            times = {"spread_us": 0.1, "default_us": timed[0]["time_us"], "torch_us": 5 + 2 * floor}
            winners.append(best | times | {"ceiling_bytes_per_s": 3e12})
    Database(str(path)).begin([])
    with create_engine(f"sqlite:///{path}").begin() as connection:
        connection.execute(insert(schema.problems), list(map(asdict, keys)))
        connection.execute(insert(schema.trials), trials)
        connection.execute(insert(schema.winners), winners)


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tuner", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        database, page = Path(folder, "large.db"), Path(folder, "report.html")
        fill(database)
        figures = {
            "help_s": statistics.median(seconds("--help") for _ in range(5)),
            "report_s": seconds("report", "--db", database, "--out", page),
            "report_mb": page.stat().st_size / 1e6,
            "problems": PROBLEMS,
            "trials": PROBLEMS * TRIALS,
            "cores": len(os.sched_getaffinity(0)),
        }
    with out.open("w", newline="") as file:
        rows = [("measure", "value"), *((name, round(value, 3)) for name, value in figures.items())]
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(out.read_text())


if __name__ == "__main__":
    main()
