"""Launch an engine's kernel for one of a layer's two matrix products, passing its arguments by name."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from tuner.recipes.moe.layer import Layer
from tuner.recipes.moe.model import FP8

# Features that a plain layer does not use.
_NONE = ("a_desc", "b_desc", "bias_ptr", "b_bias_ptr", "add_mask_ptr")
_OFF = (
    "use_int8_w8a8",
    "use_int8_w8a16",
    "per_channel_quant",
    "naive_block_assignment",
    "HAS_BIAS",
    "c_sorted",
    "filter_expert",
    "FUSE_ADD_TO_OUTPUT",
    "MASK_OUTPUT",
    "FUSE_SUM_ALL_REDUCE",
    "FUSE_SWIGLU",
    "USE_GDC",
    "GDC_EARLY",
    "LORA_PRESERVE_BASE",
)
_ZERO = ("stride_bbe", "stride_bbn", "stride_bias_e", "stride_bias_n", "A_OUTPUT_SLICE_WIDTH", "A_OUTPUT_SLICE_K")
_ONE = ("SPLIT_K", "ROUTER_TOPK", "A_OUTPUT_SLICES")
_UNUSED = dict.fromkeys(_NONE) | dict.fromkeys(_OFF, False) | dict.fromkeys(_ZERO, 0) | dict.fromkeys(_ONE, 1)


def multiply(kernel: Any, layer: Layer, product: int, settings: Mapping[str, int], swaps: bool) -> torch.Tensor:
    named = arguments(layer, product, settings, swaps)
    grid = triton.cdiv(named["EM"], named["BLOCK_SIZE_M"]) * triton.cdiv(named["N"], named["BLOCK_SIZE_N"])
    options = {name: settings[name] for name in ("num_warps", "num_stages")}
    kernel[(grid,)](**{name: named[name] for name in kernel.arg_names}, **options)
    return named["c_ptr"]


def arguments(layer: Layer, product: int, settings: Mapping[str, int], swaps: bool) -> dict[str, Any]:
    """Return an argument, by name, for every parameter that either engine's kernel has."""
    model, a, b, groups = (
        layer.model,
        layer.rows[product],
        layer.weights[product],
        layer.groups[settings["BLOCK_SIZE_M"]],
    )
    (_, n, k), pairs, is_fp16 = b.values.shape, layer.routing.numel(), model.dtype == "fp16"
    c = torch.empty(pairs, n, dtype=torch.float16 if is_fp16 else torch.bfloat16, device=a.values.device)
    named: dict[str, Any] = {"a_ptr": a.values, "b_ptr": b.values, "c_ptr": c, "topk_weights_ptr": layer.topk_weights}
    named |= {"a_scale_ptr": a.scales, "b_scale_ptr": b.scales, "sorted_token_ids_ptr": groups.pairs}
    named |= {"expert_ids_ptr": groups.experts, "num_tokens_post_padded_ptr": groups.length}
    named |= {"N": n, "K": k, "EM": len(groups.pairs), "num_valid_tokens": pairs}
    a_scales = a.scales.stride() if a.scales is not None and model.block else (0, 0)
    b_scales = b.scales.stride() if b.scales is not None and model.block else (0, 0, 0)
    strides = (*a.values.stride(), *b.values.stride(), *c.stride(), *a_scales, *b_scales)
    dims = ("am", "ak", "be", "bn", "bk", "cm", "cn", "asm", "ask", "bse", "bsn", "bsk")
    named |= {f"stride_{dim}": stride for dim, stride in zip(dims, strides, strict=True)}
    named |= dict(zip(("group_n", "group_k"), model.block or (0, 0), strict=True))
    named |= {"MUL_ROUTED_WEIGHT": bool(product), "top_k": 1 if product else model.top_k, "swap_ab": swaps}
    named |= {"compute_type": tl.float16 if is_fp16 else tl.bfloat16, "use_fp8_w8a8": model.dtype == FP8}
    return _UNUSED | named | dict(settings) | {"even_Ks": k % settings["BLOCK_SIZE_K"] == 0}
