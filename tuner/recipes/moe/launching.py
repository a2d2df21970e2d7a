"""Run one of a layer's two matrix products through the engine's own launcher, which picks the kernel's variant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tuner.recipes.moe.layer import Layer
from tuner.recipes.moe.schemes import FP8

Settings = dict[str, Any]  # one launch's config, in the format of the engine's files

TMA = "USE_TMA"


@dataclass(frozen=True)
class Launcher:
    function: Callable[..., None]
    parameters: tuple[str, ...]  # those that we pass. The others have defaults

    def __call__(self, layer: Layer, product: int, settings: Mapping[str, Any]) -> torch.Tensor:
        named = arguments(layer, product, settings)
        self.function(**{name: named[name] for name in self.parameters})
        return named["C"].flatten(0, 1)


def arguments(layer: Layer, product: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an argument, by name, for every parameter that we know of either engine's launcher."""
    (dtype, block, per_channel), height = layer.model.scheme, settings["BLOCK_SIZE_M"]
    uses_tma, weights, groups = bool(settings.get(TMA)), layer.weights[product], layer.groups[height]
    is_sorted = bool(product and uses_tma)
    rows = layer.sorted_rows[height] if is_sorted else layer.rows[product]
    shape, is_fp16 = (*layer.routing.shape, weights.values.shape[1]), dtype == "fp16"
    return {
        "A": rows.values,
        "B": weights.values,
        "C": rows.values.new_empty(shape, dtype=torch.float16 if is_fp16 else torch.bfloat16),
        "A_scale": rows.scales,
        "B_scale": weights.scales,
        "topk_weights": layer.topk_weights,
        "topk_ids": layer.routing,
        "sorted_token_ids": groups.pairs,
        "expert_ids": groups.experts,
        "num_tokens_post_padded": groups.length,
        "mul_routed_weight": bool(product),
        "top_k": 1 if product else layer.routing.shape[1],
        "config": {name: value for name, value in settings.items() if name != TMA or not value},
        "compute_type": tl.float16 if is_fp16 else tl.bfloat16,
        "use_fp8_w8a8": dtype == FP8,
        "per_channel_quant": per_channel,
        "block_shape": list(block) if block else None,
        "filter_expert": layer.model.choices > layer.model.experts,
        "b_use_tma": uses_tma,
        **dict.fromkeys(("a_use_tma", "A_is_sorted"), is_sorted),
        **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
        **dict.fromkeys(("bias", "B_zp")),
    }
