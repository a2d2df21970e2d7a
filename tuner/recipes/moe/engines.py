"""What differs between vLLM and SGLang: the kernel, its default config, and the config files that each loads."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import triton

from tuner import ArgumentError
from tuner.recipes.moe.model import FP8, Model
from tuner.recipes.moe.source import Unset, file_with, functions_of

Settings = dict[str, Any]  # one launch's config, in the format of the engine's files
Table = dict[int, Settings]  # by token count

_LOOKUPS = ("get_config_file_name", "get_moe_configs", "get_default_config")


class Engine(ABC):
    """An installed engine. Its own functions are called to name and load its config files and to get its default."""

    name: str
    variable: str  # the environment variable that names the config folder
    kernel: Any
    lookups: Mapping[str, Any]

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, torch.cuda.get_device_name() if torch.cuda.is_available() else "interpreter"
        self._dtype, self._block = FP8 if model.dtype == FP8 else None, list(model.block) if model.block else None

    @abstractmethod
    def files(self, folder: Path) -> list[Path]:
        """Return the paths of the config files: one for both of the layer's matrix products, or one for each."""

    @abstractmethod
    def installed(self) -> list[Table | None]:
        """Return the table that the engine would load now for each config file, or None where it finds none."""

    def default(self, tokens: int) -> Settings:
        model = self.model
        sizes = {"M": tokens, "E": model.experts, "N": model.intermediate, "K": model.hidden, "topk": model.top_k}
        return self._ask("get_default_config", **sizes, is_marlin=False)

    def swaps_operands(self, block_m: int, block_n: int) -> bool:
        return False

    def _ask(self, name: str, **more: Any) -> Any:
        block_n, block_k = self._block or (0, 0)
        known = {
            "E": self.model.experts,
            "N": self.model.intermediate,
            "dtype": self._dtype,
            "block_shape": self._block,
        }
        known |= {"block_n": block_n, "block_k": block_k, **more}
        try:
            parameters = inspect.signature(function := self.lookups[name]).parameters
            return function(**{parameter: known[parameter] for parameter in parameters if parameter in known})
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ArgumentError(f"--for: {name} of the installed {self.name} raised {cause:.300}") from None


class Vllm(Engine):
    name, variable = "vllm", "VLLM_TUNED_CONFIG_FOLDER"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        platform = Unset(get_device_name=lambda: self.device, is_rocm=lambda: bool(torch.version.hip))
        known = {"current_platform": platform, "envs": Unset(**{self.variable: os.environ.get(self.variable)})}
        path = file_with(self.name, "fused_moe.py", "fused_moe_kernel")
        self.lookups = functions_of(path, [*_LOOKUPS, "fused_moe_kernel"], known)
        self.kernel = self.lookups["fused_moe_kernel"]

    def files(self, folder: Path) -> list[Path]:
        return [folder / self._ask("get_config_file_name")]

    def installed(self) -> list[Table | None]:
        return [self._ask("get_moe_configs")]


class Sglang(Engine):
    name, variable = "sglang", "SGLANG_MOE_CONFIG_DIR"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        is_cuda = torch.cuda.is_available() and not torch.version.hip
        known: dict[str, Any] = {
            "get_device_name": lambda: self.device,
            "_is_cuda": is_cuda,
            "_is_hip": bool(torch.version.hip),
        }
        known["is_sm90_supported"] = lambda: is_cuda and torch.cuda.get_device_capability()[0] == 9
        path = file_with(self.name, "fused_moe_triton_kernels.py", "fused_moe_kernel")
        self._launching = functions_of(path, ["fused_moe_kernel", "should_enable_swap_ab"], known)
        self.kernel = self._launching["fused_moe_kernel"]
        self.lookups = functions_of(file_with(self.name, "fused_moe_triton_config.py", _LOOKUPS[0]), _LOOKUPS, known)

    def files(self, folder: Path) -> list[Path]:
        folder = folder / "configs" / f"triton_{triton.__version__.replace('.', '_')}"
        return [folder / self._ask("get_config_file_name", down_moe=is_down) for is_down in (False, True)]

    def installed(self) -> list[Table | None]:
        if (folder := os.environ.get(self.variable)) and not Path(folder, "configs").is_dir():
            return [None, None]
        return [self._ask("get_moe_configs", down_moe=is_down) for is_down in (False, True)]

    def swaps_operands(self, block_m: int, block_n: int) -> bool:
        rule = self._launching.get("should_enable_swap_ab")
        return bool(self.model.dtype == FP8 and rule and rule(block_m, block_n))


ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm, Sglang)}
