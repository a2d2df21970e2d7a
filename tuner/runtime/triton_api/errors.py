"""The errors that make the tuner skip a config, and one-line summaries of errors."""

import traceback

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

__all__ = ["OutOfResources"]


class CannotRun(Exception):
    """An earlier run of this config raised one of the `UNFIT` errors."""


# The errors on which Triton's own autotuner skips a config.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError, CannotRun)


def error_summary(error: BaseException) -> str:
    # Triton wraps an error once for each device function that it passes through.
    seen = {id(error)}
    while error.__cause__ is not None and id(error.__cause__) not in seen:
        seen.add(id(error := error.__cause__))
    try:
        text = str(getattr(error, "error_message", None) or error)
    except Exception:
        text = "(its text cannot be shown)"
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"


def is_unfit(error: BaseException) -> bool:
    """Return whether an error is one of `UNFIT`, or a `static_assert` that failed on the interpreter."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    frames = traceback.extract_tb(cause.__traceback__)
    return isinstance(error, UNFIT) or (bool(frames) and "static_assert" in frames[-1].name)
