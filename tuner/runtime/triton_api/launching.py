"""Launch a kernel through Triton or directly, and watch launches."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import triton
from triton.runtime.jit import JITFunction

from tuner.forks import ProcessLock
from tuner.runtime.triton_api.compiler import load_driver, triton_hash
from tuner.runtime.triton_api.interception import TUNED
from tuner.runtime.triton_api.interpreter import corrected_interpreter
from tuner.runtime.triton_api.kernels import is_interpreted

_MOST_SHARED = 228 * 1024  # bytes. More needs an attribute of the launch

_watchers: dict[int, list[Callable[..., None]]] = {}  # by thread
_watchers_lock = ProcessLock()
_unwatched: dict[Any, Callable[..., Any]] = {}


def direct_launch_guard(kernel: JITFunction) -> Callable[[], Any]:
    """Return a check that is true while a launch must go through Triton, for a hook or for a changed setting."""
    runtime, compilation, pre_run_hooks = triton.knobs.runtime, triton.knobs.compilation, kernel.pre_run_hooks
    debug, kernel_debug, mode = runtime.debug, kernel.debug, compilation.instrumentation_mode
    stages = runtime.add_stages_inspection_hook
    return lambda: (
        pre_run_hooks
        or _watchers
        or getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook)
        or getattr(runtime.launch_exit_hook, "calls", runtime.launch_exit_hook)
        or runtime.debug != debug
        or kernel.debug != kernel_debug
        or compilation.instrumentation_mode != mode
        or runtime.add_stages_inspection_hook is not stages
    )


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return a launcher and its fixed arguments. Call it as `launcher(x, y, z, stream, *fixed, *kernel_arguments)`.

    For a kernel with no scratch memory, `run` only rearranges its arguments, in a way that each
    version has of its own. So one call records that order, and later calls skip `run`.
    """
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    if not _needs_no_scratch(run):
        return run, fixed
    probe, marker = copy.copy(run), object()
    seen: list[Any] = []
    probe.launch = lambda *arguments: seen.extend(arguments[4:])
    probe(1, 1, 1, 0, *fixed, marker)
    *between, last = seen
    if last is marker:
        return run.launch, tuple(between)
    return lambda x, y, z, stream, *arguments: run.launch(x, y, z, stream, *between, arguments), ()


class PlainLaunch(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    is_dependent: bool  # it may start while the kernel before it is finishing
    types: dict[str, Any]  # by parameter


def plain_launch(compiled: Any) -> PlainLaunch | None:
    """Describe how to launch a compiled kernel, or return None if it needs extras like scratch memory or a cluster."""
    run = compiled.run
    if not _needs_no_scratch(run) or run.launch_cooperative_grid or run.num_ctas != 1:
        return None
    warps, shared, types = compiled.metadata.num_warps, compiled.metadata.shared, compiled.src.signature
    return PlainLaunch(compiled.function, 32 * warps, shared, run.launch_pdl, types) if shared <= _MOST_SHARED else None


def _needs_no_scratch(run: Any) -> bool:
    needs = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    return type(run).__name__ == "CudaLauncher" and not any(getattr(run, name, 0) for name in needs)


def through_triton(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not is_interpreted(kernel):
        return kernel.run(*args, grid=grid, warmup=TUNED, **kwargs)
    with corrected_interpreter():
        return kernel.run(*args, grid=grid, warmup=TUNED, **kwargs)


def preload(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Compile and load what a launch with these arguments runs. Only their tensors' dtypes and addresses are read."""
    if not is_interpreted(kernel):
        # Threads have begun both, and Triton would not wait for them but start again.
        load_driver()
        triton_hash()
        compiled = kernel.run(*args, grid=None, warmup=True, **kwargs)
        if isinstance(compiled.run, partial):  # after a load has failed, Triton's launcher only raises that error
            compiled.run()
        direct_launch(compiled)


@contextmanager
def watching_launches(watch: Callable[[Any, Sequence[Any], dict[str, Any]], None]) -> Iterator[None]:
    """Call `watch(kernel, args, kwargs)` before each launch that this thread makes through Triton."""
    from triton.runtime.interpreter import InterpretedFunction

    def watched(run: Callable[..., Any]) -> Callable[..., Any]:
        def watched_run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if (watchers := _watchers.get(threading.get_ident())) and not warmup:
                for watcher in watchers:
                    watcher(kernel, args, kwargs)
            with corrected_interpreter() if watchers and is_interpreted(kernel) else nullcontext():
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        return watched_run

    thread = threading.get_ident()
    with _watchers_lock:
        if not _watchers:
            for kind in (JITFunction, InterpretedFunction):
                _unwatched[kind], kind.run = kind.run, watched(kind.run)
        _watchers.setdefault(thread, []).append(watch)
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers[thread].pop()
            if not _watchers[thread]:
                del _watchers[thread]
            for kind, run in () if _watchers else _unwatched.items():
                kind.run = run


def watch_loads(note: Callable[[str], None]) -> None:
    """Call `note` with the name of each binary that Triton loads from now on."""
    triton.knobs.runtime.kernel_load_end_hook.add(lambda module, function, name, *_: note(name))
