"""An operation of your own: scale each row of a matrix. Run it to tune it and call it."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def scale_rows(x: tl.tensor, scale: tl.tensor, y: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + column, column < columns).to(tl.float32)
    tl.store(y + row * columns + column, values * tl.load(scale + row).to(tl.float32), column < columns)


@dataclass(frozen=True, kw_only=True)
class RowScale(tuner.Problem):
    x: tuner.TensorSpec
    scale: tuner.TensorSpec

    @classmethod
    def from_call(cls, x: torch.Tensor, scale: torch.Tensor) -> Self:
        if x.dim() != 2 or not x.is_contiguous():
            raise tuner.ArgumentError("x: expected a contiguous matrix")
        if scale.shape != x.shape[:1] or not scale.is_contiguous():
            raise tuner.ArgumentError("scale: expected a contiguous vector with a value for each row")
        return cls(x=tuner.TensorSpec.of(x), scale=tuner.TensorSpec.of(scale))

    @property
    def outputs(self) -> dict[str, tuner.TensorSpec]:
        return {"y": tuner.TensorSpec.dense(self.x.shape, self.x.dtype)}

    @property
    def flops(self) -> int:
        return self.x.shape[0] * self.x.shape[1]


def threads_have_work(problem: RowScale, config: tuner.Config, device: tuner.Device) -> str | None:
    threads = config["warps"] * device.warp_size
    return f"block: {threads} threads need as many elements" if config["block"] < threads else None


def plan(problem: RowScale, config: tuner.Config, device: tuner.Device) -> tuner.Plan:
    rows, columns = problem.x.shape
    launch = tuner.Launch(
        kernel=scale_rows,
        grid=(rows, triton.cdiv(columns, config["block"])),
        args={name: tuner.Buffer(name=name) for name in ("x", "scale", "y")}
        | {"columns": columns, "BLOCK": config["block"]},
        options={"num_warps": config["warps"]},
    )
    return tuner.Plan(launches=[launch])


blocks = tuner.Family(
    name="blocks",
    parameters={"block": (128, 512, 2048), "warps": (2, 8)},
    rules=[tuner.Rule(name="threads", check=threads_have_work)],
    default=lambda problem, device: {"block": 512, "warps": 2},
    plan=plan,
)
row_scale = tuner.Dispatcher(
    tuner.Operation(
        name="row_scale",
        problem=RowScale,
        reference=lambda problem, x, scale: x.double() * scale.double()[:, None],
        families=[blocks],
    )
)

device = "cuda" if torch.cuda.is_available() else "cpu"
x, scale = torch.randn(8, 1000, device=device), torch.randn(8, device=device)
row_scale.tune(x, scale)
torch.testing.assert_close(row_scale(x, scale), x * scale[:, None])
print(row_scale.select(x, scale).source)
