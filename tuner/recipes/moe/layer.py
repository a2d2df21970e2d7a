"""The input tensors and reference results of an expert layer's two matrix products."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from tuner.recipes.moe.model import Model
from tuner.recipes.moe.schemes import FP8

ELSEWHERE = -1  # in place of an expert that this GPU does not compute


class Matrices(NamedTuple):
    """Activations or weights, with their scales if they are fp8: one for a matrix, for a row or for a block."""

    values: torch.Tensor
    scales: torch.Tensor | None


class Groups(NamedTuple):
    """The (token, expert) pairs sorted by expert, with each expert's pairs padded to whole blocks."""

    pairs: torch.Tensor | None  # each row's pair; a padding row holds the number of pairs. None: a block for each pair
    experts: torch.Tensor  # each block's expert
    length: torch.Tensor  # the number of rows in use


@dataclass(frozen=True)
class Layer:
    """An expert layer's inputs. The first product reads a row per token, and the second one per (token, expert)."""

    model: Model
    routing: torch.Tensor  # [tokens, top_k and shared]: the experts on this GPU
    topk_weights: torch.Tensor
    rows: tuple[Matrices, Matrices]
    weights: tuple[Matrices, Matrices]
    groups: dict[int, Groups]  # by the number of rows in a block
    sorted_rows: dict[int, Matrices]  # likewise: the second product's rows in the groups' order, which TMA needs


def draw_weights(model: Model, device: str) -> tuple[Matrices, Matrices]:
    experts, outputs = model.experts + model.shared, (1 + model.has_gate) * model.intermediate
    up, down = (experts, outputs, model.hidden), (experts, model.hidden, model.intermediate)
    return _draw(model, up, device), _draw(model, down, device)


def draw_layer(model: Model, weights: tuple[Matrices, Matrices], routed: torch.Tensor) -> Layer:
    """Draw the inputs of the GPU that gets the most pairs, since the others wait for it. The groups are left empty."""
    device, tokens, owners = str(weights[0].values.device), len(routed), routed // model.experts
    busiest = owners.flatten().bincount()[: model.gpus].argmax()
    shared = torch.arange(model.experts, model.experts + model.shared).expand(tokens, -1)
    routing = torch.cat([(routed % model.experts).where(owners == busiest, ELSEWHERE), shared], 1).to(
        device, torch.int32
    )
    rows = _draw(model, (tokens, model.hidden), device), _draw(model, (routing.numel(), model.intermediate), device)
    return Layer(model, routing, torch.randn(routing.shape, device=device).softmax(1), rows, weights, {}, {})


def group_by_expert(routing: torch.Tensor, block: int, experts: int, *, keeps_elsewhere: bool = False) -> Groups:
    """Sort the pairs as the engines do. Those of other GPUs are left out, or else make up a first group."""
    flat = routing.flatten().long() - ELSEWHERE
    order = flat.argsort(stable=True)
    order = order if keeps_elsewhere else order[flat[order] > 0]
    counts = flat[order].bincount(minlength=1)
    blocks = (counts + block - 1) // block
    # The engines size these for the worst routing, and the programs past the length return at once.
    most = min(len(flat) + (experts + keeps_elsewhere) * (block - 1), len(flat) * block)
    shifts = block * (blocks.cumsum(0) - blocks) - (counts.cumsum(0) - counts)
    pairs = flat.new_full((triton.cdiv(most, block) * block,), len(flat))
    pairs[torch.arange(len(order), device=flat.device) + shifts[flat[order]]] = order
    owners = flat.new_zeros(triton.cdiv(most, block))
    owners[: int(blocks.sum())] = torch.repeat_interleave(blocks) + ELSEWHERE
    return Groups(pairs.int()[:most], owners.int(), (block * blocks.sum()).int().view(1))


def in_order_of(groups: Groups, rows: Matrices) -> Matrices:
    """Return a row for each row of the groups. A padding row repeats the last one."""
    assert groups.pairs is not None
    order = groups.pairs.clamp(max=len(rows.values) - 1)
    scales = rows.scales[order] if rows.scales is not None and rows.scales.dim() == 2 else rows.scales
    return Matrices(rows.values.view(torch.uint8)[order].view(rows.values.dtype), scales)


def expected(layer: Layer, product: int, elsewhere: float) -> torch.Tensor:
    """Compute one product in fp32, with shape [pairs, outputs]. The pairs of other GPUs get `elsewhere`."""
    flat, weights = layer.routing.flatten(), layer.weights[product]
    block_n, block_k = layer.model.scheme.block or (0, 0)
    rows = _scaled(*layer.rows[product], 1, block_k)
    result = rows.new_full((len(flat), weights.values.shape[1]), elsewhere)
    for expert in flat[flat != ELSEWHERE].unique().tolist():
        pairs, scales = (flat == expert).nonzero()[:, 0], None if weights.scales is None else weights.scales[expert]
        inputs = rows[pairs if product else pairs // layer.routing.shape[1]]
        result[pairs] = inputs @ _scaled(weights.values[expert], scales, block_n, block_k).T
    return result * layer.topk_weights.view(-1, 1) if product else result


def _draw(model: Model, shape: tuple[int, ...], device: str) -> Matrices:
    dtype, block, per_channel = model.scheme
    if dtype != FP8:
        values = torch.randn(shape, dtype=torch.bfloat16 if dtype == "bf16" else torch.float16, device=device)
        return Matrices(values.mul_(shape[-1] ** -0.25), None)
    values = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    for part in values.view(-1).split(2**26):
        part.copy_(torch.randn(len(part), device=device))
    if block:
        along_n = triton.cdiv(shape[-2], block[0]) if len(shape) == 3 else shape[-2]
        scales: tuple[int, ...] = (*shape[:-2], along_n, triton.cdiv(shape[-1], block[1]))
    else:
        scales = (*shape[:-1], 1) if per_channel else shape[:-2] or (1,)
    return Matrices(values, (0.5 + torch.rand(scales, device=device)) * shape[-1] ** -0.25)


def _scaled(values: torch.Tensor, scales: torch.Tensor | None, block_rows: int, block_columns: int) -> torch.Tensor:
    if scales is not None and block_columns:
        scales = scales.repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
        scales = scales[: values.shape[0], : values.shape[1]]
    return values.float() if scales is None else values.float() * scales
