"""The input tensors and reference results of an expert layer's two matrix products."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import triton

from tuner.recipes.moe.model import FP8, Model


@dataclass(frozen=True)
class Matrices:
    """Activations or weights, with their scales if they are fp8: a single scale, one per expert, or one per block."""

    values: torch.Tensor
    scales: torch.Tensor | None


@dataclass(frozen=True)
class Groups:
    """The (token, expert) pairs sorted by expert, with each expert's pairs padded to whole blocks."""

    pairs: torch.Tensor  # each row's pair index; a padding row holds the number of pairs
    experts: torch.Tensor  # each block's expert
    length: torch.Tensor  # the number of rows in use


@dataclass(frozen=True)
class Layer:
    """An expert layer's inputs. The first product reads a row per token, and the second one per (token, expert)."""

    model: Model
    routing: torch.Tensor  # [tokens, top_k]: the experts
    topk_weights: torch.Tensor  # [tokens, top_k]
    rows: tuple[Matrices, Matrices]
    weights: tuple[Matrices, Matrices]
    groups: dict[int, Groups]  # keyed by the number of rows in a block


def draw_weights(model: Model, device: str) -> tuple[Matrices, Matrices]:
    up, down = (model.experts, 2 * model.intermediate, model.hidden), (model.experts, model.hidden, model.intermediate)
    return _draw(model, up, device), _draw(model, down, device)


def draw_layer(
    model: Model, weights: tuple[Matrices, Matrices], routing: torch.Tensor, blocks: Collection[int]
) -> Layer:
    device = str(routing.device)
    rows = (
        _draw(model, (len(routing), model.hidden), device),
        _draw(model, (routing.numel(), model.intermediate), device),
    )
    groups = {block: group_by_expert(routing, model.experts, block) for block in sorted(blocks)}
    return Layer(model, routing, torch.randn(routing.shape, device=device).softmax(1), rows, weights, groups)


def group_by_expert(routing: torch.Tensor, experts: int, block: int) -> Groups:
    flat = routing.flatten().long()
    counts, order = flat.bincount(minlength=experts), flat.argsort(stable=True)
    blocks = (counts + block - 1) // block
    # The engines size these for the worst routing, and the programs past the length return at once.
    most = min(len(flat) + experts * (block - 1), len(flat) * block)
    shifts = block * (blocks.cumsum(0) - blocks) - (counts.cumsum(0) - counts)
    pairs = flat.new_full((triton.cdiv(most, block) * block,), len(flat))
    pairs[torch.arange(len(flat), device=flat.device) + shifts[flat[order]]] = order
    owners = flat.new_zeros(triton.cdiv(most, block))
    owners[: int(blocks.sum())] = torch.repeat_interleave(blocks)
    return Groups(pairs.int()[:most], owners.int(), (block * blocks.sum()).int().view(1))


def expected(layer: Layer, product: int) -> torch.Tensor:
    """Compute the reference result of one product in fp32, with shape [pairs, outputs]."""
    flat, weights = layer.routing.flatten(), layer.weights[product]
    block_n, block_k = layer.model.block or (0, 0)
    rows = _scaled(layer.rows[product].values, layer.rows[product].scales, 1, block_k)
    result = rows.new_empty(len(flat), weights.values.shape[1])
    for expert in flat.unique().tolist():
        pairs, scales = (flat == expert).nonzero()[:, 0], None if weights.scales is None else weights.scales[expert]
        result[pairs] = (
            rows[pairs if product else pairs // layer.model.top_k]
            @ _scaled(weights.values[expert], scales, block_n, block_k).T
        )
    return result * layer.topk_weights.view(-1, 1) if product else result


def _draw(model: Model, shape: tuple[int, ...], device: str) -> Matrices:
    if model.dtype != FP8:
        dtype = torch.bfloat16 if model.dtype == "bf16" else torch.float16
        return Matrices(torch.randn(shape, dtype=dtype, device=device).mul_(shape[-1] ** -0.25), None)
    values = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    for part in values.view(-1).split(2**26):
        part.copy_(torch.randn(len(part), device=device))
    if model.block:
        along_n = triton.cdiv(shape[-2], model.block[0]) if len(shape) == 3 else shape[-2]
        scales: tuple[int, ...] = (*shape[:-2], along_n, triton.cdiv(shape[-1], model.block[1]))
    else:
        scales = shape[:-2] or (1,)
    return Matrices(values, (0.5 + torch.rand(scales, device=device)) * shape[-1] ** -0.25)


def _scaled(values: torch.Tensor, scales: torch.Tensor | None, block_rows: int, block_columns: int) -> torch.Tensor:
    if scales is not None and block_columns:
        scales = scales.repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
        scales = scales[: values.shape[0], : values.shape[1]]
    return values.float() if scales is None else values.float() * scales
