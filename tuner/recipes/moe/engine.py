"""An installed engine, whose own functions name and load its config files, give its default and launch its kernel."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from tuner import ArgumentError, Device
from tuner.recipes.moe.launching import Launcher, Settings, arguments
from tuner.recipes.moe.layer import Groups, Layer
from tuner.recipes.moe.model import Model
from tuner.recipes.moe.schemes import FP8
from tuner.recipes.moe.source import Module, Package

Table = dict[int, Settings]  # by token count


def nearest(table: Table, tokens: int) -> Settings:
    return table[min(table, key=lambda count: abs(count - tokens))]


class Engine(ABC):
    name: str
    variable: str  # the environment variable that names the config folder
    launcher_name: str
    elsewhere: float  # what its kernel leaves in the rows of other GPUs' experts. NaN stands for not written

    def __init__(self, model: Model, device: Device) -> None:
        self.model, self.device = model, device
        self.capability = int(device.arch) if device.backend == "cuda" else 0
        self._package = Package(self.name, self._known())
        self._lookups = self._package.module_with("get_moe_configs")

    @abstractmethod
    def _known(self) -> dict[str, Any]:
        """Return the values of the names in the engine's source that describe the machine or need compiled code."""

    @abstractmethod
    def model_as_run(self, fields: Mapping[str, Any], tp: int) -> Model:
        """Return the layer with the changes that the engine makes when it loads a config with these fields."""

    @abstractmethod
    def files(self, folder: Path) -> list[Path]:
        """Return the paths of the config files: one for both of the layer's matrix products, or one for each."""

    @abstractmethod
    def installed(self) -> list[Table | None]:
        """Return the table that the engine would load now for each config file, or None where it finds none."""

    @abstractmethod
    def groups(self, routing: torch.Tensor, block: int) -> Groups:
        """Assign the (token, expert) pairs to blocks of rows."""

    @abstractmethod
    def backend_advice(self) -> str:
        """Return what the user must set so that the engine runs its Triton kernel, or nothing if it does anyway."""

    def fixed_second(self, layer: Layer) -> Settings | None:
        """Return the config that the second product runs whatever our files hold, if there is one."""
        return None

    def as_launched(self, settings: Settings) -> Settings:
        """Return a config file's entry as the launcher gets it."""
        return settings

    def default(self, tokens: int) -> Settings:
        sizes = {"M": tokens, "K": self.model.hidden, "topk": self.model.top_k + self.model.shared}
        return dict(self._ask(self._lookups, "get_default_config", **sizes, is_marlin=False))

    def launcher(self, layer: Layer, settings: Settings) -> Launcher:
        module = self._package.module_with(self.launcher_name)
        names = self._parameters(module, self.launcher_name, arguments(layer, 0, settings))
        return Launcher(module[self.launcher_name], names)

    def _ask(self, module: Module, name: str, **more: Any) -> Any:
        """Call one of the engine's functions with what we know of the layer."""
        dtype, block, per_channel = self.model.scheme
        known: dict[str, Any] = {"E": self.model.experts + self.model.shared, "N": self.model.intermediate}
        known |= {"dtype": FP8 if dtype == FP8 else None, "block_shape": list(block) if block else None}
        known |= {"block_n": block[0] if block else 0, "block_k": block[1] if block else 0}
        known |= {"per_channel_quant": per_channel, **more}
        named = {parameter: known[parameter] for parameter in self._parameters(module, name, known)}
        try:
            return module[name](**named)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ArgumentError(f"--for: {name} of the installed {self.name} raised {cause:.300}") from None

    def _parameters(self, module: Module, name: str, known: Collection[str]) -> tuple[str, ...]:
        """Return a function's parameters that we know. Any other must have a default."""
        if not module[name]:
            raise ArgumentError(f"--for: {name} of the installed {self.name} cannot be loaded from its source")
        parameters = inspect.signature(module[name]).parameters
        for parameter in parameters.values():
            is_needed = parameter.default is parameter.empty and parameter.kind not in (
                parameter.VAR_KEYWORD,
                parameter.VAR_POSITIONAL,
            )
            if is_needed and parameter.name not in known:
                text = f"has a parameter that we do not know and that has no default, {parameter.name}"
                raise ArgumentError(f"--for: {name} of the installed {self.name} {text}")
        return tuple(parameter for parameter in parameters if parameter in known)
