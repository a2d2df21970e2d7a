"""The gradient of the distances with respect to a. It is tiled as the distances between dy and b's transpose are."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from tuner import ArgumentError, Buffer, Config, Device, Family, Operation, Plan, Problem, Rule, TensorSpec
from tuner.instances import common
from tuner.instances.pairwise_distance import families
from tuner.instances.pairwise_distance.problem import DistanceProblem
from tuner.kernels.pairwise_distance.gradient import gradient
from tuner.kernels.tiles import Access

_PIECE = 2**25  # pairs of coordinates that torch holds at a time
_SLOPES = {
    "l1": lambda a, b: (a > b).to(a.dtype) - (a < b).to(a.dtype),
    "sqeuclidean": lambda a, b: 2 * (a - b),
}


@dataclass(frozen=True, kw_only=True)
class GradientProblem(Problem):
    a: TensorSpec
    b: TensorSpec
    dy: TensorSpec
    metric: str

    @classmethod
    def from_call(cls, a: Tensor, b: Tensor, dy: Tensor, metric: str = "l1") -> Self:
        """Return the fp32 gradient [M, K] of a, given the gradient dy [M, N] of its distances to b [N, K].

        `metric` is l1 or sqeuclidean. That of b is the same call with (b, a, dy.T), and that of
        euclidean distances is sqeuclidean's with dy / (2 * distances).
        """
        return cls._checked(common.spec_of("a", a), common.spec_of("b", b), common.spec_of("dy", dy), metric)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "MxNxK: the rows of a, the rows of b, and their length"],
        metric: Annotated[str, "l1, sqeuclidean, or euclidean, which runs as sqeuclidean"] = "l1",
        wrt: Annotated[str, "a or b: whose gradient"] = "a",
        layout: Annotated[str, "row_major or column_major, for a and b"] = "row_major",
        dtype: Annotated[torch.dtype, "the dtype of a and b"] = torch.float32,
    ) -> Self:
        forward = DistanceProblem.from_flags(shape=shape, layout=layout, dtype=dtype)
        a, b, dy = forward.a, forward.b, forward.outputs["distances"]
        specs = common.chosen("wrt", wrt, {"a": (a, b, dy), "b": (b, a, _transposed(dy))})
        return cls._checked(*specs, "sqeuclidean" if metric == "euclidean" else metric)

    @classmethod
    def _checked(cls, a: TensorSpec, b: TensorSpec, dy: TensorSpec, metric: str) -> Self:
        common.chosen("metric", metric, _SLOPES)
        shape = DistanceProblem._checked(a, b, metric, None).lengths[:2]
        common.check_dtypes({"dy": dy.dtype}, common.FLOATS)
        if dy.shape != shape:
            raise ArgumentError(f"dy: expected the shape of the distances, {shape}, got {dy.shape}")
        return cls(a=a, b=b, dy=dy, metric=metric)

    @cached_property
    def product(self) -> DistanceProblem:
        """The distance problem with the same reads and writes as this gradient: between dy and b's transpose."""
        return DistanceProblem(a=self.dy, b=_transposed(self.b), metric=self.metric)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"da": TensorSpec.dense(self.a.shape, torch.float32)}

    @property
    def flops(self) -> int:
        return 3 * math.prod(self.product.lengths)

    @property
    def label(self) -> str:
        dense = self.dy == TensorSpec.dense(self.dy.shape, self.dy.dtype)
        return DistanceProblem(a=self.a, b=self.b, metric=self.metric).label + ("" if dense else " dy (view)")

    def exact_fills(self) -> Sequence[Any]:
        return (self._fill_whole_numbers,)

    def _fill_whole_numbers(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs with integers from -2 to 2, so that a fifth of the pairs tie, where l1's slope must be 0."""
        for tensor in inputs.values():
            tensor.copy_(torch.randint_like(tensor, -2, 3))


def _transposed(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape[::-1], strides=spec.strides[::-1])


def _in_torch(dtype: torch.dtype, problem: GradientProblem, a: Tensor, b: Tensor, dy: Tensor) -> Tensor:
    da, b, rows = a.new_empty(a.shape, dtype=dtype), b.to(dtype), max(_PIECE // max(b.numel(), 1), 1)
    for first in range(0, len(a), rows):
        piece = slice(first, first + rows)
        da[piece] = _SLOPES[problem.metric](a[piece, None].to(dtype), b).mul_(dy[piece, :, None]).sum(1)
    return da


def _arithmetic(problem: GradientProblem) -> tuple[str, int]:
    return "fp32", 2 * math.prod(problem.product.lengths)


# The family is the forward `plain` applied to `problem.product`, with the widest vectors that the layouts allow.


def _on_product(check: Callable[..., Any], problem: GradientProblem, *rest: Any) -> Any:
    return check(problem.product, *rest)


def _borrowed(rules: Sequence[Rule], *names: str) -> list[Rule]:
    return [Rule(name=rule.name, check=partial(_on_product, rule.check)) for rule in rules if rule.name in names]


def _registers_suffice(problem: GradientProblem, config: Config, device: Device) -> str | None:
    m, n = config["m_slice"], config["n_slice"]
    return None if m * n <= 64 else f"m_slice: {m} x {n} accumulators and as much of a are more than registers hold"


def _step_pays(problem: GradientProblem, config: Config, device: Device) -> str | None:
    return None if config["k_step"] >= min(4, problem.b.shape[0]) else "its K step is too short to hide its loads"


def _default(problem: GradientProblem, device: Device) -> Config:
    n_threads = 8 if problem.a.shape[1] > 16 else 4
    tile = families.default_tile(problem.product, 4) | {"m_threads": 16, "n_threads": n_threads}
    tile["k_step"] = min(tile["k_step"], 4)
    return tile | {"split": families.completed(problem.product, tile, device)["split"]}


def _plan(problem: GradientProblem, config: Config, device: Device) -> Plan:
    product = problem.product
    widths = {f"{name}_width": families._widest(name, product, config, device) for name in product.inputs}
    borrowed = families._plain_plan(product, {**config, **widths}, device)
    (first, *rest), da = borrowed.launches, Buffer(name="da")
    args = {name: value for name, value in first.args.items() if name not in ("p", "STEP", "FINISH")}
    args |= {name: Buffer(name=name) for name in problem.inputs}
    args |= {
        "out": args["out"] if rest else da,
        "a_strides": problem.a.strides,
        "A": Access(1, along_k=False),
        "DY": args["A"],
        "SQUARES": problem.metric == "sqeuclidean",
        "WIDE": args["WIDE"] or common.needs_wide_indices(problem.a.span),
    }
    combining = [replace(launch, args={**launch.args, "out": da}) for launch in rest]
    return replace(borrowed, launches=[replace(first, kernel=gradient, args=args), *combining])


PLAIN = Family(
    name="plain",
    parameters={name: values for name, values in families.PLAIN.parameters.items() if not name.endswith("_width")},
    rules=[
        Rule(name="registers", check=_registers_suffice),
        *_borrowed(families.RULES, "block", "split", "workspace", "grid"),
    ],
    preferences=[
        Rule(name="step_pays", check=_step_pays),
        *_borrowed(families.PLAIN.preferences, "slices_pay", "compact_block", "tile_fits", "device_filled"),
    ],
    default=_default,
    plan=_plan,
)

OPERATION = Operation(
    name="pairwise_distance_bwd",
    problem=GradientProblem,
    reference=partial(_in_torch, torch.float64),
    eager=partial(_in_torch, torch.float32),
    arithmetic=_arithmetic,
    families=[PLAIN],
)
