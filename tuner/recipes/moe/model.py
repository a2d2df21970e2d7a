"""Read the sizes of a model's expert layer on one GPU from its Hugging Face `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner import ArgumentError

FP8 = "fp8_w8a8"
_DTYPES = ("bf16", "fp16", FP8)

_PARTS = ("text_config", "llm_config", "language_config")  # where a multimodal model nests its text config
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "moe_k", "top_k_experts")
_INTERMEDIATE = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
_LARGEST = 2**20


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    intermediate: int  # this GPU's share, called N in the config files' names
    dtype: str
    block: tuple[int, int] | None  # the (outputs, inputs) shape of a block of weights that share a scale


def model_of(config: Any, tp: int, dtype: str | None, block: Sequence[int] | None) -> Model:
    """Build a `Model` from a parsed `config.json`. `dtype` and `block`, if given, override the file's values."""
    if not isinstance(config, dict):
        raise ArgumentError(f"expected a JSON object, got a {type(config).__name__}")
    parts = (section for name in _PARTS if isinstance(section := config.get(name), dict))
    fields = config | {name: value for name, value in next(parts, {}).items() if value is not None}
    experts, top_k = _number(fields, _EXPERTS), _number(fields, _TOP_K)
    hidden, intermediate = _number(fields, ["hidden_size"]), _number(fields, _INTERMEDIATE)
    if top_k > experts:
        raise ArgumentError(f"it routes each token to {top_k} of only {experts} experts")
    if tp < 1 or intermediate % tp:
        raise ArgumentError(f"--tp: expected a divisor of its intermediate size, {intermediate}, got {tp}")
    quantisation = section if isinstance(section := fields.get("quantization_config"), dict) else {}
    dtype = dtype or _dtype(fields, quantisation)
    if block and dtype != FP8:
        raise ArgumentError(f"--block-shape: it needs --dtype {FP8}")
    if block := block or (dtype == FP8 and quantisation.get("weight_block_size")) or None:
        if not (
            isinstance(block, list | tuple) and len(block) == 2 and all(size in (32, 64, 128, 256) for size in block)
        ):
            raise ArgumentError(f"its block shape must be two of 32, 64, 128 and 256, got {block!r:.60}")
        return Model(experts, top_k, hidden, intermediate // tp, dtype, (int(block[0]), int(block[1])))
    return Model(experts, top_k, hidden, intermediate // tp, dtype, None)


def _number(fields: Mapping[str, Any], names: Sequence[str]) -> int:
    if (name := next((alias for alias in names if fields.get(alias) is not None), None)) is None:
        raise ArgumentError(f"it has no {' or '.join(names)}, as a mixture of experts would")
    if type(value := fields[name]) is not int or not 0 < value <= _LARGEST:
        raise ArgumentError(f"{name}: expected a whole number from 1 to {_LARGEST:,}, got {value!r:.60}")
    return value


def _dtype(fields: Mapping[str, Any], quantisation: Mapping[str, Any]) -> str:
    named = quantisation.get("quant_method") or fields.get("torch_dtype") or fields.get("dtype") or "bfloat16"
    if dtype := {"fp8": FP8, "bfloat16": "bf16", "float16": "fp16"}.get(str(named)):
        return dtype
    raise ArgumentError(f"its weights are {named!r:.60}, so choose with --dtype among {', '.join(_DTYPES)}")
