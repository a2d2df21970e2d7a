"""The base class of the problems of layer, RMS and group norm and of their backward pass."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner import ArgumentError, Problem, TensorSpec
from tuner.instances import common


@dataclass(frozen=True, kw_only=True)
class Normalization(Problem):
    """The fields that the forward and backward problems share.

    A group norm has `num_groups`, and the others have `normalized_shape`. RMS norm is not `centered`.
    """

    x: TensorSpec
    weight: TensorSpec | None = None
    bias: TensorSpec | None = None
    normalized_shape: tuple[int, ...] = ()
    num_groups: int = 0
    centered: bool = True
    activation: str | None = None

    def __post_init__(self) -> None:
        common.check_dtypes({name: spec.dtype for name, spec in self.inputs.items()}, common.FLOATS)
        shape, trailing = self.x.shape, self.normalized_shape
        if not self.num_groups:
            if not trailing or shape[-len(trailing) :] != trailing:
                raise ArgumentError(f"normalized_shape: expected the last lengths of x, {shape}, got {trailing}")
        elif len(shape) < 2:
            raise ArgumentError(f"x: expected a batch and channels, got shape {shape}")
        elif self.num_groups < 0 or shape[1] % self.num_groups or trailing or not self.centered:
            raise ArgumentError(f"num_groups: expected a divisor of the {shape[1]} channels, got {self.num_groups}")
        for name, spec in self.affine.items():
            if spec.shape != self.weight_shape:
                raise ArgumentError(f"{name}: expected shape {self.weight_shape}, got {spec.shape}")
        if self.activation not in ((None, "silu") if self.num_groups else (None,)):
            raise ArgumentError(f"activation: expected None, or 'silu' for a group norm, got {self.activation!r:.60}")

    @property
    def affine(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in (("weight", self.weight), ("bias", self.bias)) if spec}

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {"x": self.x, **self.affine}

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.normalized_shape or self.x.shape[1:2]

    @property
    def rows(self) -> int:
        """The number of rows, each with its own mean. For a group norm, a row is one group of one sample."""
        shape = self.x.shape
        return shape[0] * self.num_groups if self.num_groups else math.prod(shape[: -len(self.normalized_shape)])

    @property
    def row_length(self) -> int:
        return math.prod(self.x.shape[1:]) // self.num_groups if self.num_groups else math.prod(self.normalized_shape)

    @property
    def statistic(self) -> TensorSpec:
        return TensorSpec.dense([self.rows], torch.float32)

    @property
    def channels_last(self) -> bool:
        return is_channels_last(self.x.shape, self.x.strides)

    def like_x(self, dtype: torch.dtype) -> TensorSpec:
        """Describe a dense tensor of this dtype with x's shape and memory format."""
        return in_format(self.x.shape, dtype, self.channels_last)

    @property
    def label(self) -> str:
        x = self.x
        words = [(TensorSpec.dense(x.shape, x.dtype) if x == self.like_x(x.dtype) else x).label]
        words += ["nhwc"] * self.channels_last + [f"groups {self.num_groups}"] * bool(self.num_groups)
        words += [f"over {len(self.normalized_shape)} dims"] * (len(self.normalized_shape) > 1)
        return " ".join([*words, *filter(None, [self.activation])])

    def fill_random(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill x with a different mean and spread in each row or channel, so that using the wrong statistics shows."""
        x = inputs["x"].normal_()
        leading = 2 if self.num_groups else x.dim() - len(self.normalized_shape)
        spreads, means = x.new_empty(2, *x.shape[:leading], *[1] * (x.dim() - leading)).uniform_(0.5, 2.5)
        x.copy_(x * spreads + means)
        for name in self.affine:
            inputs[name].uniform_(0.5, 1.5)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether the channels of an image or a volume are its fastest dim. The lengths may be symbolic."""
    used = [dim for dim in range(1, len(shape)) if shape[dim] > 1 and strides[dim] > 0]
    if len(shape) not in (4, 5) or len(used) < 2 or used[0] != 1 or any(n == 0 for n in shape):
        return False
    return all(strides[1] < strides[dim] for dim in used[1:])


def in_format(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> TensorSpec:
    return (
        common.dense_in_order(shape, dtype, (0, *range(2, len(shape)), 1))
        if channels_last
        else TensorSpec.dense(shape, dtype)
    )


def optional_specs(**tensors: Any) -> dict[str, Any]:
    return {name: common.spec_of(name, tensor) for name, tensor in tensors.items() if tensor is not None}


def lengths_of(lengths: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, lengths if isinstance(lengths, Sequence) else [lengths]))
    except TypeError:
        raise ArgumentError(f"normalized_shape: expected a sequence of ints, got {lengths!r:.60}") from None
