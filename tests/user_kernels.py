"""Kernels as a user would write them, with faults that a config can switch on.

Each test's new worker imports this module, so it leaves out `support` and the database, which take a second to load.
"""

import torch
import triton
import triton.language as tl

import tuner
from tuner.runtime.devices import default_location, running_device

LOCATION = default_location()
RIGHT, DOUBLED, LAZY, SPILLS, ILLEGAL, SLOW, SCRIBBLES, REFUSES, FAR = range(9)
SPINS = tl.constexpr(2**33 if running_device(LOCATION).is_gpu else 3_000_000)  # a bounded hang: tens of seconds


@triton.jit
def doubled(x: tl.tensor):
    return x * 2


@triton.jit
def shifted(values, BY: tl.constexpr):
    return values + BY


@triton.jit
def add_one(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    tl.static_assert(FAULT != 7, "this config refuses to compile")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = shifted(tl.load(x + at, at < n), 1)
    if FAULT == 1:
        values *= 2
    if FAULT == 4:
        values += tl.load(x + (at.to(tl.int64) + 2**44))
    if FAULT == 5:
        for _ in range(SPINS):
            values += 0 * tl.load(x, volatile=True)
    if FAULT == 6:
        tl.store(x, 0)
    if FAULT == 8:
        tl.store(y - 100, 0)
    tl.store(y + at, values, at < n + (FAULT == 3) - (FAULT == 2))


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if ATOMIC:
        tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0)))
    else:
        tl.store(out, tl.sum(tl.load(x + at, at < n, 0)))


@triton.jit
def scaled(
    x, y, n, bias=None, scale=1.0, HAS_BIAS: tl.constexpr = False, EVEN: tl.constexpr = 0, BLOCK: tl.constexpr = 8
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = at < (2**30 if EVEN else n)
    values = tl.load(x + at, mask) * scale
    if HAS_BIAS:
        values += tl.load(bias + at, mask)
    tl.store(y + at, values, mask)


@triton.jit
def with_partial_sums(x, y, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0)
    tl.store(sums + tl.program_id(0), tl.sum(values))
    tl.store(y + at, values + (BLOCK == 256), at < n)


def listed(*faults, **more):
    """A config for each fault. They differ in their warps, so that a fault can repeat."""
    return [
        triton.Config({"BLOCK": 64, "FAULT": fault}, num_warps=2 ** (at % 4), num_stages=1 + at // 4, **more)
        for at, fault in enumerate(faults)
    ]


def blocks(*sizes, **more):
    return [triton.Config({"BLOCK": size}, **more) for size in sizes]


def tuned(configs, kernel=add_one, key=("n",), **options):
    return tuner.autotune(configs, list(key), **options)(kernel)


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def vector(n=100, dtype=torch.float32):
    return torch.arange(1, n + 1, device=LOCATION).to(dtype)


def launch(kernel, x=None, y=None):
    """`add_one`, checked."""
    x = vector() if x is None else x
    y, expected = torch.zeros_like(x) if y is None else y, x + 1
    kernel[over(len(x))](x, y, len(x))
    assert torch.equal(y, expected)
    return y


def plus_one(args):
    return {"y": args["x"] + 1}


def _database(db):
    from tuner.storage.database import Database

    return Database(str(db))


def trials(db, stage="search"):
    """Those of the current searches, of all kernels, with or without a winner."""
    database = _database(db)
    every_key = (key for name in database.operations() for key in database.keys_of(name))
    cases = {case.key: case for key in every_key for case in database.find(key)}.values()
    return [trial for case in cases for trial in case.trials if trial.stage == stage]


def faults(db):
    """The status and reason of each fault that was refused."""
    refused = [trial for stage in ("search", "final") for trial in trials(db, stage) if trial.reason]
    return {int(trial.instance.split("FAULT=")[1][0]): (trial.status, trial.reason) for trial in refused}


def keys(db):
    return sorted(key.label for key, _ in _database(db).winners())
