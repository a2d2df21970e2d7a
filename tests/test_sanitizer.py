"""compute-sanitizer on a sample of each operation's instances."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

SCRIPT = """
import sys, torch
from support import *
from tuner.core.space import ValidInstances
from tuner.runtime.executable import bind

target = target_named(sys.argv[1])
each = problem(target, **dict(word.split("=") for word in sys.argv[2:]))
inputs = list(each.make_inputs(LOCATION).values())
sample = [*family_defaults(target, each), *covering_sample(ValidInstances(target, each, DEVICE), 4)][:5]
for instance in sample:
    bind(each, target.plan(each, instance, DEVICE), DEVICE, LOCATION)(inputs)
torch.cuda.synchronize()
print("launched", len(sample))
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "words"),
    [
        ("memcheck", "norm_bwd_gamma_beta shape=301x72 dtype=bf16"),
        ("memcheck", "layer_norm shape=301x72 dtype=bf16"),
        ("racecheck", "rms_norm shape=5x3000"),
        ("memcheck", "group_norm shape=3x24x19x21 num_groups=4 layout=nhwc activation=silu dtype=bf16"),
        ("racecheck", "group_norm shape=2x80x24x24 num_groups=8 layout=nhwc dtype=bf16"),
        ("racecheck", "group_norm shape=1x24x96x96 num_groups=4 activation=silu"),
        ("memcheck", "group_norm shape=2x72x255x256 num_groups=24 dtype=bf16"),
        ("memcheck", "norm_bwd shape=301x72 dtype=bf16"),
        ("racecheck", "norm_bwd shape=301x1000 dtype=bf16"),
        ("memcheck", "norm_bwd shape=3x24x19x21 kind=group num_groups=4 layout=nhwc activation=silu dtype=bf16"),
        ("memcheck", "reduce shape=9x4099 dims=1 kind=max return_index=true dtype=bf16"),
        ("memcheck", "reduce shape=7x300x5x24 dims=0,1"),
        ("racecheck", "reduce shape=300x72 dims=0 kind=min return_index=true"),
        ("memcheck", "transfer shape=3x100x3 permute=0,2,1 dtype=bf16"),
        ("memcheck", "transfer shape=3x72x40 permute=0,2,1 dtype=bf16"),
        ("memcheck", "pairwise_distance shape=131x68x100 dtype=bf16"),
        ("racecheck", "pairwise_distance shape=72x37x45 layout=column_major metric=chebyshev"),
        ("memcheck", "conv2d_bwd_weight shape=3x3x21x19 weight_shape=24x3x7x7 stride=2 padding=3 dtype=bf16"),
        ("racecheck", "conv2d_bwd_weight shape=3x24x9x11 weight_shape=72x24x3x3 padding=1 layout=nhwc dtype=bf16"),
        ("memcheck", "conv2d_bwd_weight shape=3x6x9x11 weight_shape=6x1x3x3 padding=2 groups=6 layout=nhwc dtype=bf16"),
        ("racecheck", "conv2d_bwd_weight shape=3x12x9x11 weight_shape=12x4x3x3 padding=1 groups=3 layout=nhwc"),
        ("racecheck", "transfer shape=3x72x40 permute=0,2,1"),
    ],
)
def test_the_sanitizer_finds_nothing(tool, words):
    # Without the caching allocator each tensor is an allocation of its own, with exact bounds.
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--target-processes", "application-only"]
    command += [sys.executable, "-c", SCRIPT, *words.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "launched 5" in result.stdout and " 0 errors" in result.stdout.replace("(", " ")
