"""The description of a tensor without its contents: shape, strides, dtype and alignment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch

from tuner.errors import ArgumentError

WIDEST_ACCESS = 16  # bytes; no alignment beyond it changes a kernel

_MOST_INDICES = 2**16
_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """Lengths, strides (in elements), dtype, and the alignment of the first element (in bytes, up to 16)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    alignment: int = WIDEST_ACCESS

    def __post_init__(self) -> None:
        # A stride that is never used must not tell two problems apart.
        empty = 0 in self.shape
        strides = (0 if empty or n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "strides", tuple(strides))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        alignment = math.gcd(tensor.data_ptr(), WIDEST_ACCESS)
        return cls(shape=tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, alignment=alignment)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """Return the spec of a row-major, aligned tensor."""
        return _dense(cls, tuple(shape), dtype)  # type: ignore[arg-type]  # mypy doubts that a class is hashable

    def broadcast_to(self, shape: Sequence[int], *, name: str) -> Self:
        """Broadcast this spec as `Tensor.expand` would. `name` is the argument that an error message names."""
        missing = len(shape) - len(self.shape)
        if missing < 0 or any(n not in (1, full) for n, full in zip(self.shape, shape[missing:], strict=True)):
            raise ArgumentError(f"{name}: shape {self.shape} does not broadcast to {tuple(shape)}")
        return replace(self, shape=tuple(shape), strides=(0,) * missing + self.strides)

    @property
    def label(self) -> str:
        """A short name such as `8192x4096 bf16`, followed by `(view)` unless the tensor is dense and aligned."""
        layout = "" if self == self.dense(self.shape, self.dtype) else " (view)"
        return f"{'x'.join(map(str, self.shape)) or 'scalar'} {dtype_name(self.dtype)}{layout}"

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))


@lru_cache(maxsize=1024)
def _dense(kind: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Build a dense spec. It is cached, since rules ask a problem for its outputs hundreds of times in one miss."""
    return kind(shape=shape, strides=tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), dtype=dtype)


def stored_shape(spec: TensorSpec) -> tuple[int, ...]:
    """Return the shape with each broadcast dim counted once."""
    return tuple(n if stride else min(n, 1) for n, stride in zip(spec.shape, spec.strides, strict=True))


def stored_bytes(spec: TensorSpec) -> int:
    return min(math.prod(stored_shape(spec)), spec.span) * spec.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype | None:
    """Return the dtype for a name such as `bf16`, `bfloat16` or `torch.bfloat16`, or None if there is none."""
    short = {text: dtype for dtype, text in _SHORT_NAMES.items()}
    dtype = short.get(name) or vars(torch).get(name.removeprefix("torch."))
    return dtype if isinstance(dtype, torch.dtype) else None


def layout(strides: Sequence[int]) -> str:
    """Describe the order of the dims in memory and whether the innermost has gaps, regardless of the lengths."""
    dims = [dim for dim, stride in enumerate(strides) if stride]
    order = sorted(dims, key=lambda dim: -strides[dim])
    text = "" if order == dims else f" order {','.join(map(str, order))}"
    return text + " strided" * (min(filter(None, strides), default=1) > 1)


def is_small_index(tensor: torch.Tensor | TensorSpec) -> bool:
    """Return whether a tensor is likely to hold a batch's lengths or indices, whose alignment costs no time."""
    return tensor.dtype in (torch.int32, torch.int64) and math.prod(tensor.shape) <= _MOST_INDICES
