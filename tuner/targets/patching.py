"""Replaces `triton.autotune` with `tuner.autotune`, and applies stored options to hard-coded launches.

It serves code that cannot be edited. Nothing here imports torch or Triton, since a script may set their environment
variables first.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from tuner.errors import ArgumentError
from tuner.startup.sitecustomize import after_import

# The instances of libraries' subclasses of Triton's `Autotuner`, in order of creation.
subclassed: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()


@functools.cache
def patch() -> None:
    """Make `triton.autotune` be `tuner.autotune`, for the modules that are imported from now on.

    Instances of subclasses of Triton's `Autotuner` are taken over too. A hard-coded launch of any `@triton.jit`
    function gets the options that `tuner optimize` has stored for it.
    """
    after_import("triton", _replace_autotune)
    after_import("triton", _apply_stored_options)


def _apply_stored_options(triton: Any) -> None:
    from tuner.runtime.triton_api.interception import intercept_launches, is_intercepting

    def first_launch(*call: Any) -> Any:
        from tuner.targets.hard_coded.launching import launch

        intercept_launches(launch)
        return launch(*call)

    if not is_intercepting():  # a program that is being recorded runs as its authors wrote it
        intercept_launches(first_launch)


def _replace_autotune(triton: Any) -> None:
    triton_autotune = triton.autotune

    @functools.wraps(triton_autotune)
    def autotune(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        from tuner.runtime.triton_api.autotuner import warn_not_patched
        from tuner.targets.decorator import autotune as tuner_autotune

        def decorator(fn: Any) -> Any:
            if not hasattr(fn, "arg_names"):  # a mistake, which Triton reports
                return triton_autotune(*args, **kwargs)(fn)
            try:
                return tuner_autotune(*args, **kwargs)(fn)
            except (ArgumentError, TypeError) as error:  # a library must still load
                kernel = triton_autotune(*args, **kwargs)(fn)
                warn_not_patched(kernel, str(error))
                return kernel

        return decorator

    autotune.__module__ = __name__
    triton.autotune = autotune
    _take_over_subclasses(triton.runtime.Autotuner)


def _take_over_subclasses(base: Any) -> None:
    triton_init, triton_run, triton_bench = base.__init__, base.run, base._bench

    def patched_init(self: Any, *args: Any, **kwargs: Any) -> None:
        triton_init(self, *args, **kwargs)
        if type(self) is not base:
            subclassed[self] = None

    def patched_run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is base:
            return triton_run(self, *args, **kwargs)
        from tuner.targets.kernel import subclasses

        return subclasses.run(self, triton_run, args, kwargs)

    def patched_bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from tuner.runtime.triton_api.autotuner import warn_not_patched

        if type(self) is base:
            warn_not_patched(self, "it was made before tuner.patch(), or not by triton.autotune")
        else:
            warn_not_patched(self, f"the run of {type(self).__name__} times its configs itself")
        return triton_bench(self, *args, **kwargs)

    base.__init__, base.run, base._bench = map(
        functools.update_wrapper, (patched_init, patched_run, patched_bench), (triton_init, triton_run, triton_bench)
    )
