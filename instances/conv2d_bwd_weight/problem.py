"""The problem of `conv2d_bwd_weight`, with its reference and its eager implementation in torch."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from tuner import ArgumentError, Problem, TensorSpec
from tuner.instances import common
from tuner.instances.split_k import fill_signs

Pair = tuple[int, int]

CHANNELS_LAST = (0, 2, 3, 1)
_LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": CHANNELS_LAST, "contiguous": (0, 1, 2, 3), "channels_last": CHANNELS_LAST}
_CUDNN: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_PIECE = 2**26  # elements of x or dy that the reference holds in float64 at a time


def allows_tf32() -> bool:
    return _CUDNN.fp32_precision == "tf32"


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    x: TensorSpec
    dy: TensorSpec
    weight_shape: tuple[int, ...]
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    tf32: bool = False

    @classmethod
    def from_call(
        cls,
        x: Tensor,
        weight_shape: Sequence[int],
        dy: Tensor,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Self:
        """Return the gradient of a convolution's weights, as `torch.nn.grad.conv2d_weight` does.

        It has x's dtype and memory format. fp32 is multiplied as TF32 where torch allows cuDNN to.
        """
        specs = common.spec_of("x", x), common.spec_of("dy", dy)
        window = _window(specs[0].shape, weight_shape, stride, padding, dilation, groups)
        return cls._checked(*specs, window, allows_tf32())

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "the shape of x, NxCxHxW"],
        weight_shape: Annotated[tuple[int, ...], "KxCxRxS, where C is the channels of one group"],
        stride: Annotated[tuple[int, ...] | None, "one number, or the rows' and the columns' (default: 1)"] = None,
        padding: Annotated[tuple[int, ...] | None, "likewise (default: 0)"] = None,
        dilation: Annotated[tuple[int, ...] | None, "likewise (default: 1)"] = None,
        groups: Annotated[int, "the number of groups"] = 1,
        layout: Annotated[str, "nchw (contiguous) or nhwc (channels_last), for x and dy"] = "nchw",
        dtype: Annotated[torch.dtype, "the dtype of x, dy and the result"] = torch.float32,
        precision: Annotated[str | None, "tf32 or ieee, for fp32 (default: torch's setting)"] = None,
    ) -> Self:
        common.check_shape(shape, 4, 4)
        common.check_dtypes({"dtype": dtype}, common.FLOATS)
        order = common.chosen("layout", layout.replace("-", "_"), _LAYOUTS)
        tf32 = common.chosen("precision", precision, {"tf32": True, "ieee": False}) if precision else allows_tf32()
        window = _window(shape, weight_shape, stride or 1, padding or 0, dilation or 1, groups)
        x, dy = (common.dense_in_order(lengths, dtype, order) for lengths in (shape, _output_shape(shape, **window)))
        return cls._checked(x, dy, window, tf32)

    @classmethod
    def _checked(cls, x: TensorSpec, dy: TensorSpec, window: Mapping[str, Any], tf32: bool) -> Self:
        common.check_dtypes({"x": x.dtype}, common.FLOATS)
        if dy.dtype != x.dtype:
            raise ArgumentError(f"dy: expected the dtype of x, {x.dtype}, got {dy.dtype}")
        if dy.shape != (expected := _output_shape(x.shape, **window)):
            raise ArgumentError(f"dy: expected the shape of the convolution's output, {expected}, got {dy.shape}")
        return cls(x=x, dy=dy, **window, tf32=tf32 and x.dtype == torch.float32)

    @property
    def group_out(self) -> int:
        return self.weight_shape[0] // self.groups

    @property
    def group_in(self) -> int:
        return self.weight_shape[1]

    @property
    def taps(self) -> int:
        return math.prod(self.weight_shape[2:])

    @property
    def positions(self) -> int:
        """The number of output positions, which is the number of terms in each weight's sum."""
        return self.dy.shape[0] * math.prod(self.dy.shape[2:])

    @property
    def channels_last(self) -> bool:
        """Whether x's channels are its fastest dim. Where it has only one channel or one pixel, dy decides."""
        for spec in (self.x, self.dy):
            if spec.strides[1] and any(spec.strides[2:]):
                return spec.strides[1] < min(filter(None, spec.strides[2:]))
        return False

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        order = _LAYOUTS["nhwc" if self.channels_last else "nchw"]
        return {"dw": common.dense_in_order(self.weight_shape, self.x.dtype, order)}

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.weight_shape) * self.positions

    @property
    def label(self) -> str:
        words = ["x".join(map(str, self.x.shape)), "weight", "x".join(map(str, self.weight_shape))]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
            if (pair := getattr(self, name)) != (usual, usual):
                words += [name, ",".join(map(str, dict.fromkeys(pair)))]
        layout = "nhwc" if self.channels_last else "nchw"
        dense = all(
            spec == common.dense_in_order(spec.shape, spec.dtype, _LAYOUTS[layout]) for spec in (self.x, self.dy)
        )
        dtype = "tf32" if self.tf32 else self.x.label.split()[1]
        return " ".join([*words, dtype, layout if dense else "(view)"])

    def fill_random(self, inputs: Mapping[str, Tensor]) -> None:
        # The small bias keeps a single sum away from 0, where any rounding error would look large.
        inputs["x"].normal_(1)
        inputs["dy"].normal_(4 / math.sqrt(max(self.positions, 1)))

    def exact_fills(self) -> Sequence[Any]:
        return self._fill_signs, self._fill_sparse

    def _fill_signs(self, inputs: Mapping[str, Tensor]) -> None:
        """Fill the inputs with 1 and -1, so that no term is 0 and every position affects the result."""
        for tensor in inputs.values():
            fill_signs(tensor)

    def _fill_sparse(self, inputs: Mapping[str, Tensor]) -> None:
        """Keep a few thousand random positions of dy per output channel, so that each shows even in a bf16 total."""
        self._fill_signs(inputs)
        dy = inputs["dy"]
        dy.copy_(dy * (torch.rand(dy.shape, device=dy.device) < min(4096 / max(self.positions, 1), 0.5)))


def _whole_numbers(name: str, given: Any, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        numbers = ()
    if len(numbers) not in counts or min(numbers) < least or max(numbers) >= 2**31:
        amount = {(1,): "a whole number", (1, 2): "one or two whole numbers", (4,): "four lengths"}[counts]
        raise ArgumentError(f"{name}: expected {amount} from {least} to 2^31 - 1, got {given!r}")
    return numbers


def _window(
    shape: tuple[int, ...], weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> dict[str, Any]:
    """Check and return the fields that describe the filter and how it moves over an x of this shape."""
    if len(shape) != 4:
        raise ArgumentError(f"x: expected the shape [N, C, H, W], got {shape}")
    [groups] = _whole_numbers("groups", groups, (1,), 1)
    weights = _whole_numbers("weight_shape", weight_shape, (4,), 0)
    if 0 in weights[2:]:
        raise ArgumentError(f"weight_shape: expected a filter of at least 1x1, got {weights}")
    if weights[0] % groups:
        raise ArgumentError(f"weight_shape: its {weights[0]} output channels do not divide into {groups} groups")
    if weights[1] * groups != shape[1]:
        raise ArgumentError(
            f"weight_shape: {weights} with groups={groups} takes {weights[1] * groups} channels, and x has {shape[1]}"
        )
    given = (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    pairs = {name: (_whole_numbers(name, value, (1, 2), least) * 2)[:2] for name, value, least in given}
    return {"weight_shape": weights, "groups": groups, **pairs}


def _output_shape(
    shape: tuple[int, ...], weight_shape: tuple[int, ...], stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> tuple[int, ...]:
    reach = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight_shape[2:], dilation, strict=True))
    padded = tuple(length + 2 * pad for length, pad in zip(shape[2:], padding, strict=True))
    if any(map(operator.gt, reach, padded)):
        raise ArgumentError(f"weight_shape: the filter spans {reach}, more than x with its padding, {padded}")
    return (
        shape[0],
        weight_shape[0],
        *((size - span) // step + 1 for size, span, step in zip(padded, reach, stride, strict=True)),
    )


def tolerance(problem: ConvProblem) -> float | None:
    """Return the tolerance for TF32, which truncates each factor to ten bits, or None for the default."""
    return 2**-9 if problem.tf32 else None


def arithmetic(problem: ConvProblem) -> tuple[str, int]:
    unit = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(problem.x.dtype, "tf32" if problem.tf32 else None)
    return (unit, problem.flops) if unit else ("fp32", problem.flops // 2)


def reference(problem: ConvProblem, x: Tensor, dy: Tensor) -> Tensor:
    """Compute the gradient in float64, one tap and a few images at a time.

    It shares no code with cuDNN, which is verified against it too.
    """
    groups, (rows, columns), (height, width) = problem.groups, problem.weight_shape[2:], dy.shape[2:]
    dw = x.new_zeros(rows, columns, groups, problem.group_out, problem.group_in, dtype=torch.float64)
    images = max(_PIECE // max(math.prod(x.shape[1:]), math.prod(dy.shape[1:]), 1), 1)
    (top, left), (down, across) = problem.padding, problem.stride
    for first in range(0, len(x) if dw.numel() else 0, images):
        padded = torch.nn.functional.pad(x[first : first + images].double(), (left, left, top, top))
        gradients = dy[first : first + images].double().reshape(len(padded), groups, -1, height * width)
        for row, column in itertools.product(range(rows), range(columns)):
            tap = padded[:, :, row * problem.dilation[0] :: down, column * problem.dilation[1] :: across]
            tap = tap[:, :, :height, :width].reshape(len(padded), groups, -1, height * width)
            dw[row, column] += (gradients @ tap.mT).sum(0)
    return dw.permute(2, 3, 4, 0, 1).reshape(problem.weight_shape)


def eager(problem: ConvProblem, x: Tensor, dy: Tensor) -> Tensor:
    """Compute the gradient with the call that autograd makes for a convolution, which is cuDNN on a GPU."""
    layout = torch.channels_last if problem.channels_last else torch.contiguous_format
    weight = torch.empty(problem.weight_shape, dtype=x.dtype, device=x.device, memory_format=layout)
    if not (x.numel() and dy.numel()):
        return weight.zero_()
    window = problem.stride, problem.padding, problem.dilation, False, (0, 0), problem.groups
    with _precision_of(problem):
        _, dw, _ = torch.ops.aten.convolution_backward(dy, x, weight, None, *window, (False, True, False))
    return dw.contiguous(memory_format=layout)


@contextmanager
def _precision_of(problem: ConvProblem) -> Iterator[None]:
    """Set cuDNN's fp32 precision to the problem's within the `with` block.

    A caller's problem is built from torch's setting, so only a tuning worker ever has to change the setting.
    """
    if problem.x.dtype != torch.float32 or problem.tf32 == allows_tf32():
        yield
        return
    before, _CUDNN.fp32_precision = _CUDNN.fp32_precision, "tf32" if problem.tf32 else "ieee"
    try:
        yield
    finally:
        _CUDNN.fp32_precision = before
