"""Read how a model's experts are quantised, from the formats that checkpoints state it in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tuner import ArgumentError

FP8 = "fp8_w8a8"
_PLAIN = {"bfloat16": "bf16", "float16": "fp16"}
_ROUTED = re.compile(r"(?<!shared_)experts|moe", re.IGNORECASE)  # in the name of a layer or of its class


class Scheme(NamedTuple):
    dtype: str
    block: tuple[int, int] | None = None  # the (outputs, inputs) shape of a block of weights that share a scale
    per_channel: bool = False  # each output and each token has a scale


def scheme_of(fields: Mapping[str, Any], dtype: str | None, block: Sequence[int] | None) -> Scheme:
    """Return the scheme of a model's experts. `dtype` and `block` override it, unless it is not covered at all."""
    quantised = _quantised(fields)
    named = fields.get("torch_dtype") or fields.get("dtype") or "bfloat16"
    if not (dtype := dtype or (FP8 if quantised else _PLAIN.get(str(named)))):
        raise ArgumentError(f"its weights are {named!r:.60}, so say with --dtype in which the engine serves them")
    if block and dtype != FP8:
        raise ArgumentError(f"--block-shape: it needs --dtype {FP8}")
    if block:
        return Scheme(FP8, block_shape(block))
    return quantised if quantised and dtype == FP8 else Scheme(dtype)


def block_shape(block: Any) -> tuple[int, int]:
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(size in (32, 64, 128, 256) for size in block)):
        raise ArgumentError(f"its block shape must be two of 32, 64, 128 and 256, got {block!r:.60}")
    return int(block[0]), int(block[1])


def quantisation_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    return _section(fields, "quantization_config") or _section(fields, "compression_config")


def _quantised(fields: Mapping[str, Any]) -> Scheme | None:
    """Return the fp8 scheme that the config states, or None for plain weights. Any other scheme is refused."""
    stated = quantisation_of(fields)
    stored = stated.get("store_dtype") or stated.get("expert_dtype") or fields.get("expert_dtype") or "fp8"
    if "fp4" in str(stored).lower():
        raise _not_covered(stored)
    if "quant_algo" in (modelopt := _section(stated, "quantization") or stated):
        return _of_modelopt(modelopt)
    match method := str(stated.get("quant_method") or "").lower().replace("_", "-"):
        case "":
            return None
        case "fp8":
            return Scheme(FP8, block_shape(block) if (block := stated.get("weight_block_size")) else None)
        case "w8a8-fp8":
            return Scheme(FP8, per_channel=True)
        case "compressed-tensors":
            return _of_compressed_tensors(_section(stated, "config_groups"))
    raise _not_covered(method)


def _of_modelopt(stated: Mapping[str, Any]) -> Scheme | None:
    algorithms = {str(stated["quant_algo"] or "").upper()} - {""}
    if algorithms == {"MIXED_PRECISION"}:
        layers = _section(stated, "quantized_layers")
        algorithms = {str(_section(layers, name).get("quant_algo")).upper() for name in layers if _ROUTED.search(name)}
    if others := algorithms - {"FP8"}:
        raise _not_covered(min(others))
    return Scheme(FP8) if algorithms else None


def _of_compressed_tensors(groups: Mapping[str, Any]) -> Scheme | None:
    """Read the group that names the experts, or else the one for all linear layers, or else the first."""
    if not groups:
        return None
    targets = {name: str(_section(groups, name).get("targets")) for name in groups}
    group = _section(
        groups, min(groups, key=lambda name: (not _ROUTED.search(targets[name]), "Linear" not in targets[name]))
    )
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    kinds = [f"{part.get('type')}{part.get('num_bits')}" if part else "16-bit" for part in (weights, inputs)]
    if kinds != ["float8", "float8"]:
        raise _not_covered(f"{kinds[0]} with {kinds[1]} activations")
    match strategy := weights.get("strategy"):
        case "tensor" | "channel":
            return Scheme(FP8, per_channel=strategy == "channel")
        case "block":
            block = weights.get("block_structure")
            return Scheme(
                FP8, block_shape(list(map(int, re.findall(r"\d{1,4}", block))) if type(block) is str else block)
            )
    raise _not_covered(f"float8 with a scale per {strategy}")


def _section(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := fields.get(name), dict) else {}


def _not_covered(scheme: Any) -> ArgumentError:
    return ArgumentError(f"its experts are {scheme!r:.60}, and only bf16, fp16 and {FP8} are covered")
