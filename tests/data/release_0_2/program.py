"""A program written against release 0.2, which stored the files beside it. Neither it nor they may ever change.

`main` prints what ran for each call. With TUNER_ON_MISS=error it ends well only if all of them are hits.
"""

import json

import torch
import triton
import triton.language as tl

import tuner
from tuner import ops


@triton.jit
def halved(x):
    return x * 0.5


def at_most_n(configs, arguments, **_):
    return [config for config in configs if config.kwargs["BLOCK"] <= triton.next_power_of_2(arguments["n"])]


@tuner.autotune(
    tuner.configs(BLOCK=[4, 8, 128, 256], FN=[halved]),
    key=lambda args: {"n": triton.next_power_of_2(args["n"])},
    prune_configs_by={"early_config_prune": at_most_n},
)
@triton.jit
def gather(x, index, y, n, FN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, FN(tl.load(x + tl.load(index + at, at < n, 0))), at < n)


@triton.jit
def add_rows(x, y, rows, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(rows):
        total += tl.load(x + row * columns + at, at < columns)
    tl.store(y + at, total, at < columns)


@tuner.autotune(
    [triton.Config({"WAY": way, "BLOCK": block}) for way, block in (("kernel", 2), ("kernel", 4), ("torch.sum", None))],
    key=["x"],
    reference=lambda args: args["x"].sum(0),
    name="release.column_sums",
)
def column_sums(x, *, WAY, BLOCK):
    if WAY == "torch.sum":
        return x.sum(0)
    y = x.new_empty(x.shape[1])
    add_rows[(triton.cdiv(len(y), BLOCK),)](x, y, *x.shape, BLOCK)
    return y


def main(workload=None):
    if workload:
        tuner.warmup(workload)
    x, ran = torch.arange(96.0).view(6, 16), {}
    assert torch.equal(ops.reduce(x, "sum", dims=0), x.sum(0))
    ran["reduce"] = ops.reduce.select(x, "sum", dims=0).instance.name

    assert torch.equal(column_sums(x), x.sum(0))
    ran["column_sums"] = column_sums.best_config.kwargs

    for n in (96, 80, 8):  # the first two share a bucket
        index, y = torch.arange(n).flip(0), torch.empty(n)
        gather[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, index, y, n)
        assert torch.equal(y, index / 2)
        ran[f"gather {n}"] = gather.best_config.kwargs["BLOCK"]
    print(json.dumps(ran))
