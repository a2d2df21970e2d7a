"""The errors that users see. Each message is one sentence that names the cause."""

from collections.abc import Sequence
from typing import Any

IN_PROCESS = "it is tuned in this process, where a crash or a hang is not contained"  # the start of a warning
RECORD_REAL_CALLS = "run it on real inputs with CUDA graphs off (vLLM: --enforce-eager; SGLang: --disable-cuda-graph)"


class TunerError(Exception):
    """The base of every error that this package raises on purpose."""


class ArgumentError(TunerError, ValueError):
    """An argument, flag, setting or input file is wrong, or a rule refused a forced instance."""


class ConflictError(ArgumentError, TypeError):
    """A call gives a value that its configs give too. Triton raises either of the two built-in errors for that."""


class NotEnoughMemory(ArgumentError):
    """A problem's tensors, with the copies that tuning needs, do not fit the device."""


class ProgramFailed(TunerError):
    """A recorded program has failed, or has launched no Triton kernel. The command ends with the exit code `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class DatabaseError(TunerError):
    """The database is damaged, foreign, from a newer release, or cannot be reached or written."""


class CannotWrite(DatabaseError):
    """The database is read-only, or its disk is full."""


class NotTunedError(TunerError, LookupError):
    """A call found no stored winner while the miss policy is `error`."""


class TuningError(TunerError, RuntimeError):
    """Tuning found no winner: the problem could not be set up, or every instance failed."""


class NotReached(TuningError):
    """A run's time budget ran out before it reached a problem."""


class Paused(TuningError):
    """A tuning in the background has stopped, perhaps for these candidates' compiles. A later call goes on with it."""

    def __init__(self, names: Sequence[str], binaries: Sequence[Any]) -> None:
        super().__init__("it goes on in a later call")
        self.names, self.binaries = names, binaries


class LeftAlone(TuningError):
    """A recorded call is not tuned, on purpose, so it runs as before. A command does not count that as a failure."""


class CopiesDoNotFit(NotEnoughMemory, TuningError):
    """The copies of one call's tensors do not fit the device. Only that call fails, and the rest of a run goes on."""


class FailedAlike(TuningError):
    """Every candidate failed with the same error. `status` and `reason` are those of their trials."""

    status: str
    reason: str


class CannotSend(TuningError):
    """A job cannot be pickled, or its worker cannot load it. That is no candidate's fault, so it is no trial."""


class CannotOpen(CannotSend):
    """A worker cannot open the caller's GPU memory."""
