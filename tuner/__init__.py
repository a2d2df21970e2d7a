"""instance-tuner: tune Triton kernels once, verify the winners, and dispatch them from a database.

The public names are those in `__all__` here, in `tuner.ops`, `tuner.nn` and `tuner.language`. They are
imported on first use, so that the command line can answer without loading torch.
"""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.gc_pause import without_garbage_collection

if TYPE_CHECKING:
    from tuner.core.device import Device
    from tuner.core.family import Config, Family, Instance, Rule
    from tuner.core.operation import Operation
    from tuner.core.plan import Buffer, Launch, Plan
    from tuner.core.problem import Problem
    from tuner.core.tensors import TensorSpec
    from tuner.errors import ArgumentError, DatabaseError, NotTunedError, TunerError, TuningError
    from tuner.index_map import IndexMap
    from tuner.settings import configure
    from tuner.targets.decorated.configs import configs
    from tuner.targets.decorator import autotune
    from tuner.targets.operation.dispatcher import Dispatcher
    from tuner.targets.patching import patch
    from tuner.workloads.warmup import warmup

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

_MODULES = {
    "targets.decorator": ("autotune",),
    "targets.decorated.configs": ("configs",),
    "targets.patching": ("patch",),
    "targets.operation.dispatcher": ("Dispatcher",),
    "errors": ("ArgumentError", "DatabaseError", "NotTunedError", "TunerError", "TuningError"),
    "index_map": ("IndexMap",),
    "core.device": ("Device",),
    "core.family": ("Config", "Family", "Instance", "Rule"),
    "core.operation": ("Operation",),
    "core.plan": ("Buffer", "Launch", "Plan"),
    "core.problem": ("Problem",),
    "core.tensors": ("TensorSpec",),
    "settings": ("configure",),
    "workloads.warmup": ("warmup",),
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "nn", "language"):
        return _imported(f"tuner.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_imported(f"tuner.{module}"), name)
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def _imported(module: str) -> Any:
    with nullcontext() if module in sys.modules else without_garbage_collection():
        return import_module(module)


def __dir__() -> list[str]:
    return [*__all__, "language", "nn", "ops"]


# Fork now, since the program may start CUDA before it uses any of these names. A process that `tuner run` has entered
# may never tune, so it waits for its first decorator.
if "torch" in sys.modules and not os.environ.get("_TUNER_PROGRAM"):
    import_module("tuner.workers.early_fork").start_early()
