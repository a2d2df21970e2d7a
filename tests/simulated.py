"""Made-up GPUs behind the real pipeline: times come from a cost model of the plan, and nothing is compiled or run."""

import math
import zlib
from collections import defaultdict
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import torch

from tuner import Device
from tuner.core.device import INTERPRETER
from tuner.core.plan import TorchPlan
from tuner.core.tensors import stored_bytes
from tuner.dispatch.selection import select
from tuner.history.plans import compiled_form
from tuner.measure.consensus import Consensus
from tuner.runtime.executable import Resources
from tuner.storage.database import Database
from tuner.tuning.options import Options
from tuner.tuning.run import tune
from tuner.tuning.task import Request

# On this backend the toolchain is known without a driver.
GPU = Device(name="simulated", backend="hip", arch="gfx942", processors=132)
OTHER_GPU = replace(GPU, name="another", processors=108)
CEILING = 3e12
USED = Resources(registers=40, spills=2, shared_bytes=4096)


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


class Simulator:
    """An executor. `time` gives a plan's time or raises its failure. `timed` and `binaries` record the requests."""

    def __init__(self, db, time=cost, devices=(GPU,), cores=16):
        self.database, self.time, self.devices, self.cores = Database(str(db)), time, devices, cores
        self.timed, self.binaries, self.runs, self.free, self.set_up = [], set(), 0, 2**40, lambda case: None

    def bits(self, problem, plan):
        """Return a value that is equal for plans with the same bits. A sum has another order with other warps."""
        return plan.launches[0].options.get("num_warps", 4)

    def tune(self, target, *problems, calls=None, devices=(GPU,), **options):
        self.timed, self.binaries, self.devices = [], set(), devices
        pairs = zip(problems, calls or [1] * len(problems), strict=True)
        requests = [Request(target, target.case(problem), count) for problem, count in pairs]
        return tune(requests, self, self.gpus(), self.database, Options(**{"seed": 0} | options), quiet=True)

    def select(self, target, problem, device=GPU):
        return select(target, problem, device, self.database)

    # The executor

    def gpus(self):
        return [torch.device("cuda", at) for at, each in enumerate(self.devices) if each.is_gpu]

    def device(self, location):
        return self.devices[location.index] if location.type == "cuda" else INTERPRETER

    def memory(self, location):
        return self.free, 2**40

    def start(self, location):
        pass

    @contextmanager
    def pool(self, targets):
        self.runs, self.tried = self.runs + 1, defaultdict(dict)
        timed, self.only_checks = len(self.timed), False
        yield self
        self.runs -= self.only_checks and timed == len(self.timed)  # the check of a winner is no tuning run

    # Its pool

    def timer(self, case, device, location):
        return _Timer(self, case, device, location.index or 0)

    def start_timing_worker(self, device, location):
        pass

    def close(self):
        pass

    def compile(self, problem, plan, device):
        self.binaries.update(map(compiled_form, getattr(plan, "launches", ())))
        return []

    def compile_function(self, timer, device, plan, timeout):
        return done(lambda: None)

    def has_binary(self, problem, plan, launch, device):
        return compiled_form(launch) in self.binaries


class _Timer:
    isolated, is_aborted = True, False

    def __init__(self, simulator, case, device, index):
        self._simulator, self._case, self._problem = simulator, case, case.problem
        self._device, self._index = device, index
        self.ceiling = CEILING if device.is_gpu else None

    def _time(self, plan):
        return self._simulator.time(self._problem, plan, self._device)

    def set_up(self):
        return done(self._simulator.set_up, self._case)

    def close(self):
        pass

    preload = close

    def abort(self):
        self.is_aborted = True

    def load(self, plan, timeout=None):
        return done(lambda: None)

    verify = use_graphs = load

    def look_for_races(self, plan, timeout):
        self._simulator.only_checks = True
        return done(lambda: USED)

    def same_bits(self, plan, other, timeout):
        return done(lambda: self._simulator.bits(self._problem, plan) == self._simulator.bits(self._problem, other))

    def reference_time(self, timeout):
        return done(lambda: None)

    def findings(self):
        return done(lambda: None)

    def take_over(self, findings, sample, consensus, timeout):
        return done(lambda: True)

    def compare_clocks(self, timeout):
        return done(lambda: False)

    def find_consensus(self, sample, probed, timeout):
        return done(lambda: Consensus(baseline=0))

    def trial(self, plan, timeout):
        self._simulator.timed.append((self._index, self._problem))
        return done(lambda: (self._time(plan), False, USED))

    def final(self, plans, timeout):
        self._simulator.only_checks = False
        return done(lambda: [[self._time(plan)] * 2 for plan in plans])
