"""The normalisations in torch: the formulas, which give the reference, and torch's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner import TensorSpec
from tuner.instances.normalization.backward_problem import BackwardProblem
from tuner.instances.normalization.forward_problems import ForwardProblem
from tuner.instances.normalization.problem import Normalization

aten = torch.ops.aten

_BACKWARD_INPUTS = ("dy", "x", "mean", "inv_std", "weight", "bias")


def functional_norm(
    x: Tensor, size: Any, weight: Tensor | None, bias: Tensor | None, eps: Any, activation: str | None, centered: bool
) -> Tensor:
    """Call torch's functional norm. `size` is the number of groups or, if it is a sequence, the normalised shape."""
    if not isinstance(size, Sequence):
        if weight is None and bias is not None:  # torch 2.11's backward pass fails for a bias alone
            weight = torch.ones_like(bias)
        y = functional.group_norm(x, size, weight, bias, eps)
        return functional.silu(y) if activation else y
    if centered:
        return functional.layer_norm(x, size, weight, bias, eps)
    return functional.rms_norm(x, size, weight, eps)


def _rows(problem: Normalization, tensor: Tensor) -> Tensor:
    return tensor.reshape(problem.rows, problem.row_length)


def _row_means(problem: Normalization, rows: Tensor) -> Tensor:
    return rows.sum(1, keepdim=True) / max(problem.row_length, 1)


def _spread(problem: Normalization, parameter: Tensor | None, otherwise: float) -> Tensor | float:
    """Return a weight or bias in a shape that broadcasts against x, or `otherwise` if there is none."""
    if parameter is None:
        return otherwise
    return parameter.view(-1, *[1] * (len(problem.x.shape) - 2)) if problem.num_groups else parameter


def _forward(problem: ForwardProblem, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Sequence[Tensor]:
    rows = _rows(problem, x)
    mean = _row_means(problem, rows) if problem.centered else rows.new_zeros(problem.rows, 1)
    rows = rows - mean
    inv_std = (_row_means(problem, rows * rows) + problem.eps).rsqrt()
    y = (rows * inv_std).view(x.shape) * _spread(problem, weight, 1) + _spread(problem, bias, 0)
    return functional.silu(y) if problem.activation else y, mean, inv_std


def _before_activation(
    problem: BackwardProblem, dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, *affine: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradient at the activation's input, and the normalised x."""
    x_hat = ((_rows(problem, x) - mean[:, None] * problem.centered) * inv_std[:, None]).view(x.shape)
    if problem.activation:
        dy = aten.silu_backward(dy, x_hat * _spread(problem, affine[0], 1) + _spread(problem, affine[1], 0))
    return dy, x_hat


def _backward(
    problem: BackwardProblem, dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, *affine: Tensor | None
) -> Sequence[Tensor]:
    dy, x_hat = _before_activation(problem, dy, x, mean, inv_std, *affine)
    gradients, rows = _rows(problem, dy * _spread(problem, affine[0], 1)), _rows(problem, x_hat)
    dx = gradients - rows * _row_means(problem, gradients * rows) - _row_means(problem, gradients) * problem.centered
    weights = (len(x), x.shape[1], x.shape[2:].numel()) if problem.num_groups else (problem.rows, problem.row_length, 1)
    sums = (terms.reshape(weights).sum((0, 2)) for terms in (dy * x_hat, dy))
    return dx * inv_std[:, None], *sums


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _shaped(problem: Normalization, outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.reshape(spec.shape) for output, spec in zip(outputs, problem.outputs.values(), strict=False)]


def forward_reference(
    problem: ForwardProblem, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Sequence[Tensor]:
    return _shaped(problem, _forward(problem, *_cast(torch.float64, x, weight, bias)))


def backward_reference(problem: BackwardProblem, **inputs: Tensor) -> Sequence[Tensor]:
    return _shaped(problem, _backward(problem, *_cast(torch.float64, *map(inputs.get, _BACKWARD_INPUTS))))


def _kernel_dtype(problem: Normalization, x: Tensor, other: TensorSpec) -> torch.dtype:
    """Return the one dtype in which to run torch's kernel, which takes no mix of dtypes.

    The kernels for a CPU or a group norm round the statistics to that dtype, so they get fp32.
    """
    dtypes = {spec.dtype for spec in (problem.x, other, *problem.affine.values())}
    return x.dtype if x.is_cuda and len(dtypes) == 1 and not problem.num_groups else torch.float32


def _has_kernel(problem: Normalization, x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.numel() > 0 and (problem.centered or x.is_cuda)


def _as_specified(problem: Normalization, outputs: Sequence[Tensor]) -> list[Tensor]:
    first, *rest = (
        output.to(spec.dtype) for output, spec in zip(_shaped(problem, outputs), problem.outputs.values(), strict=True)
    )
    last = torch.channels_last if first.dim() == 4 else torch.channels_last_3d
    return [first.contiguous(memory_format=last) if problem.channels_last else first.contiguous(), *rest]


def _planes(problem: Normalization) -> tuple[int, int, int, int]:
    batch, channels, *area = problem.x.shape
    return batch, channels, torch.Size(area).numel(), problem.num_groups


def forward_eager(
    problem: ForwardProblem, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Sequence[Tensor]:
    if not _has_kernel(problem, x):
        return _as_specified(problem, _forward(problem, *_cast(torch.float32, x, weight, bias)))
    x, weight, bias = _cast(_kernel_dtype(problem, x, problem.outputs["y"]), x, weight, bias)
    if problem.num_groups:
        weight, bias = (tensor if tensor is None else tensor.contiguous() for tensor in (weight, bias))
        y, mean, inv_std = torch.native_group_norm(x.contiguous(), weight, bias, *_planes(problem), problem.eps)
        y = functional.silu(y) if problem.activation else y
    elif problem.centered:
        y, mean, inv_std = torch.native_layer_norm(x, problem.normalized_shape, weight, bias, problem.eps)
    else:
        y, inv_std = aten._fused_rms_norm(x, problem.normalized_shape, weight, problem.eps)
        mean = torch.zeros_like(inv_std)
    return _as_specified(problem, (y, mean, inv_std))


def backward_formula(problem: BackwardProblem, **inputs: Tensor) -> Sequence[Tensor]:
    """Compute the gradients by their formula in fp32, without reshaping them to the outputs' shapes."""
    return _backward(problem, *_cast(torch.float32, *map(inputs.get, _BACKWARD_INPUTS)))


def backward_eager(problem: BackwardProblem, **inputs: Tensor) -> Sequence[Tensor]:
    if not _has_kernel(problem, inputs["x"]) or not _has_kernel(problem, inputs["dy"]):
        return _as_specified(problem, backward_formula(problem, **inputs))
    dtype, mean, inv_std = _kernel_dtype(problem, inputs["x"], problem.dy), inputs["mean"], inputs["inv_std"]
    dy, x, weight, bias = _cast(dtype, *map(inputs.get, ("dy", "x", "weight", "bias")))
    if problem.activation:
        dy = _before_activation(problem, dy, x, mean, inv_std, weight, bias)[0]
    dy, x, wanted = dy.contiguous(), x.contiguous(), [True, "dgamma" in problem.outputs, "dbeta" in problem.outputs]
    weight = x.new_ones(problem.weight_shape) if weight is None else weight.contiguous()
    if problem.num_groups:
        statistics = (tensor.view(len(x), -1) for tensor in (mean, inv_std))
        outputs = aten.native_group_norm_backward(dy, x, *statistics, weight, *_planes(problem), wanted)
    elif problem.centered:
        outputs = aten.native_layer_norm_backward(dy, x, weight.shape, mean, inv_std, weight, weight, wanted)
    else:
        outputs = aten._fused_rms_norm_backward(dy, x, weight.shape, inv_std, weight, wanted[:2])
    return _as_specified(problem, outputs)
