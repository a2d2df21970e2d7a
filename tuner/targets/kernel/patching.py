"""Putting the decorator in the place of Triton's, for code that cannot be edited.

Nothing here imports torch or Triton, since a script may set their environment variables first.
"""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from tuner.errors import ArgumentError


@functools.cache
def patch() -> None:
    """Make `triton.autotune` be `tuner.autotune`, for the modules that are imported from now on."""
    for name, change in (("triton", _replace_autotune), ("torch", _replace_wrap_triton)):
        if name in sys.modules:
            change(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, change))


def _replace_autotune(triton: Any) -> None:
    theirs = triton.autotune

    @functools.wraps(theirs)
    def autotune(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        from tuner.targets.kernel.autotuned import autotune as ours

        def decorator(fn: Any) -> Any:
            try:
                return ours(*args, **kwargs)(fn)
            except (ArgumentError, TypeError) as error:  # a library must still load
                kernel = theirs(*args, **kwargs)(fn)
                warnings.warn(f"{kernel.base_fn.__name__} is left to Triton's autotuner: {error}", stacklevel=2)
                return kernel

        return decorator

    triton.autotune = autotune


def _replace_wrap_triton(torch: Any) -> None:
    """torch's own refuses whatever is not Triton's."""
    theirs = torch.library.wrap_triton

    def wrap_triton(kernel: Any, /) -> Any:
        return kernel._wrapped(theirs) if hasattr(kernel, "_wrapped") else theirs(kernel)

    torch.library.wrap_triton = torch.library.capture_triton = wrap_triton


class _AfterImport:
    """Changes a module as soon as it has been imported."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change, self._asking = name, change, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking = False
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            execute(module)
            self._change(module)

        spec.loader.exec_module = execute_and_change
        return spec
