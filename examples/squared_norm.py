"""An operation of two kernels, tuned as one: `tuner tune squared_norm --length 100000 --import squared_norm.py`."""

from dataclasses import dataclass
from typing import Annotated

import torch
import triton
import triton.language as tl

import tuner
from tuner import Buffer, Launch, TensorSpec


@triton.jit
def add_up(x, sums, length, SQUARE: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, length, tl.num_programs(0) * BLOCK):
        values = tl.load(x + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < length, 0).to(tl.float32)
        total += values * values if SQUARE else values
    tl.store(sums + tl.program_id(0), tl.sum(total))


@dataclass(frozen=True, kw_only=True)
class SquaredNorm(tuner.Problem):
    x: TensorSpec

    @classmethod
    def from_call(cls, x):
        """Return the sum of a vector's squares."""
        if x.dim() != 1 or not x.is_contiguous() or len(x) > 2**30:
            raise tuner.ArgumentError("x: expected a contiguous vector of up to 2^30 elements")
        return cls(x=TensorSpec.of(x))

    @classmethod
    def from_flags(cls, *, length: Annotated[int, "the vector's length"], dtype: torch.dtype = torch.float32):
        if not 0 <= length <= 2**30:
            raise tuner.ArgumentError("length: expected a number from 0 to 2^30")
        return cls(x=TensorSpec.dense((length,), dtype))

    @property
    def outputs(self):
        return {"y": TensorSpec.dense((), torch.float32)}

    @property
    def flops(self):
        return 2 * self.x.span


def parts_have_work(problem, config, device):
    idle = config["parts"] > 1 and config["parts"] * config["block"] > problem.x.span
    return f"x: {problem.x.span} elements leave some of {config['parts']} parts idle" if idle else None


def plan(problem, config, device):
    parts, (x, sums, y) = config["parts"], (Buffer(name=name) for name in ("x", "sums", "y"))
    first = {"x": x, "sums": sums, "length": problem.x.span, "SQUARE": True, "BLOCK": config["block"]}
    second = {"x": sums, "sums": y, "length": parts, "SQUARE": False, "BLOCK": 1024}
    launches = [Launch(kernel=add_up, grid=(parts,), args=first), Launch(kernel=add_up, grid=(1,), args=second)]
    return tuner.Plan(launches=launches, workspace={"sums": TensorSpec.dense((parts,), torch.float32)})


split = tuner.Family(
    name="split",
    parameters={"block": (512, 2048, 8192), "parts": (1, 8, 128, 1024)},
    rules=[tuner.Rule(name="parts", check=parts_have_work)],
    default=lambda problem, device: {"block": 2048, "parts": 128 if problem.x.span >= 2**18 else 1},
    plan=plan,
)
squared_norm = tuner.Dispatcher(
    tuner.Operation(
        name="squared_norm", problem=SquaredNorm, reference=lambda _, x: x.double().square().sum(), families=[split]
    )
)
