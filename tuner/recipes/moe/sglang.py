"""What is particular to SGLang."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton

from tuner.recipes.moe.engine import Engine, Table
from tuner.recipes.moe.launching import TMA, Settings
from tuner.recipes.moe.layer import Groups, group_by_expert
from tuner.recipes.moe.model import Model
from tuner.recipes.moe.schemes import quantisation_of
from tuner.recipes.moe.source import Unset

# The architectures whose shared expert SGLang runs as one more expert by default, and the number of routed experts
# that it asks of each, if any.
FUSED_SHARED_EXPERT = {
    **dict.fromkeys(("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM", "Dots3NoteForCausalLM"), 256),
    **dict.fromkeys(("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Glm4vMoeForConditionalGeneration")),
    **dict.fromkeys(("Glm5NextForConditionalGeneration", "MiniCPM5ForCausalLM", "BailingMoeV3ForCausalLM")),
    **dict.fromkeys(("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration", "Qwen3NextForCausalLM")),
}


class Sglang(Engine):
    name, variable, launcher_name = "sglang", "SGLANG_MOE_CONFIG_DIR", "invoke_fused_moe_kernel"
    elsewhere = 0.0

    def _known(self) -> dict[str, Any]:
        name, backend, capability = self.device.name, self.device.backend, self.capability
        quantisers = ("per_token_group_quant_fp8", "per_token_group_quant_int8", "per_token_quant_int8")
        return {
            "get_device_name": lambda index=0: name,
            "is_cuda": lambda: backend == "cuda",
            "is_hip": lambda: backend == "hip",
            "is_sm90_supported": lambda: capability // 10 == 9,
            "is_arch_support_pdl": lambda: capability >= 90,
            "scaled_fp8_quant": lambda rows, scales, **_: (rows, scales),  # our rows are quantised already
            **{prefix + quantiser: Unset() for quantiser in quantisers for prefix in ("", "sglang_")},
            **dict.fromkeys(("logger", "get_exec", "is_batch_invariant_mode_enabled"), Unset()),
        }

    def model_as_run(self, fields: Mapping[str, Any], tp: int) -> Model:
        model, names = self.model, fields.get("architectures")
        routed = FUSED_SHARED_EXPERT.get(str(names[0]) if isinstance(names, list) and names else "", 0)
        width = fields.get("shared_expert_intermediate_size") or fields.get("moe_shared_expert_intermediate_size")
        count = fields.get("n_shared_experts") or fields.get("num_shared_experts")
        is_like_others = width == fields.get("moe_intermediate_size") if width else count == 1
        is_unquantised = re.search(r"shared_experts?(?![s_])", str(quantisation_of(fields).get("ignore")))
        is_fused = routed in (None, model.experts) and model.gpus == 1 and is_like_others
        return replace(model, shared=1) if is_fused and not is_unquantised else model

    def files(self, folder: Path) -> list[Path]:
        folder = folder / "configs" / f"triton_{triton.__version__.replace('.', '_')}"
        return [folder / self._ask(self._lookups, "get_config_file_name", down_moe=down) for down in (False, True)]

    def installed(self) -> list[Table | None]:
        if (folder := os.environ.get(self.variable)) and not Path(folder, "configs").is_dir():
            return [None, None]
        return [self._ask(self._lookups, "get_moe_configs", down_moe=down) for down in (False, True)]

    def groups(self, routing: torch.Tensor, block: int) -> Groups:
        return group_by_expert(routing, block, self.model.experts + self.model.shared, keeps_elsewhere=True)

    def as_launched(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name != TMA or value}

    def backend_advice(self) -> str:
        if self.capability < 100:
            return ""
        return "sglang takes other kernels for many models on this GPU, so start it with --moe-runner-backend triton"
