"""The targets that a command or a workload can name: built in, installed, or imported on request."""

import functools
import os
import sys
import warnings
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from tuner import ops
from tuner.core.target import Target
from tuner.errors import ArgumentError
from tuner.history.inspection import Inspector
from tuner.instances.normalization.torch_operator import norm_bwd
from tuner.runtime.triton_api.autotuner import under_heuristics
from tuner.runtime.triton_api.kernels import is_kernel
from tuner.targets.decorated import base
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.hard_coded.target import HardCodedTarget, kernel_name
from tuner.targets.kernel.subclasses import adopt
from tuner.targets.operation.dispatcher import Dispatcher, all_dispatchers
from tuner.targets.operation.target import OperationTarget
from tuner.targets.patching import subclassed
from tuner.workers.executor import Executor, device_locations

ENTRY_POINTS = "instance_tuner.operations"

_main_kernels: dict[str, DecoratedTarget] = {}  # imported kernels, under the names they have in a script
_included: set[str] = set()  # the names of the modules of --import
_LIBRARIES = ("torch", "triton", "tuner")  # their kernels are not for `tuner optimize`


@functools.cache
def dispatchers() -> dict[str, Dispatcher]:
    known = {name: getattr(ops, name) for name in ops.__all__} | {norm_bwd.__name__: norm_bwd}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            _add(known, entry.load(), entry.value)
        except Exception as error:  # one broken package must not stop every command
            warnings.warn(f"the operations of {entry.value} are left out: {error}", stacklevel=2)
    return known


def include(name: str) -> None:
    """Add the dispatchers of a module, given by its name or its file, and the decorated kernels that it imports."""
    path = Path(name)
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise ArgumentError(f"--import: {name} does not exist")
    # The workers import it by name, from this process's path.
    sys.path.append(str(path.parent.absolute()) if is_file else os.getcwd())
    before = set(kernels())
    try:
        module = import_module(path.stem if is_file else name)
    except Exception as error:
        raise ArgumentError(f"--import: {name} raised {type(error).__name__}: {error}") from None
    if is_file and not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise ArgumentError(f"--import: {name} has the name of another module, {module.__name__}, so rename it")
    within = (f"{kernel._target.function.__module__}.".startswith(f"{module.__name__}.") for kernel in before)
    _included.add(module.__name__)
    has_kernels = any(kernel not in before for kernel in kernels()) or any(within)
    _add(dispatchers(), module, f"--import: {name}", may_be_empty=has_kernels)
    for target in (kernel._target for kernel in kernels()):
        if target.function.__module__ == module.__name__ and target.name.startswith(f"{module.__name__}."):
            for script in ("__main__", "__mp_main__"):  # the second is its name in a spawned worker
                alias = target.renamed(target.name.replace(module.__name__, script, 1))
                _main_kernels[alias.name] = alias


def kernels() -> list[base.Decorated[Any]]:
    """Return the decorated kernels and functions of this process, in the order of their decoration."""
    for autotuner in list(subclassed):
        adopt(autotuner)
    return list(base.all_decorated.values())


def kernel_targets() -> dict[str, DecoratedTarget]:
    """Return the targets of the decorated kernels by name. If several share a name, the last one wins."""
    return _main_kernels | {kernel._target.name: kernel._target for kernel in kernels()}


def hard_coded_targets() -> dict[str, HardCodedTarget]:
    """Return a target for each `@triton.jit` function that is a global of an imported module, by name.

    A kernel of a module that `include` has imported also has the name that it would have in a script.
    """
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _LIBRARIES and issubclass(type(module), ModuleType):
            for kernel in map(under_heuristics, list(object.__getattribute__(module, "__dict__").values())):
                if is_kernel(kernel):
                    found[kernel_name(kernel)] = kernel
    scripts = {
        name.replace(kernel.fn.__module__, "__main__", 1): kernel
        for name, kernel in found.items()
        if kernel.fn.__module__ in _included
    }
    return {name: HardCodedTarget(kernel, name) for name, kernel in (scripts | found).items()}


def targets() -> dict[str, OperationTarget]:
    return {name: dispatcher._target for name, dispatcher in dispatchers().items()}


def inspector(executor: Executor) -> Inspector:
    known: dict[str, Target] = {**hard_coded_targets(), **kernel_targets(), **targets()}
    return Inspector(known, device_locations(executor))


def find_operation(name: str) -> OperationTarget | None:
    """Return the registered operation of that name, or else the latest one created in this process, or None."""
    named = (
        dispatcher
        for dispatcher in (*dispatchers().values(), *reversed(all_dispatchers))
        if folded(dispatcher.operation.name) == folded(name)
    )
    return next((dispatcher._target for dispatcher in named), None)


def target_named(name: str) -> OperationTarget:
    if found := find_operation(name):
        return found
    if name in kernel_targets():
        raise ArgumentError(f"operation: {name} is a kernel, so record its calls with TUNER_RECORD and give --workload")
    known = ", ".join(dispatchers())
    raise ArgumentError(f"operation: expected one of {known}, or one that --import adds, got {name!r}")


def _add(known: dict[str, Dispatcher], source: Any, origin: str, *, may_be_empty: bool = False) -> None:
    found = [dispatcher for dispatcher in (source, *vars(source).values()) if isinstance(dispatcher, Dispatcher)]
    if not found and not may_be_empty and not any(map(is_kernel, map(under_heuristics, vars(source).values()))):
        raise ArgumentError(f"{origin} defines no tuner.Dispatcher, no decorated kernel and no @triton.jit function")
    for dispatcher in found:
        name = dispatcher.operation.name
        same = next((other for taken, other in known.items() if folded(taken) == folded(name)), None)
        if same is None:
            known[name] = dispatcher
        elif same.operation is not dispatcher.operation:
            raise ArgumentError(f"{origin} defines an operation {name!r}, and that name is taken")


def folded(name: str) -> str:
    return name.lower().replace("-", "_")
