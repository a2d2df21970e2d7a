"""A live call as the miss policy sees it, and its tuning: in the workers, or in this process if it cannot be sent."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from tuner import settings
from tuner.core.case import Case, DeviceMemory
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.core.traits import Traits
from tuner.dispatch.selection import configured_database
from tuner.errors import (
    IN_PROCESS,
    ArgumentError,
    CannotOpen,
    CannotSend,
    FailedAlike,
    NotEnoughMemory,
    Paused,
    TuningError,
)
from tuner.forks import delaying_forks
from tuner.history.history import History
from tuner.measure.host_lock import host_lock
from tuner.runtime.ipc import stop_copying
from tuner.runtime.torch_api import outside_modes
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.turns import Turns

if TYPE_CHECKING:
    from tuner.tuning.check import Verdict
    from tuner.tuning.task import Task
    from tuner.workers.executor import Executor

_LOCKS = 256  # lock files, which all targets and keys of a host share

Result = TypeVar("Result")


class Call(ABC):
    """One call of a target, as the miss policy sees it. Each kind of target has its own subclass."""

    target: Target
    problem: Problem
    device: Device
    location: torch.device
    options: Options = Options()  # used when a miss is tuned
    history: History | None = None  # what the miss policy has last read of its key

    @abstractmethod
    def load(self, instance: Instance) -> None:
        """Compile and load a candidate, or raise why that fails."""

    @abstractmethod
    def case(self, memory: DeviceMemory) -> AbstractContextManager[Case]:
        """Provide the call as a case, which is all that tuning gets of it."""

    def can_be_tuned(self) -> bool:
        """Return False if a later call with the same key would make a better case."""
        return True

    def wait_for_inputs(self) -> None:  # noqa: B027
        """Wait until the GPU has computed the values that `case` will copy."""

    def needs_this_process(self) -> str | None:
        """Return why no other process can run the call, or None if one can."""
        return None

    def earlier_traits(self, saved_call: str, winner: Instance) -> Traits | None:
        """Return the traits of another call of this target, from its saved form."""
        return None

    def report(self, tuned: Tuned) -> None:  # noqa: B027
        """Tell the user what they should know of a tuning."""


def key_lock(database: Database, key: ProblemKey) -> AbstractContextManager[None]:
    """Return the lock under which one of a host's processes tunes or checks a key, while the others wait."""
    return host_lock(f"kernel-{zlib.crc32(repr((database.name, key.operation, key.problem)).encode()) % _LOCKS}")


@outside_modes()
def tune_call(
    call: Call,
    options: Options,
    *,
    recheck: Sequence[str] = (),
    turns: Turns | None = None,
    quiet: bool = True,
) -> Tuned:
    """Tune now, ignoring the miss policy. A case that does not fit raises `NotEnoughMemory`, and blames no config."""
    if settings.is_disabled():
        raise ArgumentError(f"{call.target.name} cannot be tuned while TUNER_DISABLE is set")
    with delaying_forks():  # a process that only dispatches never imports these
        from tuner.tuning.run import tune
        from tuner.tuning.task import Request
    options = replace(options, exact=settings.is_exact())

    def tune_on(executor: "Executor", case: Case) -> Tuned | TuningError:
        request = Request(call.target, case, recheck=recheck, turns=turns)
        return tune([request], executor, [call.location], configured_database(), options, quiet=quiet)[0]

    # One who asks for a tuning into a named database must hear that it cannot be stored. The miss policy goes on.
    run, database = partial(_run_case, call, tune_on), configured_database()
    call.report(tuned := database.or_in_memory(run) if database.is_default else run())
    return tuned


def check_call(call: Call, winner: Instance) -> "Verdict":
    """Verify a winner on this call. It raises what `tune_call` does."""
    with delaying_forks():
        from tuner.tuning.check import check_winner
    return _run_task(call, partial(check_winner, winner=winner))


def choose_exact_for(call: Call) -> None:
    """Store which config runs calls like this one in exact mode. It raises what `tune_call` does."""
    with delaying_forks():
        from tuner.tuning.exact import choose_exact
    _run_task(call, choose_exact)


@outside_modes()
def _run_task(call: Call, work: "Callable[[Task], Result]") -> Result:
    from tuner.tuning.task import Request, standalone_task

    def work_on(executor: "Executor", case: Case) -> Result | TuningError:
        request, timeout = Request(call.target, case), call.options.timeout
        try:
            with standalone_task(request, executor, call.location, configured_database(), timeout) as task:
                return work(task)
        except TuningError as error:
            return error

    return _run_case(call, work_on)


def _run_case(call: Call, work: "Callable[[Executor, Case], Result | TuningError]") -> Result:
    """Do some work on the call's case in the workers, or in this process if they cannot run it."""
    with delaying_forks():
        from tuner.workers.executor import InProcessExecutor, default_executor

    executor, cause = default_executor(), call.needs_this_process()
    runs_here = call.device == executor.device(call.location)  # workers can interpret where this process cannot
    if not cause:
        executor.start(call.location)  # the helpers start while the copies are made
    with call.case(partial(executor.memory, call.location)) as case:
        outcome = CannotSend(cause) if cause else work(executor, case)
        if isinstance(outcome, CannotOpen) and stop_copying():
            return _run_case(call, work)
        if isinstance(outcome, CannotSend) and runs_here:
            call.target.warn(f"{IN_PROCESS}, because {outcome}")
            outcome = work(InProcessExecutor(), case)
        elif isinstance(outcome, FailedAlike) and runs_here and _only_workers_may_fail(call, case, outcome):
            second = work(InProcessExecutor(), case)
            if not isinstance(second, TuningError):
                call.target.warn(f"{IN_PROCESS}, because in a worker every config failed with {outcome.reason}")
                outcome = second
    if isinstance(outcome, NotEnoughMemory | Paused):
        raise outcome
    if isinstance(outcome, TuningError):
        raise TuningError(f"{call.target.name}: {outcome}")
    return outcome


def _only_workers_may_fail(call: Call, case: Case, failed: FailedAlike) -> bool:
    """Return whether the code may depend on what the program has done to a module, and no config has crashed."""
    if failed.status != case.worker_only_failure(call.device) or "CUDA" in failed.reason:
        return False
    try:
        call.load(call.target.default(call.problem, call.device))
    except Exception:
        return False
    return True
