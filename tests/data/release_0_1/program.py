"""A program written against release 0.1, which stored the files beside it. Neither it nor they may ever change.

`main` prints what ran for each call. With TUNER_ON_MISS=error it ends well only if all of them are hits.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

import tuner
from tuner import Buffer, IndexMap, Launch, TensorSpec, ops
from tuner.language import merged_offset


@triton.jit
def halved(x):
    return x * 0.5


@triton.jit
def gather(x, y, length, divisors, strides, STRATEGY: tl.constexpr, BLOCK: tl.constexpr):
    start, steps = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    offsets = merged_offset(start, steps, divisors, strides, STRATEGY)
    tl.store(y + start + steps, tl.load(x + offsets, start + steps < length), start + steps < length)


@dataclass(frozen=True, kw_only=True)
class Flatten(tuner.Problem):
    x: TensorSpec
    expected: Any

    @classmethod
    def from_call(cls, x, expected):
        return cls(x=TensorSpec.of(x), expected=expected)

    @property
    def index(self):
        return IndexMap.merge(shape=self.x.shape, dims=range(len(self.x.shape)), strides={"x": self.x.strides})

    @property
    def outputs(self):
        return {"y": TensorSpec.dense((self.index.length,), self.x.dtype)}

    @property
    def flops(self):
        return 0


def plan(problem, config, device):
    index, block = problem.index, config["block"]
    args = {"x": Buffer(name="x"), "y": Buffer(name="y"), "length": index.length, "BLOCK": block}
    args |= {"divisors": index.divisors("divmod"), "strides": index.strides["x"], "STRATEGY": "divmod"}
    return tuner.Plan(launches=[Launch(kernel=gather, grid=(triton.cdiv(index.length, block),), args=args)])


def in_row_order(x):
    return x.double().flatten()


blocks = tuner.Family(name="blocks", parameters={"block": (4, 64)}, default=lambda p, d: {"block": 4}, plan=plan)
flatten = tuner.Dispatcher(
    tuner.Operation(name="flatten", problem=Flatten, reference=lambda p, x: p.expected(x), families=[blocks])
)


def clear(args):
    args["out"].zero_()


@tuner.autotune(
    tuner.configs(BLOCK=[4, 8, 128], FN=[halved], pre_hook=clear),
    key=["n"],
    reference=lambda args: {"out": (args["x"] / 2).sum(0, keepdim=True)},
    tolerance=1e-3,
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def total(x, out, n, FN: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(FN(tl.load(x + at, at < (2**30 if EVEN else n), 0))))


@tuner.autotune(tuner.configs(BLOCK=[4, 128]), key=["x", "FN"], restore_value=["x"])
@triton.jit
def apply(x, n, FN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, FN(tl.load(x + at, at < n)), at < n)


def main(workload=None):
    if workload:
        tuner.warmup(workload)
    x, ran = torch.arange(96.0).view(6, 16), {}
    for function, args, kwargs, expected in (
        (ops.reduce, (x, "sum"), {"dims": 0}, x.sum(0)),
        (ops.transfer, (x.T,), {"fn": halved}, x.T / 2),
        (flatten, (x.T, in_row_order), {}, x.T.flatten()),
    ):
        assert torch.equal(function(*args, **kwargs), expected)
        selection = function.select(*args, **kwargs)
        ran[function.__name__] = [selection.source, selection.instance.name]

    def grid(meta):
        return (triton.cdiv(96, meta["BLOCK"]),)

    out, y = torch.ones(1), x.flatten().clone()
    total[grid](x.flatten(), out, 96)
    apply[grid](y, 96, halved)
    assert out == x.sum() / 2 and torch.equal(y, x.flatten() / 2)
    print(json.dumps(ran | {"total": total.best_config.kwargs["BLOCK"], "apply": apply.best_config.kwargs["BLOCK"]}))
