"""Made-up GPUs behind the real pipeline: times come from a cost model of the plan, and nothing is compiled or run."""

import math
import zlib
from concurrent.futures import Future
from dataclasses import replace

import torch

from tuner import Device
from tuner.core.plan import TorchPlan
from tuner.core.tensors import stored_bytes
from tuner.dispatch.selection import Selector
from tuner.prediction.plans import compiled_form
from tuner.storage.database import Database
from tuner.tuning import run
from tuner.tuning.options import Options

# On this backend the toolchain is known without a driver.
GPU = Device(name="simulated", backend="hip", arch="gfx942", processors=132)
OTHER_GPU = replace(GPU, name="another", processors=108)
CEILING = 3e12


def jitter(*key):
    """From 0 to 1, and the same for the same key."""
    return zlib.crc32(repr(key).encode()) / 2**32


def cost(problem, plan, device=GPU):
    """A memory-bound kernel needs enough bytes in flight, full waves, wide reads, and little scratch traffic."""
    floor = 1e6 * problem.min_bytes / CEILING
    if isinstance(plan, TorchPlan):
        return 5 + 2 * floor
    launch = plan.launches[0]
    tile, access = launch.args["TILE"], launch.args.get("DY") or launch.args["ACCESS"]
    programs, threads = math.prod(launch.grid), 32 * launch.options["num_warps"]
    m_cluster, m_slice, k_slice, width = map(int, (tile.m_cluster, tile.m_slice, tile.k_slice, access.width))
    items = m_slice * k_slice
    resident = max(min(2048, 65536 // (24 + 2 * items)) // threads, 1) * device.processors
    in_flight = min(programs, resident) * threads * items / device.processors
    waves = programs / device.processors
    speed = (1 - math.exp(-in_flight / 4000)) * (waves / math.ceil(waves)) ** 0.3 * min(width / 4, 1) ** 0.25
    speed *= 1 - 0.06 * jitter(m_cluster, m_slice) - 0.04 * jitter(k_slice, threads)
    padding = (launch.grid[0] * m_cluster * m_slice / problem.m.length) ** 0.5
    scratch = 4e6 * sum(map(stored_bytes, plan.workspace.values())) / CEILING
    return (1.2 * len(plan.launches) + floor * padding / speed + scratch) * (1 + 0.01 * jitter(problem.label, tile))


def done(work, *arguments):
    future = Future()
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class Lab:
    """Puts itself in the workers' place. `timed` and `binaries` record what they were asked to do."""

    def __init__(self, monkeypatch, db, time=cost, cores=16):
        self.database, self.time, self.count = Database(str(db)), time, cores
        self.timed, self.binaries, self._devices = [], set(), [GPU]
        monkeypatch.setattr(run, "Compilers", lambda roster, cores: self)
        monkeypatch.setattr(run, "Crew", lambda *arguments: _Crew(self, *arguments))
        monkeypatch.setattr(run, "tuning_device", lambda location: self._devices[location.index or 0])
        monkeypatch.setattr(run, "check_size", lambda *_: None)

    def tune(self, target, *problems, calls=None, devices=(GPU,), **options):
        self.timed, self.binaries, self._devices = [], set(), devices
        requests = [run.Request(target, *each) for each in zip(problems, calls or [1] * len(problems), strict=True)]
        locations = [torch.device("cuda", at) for at in range(len(devices))]
        return run.tune(requests, locations, self.database, Options(**{"seed": 0} | options), quiet=True)

    def select(self, target, problem, device=GPU):
        return Selector(target).select(problem, device, self.database)

    def compile(self, problem, plan, device):
        self.binaries.update(map(compiled_form, getattr(plan, "launches", ())))
        return []

    def has(self, problem, plan, launch, device):
        return compiled_form(launch) in self.binaries


class _Crew:
    def __init__(self, lab, device, location, roster, compilers):
        self.device, self.roster, self.compilers, self.ceiling = device, roster, compilers, CEILING
        self._lab, self._index = lab, location.index or 0

    def prepare(self, operation, problem):
        return done(setattr, self, "_problem", problem)

    def trial(self, plan, timeout):
        self._lab.timed.append((self._index, self._problem))
        return done(lambda: (self._lab.time(self._problem, plan, self.device), False))

    def look_for_races(self, plan, timeout):
        return done(lambda: None)

    def final(self, plans, timeout):
        return done(lambda: [[self._lab.time(self._problem, plan, self.device)] * 2 for plan in plans])
