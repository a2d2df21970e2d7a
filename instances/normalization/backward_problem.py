"""The problem of the backward pass that layer, RMS and group norm share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from tuner import ArgumentError, TensorSpec
from tuner.instances import common
from tuner.instances.normalization.flags import (
    Activation,
    Dtype,
    Layout,
    Shape,
    Trailing,
    WeightDtype,
    affine_of_flags,
    x_of_flags,
)
from tuner.instances.normalization.problem import Normalization, lengths_of, optional_specs
from tuner.instances.split_k import fill_signs


@dataclass(frozen=True, kw_only=True)
class BackwardProblem(Normalization):
    dy: TensorSpec
    mean: TensorSpec
    inv_std: TensorSpec
    frozen: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dy.shape != self.x.shape:
            raise ArgumentError(f"dy: expected the shape of x, {self.x.shape}, got {self.dy.shape}")
        for name, spec in (("mean", self.mean), ("inv_std", self.inv_std)):
            if replace(spec, alignment=self.statistic.alignment) != self.statistic:
                raise ArgumentError(f"{name}: expected the forward pass's, {self.statistic.label}, got {spec.label}")

    @classmethod
    def from_call(
        cls,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        inv_std: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        num_groups: int,
        centered: bool,
        activation: str | None,
        frozen: bool,
    ) -> Self:
        """Return the gradient of a layer, RMS or group norm's input, and unless `frozen`, those of its parameters."""
        specs = optional_specs(dy=dy, x=x, mean=mean, inv_std=inv_std, weight=weight, bias=bias)
        kind = {"normalized_shape": lengths_of(normalized_shape), "num_groups": num_groups, "centered": centered}
        return cls(**specs, **kind, activation=activation, frozen=frozen)  # type: ignore[arg-type]

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Shape,
        kind: Annotated[str, "layer, rms or group"] = "layer",
        normalized_shape: Trailing = None,
        num_groups: Annotated[int | None, "the groups of a group norm (default: 32)"] = None,
        activation: Activation = None,
        layout: Layout = "nchw",
        parameters: Annotated[str | None, "both, weight, bias or none (default: all that the kind has)"] = None,
        frozen: Annotated[bool, "the parameters need no gradients"] = False,
        dtype: Dtype = torch.float32,
        weight_dtype: WeightDtype = None,
        out_dtype: Annotated[torch.dtype | None, "the dtype of dy (default: x's)"] = None,
    ) -> Self:
        centered, x = (
            common.chosen("kind", kind, {"layer": True, "rms": False, "group": True}),
            x_of_flags(shape, dtype, layout),
        )
        if num_groups is not None if kind != "group" else normalized_shape:
            raise ArgumentError(f"kind: {kind} takes no {'normalized_shape' if kind == 'group' else 'num_groups'}")
        trailing = () if kind == "group" else normalized_shape or shape[-1:]
        affine = affine_of_flags(
            parameters or ("both" if centered else "weight"), trailing or shape[1:2], weight_dtype or dtype
        )
        groups = (32 if num_groups is None else num_groups) * (kind == "group")
        rows = TensorSpec.dense([math.prod(shape[: -len(trailing)]) if trailing else shape[0] * groups], torch.float32)
        fields = {"normalized_shape": trailing, "num_groups": groups, "centered": centered, "activation": activation}
        dy = replace(x, dtype=out_dtype or dtype)
        return cls(dy=dy, x=x, mean=rows, inv_std=rows, **affine, **fields, frozen=frozen or not affine)  # type: ignore[arg-type]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {"dy": self.dy, "x": self.x, "mean": self.mean, "inv_std": self.inv_std, **self.affine}

    @property
    def summed(self) -> dict[str, TensorSpec]:
        """The parameter gradients among the outputs. A bias with no weight also gets a dgamma, which callers ignore."""
        first = None if self.frozen else self.weight or self.bias
        specs = {"dgamma": first, "dbeta": first and self.bias}
        return {name: TensorSpec.dense(spec.shape, spec.dtype) for name, spec in specs.items() if spec}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"dx": self.like_x(self.x.dtype), **self.summed}

    @property
    def flops(self) -> int:
        return (12 + 8 * bool(self.activation)) * math.prod(self.x.shape)

    @property
    def label(self) -> str:
        return f"{'group' if self.num_groups else 'layer' if self.centered else 'rms'} {super().label}"

    def fill_random(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs with random values, with dy correlated to x so that both row means affect dx.

        dy is scaled so that sums of a million terms still fit fp16.
        """
        super().fill_random(inputs)
        dy, x = inputs["dy"].normal_(0.25), inputs["x"]
        dy.copy_((dy + x / 4 if dy.shape == x.shape else dy) * min(1, 1024 / max(self.terms, 1)))
        inputs["mean"].uniform_(1, 2).mul_(self.centered)
        inputs["inv_std"].uniform_(0.5, 1)

    @property
    def terms(self) -> int:
        """The number of terms in the sum for one weight."""
        return math.prod(self.x.shape) // max(math.prod(self.weight_shape), 1)

    def exact_fills(self) -> Sequence[Any]:
        return [self._fill_signs] if self.summed and not self.activation else []

    def _fill_signs(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs so that dx is 0 and every term affects the bias's gradient."""
        for tensor in inputs.values():
            fill_signs(tensor)
        inputs["mean"].zero_()
        inputs["inv_std"].zero_()
