"""Hands each launch of a `@triton.jit` function to a handler. This imports no torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from triton.runtime.jit import JITFunction

from tuner.startup.sitecustomize import after_import

# Gets the kernel, the grid, args and kwargs, and whether the tuner itself has chosen the launch's config.
Handler = Callable[[Any, Any, Sequence[Any], dict[str, Any], bool], Any]

TUNED = None  # as `warmup`, it marks a launch of the tuner's own. Triton takes it for False
SHORTCUT = "_tuner_launch"  # a kernel's attribute: what `kernel[grid]` calls in place of `run`, with the grid first

_handler: Handler | None = None
_triton_runs: dict[bool, Callable[..., Any]] = {}  # by whether the kernel is compiled


def intercept_launches(handler: Handler | None) -> None:
    """Hand all later launches to `handler`, or with None leave them to Triton again."""
    global _handler
    if handler and not _triton_runs:
        _replace_run(JITFunction)
        after_import("triton.runtime.interpreter", lambda module: _replace_run(module.InterpretedFunction))
        after_import("torch", lambda torch: skip_in_dynamo(torch, _run))
    _handler = handler


def is_intercepting() -> bool:
    return _handler is not None


def triton_launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Launch as Triton does, past the handler."""
    return _triton_runs[isinstance(kernel, JITFunction)](kernel, *args, grid=grid, warmup=False, **kwargs)


def has_plain_run(kernel: Any) -> bool:
    """Return whether nobody else has replaced a kernel's `run`, so that `kernel[grid]` may skip it."""
    return type(kernel).run is _run and "run" not in vars(kernel)


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> Any:
    if warmup or _handler is None:
        return _triton_runs[isinstance(kernel, JITFunction)](kernel, *args, grid=grid, warmup=warmup, **kwargs)
    return _handler(kernel, grid, args, kwargs, warmup is TUNED)


def _replace_run(kind: Any) -> None:
    triton_getitem = kind.__getitem__

    def getitem(kernel: Any, grid: Any) -> Any:
        shortcut = _handler and kernel.__dict__.get(SHORTCUT)
        return partial(shortcut, grid) if shortcut else triton_getitem(kernel, grid)

    _triton_runs[kind is JITFunction], kind.run, kind.__getitem__ = kind.run, _run, getitem


def skip_in_dynamo(torch: Any, function: Any) -> None:
    """Keep Dynamo out of a function and all that it calls, where `torch.compile` has left its caller to Python."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
