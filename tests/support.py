"""What several test modules share."""

import functools
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch

from tuner import Device
from tuner.core.space import ValidInstances
from tuner.measure.drawn import DrawnInputs
from tuner.measure.inputs import verify
from tuner.registry import target_named
from tuner.runtime.devices import default_location, running_device
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api.binary import Binary
from tuner.workers.helper import compile_helper
from tuner.workers.worker import Worker
from tuner.workloads.flags import problem_from_texts

ROOT = Path(__file__).parents[1]
LOCATION = default_location()
DEVICE = running_device(LOCATION)
ON_GPU = DEVICE.is_gpu
H100 = Device(name="H100", backend="cuda", arch=90, processors=132)
MI300 = Device(name="MI300", backend="hip", arch="gfx942", processors=304, warp_size=64)
NORM, REDUCE, TRANSFER = map(target_named, ("norm_bwd_gamma_beta", "reduce", "transfer"))
DISTANCE, CONV = map(target_named, ("pairwise_distance", "conv2d_bwd_weight"))


def problem(target, **flags):
    return problem_from_texts(target, flags)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=LOCATION).to(dtype)


def layer_norm_arguments(rows=24, columns=32, dtype=torch.float32):
    dy, x = randn(rows, columns, dtype=dtype), randn(rows, columns, dtype=dtype)
    return dy, x, randn(rows, 1), randn(rows, 1).abs(), (0,)


def assert_norm(outputs, dy, x, mean, inv_std, dims, tolerance=1e-3):
    dy, x, mean, inv_std = (each.detach().double() for each in (dy, x, mean, inv_std))
    expected = (dy * (x - mean) * inv_std).sum(dims), dy.sum(dims)
    for actual, wanted in zip(outputs, expected, strict=True):
        bound = max(tolerance, 2 * torch.finfo(actual.dtype).eps)
        torch.testing.assert_close(actual.double(), wanted, rtol=bound, atol=bound)


def covering_sample(instances, count=None, seed=0):
    """Triton instances that between them have every value of every parameter that a large random draw has."""
    drawn = [each for each in random.Random(seed).sample(instances, min(len(instances), 3000)) if each.config]
    values = {each: {(each.family, *item) for item in each.config.items()} for each in drawn}
    missing, chosen = set().union(*values.values()), []
    while missing and len(chosen) != count:
        chosen.append(max(drawn, key=lambda each: len(values[each] & missing)))
        missing -= values[chosen[-1]]
    return chosen


def family_defaults(target, problem):
    """The default of each Triton family that can run the problem here."""
    defaults = (family.instance(family.default(problem, DEVICE)) for family in target.operation.families)
    return [each for each in defaults if not target.refusal(problem, each, DEVICE)]


def interpretable(instances):
    """On the interpreter, about a thousand of the instances, leaving out huge tiles and needless programs."""
    if ON_GPU:
        return instances
    sizes = ("m_tile", "k_tile", "rows", "columns")
    spread = instances[:: len(instances) // 1000 + 1]
    small = [each for each in spread if math.prod(each.config.get(name, 1) for name in sizes) <= 1024]
    return [each for each in small if each.config.get("waves", 0) <= 3]


def _programs(target, problem, instance):
    return sum(math.prod(launch.grid) for launch in target.plan(problem, instance, DEVICE).launches)


def verify_sample(target, problem, count=None):
    """Put the default and a sample of the valid instances through the tuner's own verification."""
    inputs = DrawnInputs(problem, target.checks, DEVICE, LOCATION)
    valid = interpretable(ValidInstances(target, problem, DEVICE))
    if not ON_GPU:  # the interpreter runs the programs one by one
        valid = [each for each in valid[:: len(valid) // 200 + 1] if _programs(target, problem, each) <= 6]
    sample = covering_sample(valid, count)
    for instance in (target.default(problem, DEVICE), *sample):
        try:
            verify(inputs, target.plan(problem, instance, DEVICE))
        except Exception as error:
            error.add_note(instance.name)
            raise
    return sample


def _assembly(state, launch, specs, device):
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # no test reads it, and it is a tenth of a compile
    compiled = Binary(launch, specs, device).compile()
    return {**compiled.asm, "shared": compiled.metadata.shared}


@functools.cache
def _compiling_worker():
    return Worker(compile_helper())


def in_compiling_worker(job, *arguments):
    """Do a job in a process that compiles, since this one may be interpreting."""
    if _compiling_worker().stopped:
        _compiling_worker.cache_clear()
    return _compiling_worker().call(300, job, *arguments)


def stop_compiling_worker():
    if _compiling_worker.cache_info().currsize:
        _compiling_worker().stop()


def compile_instance(target, problem, instance, device=H100, *, launches=slice(None)):
    """The compiled forms of each launch, or of a slice of them."""
    assert target.refusal(problem, instance, device) is None
    plan = target.plan(problem, instance, device)
    specs = plan_specs(problem, plan)
    return [in_compiling_worker(_assembly, each, specs, device) for each in nonempty_launches(plan)[launches]]


def python(*arguments, **environment):
    """Start another Python that can import the package and the tests' modules."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, err
    return out


def processes_with(marker):
    """The live processes whose environment holds `marker`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/environ"):
        try:
            if marker.encode() in entry.read_bytes():
                found.append(int(entry.parent.name))
        except OSError:
            continue
    return found


def eventually(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
