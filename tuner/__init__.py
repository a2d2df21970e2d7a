"""instance-tuner: tune Triton kernels once, verify the winners, and dispatch them from a database.

The public names are those in `__all__` here, in `tuner.ops`, `tuner.nn` and `tuner.language`. They are
imported on first use, so that the command line can answer without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.decorator.autotuned import autotune
    from tuner.decorator.configs import configs
    from tuner.decorator.patching import patch
    from tuner.dispatch.dispatcher import Dispatcher
    from tuner.errors import ArgumentError, DatabaseError, NotTunedError, TunerError, TuningError
    from tuner.index_map import IndexMap
    from tuner.registry.device import Device
    from tuner.registry.family import Config, Family, Instance, Rule
    from tuner.registry.operation import Operation
    from tuner.registry.plan import Buffer, Launch, Plan
    from tuner.registry.problem import Problem
    from tuner.registry.tensors import TensorSpec
    from tuner.settings import configure
    from tuner.warming import warmup

__all__ = [
    "ArgumentError",
    "Buffer",
    "Config",
    "DatabaseError",
    "Device",
    "Dispatcher",
    "Family",
    "IndexMap",
    "Instance",
    "Launch",
    "NotTunedError",
    "Operation",
    "Plan",
    "Problem",
    "Rule",
    "TensorSpec",
    "TunerError",
    "TuningError",
    "autotune",
    "configs",
    "configure",
    "patch",
    "warmup",
]

_HOMES = {
    "decorator.autotuned": ("autotune",),
    "decorator.configs": ("configs",),
    "decorator.patching": ("patch",),
    "dispatch.dispatcher": ("Dispatcher",),
    "errors": ("ArgumentError", "DatabaseError", "NotTunedError", "TunerError", "TuningError"),
    "index_map": ("IndexMap",),
    "registry.device": ("Device",),
    "registry.family": ("Config", "Family", "Instance", "Rule"),
    "registry.operation": ("Operation",),
    "registry.plan": ("Buffer", "Launch", "Plan"),
    "registry.problem": ("Problem",),
    "registry.tensors": ("TensorSpec",),
    "settings": ("configure",),
    "warming": ("warmup",),
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "nn", "language"):
        return import_module(f"tuner.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tuner.{home}"), name)
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "language", "nn", "ops"]
