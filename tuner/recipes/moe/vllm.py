"""What is particular to vLLM."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from tuner import ArgumentError
from tuner.recipes.moe.engine import Engine, Table, nearest
from tuner.recipes.moe.launching import TMA, Settings
from tuner.recipes.moe.layer import Groups, Layer, group_by_expert
from tuner.recipes.moe.model import Model
from tuner.recipes.moe.schemes import FP8, quantisation_of
from tuner.recipes.moe.source import Module, Unset

_BLOCK_KEYS = {"weight_key": "kFp8Static128BlockSym", "activation_key": "kFp8Dynamic128Sym"}


@dataclass(frozen=True)
class Platform:
    """Stands for vLLM's `current_platform`. It answers no to any question that is not listed here."""

    name: str
    backend: str
    capability: int

    def get_device_name(self, index: int = 0) -> str:
        return self.name

    def is_cuda(self) -> bool:
        return self.backend == "cuda"

    def is_rocm(self) -> bool:
        return self.backend == "hip"

    def is_cuda_alike(self) -> bool:
        return self.is_cuda() or self.is_rocm()

    def is_device_capability(self, capability: int | tuple[int, int]) -> bool:
        return capability in (self.capability, divmod(self.capability, 10))

    def is_device_capability_family(self, capability: int) -> bool:
        return self.capability // 10 == capability // 10

    def has_device_capability(self, least: int | tuple[int, int]) -> bool:
        return divmod(self.capability, 10) >= (divmod(least, 10) if isinstance(least, int) else least)

    def __getattr__(self, name: str) -> Callable[..., bool]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: False


class Vllm(Engine):
    name, variable, launcher_name = "vllm", "VLLM_TUNED_CONFIG_FOLDER", "invoke_fused_moe_triton_kernel"
    elsewhere = math.nan

    def _known(self) -> dict[str, Any]:
        return {
            "triton": triton,
            "tl": tl,
            "re": re,  # it imports the package `regex` under that name
            "logger": Unset(),
            "current_platform": Platform(self.device.name, self.device.backend, self.capability),
            "moe_align_block_size": lambda routing, block, experts, *_, **__: group_by_expert(routing, block, experts),
            "prioritize_humming": lambda backends: backends,
            self.variable: os.environ.get(self.variable),
            **{name: name for name in _BLOCK_KEYS.values()},
        }

    def model_as_run(self, fields: Mapping[str, Any], tp: int) -> Model:
        """Newer releases split the blocks of an fp8 checkpoint if they do not divide a GPU's share of the width."""
        model, oracle = self.model, self._oracle("fp8")
        if model.scheme.block and quantisation_of(fields).get("quant_method") == "fp8" and oracle:
            layer = SimpleNamespace(
                intermediate_size_per_partition=model.intermediate, hidden_dim=model.hidden, tp_size=tp
            )
            name = "refine_fp8_moe_block_shape"
            if name in oracle and (
                block := self._ask(oracle, name, config=layer, weight_block_size=model.scheme.block)
            ):
                return replace(model, scheme=model.scheme._replace(block=tuple(block)))
        return model

    def files(self, folder: Path) -> list[Path]:
        return [folder / self._ask(self._lookups, "get_config_file_name")]

    def installed(self) -> list[Table | None]:
        return [self._ask(self._lookups, "get_moe_configs")]

    def groups(self, routing: torch.Tensor, block: int) -> Groups:
        """For few tokens vLLM skips the sort, unless the experts are spread over GPUs."""
        model = self.model
        named = {"topk_ids": routing, "config": {"BLOCK_SIZE_M": block}, "num_tokens": len(routing)}
        named |= {"top_k_num": routing.shape[1], "global_num_experts": model.choices + model.shared}
        named["expert_map"] = torch.arange(model.choices) if model.choices > model.experts else None
        return Groups(*self._ask(self._lookups, "_prepare_expert_assignment", **named))

    def fixed_second(self, layer: Layer) -> Settings | None:
        """For a few block-fp8 layers on Hopper, vLLM ships a second file whose entries read sorted rows by TMA."""
        model = self.model
        is_wide = model.hidden >= 4096 and not model.intermediate % 128
        is_sorted = model.choices == model.experts and self.groups(layer.routing, 16).pairs is not None
        if not (self.capability == 90 and model.scheme.block == (128, 128) and is_wide and is_sorted):
            return None
        table = self._ask(self._lookups, "get_moe_configs", down_moe=True)
        settings = nearest(table, len(layer.routing)) if table else {}
        return settings if settings.get(TMA) and not model.hidden % settings["BLOCK_SIZE_N"] else None

    def as_launched(self, settings: Settings) -> Settings:
        """vLLM takes TMA for the weights wherever it can, so in its one file the entry can only turn that off."""
        return {name: value for name, value in settings.items() if name != TMA or not value}

    def backend_advice(self) -> str:
        is_fp8 = self.model.scheme.dtype == FP8
        parallel = Unset()
        vars(parallel).update(dp_size=1, ep_size=self.model.gpus)
        vars(layer := Unset())["moe_parallel_config"] = parallel
        keys = _BLOCK_KEYS if self.model.scheme.block == (128, 128) else dict.fromkeys(_BLOCK_KEYS)
        try:
            oracle = self._oracle("fp8" if is_fp8 else "unquantized")
            backends = self._ask(oracle, "_get_priority_backends", moe_config=layer, **keys) if oracle else []
        except ArgumentError:  # the advice does no harm where it is needless
            backends = []
        if backends and backends[0].name == "TRITON":
            return ""
        return "vllm tries other kernels first for this layer, so start it with --moe-backend triton"

    def _oracle(self, scheme: str) -> Module | None:
        """Return the module in which vLLM chooses among its MoE kernels."""
        return self._package.module(f"vllm.model_executor.layers.fused_moe.oracle.{scheme}")
