"""Read the sizes of a model's expert layer on one GPU from its Hugging Face `config.json`."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tuner import ArgumentError
from tuner.recipes.moe.schemes import FP8, Scheme, block_shape, scheme_of

# Where a model nests the fields of its text layers. Each is looked for inside the one before.
_PARTS = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k", "top_k_experts")
_HIDDEN = ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model")
_INTERMEDIATE = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
    *("intermediate_size", "ffn_hidden_size"),
)
_WITHOUT_GATE = ("nemotron_h", "nemotron_shortcut", "ergo")  # how their `model_type` starts
_LARGEST = 2**20

_FILE = re.compile(
    r"E=(?P<experts>[1-9]\d{0,4}),N=(?P<width>[1-9]\d{0,5}),device_name=[^,/]{1,200}?(,dtype=(?P<dtype>\w+))?"
    r"(,block_shape=\[(?P<n>\d{1,4}), ?(?P<k>\d{1,4})\])?(?P<per_channel>,per_channel_quant=True)?(_down)?\.json"
)


@dataclass(frozen=True)
class Model:
    """An expert layer, as one GPU runs it."""

    experts: int  # the routed experts on this GPU
    top_k: int  # the routed experts of each token
    hidden: int  # the width of an expert's input and output
    intermediate: int  # this GPU's share, called N in the config files' names
    scheme: Scheme
    choices: int  # the experts that the router chooses from: those of each GPU in turn, then any that compute nothing
    gpus: int = 1  # that have different experts
    shared: int = 0  # the shared experts that the engine runs as further experts, which every token takes
    has_gate: bool = True


def text_fields(config: Any) -> dict[str, Any]:
    """Return the fields of a parsed `config.json`, with those of its nested text config in front."""
    if not isinstance(config, dict):
        raise ArgumentError(f"expected a JSON object, got a {type(config).__name__}")
    for part in _PARTS:
        if isinstance(section := config.get(part), dict):
            config = config | {name: value for name, value in section.items() if value is not None}
    return dict(config)


def model_of(config: Any, tp: int, dtype: str | None, block: Sequence[int] | None, ep: int = 1) -> Model:
    """Build a `Model` from a parsed `config.json`. `dtype` and `block`, if given, override the file's values.

    `ep` of the GPUs have different experts, and the rest of `tp` splits each expert's width.
    """
    fields = text_fields(config)
    experts, intermediate = _number(fields, _EXPERTS), _number(fields, _INTERMEDIATE)
    if ep < 1 or experts % ep:
        raise ArgumentError(f"--ep: expected a divisor of its {experts} experts, got {ep}")
    if tp >= 1 and tp % ep and ep % tp:
        raise ArgumentError(f"--ep: expected a divisor or a multiple of --tp {tp}, got {ep}")
    if tp < 1 or intermediate % (parts := max(tp // ep, 1)):
        raise ArgumentError(f"--tp: expected a divisor of its intermediate size, {intermediate}, got {tp}")
    return _model(fields, experts, experts // ep, intermediate // parts, scheme_of(fields, dtype, block))


def file_name_in(text: str) -> str:
    """Return the config file's name in a name, a path or a whole warning, without the `_down` of a second file."""
    if not (found := _FILE.search(text)):
        raise ArgumentError(f"--file: expected a name such as E=8,N=7168,device_name=GPU.json, got {text!r:.100}")
    return found[0].replace("_down.json", ".json")


def model_of_file(config: Any, name: str) -> Model:
    """Build a `Model` with the experts, the width and the scheme that a config file's name states."""
    fields, found = text_fields(config), _FILE.fullmatch(name)
    assert found
    if found["dtype"] not in (None, FP8):
        raise ArgumentError(f"--file: only bf16, fp16 and {FP8} experts are covered, and it names {found['dtype']}")
    try:
        stated = scheme_of(fields, None, None)
    except ArgumentError:
        stated = Scheme("bf16")
    if found["dtype"]:
        block = block_shape([int(found["n"]), int(found["k"])]) if found["n"] else None
        scheme = Scheme(FP8, block, bool(found["per_channel"]) or (stated.per_channel and not block))
    else:
        scheme = Scheme("fp16" if stated.dtype == "fp16" else "bf16")
    named = int(found["experts"])
    routed = _number(fields, _EXPERTS) if any(map(fields.get, _EXPERTS)) else named
    shared = named - routed if 0 < named - routed <= (fields.get("n_shared_experts") or 1) else 0
    model = _model(fields, max(routed, named - shared), named - shared, int(found["width"]), scheme)
    return replace(model, shared=shared)


def _model(fields: Mapping[str, Any], routed: int, experts: int, intermediate: int, scheme: Scheme) -> Model:
    top_k, choices = _number(fields, _TOP_K), routed
    choices += _number(fields, ["zero_expert_num"]) if fields.get("zero_expert_num") else 0
    if top_k > choices:
        raise ArgumentError(f"it routes each token to {top_k} of only {choices} experts")
    has_gate = not (str(fields.get("model_type")).startswith(_WITHOUT_GATE) or fields.get("mlp_hidden_act") == "relu2")
    hidden = _number(fields, _HIDDEN)
    return Model(experts, top_k, hidden, intermediate, scheme, choices, routed // experts, has_gate=has_gate)


def _number(fields: Mapping[str, Any], names: Sequence[str]) -> int:
    """Return the first of these fields. Of a list, by layer or by modality, it is the first most frequent number."""
    if (name := next((alias for alias in names if fields.get(alias) is not None), None)) is None:
        raise ArgumentError(f"it has no {' or '.join(names)}, as a mixture of experts would")
    values = fields[name] if isinstance(fields[name], list) else [fields[name]]
    if not values or not all(type(value) is int and 0 < value <= _LARGEST for value in values):
        raise ArgumentError(f"{name}: expected a whole number from 1 to {_LARGEST:,}, got {fields[name]!r:.60}")
    return int(statistics.mode(values))
