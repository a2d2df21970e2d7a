"""Measure `tuner.autotune` beside `triton.autotune` on the matmul of examples/: `python results/autotune.py OUT.csv`.

Each step is a new process of autotune_steps.py, with an empty database and an empty Triton cache unless it names those
of an earlier step. Rows of another Triton version that the file holds are kept.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

SHAPES = "4096x4096x4096", "2048x768x3072", "256x4096x4096", "128x11008x4096", "64x14336x4096"

# Each one's function, its arguments from the results so far, and the step whose cache and database it has.
STEPS = {
    "tuner_4": ("tuning", lambda _: {"side": "tuner", "count": 4}, None),
    "triton_4": ("tuning", lambda _: {"side": "triton", "count": 4}, None),
    "tuner_late": ("tuning", lambda _: {"side": "tuner", "count": 4, "shapes": 1, "starts_cuda": True}, None),
    "tuner_hit": ("tuning", lambda _: {"side": "tuner", "count": 4, "shapes": 1}, "tuner_4"),
    "triton_hit": ("tuning", lambda _: {"side": "triton", "count": 4, "shapes": 1, "only": 0}, "triton_4"),
    "host": ("host", lambda _: {}, "tuner_4"),
    "tuner_32": ("tuning", lambda _: {"side": "tuner", "count": 32, "shapes": 1}, None),
    "triton_32": ("tuning", lambda _: {"side": "triton", "count": 32}, None),
    "tuner_all": ("tuning", lambda _: {"side": "tuner", "count": 0}, None),
    "best": ("best", lambda known: {"winners": known["tuner_all"]["winners"]}, "tuner_all"),
    **{
        f"{side}_rows_{count}": ("large_rows", lambda _, given={"side": side, "count": count}: given, None)
        for count in (4, 24)
        for side in ("tuner", "triton")
    },
    "operation": ("operation", lambda _: {}, None),
}


def rows(known):
    """Those whose steps have run."""

    def seconds(step):
        return known[step]["seconds"]

    def estimates():
        """Along the line through Triton's times for 4 configs and for 32."""
        pairs = zip(seconds("triton_4"), seconds("triton_32"), strict=True)
        return [few + (more - few) * (known["tuner_all"]["configs"] - 4) / 28 for few, more in pairs]

    def spans():
        return zip(*((name, *span) for name, span in known["tuner_4"]["timeline"].items()), strict=True)

    def large(count):
        return ("200 MB", "131 MB", "164 MB", "180 MB"), seconds(f"tuner_rows_{count}"), seconds(f"triton_rows_{count}")

    kernels = "add", "matmul"
    series = {
        "seconds for 4 configs": lambda: (SHAPES, seconds("tuner_4"), seconds("triton_4")),
        "seconds for 4 configs once CUDA runs": lambda: (SHAPES, seconds("tuner_late"), seconds("triton_4")),
        "seconds for 32 configs": lambda: (SHAPES, seconds("tuner_32"), seconds("triton_32")),
        "seconds for all configs (peer: estimated)": lambda: (SHAPES, seconds("tuner_all"), estimates()),
        "seconds for large tensors, 4 configs": lambda: large(4),
        "seconds for large tensors, 24 configs": lambda: large(24),
        "configs": lambda: (["all"], *[[known["tuner_all"]["configs"]]] * 2),
        "winner's us (peer: the best of all)": lambda: (SHAPES, known["best"]["winner_us"], known["best"]["best_us"]),
        "seconds for a first hit (peer: one config)": lambda: (SHAPES, seconds("tuner_hit"), seconds("triton_hit")),
        "host us (peer: triton.autotune)": lambda: (kernels, known["host"]["tuner"], known["host"]["triton"]),
        "host us (peer: kernel[grid])": lambda: (kernels, known["host"]["tuner"], known["host"]["plain"]),
        "seconds for an operation": lambda: (["norm_bwd_gamma_beta"], seconds("operation"), [float("nan")]),
        "timeline (ours: start, peer: end)": spans,
    }
    for measure, columns in series.items():
        try:
            yield from (
                (measure, case, f"{own:.2f}", f"{peer:.2f}") for case, own, peer in zip(*columns(), strict=False)
            )
        except KeyError:
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--folder", help="an empty one, in which the caches and databases are left")
    arguments, known = parser.parse_args(), {}
    earlier = list(csv.reader(arguments.out.read_text().splitlines()))[1:] if arguments.out.exists() else []
    with nullcontext(arguments.folder) if arguments.folder else tempfile.TemporaryDirectory() as folder:
        for step in arguments.only:
            function, given, shared = STEPS[step]
            place = f"{folder}/{shared or step}"
            command = [
                sys.executable,
                Path(__file__).with_name("autotune_steps.py"),
                function,
                json.dumps(given(known)),
            ]
            settings = {"TRITON_CACHE_DIR": place, "TUNER_DB": f"{place}.db"}
            done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                continue
            answer = done.stdout.splitlines()[-1]
            known[step] = json.loads(answer)
            print(step, json.loads(answer, parse_float=lambda text: round(float(text), 2)))
            version = known[step]["triton_version"].rpartition(".")[0]
            table = [*(each for each in earlier if each[0] != version), *((version, *each) for each in rows(known))]
            with arguments.out.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([("triton", "measure", "case", "ours", "peer"), *table])


if __name__ == "__main__":
    main()
