"""Run the searches that report.html shows, on this GPU: `python results/sample_database.py OUT.db`.

They are of a program, the built-in operations, a kernel and a function. It needs what library_steps.py needs.
"""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
TUNER = (sys.executable, "-m", "tuner")
SHAPES = {
    "matmul": [(4096, 4096, 4096), (2048, 768, 3072), (256, 4096, 4096), (128, 11008, 4096), (64, 14336, 4096)],
    "split_k": [(16, 32, 32768), (16, 128, 65536), (64, 64, 131072), (16, 4096, 4096)],
}


def call_examples():
    sys.path.append(str(EXAMPLES))
    modules = {name: importlib.import_module(name) for name in SHAPES}
    for name, module in modules.items():
        for m, n, k in SHAPES[name]:
            module.matmul(*(torch.randn(shape, device="cuda").bfloat16() for shape in ((m, k), (k, n))))


def main(out):
    os.environ["TUNER_DB"] = out
    subprocess.run([*TUNER, "optimize", HERE / "library_steps.py", "steps"], check=True)
    with subprocess.Popen([*TUNER, "tune", "--workload", HERE / "workloads/search.csv"]):
        call_examples()


if __name__ == "__main__":
    main(*sys.argv[1:])
