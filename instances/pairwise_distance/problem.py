"""The metrics and the problem of `pairwise_distance`, with its reference and its eager implementation in torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from tuner import ArgumentError, Problem, TensorSpec
from tuner.instances import common
from tuner.kernels.pairwise_distance import metrics

_PIECE = 2**25  # pairs of coordinates that torch holds at a time


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A distance metric. `step` and `finish` are device functions, and `terms` and `root` do the same in torch."""

    step: Any
    finish: Any = metrics.as_it_is
    terms: Callable[[Tensor, Tensor, Any], Tensor]
    root: Callable[[Tensor, int, Any], Tensor] = lambda total, length, p: total
    largest: bool = False  # whether the total is the largest term, not their sum
    instructions: int = 2  # per pair of coordinates; a reciprocal, a logarithm or a power counts as 8


def _canberra_terms(a: Tensor, b: Tensor, p: Any) -> Tensor:
    size = a.abs() + b.abs()
    return (a - b).abs_() / size.masked_fill_(size == 0, 1)


METRICS = {
    "l1": Metric(step=metrics.l1, terms=lambda a, b, p: (a - b).abs_()),
    "sqeuclidean": Metric(step=metrics.squares, terms=lambda a, b, p: (a - b).square_()),
    "euclidean": Metric(
        step=metrics.squares,
        finish=metrics.square_root,
        terms=lambda a, b, p: (a - b).square_(),
        root=lambda total, length, p: total.sqrt(),
    ),
    "chebyshev": Metric(
        step=metrics.chebyshev, terms=lambda a, b, p: (a - b).abs_().nan_to_num_(0, math.inf), largest=True
    ),
    "minkowski": Metric(
        step=metrics.powers,
        finish=metrics.pth_root,
        terms=lambda a, b, p: (a - b).abs_().pow_(p),
        root=lambda total, length, p: total.pow(1 / p),
        instructions=16,
    ),
    "canberra": Metric(step=metrics.canberra, terms=_canberra_terms, instructions=8),
    "hamming": Metric(
        step=metrics.hamming,
        finish=metrics.share,
        terms=lambda a, b, p: (a != b).to(a.dtype),
        root=lambda total, length, p: total / length,
    ),
}
_NORMS = {1: "l1", 2: "euclidean", math.inf: "chebyshev"}


@dataclass(frozen=True, kw_only=True)
class DistanceProblem(Problem):
    """A call of `pairwise_distance`. Minkowski's orders 1, 2 and infinity are stored as l1, euclidean and chebyshev."""

    a: TensorSpec
    b: TensorSpec
    metric: str
    p: float | None = None

    @classmethod
    def from_call(cls, a: Tensor, b: Tensor, metric: str = "l1", *, p: float | None = None) -> Self:
        """Return the fp32 distances [M, N] between the rows of a [M, K] and those of b [N, K].

        `metric` is l1, sqeuclidean, euclidean, chebyshev, minkowski, canberra or hamming, as scipy's
        `cdist` defines them. `p` is minkowski's order, 2 by default.
        """
        return cls._checked(common.spec_of("a", a), common.spec_of("b", b), metric, p)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "MxNxK: the rows of a, the rows of b, and their length"],
        metric: Annotated[str, ", ".join(METRICS)] = "l1",
        p: Annotated[float | None, "minkowski's order (default: 2)"] = None,
        layout: Annotated[str, "row_major or column_major, for a and b"] = "row_major",
        dtype: Annotated[torch.dtype, "the dtype of a and b"] = torch.float32,
    ) -> Self:
        if len(shape) != 3 or min(shape) < 0:
            raise ArgumentError(f"shape: expected MxNxK, none negative, got {tuple(shape)}")
        common.check_dtypes({"dtype": dtype}, common.FLOATS)
        order = common.chosen("layout", layout.replace("-", "_"), {"row_major": (0, 1), "column_major": (1, 0)})
        a, b = (common.dense_in_order((rows, shape[2]), dtype, order) for rows in shape[:2])
        return cls._checked(a, b, metric, p)

    @classmethod
    def _checked(cls, a: TensorSpec, b: TensorSpec, metric: str, p: float | None) -> Self:
        common.check_dtypes({"a": a.dtype, "b": b.dtype}, common.FLOATS)
        for name, spec in (("a", a), ("b", b)):
            if len(spec.shape) != 2:
                raise ArgumentError(f"{name}: expected a matrix, got shape {spec.shape}")
        if a.shape[1] != b.shape[1]:
            raise ArgumentError(f"b: expected rows of length {a.shape[1]}, like a's, got shape {b.shape}")
        common.chosen("metric", metric, METRICS)
        if metric != "minkowski":
            if p is not None:
                raise ArgumentError(f"p: only minkowski takes it, and the metric is {metric}")
            return cls(a=a, b=b, metric=metric)
        order = 2 if p is None else p
        if not (isinstance(order, Real) and float(order) > 0):
            raise ArgumentError(f"p: expected a number above 0, got {p!r}")
        if order in _NORMS:
            return cls(a=a, b=b, metric=_NORMS[order])
        return cls(a=a, b=b, metric=metric, p=float(order))

    @property
    def lengths(self) -> tuple[int, int, int]:
        """The lengths M, N and K."""
        return self.a.shape[0], self.b.shape[0], self.a.shape[1]

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"distances": TensorSpec.dense(self.lengths[:2], torch.float32)}

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.lengths)

    @property
    def label(self) -> str:
        order = f" {self.p:g}" if self.p else ""
        dtype = self.a.label.partition(" ")[2]
        return f"{self.metric}{order} {'x'.join(map(str, self.lengths))} {dtype}"

    def fill_random(self, inputs: Mapping[str, Tensor]) -> None:
        if self.metric == "hamming":
            self._fill_whole_numbers(inputs)
        elif self.p and self.p > 8:  # differences near 1, whose powers stay within fp32's range
            inputs["a"].uniform_(1 - 2 / self.p, 1 + 2 / self.p)
            inputs["b"].uniform_(-2 / self.p, 2 / self.p)
        else:
            super().fill_random(inputs)

    def exact_fills(self) -> Sequence[Any]:
        # minkowski has no exact fill, since even the power of a whole number is not computed exactly.
        return {"minkowski": (), "canberra": (self._fill_signs,), "chebyshev": (self._fill_peaks,)}.get(
            self.metric, (self._fill_whole_numbers,)
        )

    def _fill_whole_numbers(self, inputs: Mapping[str, Tensor]) -> None:
        for tensor in inputs.values():
            tensor.copy_(torch.randint_like(tensor, -2, 3))

    def _fill_signs(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs with -1, 0 and 1, so that each canberra term is 0 or 1, and some are 0/0."""
        for tensor in inputs.values():
            tensor.copy_(torch.randint_like(tensor, -1, 2))

    def _fill_peaks(self, inputs: Mapping[str, Tensor]) -> None:
        """Give each row one nonzero coordinate, which decides its distances, so that a skipped coordinate shows."""
        for sign, tensor in zip((1, -1), inputs.values(), strict=True):
            rows, length = tensor.shape
            peaks = torch.randint(max(length, 1), (rows, 1), device=tensor.device)
            heights = torch.randint(1, 100, (rows, 1), device=tensor.device)
            tensor.copy_(sign * heights * (torch.arange(length, device=tensor.device) == peaks))


def arithmetic(problem: DistanceProblem) -> tuple[str, int]:
    return "fp32", METRICS[problem.metric].instructions * math.prod(problem.lengths)


def _in_pieces(problem: DistanceProblem, a: Tensor, b: Tensor) -> Tensor:
    metric, (m, n, k) = METRICS[problem.metric], problem.lengths
    totals, rows = a.new_zeros(m, n), max(_PIECE // max(n * k, 1), 1)
    for first in range(0, m if k else 0, rows):
        terms = metric.terms(a[first : first + rows, None], b, problem.p)
        totals[first : first + rows] = terms.amax(2) if metric.largest else terms.sum(2)
    return metric.root(totals, k, problem.p)


def reference(problem: DistanceProblem, a: Tensor, b: Tensor) -> Tensor:
    return _in_pieces(problem, a.double(), b.double())


def eager(problem: DistanceProblem, a: Tensor, b: Tensor) -> Tensor:
    """Compute the distances with `torch.cdist` where it has the metric, or else in chunks.

    cdist's matrix product is never used, since it gives equal rows a distance above 0.
    """
    orders: dict[str, Any] = {name: order for order, name in _NORMS.items()} | {"minkowski": problem.p}
    if problem.metric not in orders or math.prod(problem.lengths[:2]) >= 2**31:  # cdist's grid has a block per distance
        return _in_pieces(problem, a.float(), b.float())
    return torch.cdist(a.float(), b.float(), orders[problem.metric], compute_mode="donot_use_mm_for_euclid_dist")
