"""Running kernels on Triton's interpreter, with its known errors corrected."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure

from tuner.core.plan import Launch
from tuner.core.tensors import TensorSpec
from tuner.forks import ProcessLock
from tuner.runtime.arguments import with_tensors
from tuner.runtime.triton_api.errors import error_summary, is_unfit
from tuner.runtime.triton_api.interception import TUNED

# The interpreter patches `triton.language` and keeps the current program's index in a global.
_interpreter_lock = ProcessLock()


def interpret(launch: Launch, tensors: Mapping[str, Any]) -> None:
    with corrected_interpreter():
        launch.kernel.run(grid=launch.grid, warmup=TUNED, **with_tensors(launch.args, tensors))


class _MemoryAccess(BaseException):
    """Ends a run that must touch no memory."""


def check_static_asserts(launch: Launch, specs: Mapping[str, TensorSpec]) -> None:
    """Check the static asserts by interpreting one program up to its first memory access, in place of a compile."""
    from unittest.mock import Mock, patch

    from triton.runtime.interpreter import interpreter_builder

    accesses = ("create_masked_load", "create_masked_store", "create_atomic_cas", "create_atomic_rmw")
    stops = dict.fromkeys(accesses, Mock(side_effect=_MemoryAccess))
    tensors = {name: torch.empty(0, dtype=spec.dtype) for name, spec in specs.items()}
    try:
        with corrected_interpreter(), patch.multiple(interpreter_builder, **stops):
            launch.kernel.run(grid=(1,), warmup=TUNED, **with_tensors(launch.args, tensors))
    except _MemoryAccess:
        pass
    except Exception as error:  # errors that are not `is_unfit` are left to the real launch
        if is_unfit(error):
            raise CompileTimeAssertionFailure(None, None, error_summary(error).partition(": ")[2]) from error


@contextmanager
def watching_accesses(note: Callable[[int, bool], None]) -> Iterator[None]:
    """Call `note(address, is_write)` with one address of each load, store and atomic that the interpreter does."""
    from unittest.mock import patch

    from triton.runtime.interpreter import interpreter_builder

    def watched(name: str, pointers_at: int, mask_at: int | None) -> Callable[..., Any]:
        access = getattr(interpreter_builder, name)

        def watched_access(*args: Any, **kwargs: Any) -> Any:
            addresses = args[pointers_at].data
            for address in (addresses if mask_at is None else addresses[args[mask_at].data.astype(bool)]).flat[:1]:
                note(int(address), name != "create_masked_load")
            return access(*args, **kwargs)

        return watched_access

    positions = {
        "create_masked_load": (0, 1),
        "create_masked_store": (0, 2),
        "create_atomic_rmw": (1, 3),
        "create_atomic_cas": (0, None),
    }
    replaced: dict[str, Any] = {name: watched(name, *at) for name, at in positions.items()}
    with patch.multiple(interpreter_builder, **replaced):
        yield


@contextmanager
def corrected_interpreter() -> Iterator[None]:
    """Lock the interpreter and patch its known errors, for the duration of one launch."""
    from unittest.mock import patch

    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with _interpreter_lock:
        options, cast, dot = builder.options, builder.cast_impl, builder.create_dot
        patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
        numpy_dtype = functools.cache(interpreter._get_np_dtype)
    seen_globals: set[int] = set()
    patched_languages: set[object] = set()

    def cast_as_a_gpu_does(source: Any, target: Any) -> Any:
        # The interpreter truncates fp32 to bf16, where a GPU rounds, and garbles other dtypes.
        if target.scalar != tl.bfloat16 or source.dtype.scalar == tl.bfloat16:
            return cast(source, target)
        bits = torch.tensor(source.data.copy()).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def dot_of_values(a: Any, b: Any, *rest: Any) -> Any:
        # The interpreter multiplies the bits of bf16 operands as integers.
        return dot(*(cast(tile, tl.float32) if tile.dtype.scalar == tl.bfloat16 else tile for tile in (a, b)), *rest)

    def maximum_of_numbers(a: Any, b: Any) -> Any:
        # A GPU's maximum skips NaN, and the interpreter's returns it.
        return builder.binary_op(a, b, np.fmax)

    def allow_run_time_loops(tensor: Any, scope: Any) -> None:
        # Triton 3.6 takes int() of a one-element array, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_once(function: Any) -> Any:
        # The interpreter patches the whole language again for each call of a device function, which is half its time.
        if id(function.__globals__) not in seen_globals:
            seen_globals.add(id(function.__globals__))
            languages = {value for value in function.__globals__.values() if value is tl or value is tl.core}
            if not languages or languages - patched_languages:
                patched_languages.update(languages)
                return patch_language(function)

    def cached_np_dtype(dtype: Any) -> Any:
        # The interpreter builds a table of all dtypes for nearly every operation.
        return numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)

    # Outside debug mode the overflow checks report nothing, yet they are most of the interpreter's time.
    options = replace(options, sanitize_overflow=options.debug)
    corrected: dict[str, Any] = {
        "cast_impl": cast_as_a_gpu_does,
        "create_dot": dot_of_values,
        "create_maxnumf": maximum_of_numbers,
    }
    with (
        _interpreter_lock,
        patch.multiple(builder, options=options, **corrected),
        patch.multiple(
            interpreter, _patch_lang_tensor=allow_run_time_loops, _patch_lang=patch_once, _get_np_dtype=cached_np_dtype
        ),
        np.errstate(all="ignore"),
    ):
        yield
