"""The state that every worker has, and the compile jobs. This imports no torch, so compile workers start sooner.

What a compile makes is left in Triton's cache on disk, where other processes find it.
"""

import os
import pickle
import threading
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress

from tuner.runtime.triton_api.compiler import Source
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.shared_memory import TooLarge, compile_if_it_fits

UNSENT = "unsent"  # the status of a job that its worker could not load
UNSHARED = "unshared"  # the status of a job whose worker could not open the caller's GPU memory
TIMING_THREAD = "tuner-time"
_TRACEBACK_CHARACTERS = 8000

# A trial's status and reason, whether the worker can be trusted after it, and the traceback if that helps.
Verdict = tuple[str, str, bool, str]
Sent = Source | bytes  # a source that the timing worker has found travels through the caller as bytes


def in_timing_thread() -> bool:
    """Return whether this is the in-process timing thread, in which a case's reference and hooks run."""
    return threading.current_thread().name.startswith(TIMING_THREAD)


class WorkerState:
    def exclusive(self) -> AbstractContextManager[None]:
        """Return the lock that a job must hold. Its timeout starts only once it has the lock."""
        return nullcontext()

    def keeping_global_state(self) -> AbstractContextManager[None]:
        """Return a context that hides a job's effects from the program, for a worker that is one of its threads."""
        return nullcontext()

    def classify(self, error: Exception) -> Verdict:
        text = "".join(traceback.format_exception(error)).rstrip()[:_TRACEBACK_CHARACTERS]
        return "error", error_summary(error), False, text


def compile_in_process(state: WorkerState, sent: Sent) -> TooLarge | None:
    """Compile in a worker process, and stop as soon as the binary is known to need too much shared memory."""
    return compile_if_it_fits(_source(sent))


def use_idle_cores(state: WorkerState) -> None:
    """Let this worker, and the compilers that it starts, give way to the program."""
    os.nice(19)


def compile_in_thread(state: WorkerState, sent: Sent) -> None:
    _source(sent).compile()


def build_launcher(state: WorkerState, sent: Sent) -> None:
    with suppress(Exception):  # the first launch says what is wrong
        _source(sent).build_launcher()


def _source(sent: Sent) -> Source:
    return pickle.loads(sent) if isinstance(sent, bytes) else sent
