"""The miss policy `background`: configs compile on idle cores while the program runs, and later calls tune.

Nothing is verified or timed outside a call, so no timing runs beside the program's own work on the GPU.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import Any

from tuner import settings
from tuner.dispatch.call import Call
from tuner.dispatch.selection import Lookup
from tuner.errors import Paused
from tuner.forks import delaying_forks
from tuner.storage.records import ProblemKey
from tuner.tuning.turns import Turns

# How often a key may pause with no progress to keep. Calls of ever new sizes could keep its search from ending.
_MOST_PAUSES = 16

_pending: dict[ProblemKey, "Pending"] = {}
_next_turn = -math.inf  # the time from which a call may tune again


class Pending:
    """A key that is not tuned yet, because its configs are compiling or its next call has yet to come."""

    def __init__(self, key: ProblemKey) -> None:
        self._key, self._is_compiling, self._pauses = key, False, 0
        self._turns = Turns()

    @property
    def turns(self) -> Turns | None:
        """What the key's tuning keeps between calls, or None once it may no longer pause."""
        return self._turns if self._pauses < _MOST_PAUSES else None

    @property
    def has_ended(self) -> bool:
        return _pending.get(self._key) is not self

    def is_due(self) -> bool:
        """Return whether the key's next call is to go on with its tuning, or has a winner to take up."""
        return self.has_ended or (not self._is_compiling and time.monotonic() >= _next_turn)

    @contextmanager
    def turn(self, call: Call) -> Iterator[None]:
        """Let a call tune, until it pauses or ends. The program then runs for as long before any call tunes again."""
        global _next_turn
        started = time.monotonic()
        self._turns.begin()
        try:
            yield
        except Paused as paused:
            self._pauses += not self._turns.progress
            with _workers(call) as (_, release):
                self._await(paused.names, paused.binaries, release.pop_all())
        else:
            _pending.pop(self._key, None)
        finally:
            _next_turn = 2 * time.monotonic() - started

    def start(self, call: Call) -> None:
        """Start the timing worker, and the compiles that a tuning would begin with."""
        with delaying_forks():  # a process that only dispatches never imports the pipeline
            from tuner.tuning.consensus import first_sample, slowest_first

        target, problem, device = call.target, call.problem, call.device
        listed = target.listed(problem)
        instances = slowest_first(listed[name] for name in first_sample(list(listed), call.options.trials))
        plans = {
            new.name: target.try_plan(problem, new, device) for new in instances or [target.default(problem, device)]
        }
        with _workers(call) as (pool, release):
            pool.start_timing_worker(device, call.location)
            binaries = {name: pool.compile(problem, plan, device) for name, plan in plans.items() if plan}
            names = [name for name in binaries if binaries[name]]  # a function's binaries show only when it runs
            self._await(names, [binary for name in names for binary in binaries[name]], release.pop_all())

    def _await(self, names: Sequence[str], binaries: Sequence[Any], release: ExitStack) -> None:
        """Keep the workers until these compiles have ended, and only then let a call go on."""

        def wait_for_binaries() -> None:
            with release:
                wait(binaries)
            self._is_compiling = False

        self._turns.compiled |= dict.fromkeys(names)
        self._is_compiling = bool(binaries)
        threading.Thread(target=wait_for_binaries, name="tuner-background", daemon=True).start()


def may_wait(lookup: Lookup) -> bool:
    """Return whether a miss is tuned in the background. One on which a config has proved faulty is tuned at once."""
    return lookup.policy == "background" and (lookup.history.key in _pending or not lookup.history.faulty)


def pending_tuning(call: Call, key: ProblemKey) -> tuple[Pending, bool]:
    """Return a key's waiting tuning, and whether this call is to go on with it. A key's first call only starts it."""
    if key in _pending:
        return _pending[key], _pending[key].is_due()
    pending = _pending[key] = Pending(key)
    pending.start(call)
    return pending, False


@contextmanager
def _workers(call: Call) -> Iterator[tuple[Any, ExitStack]]:
    """Provide the pool, with the stack that gives it back."""
    from tuner.workers.executor import default_executor

    (executor := default_executor()).start(call.location)
    with ExitStack() as release:
        _end_with_program(pool := release.enter_context(executor.pool([call.target])))
        yield pool, release


@functools.cache
def _end_with_program(pool: Any) -> None:
    """Close a pool when the program ends, or Python would first wait for all its compiles. `atexit` comes too late."""
    pid = os.getpid()
    threading._register_atexit(lambda: os.getpid() == pid and pool.close())  # type: ignore[attr-defined]


settings.on_configure(_pending.clear)
os.register_at_fork(after_in_child=_pending.clear)
