"""Run published kernels under `tuner run` and without it: `python results/packages.py OUT.csv [PACKAGE...]`.

It needs liger-kernel, fla-core, mamba-ssm and flag-gems. Only the Triton kernels of mamba-ssm run, so its CUDA
extension need not be built. The rows of packages that are not named are kept.
"""

import csv
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
from gems_operators import CASES as GEMS_CASES


def random(*shape, dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).to(dtype).requires_grad_()


def with_gradients(function, *tensors):
    output = function(*tensors)
    output = output[0] if isinstance(output, tuple) else output
    return [output, *torch.autograd.grad(output, tensors, torch.randn_like(output))]


def liger_dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    return with_gradients(LigerDyTFunction.apply, random(512, 8192), random(1), random(8192), random(8192))


def liger_mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    weights = (random(*shape, scale=0.05) for shape in ((1024, 512), (1024, 512), (512, 1024)))
    return with_gradients(LigerMLPFunction.apply, random(2, 256, 512), *weights)


def fla_softmax():
    from fla.ops.utils.logsumexp import logsumexp_fwd
    from fla.ops.utils.softmax import softmax_bwd, softmax_fwd

    x = random(1024, 256).detach()
    probabilities = softmax_fwd(x)
    return [probabilities, softmax_bwd(probabilities, torch.randn_like(probabilities)), logsumexp_fwd(x)]


def fla_hgrn():
    from fla.ops.hgrn import fused_recurrent_hgrn

    return with_gradients(
        lambda x, g: fused_recurrent_hgrn(x, torch.nn.functional.logsigmoid(g)),
        random(2, 256, 512),
        random(2, 256, 512),
    )


def fla_chunk_states():
    from fla.ops.common.chunk_h import chunk_fwd_h

    k, v = (random(1, 512, 4, 64, scale=0.3).detach() for _ in range(2))
    lengths = torch.tensor([0, 100, 300, 512], device="cuda")
    return list(chunk_fwd_h(k=k, v=v, output_final_state=True, cu_seqlens=lengths))


def fla_simple_gla():
    from fla.ops.simple_gla import fused_recurrent_simple_gla

    def attend(q, k, v, g):
        return fused_recurrent_simple_gla(q, k, v, torch.nn.functional.logsigmoid(g))

    return with_gradients(attend, *(random(2, 128, 4, 64, scale=0.3) for _ in range(3)), random(2, 128, 4))


def mamba_scan():
    # The package's own __init__ imports the CUDA extension.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def scan(x, dt, a, b, c):
        return mamba_chunk_scan_combined(x, dt - 3, -a.exp(), b, c, chunk_size=128, dt_softplus=True)

    states = (random(2, 512, 1, 64, scale=0.3) for _ in range(2))
    return with_gradients(scan, random(2, 512, 8, 64), random(2, 512, 8), random(8, dtype=torch.float32), *states)


PACKAGES = {
    "liger-kernel": [liger_dyt, liger_mlp],
    "fla-core": [fla_softmax, fla_hgrn, fla_chunk_states, fla_simple_gla],
    "mamba-ssm": [mamba_scan],
    "flag-gems": GEMS_CASES,
}
CASES_OF_A_PROCESS = 5
SIDES = "ours", "triton"


def cases_of(package, first):
    return PACKAGES[package][int(first) :][:CASES_OF_A_PROCESS]


def run(package, first, folder, side):
    for case in cases_of(package, first):
        torch.manual_seed(0)
        if side == "ours":
            importlib.import_module("tuner").configure(db=f"{folder}/{case.__name__}.db")
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(record=True) as said:
                torch.save([each.detach().cpu() for each in case()], f"{folder}/{case.__name__}-{side}.pt")
        except Exception:
            traceback.print_exc()
        print(f"{case.__name__}, {side}: {time.perf_counter() - start:.1f} s")
        for each in said:
            print(f"  {str(each.message)[:700]}")


def start(package, first, folder, side):
    """FlagGems gets an empty folder, since it keeps the results of its own tuner there."""
    command = [sys.executable, *["-m", "tuner", "run"] * (side == "ours"), __file__, "--run", package, str(first)]
    return subprocess.Popen(
        [*command, folder, side], env=os.environ | {"FLAGGEMS_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    )


def rows_of(package, name, folder):
    """One row for each key that we tuned, or a single one with no kernel."""
    from tuner.storage.database import Database

    files = [f"{folder}/{name}-{side}.pt" for side in SIDES]
    if not all(map(os.path.exists, files)):
        return [(package, version(package), name, "failed", "", "", "")]
    pairs = zip(*map(torch.load, files), strict=True)
    error = max(float((own.double() - other).norm() / other.double().norm()) for own, other in pairs)
    database, tuned = Database(f"{folder}/{name}.db"), []
    for key, _ in reversed(database.winners()):
        trials = database.find(key)[0].trials
        counts = sum(each.stage == "search" for each in trials), sum(each.status == "wrong" for each in trials)
        tuned.append((re.sub(r".*\.", "", key.operation), *counts))
    return [(package, version(package), name, *each, f"{error:.1e}") for each in tuned or [("", 0, 0)]]


def main(out, *packages):
    path, packages = Path(out), packages or PACKAGES
    rows = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    rows = [row for row in rows if row[0] not in packages]
    with tempfile.TemporaryDirectory() as folder:
        parts = [(name, first) for name in packages for first in range(0, len(PACKAGES[name]), CASES_OF_A_PROCESS)]
        for process in [start(*part, folder, side) for part in parts for side in SIDES]:
            process.wait()
        rows += [row for name in packages for case in PACKAGES[name] for row in rows_of(name, case.__name__, folder)]
    heading = "package", "version", "case", "kernel", "configs_tried", "refused", "largest_relative_rms_difference"
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([heading, *rows])
    print(path.read_text())


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "--run" else main(*sys.argv[1:])
