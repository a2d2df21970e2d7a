"""The problems of the forward passes of layer, RMS and group norm."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from tuner import ArgumentError, TensorSpec
from tuner.instances import common
from tuner.instances.normalization.flags import (
    Activation,
    Dtype,
    Layout,
    OutDtype,
    Parameters,
    Shape,
    Trailing,
    WeightDtype,
    affine_of_flags,
    x_of_flags,
)
from tuner.instances.normalization.problem import Normalization, lengths_of, optional_specs

_FP32_EPS = torch.finfo(torch.float32).eps

# Whether autocast on a GPU makes each result fp32. For RMS norm that depends on torch's version.
UPCASTS = {
    name: torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
    for name in ("layer_norm", "rms_norm", "group_norm")
}


def in_autocast() -> bool:
    return torch.is_autocast_enabled("cuda")


@dataclass(frozen=True, kw_only=True)
class ForwardProblem(Normalization):
    eps: float
    out_dtype: torch.dtype

    @classmethod
    def _of_call(cls, name: str, x: Any, weight: Any, bias: Any, eps: Any, **kind: Any) -> Self:
        spec = common.spec_of("x", x)
        upcasts = UPCASTS[name] and x.is_cuda and in_autocast()
        specs = optional_specs(weight=weight, bias=bias)
        for parameter, parameter_spec in specs.items():  # torch's RMS norm and autocast take any mix of dtypes
            if kind.get("centered", True) and not upcasts and not x.is_meta:
                common.check_dtypes({parameter: parameter_spec.dtype}, list(dict.fromkeys([spec.dtype, torch.float32])))
        return cls._checked(spec, specs, eps, torch.float32 if upcasts else None, **kind)

    @classmethod
    def _checked(cls, x: TensorSpec, affine: Any, eps: Any, out_dtype: torch.dtype | None, **kind: Any) -> Self:
        if not isinstance(eps, numbers.Real) or not math.isfinite(eps):
            raise ArgumentError(f"eps: expected a finite number, got {eps!r:.60}")
        problem = cls(x=x, **affine, eps=float(eps), out_dtype=out_dtype or x.dtype, **kind)
        common.check_dtypes({"out_dtype": problem.out_dtype}, common.FLOATS)
        return problem

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"y": self.like_x(self.out_dtype), "mean": self.statistic, "inv_std": self.statistic}

    @property
    def flops(self) -> int:
        return (6 + 4 * bool(self.activation)) * math.prod(self.x.shape)

    def fill_random(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs with random values, and make x's last element a large share of its row's variance.

        No tolerance then hides a kernel that skips that element.
        """
        super().fill_random(inputs)
        if (x := inputs["x"]).numel():
            x[(-1,) * x.dim()] += min(math.sqrt(self.row_length) / 2, 1000)


@dataclass(frozen=True, kw_only=True)
class LayerNormProblem(ForwardProblem):
    @classmethod
    def from_call(
        cls,
        x: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Self:
        """Return what `torch.nn.functional.layer_norm` does, in x's memory format."""
        return cls._of_call("layer_norm", x, weight, bias, eps, normalized_shape=lengths_of(normalized_shape))

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Shape,
        normalized_shape: Trailing = None,
        parameters: Parameters = "both",
        eps: Annotated[float, "added to the variance"] = 1e-5,
        dtype: Dtype = torch.float32,
        weight_dtype: WeightDtype = None,
        out_dtype: OutDtype = None,
    ) -> Self:
        trailing = normalized_shape or shape[-1:]
        affine = affine_of_flags(parameters, trailing, weight_dtype or dtype)
        return cls._checked(x_of_flags(shape, dtype), affine, eps, out_dtype, normalized_shape=trailing)


@dataclass(frozen=True, kw_only=True)
class RMSNormProblem(ForwardProblem):
    @classmethod
    def from_call(
        cls, x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
    ) -> Self:
        """Return what `torch.nn.functional.rms_norm` does, in x's memory format. `eps` defaults to fp32's."""
        kind = {"normalized_shape": lengths_of(normalized_shape), "centered": False}
        return cls._of_call("rms_norm", x, weight, None, _FP32_EPS if eps is None else eps, **kind)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Shape,
        normalized_shape: Trailing = None,
        parameters: Annotated[str, "weight or none"] = "weight",
        eps: Annotated[float | None, "added to the mean square (default: fp32's epsilon)"] = None,
        dtype: Dtype = torch.float32,
        weight_dtype: WeightDtype = None,
        out_dtype: OutDtype = None,
    ) -> Self:
        trailing = normalized_shape or shape[-1:]
        common.chosen("parameters", parameters, dict.fromkeys(["weight", "none"]))
        x, affine = x_of_flags(shape, dtype), affine_of_flags(parameters, trailing, weight_dtype or dtype)
        eps = _FP32_EPS if eps is None else eps
        return cls._checked(x, affine, eps, out_dtype, normalized_shape=trailing, centered=False)


@dataclass(frozen=True, kw_only=True)
class GroupNormProblem(ForwardProblem):
    def __post_init__(self) -> None:
        if not self.num_groups:
            raise ArgumentError("num_groups: expected a divisor of the channels, got 0")
        super().__post_init__()
        if math.prod(self.x.shape) == self.num_groups:
            raise ArgumentError(f"x: expected more than one value for each group, got shape {self.x.shape}")

    @classmethod
    def from_call(
        cls,
        x: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *,
        activation: str | None = None,
    ) -> Self:
        """Return what `torch.nn.functional.group_norm` does, in x's memory format. `activation` may be "silu"."""
        if not isinstance(num_groups, numbers.Integral):
            raise ArgumentError(f"num_groups: expected an int, got {num_groups!r:.60}")
        return cls._of_call("group_norm", x, weight, bias, eps, num_groups=int(num_groups), activation=activation)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "the shape of x, such as NxCxHxW"],
        num_groups: Annotated[int, "the number of groups"] = 32,
        activation: Activation = None,
        layout: Layout = "nchw",
        parameters: Parameters = "both",
        eps: Annotated[float, "added to the variance"] = 1e-5,
        dtype: Dtype = torch.float32,
        weight_dtype: WeightDtype = None,
        out_dtype: OutDtype = None,
    ) -> Self:
        x, affine = x_of_flags(shape, dtype, layout), affine_of_flags(parameters, shape[1:2], weight_dtype or dtype)
        return cls._checked(x, affine, eps, out_dtype, num_groups=num_groups, activation=activation)
