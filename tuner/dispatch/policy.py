"""The miss policy, which chooses the config for a call that this process has not seen."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from tuner import settings
from tuner.dispatch.background import Pending, may_wait, pending_tuning
from tuner.dispatch.call import Call, choose_exact_for, key_lock, tune_call
from tuner.dispatch.checking import Watch, WinnerChecks
from tuner.dispatch.ranks import shared_choice
from tuner.dispatch.selection import MEASURED, TUNING, Lookup, Selection, configured_database, select, when_disabled
from tuner.errors import CopiesDoNotFit, DatabaseError, NotEnoughMemory, NotTunedError, Paused, TuningError
from tuner.history.exact import ExactConfigs
from tuner.runtime.devices import is_capturing
from tuner.runtime.torch_api import outside_modes
from tuner.runtime.triton_api.errors import UNFIT, error_summary
from tuner.storage.database import Database
from tuner.tuning.turns import Turns
from tuner.workers.jobs import in_timing_thread


class Choice(NamedTuple):
    selection: Selection
    provisional: bool = False  # a later call with this key may be able to tune, or to check the winner
    checks: WinnerChecks | None = None  # for a winner whose key does not say all that it was verified for
    # Says which later calls choose again: to look at their values, or to go on with a tuning in the background.
    watch: Watch | Pending | None = None
    is_overruled: Callable[[], bool] | None = None  # says when the program has changed the key's entry in `.cache`
    seconds: float | None = None  # of the tuning that this call has waited for

    @property
    def is_due(self) -> Callable[[], bool] | None:
        """What a cached launch must ask on each call, if anything. On True the call chooses again."""
        watch, is_overruled = self.watch, self.is_overruled
        if watch and is_overruled:
            return lambda: is_overruled() or watch.is_due()
        return watch.is_due if watch else is_overruled


@outside_modes()
def choose(call: Call) -> Choice:
    """Return the first selection that compiles, after tuning if the policy asks for it."""
    if call.device.backend == "cpu":
        settings.on_miss(call.target.miss_policy)  # a bad setting is refused here too
        return Choice(select(call.target, call.problem, call.device))
    if settings.is_disabled():
        return Choice(_first_that_loads(call, None))
    lookup = _lookup(call, database := configured_database())
    if lookup.policy in TUNING and not database.read_only and call.target.version and lookup.history.best:
        _note_current_code(database, call.target.name, call.target.version[0])
    return _with_exact_bits(call, _by_policy(call, lookup)) if lookup.exact else _by_policy(call, lookup)


@outside_modes()
def first_valid(call: Call) -> Selection:
    """Return the config whose bits exact mode keeps. It is exact for any call, where a faster one needs a check."""
    return _first_that_loads(
        call, None if settings.is_disabled() else _lookup(call, configured_database(), any_call=True)
    )


def _by_policy(call: Call, lookup: Lookup) -> Choice:
    database = lookup.history.database
    if lookup.policy not in TUNING:
        return Choice(_first_that_loads(call, lookup))
    if lookup.needs_tuning and not _can_tune_now(call):
        return Choice(_first_that_loads(call, lookup), provisional=True)
    if lookup.needs_tuning and not database.read_only and may_wait(lookup):
        pending, is_due = pending_tuning(call, lookup.history.key)
        if is_due:
            call.wait_for_inputs()
            with pending.turn(call):
                database.or_in_memory(partial(_tune_once, call, lookup, database, pending.turns))
            lookup = _lookup(call, database)
        if not pending.has_ended:
            return Choice(_first_that_loads(call, lookup), provisional=True, watch=pending)
    # Tuning, and even loading a binary, may wait for the GPU, which may be waiting for another rank.
    # So wait for the GPU before `shared_choice`, where the other ranks start to wait for this one.
    elif lookup.needs_tuning and not database.read_only:
        call.wait_for_inputs()
        return Choice(shared_choice(lookup.history, partial(_after_tuning, call, lookup), partial(_loads, call)))
    elif lookup.needs_tuning and not lookup.history.best:
        call.target.warn(f"misses are predicted and not tuned, since {database.name} is a table")
    selection = _first_that_loads(call, lookup)
    return Choice(shared_choice(lookup.history, lambda: selection, partial(_loads, call)))


def _with_exact_bits(call: Call, choice: Choice) -> Choice:
    """Put a selection that exact mode allows into a choice, after looking for a faster one if the policy tunes."""
    lookup = _lookup(call, database := configured_database())
    assert lookup.exact
    if lookup.policy in TUNING and not (database.read_only or choice.provisional) and lookup.exact.is_undecided:
        if not _can_tune_now(call):
            return Choice(_first_that_loads(call, lookup), provisional=True)
        call.wait_for_inputs()
        with key_lock(database, lookup.history.key), suppress(NotEnoughMemory):
            if ExactConfigs(_lookup(call, database).history).is_undecided:  # or another process has just done it
                database.or_in_memory(partial(choose_exact_for, call))
        lookup = _lookup(call, database)
    return choice._replace(selection=_first_that_loads(call, lookup))


@lru_cache(maxsize=1024)
def _note_current_code(database: Database, name: str, code: str) -> None:
    with suppress(DatabaseError):  # a hit needs no write
        database.note_current_code(name, code)


def _can_tune_now(call: Call) -> bool:
    return not (is_capturing(call.location) or in_timing_thread()) and call.can_be_tuned()


def _lookup(call: Call, database: Database, *, any_call: bool = False) -> Lookup:
    lookup = Lookup(call.target, call.problem, call.device, database, any_call=any_call)
    call.history = lookup.history
    return lookup


def _after_tuning(call: Call, lookup: Lookup) -> Selection:
    database = lookup.history.database
    tuned_now = database.or_in_memory(partial(_tune_once, call, lookup, database))
    lookup = _lookup(call, database)
    if tuned_now and (selection := next(lookup.measured(), None)):  # a worker has just run it
        return selection
    return _first_that_loads(call, lookup)


def _loads(call: Call, selection: Selection) -> bool:
    try:
        call.load(selection.instance)
    except Exception:
        return False
    return True


def _tune_once(call: Call, lookup: Lookup, database: Database, turns: Turns | None = None) -> bool:
    """Tune under a lock, so that only the first of a host's processes does it while the others wait.

    Return False if another process has tuned the problem, or if the case does not fit in memory.
    """
    with key_lock(database, lookup.history.key):
        lookup = _lookup(call, database)
        if not lookup.needs_tuning:
            return False
        best = lookup.history.best
        try:
            if best and best.stale == "toolchain":
                finalists = list(dict.fromkeys(result.name for result in lookup.history.results()))
                try:
                    tune_call(call, call.options, recheck=finalists, turns=turns)
                    return True
                except (CopiesDoNotFit, Paused):
                    raise
                except TuningError:
                    pass  # none of them works any more, so the search starts again
            tune_call(call, call.options, turns=turns)
            return True
        except NotEnoughMemory as error:
            call.target.warn(f"a miss is predicted and not tuned: {error}", topic="memory")
            return False


def _first_that_loads(call: Call, lookup: Lookup | None) -> Selection:
    """Return the first selection that compiles and loads. There is no lookup if the tuner is disabled.

    No rule tells whether a binary compiles and fits the GPU, and a guess or a stale winner must not fail a call.
    """
    name, label, reasons = call.target.name, call.problem.label, []
    only_measured = bool(lookup and lookup.policy == "error")
    selections = (
        lookup.selections(only_measured=only_measured)
        if lookup
        else when_disabled(call.target, call.problem, call.device)
    )
    for selection in selections:
        try:
            call.load(selection.instance)
            return selection
        except Exception as error:
            reasons.append(error_summary(error))
            if selection.source != "default":
                was = f"the {selection.source} winner" if selection.source in MEASURED else selection.source
                call.target.warn(
                    f"{selection.instance} was {was} but cannot run, so the next config does: {reasons[-1]}"
                )
            elif not isinstance(error, UNFIT):  # a mistake in the kernel or the call, which no other config avoids
                raise
    if lookup and only_measured:
        cause = f"none of its stored finalists can run ({reasons[0]})" if reasons else lookup.miss
        raise NotTunedError(f"{name} is not tuned for {label}: {cause}")
    reasons += [trial.reason or "" for trial in lookup.history.faulty.values()] if lookup else []
    listed = "; ".join(itertools.islice(dict.fromkeys(reasons), 3))
    raise TuningError(f"{name}: {label}: every config has failed ({listed})")
