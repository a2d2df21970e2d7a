"""Keeps a winner from running on a call that it was not verified for.

A call with new traits, or with real values where the verified calls had dummy ones, gets one check. If the winner
fails it, such calls are tuned as a variant of their key, and so get a winner of their own.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from tuner import settings
from tuner.core.code import digest
from tuner.core.traits import Traits
from tuner.dispatch.call import Call, check_call, key_lock, tune_call
from tuner.dispatch.selection import TUNING, Selection, configured_database
from tuner.errors import NotEnoughMemory
from tuner.history.coverage import MOST_CHECKS, Coverage, Doubts, stored_checks
from tuner.history.history import History, problem_key
from tuner.history.shipped import table_of
from tuner.measure.dummy_values import UNIFORM, dummy_level, work_digest
from tuner.storage.records import Check, ProblemKey, Trial

_LOOKS = 256  # calls in a row whose values are looked at. After those, the gaps between two looks double
# In looks. Dummy floats have been replaced by drawn ones, and so leave less doubt than dummy integers.
_FLOAT_LOOK, _BLANK_CHECK = 16, 32


class Watch:
    """Says which calls have their values looked at. A look waits for the GPU, so looks become rare."""

    def __init__(self) -> None:
        self._credit, self._gap, self._skips = _LOOKS, 0, 0

    def is_due(self) -> bool:
        """Count a call. Once this is true, it stays so until `spend`."""
        self._skips -= 1
        return self._skips < 0

    def spend(self, looks: int) -> None:
        self._credit -= looks
        self._skips = self._gap = 0 if self._credit > 0 else 2 * self._gap + 1


class WinnerChecks:
    """What one winner has been verified for, as far as this process knows."""

    def __init__(self, call: Call, selection: Selection) -> None:
        target, self._selection, self._database = call.target, selection, configured_database()
        self._fingerprint = str(target.fingerprint(call.problem, selection.instance, call.device))
        key = problem_key(target, call.problem, call.device)
        self._key = replace(ProblemKey(**selection._origin), toolchain=key.toolchain) if selection._origin else key
        self._table = table_of(target) if selection.source != "tuned" else None
        self._may_check = settings.on_miss(target.miss_policy) in TUNING and not self._database.read_only
        self._unstored: list[Check] = []
        self.watch, self.is_replaced = Watch(), False
        self._load()
        # An earlier release stored no checks, nor any sign of which version of a C or CUDA file it had verified.
        if self._may_check and not self._coverage.passed and not target.python_digest:
            saved = (self._table or self._database).saved_call(self._key, "")
            traits = saved and call.earlier_traits(saved, selection.instance)
            self._assume(traits or target.traits(call.problem, selection.instance))

    @classmethod
    def of(cls, call: Call, selection: Selection) -> Self | None:
        """Return None for a selection that has never been verified, or has no need to be."""
        is_winner = selection.source in ("tuned", "shipped", "reused")
        return cls(call, selection) if is_winner and call.target.checks.verify else None

    def _load(self) -> None:
        found, selection = list(self._unstored), self._selection
        for database in filter(None, (self._table, self._database)):
            any_version = database is self._table or selection.stale
            found += stored_checks(
                database, self._key, selection.instance.name, self._fingerprint, any_version=any_version
            )
        self._coverage = Coverage(found)

    def _assume(self, traits: Traits | None, blank: str = "") -> None:
        """Count a call as verified, in this process only."""
        if traits:
            check = Check(
                instance=self._selection.instance.name, fingerprint=self._fingerprint, blank=blank, **vars(traits)
            )
            self._unstored.append(check)
            self._coverage.checks.append(check)

    def variant(self, traits: Traits) -> str | None:
        """Return the variant of the key that a call belongs to, if the winner has failed on one like it."""
        if self._selection.source == "reused" or not (failure := self._coverage.failure(traits)):
            return None
        return digest(repr((self._key.problem, failure.constants, sorted(failure.lengths.items()))))[:8]

    def is_unchecked(self, traits: Traits) -> bool:
        """Return whether a call needs a check, whatever its values."""
        return self._has_checks_left and bool(self._coverage.new_traits(traits) or self._coverage.failure(traits))

    def doubts(self, traits: Traits) -> Doubts | None:
        """Return what a call's values could settle, if anything."""
        return (self._coverage.doubts(traits) or None) if self._has_checks_left else None

    @property
    def _has_checks_left(self) -> bool:
        return self._may_check and sum(not check.blank for check in self._coverage.passed) < MOST_CHECKS

    def has_new_values(self, doubts: Doubts, tensors: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]) -> bool:
        """Look at a call's values, and return whether they may show more than those of the verified calls."""
        is_weak = doubts.blanks is None and all(level == UNIFORM for level in doubts.dummies.values())
        self.watch.spend(_FLOAT_LOOK if is_weak else 1)
        if doubts.blanks is not None and work_digest(tensors, arguments) not in doubts.blanks:
            return True
        levels = ((dummy_level(tensors[name]), most) for name, most in doubts.dummies.items() if name in tensors)
        return any(level is None or level > most for level, most in levels)

    def check(self, call: Call, traits: Traits, variant_call: Callable[[str], Call]) -> bool:
        """Verify the winner on a call, and return True if it may run. Otherwise the call must be reviewed again."""
        call.wait_for_inputs()
        with key_lock(self._database, self._key):
            known = len(self._coverage.checks)
            self._load()
            if len(self._coverage.checks) > known or self.is_replaced:  # another process or thread may have done it
                return False
            try:
                return self._database.or_in_memory(partial(self._check, call, traits, variant_call))
            except NotEnoughMemory as error:
                call.target.warn(f"a winner runs on a call that it could not be checked on: {error}", topic="memory")
                self._may_check = False
                return not self.is_replaced

    def _check(self, call: Call, traits: Traits, variant_call: Callable[[str], Call]) -> bool:
        winner, new = self._selection.instance, self._coverage.new_traits(traits)
        verdict = check_call(call, winner)
        check = replace(verdict.check, **vars(traits))
        if not verdict.reason:
            if check.blank and any(other.blank for other in self._coverage.passed):  # such calls may never end
                self.watch.spend(_BLANK_CHECK)
                self._assume(traits, blank=check.blank)
            else:
                self._store(check)
            return True
        failed = f"{winner} won on another call, and fails on this one of {call.problem.label}"
        call.target.warn(f"{failed}, so such calls get a winner of their own: {verdict.reason}")
        is_replaced = not new or self._selection.source == "reused"
        if new and not is_replaced:
            self._store(replace(check, passed=False, lengths=new.lengths, dummies={}, blank=""))
            call = variant_call(self.variant(traits) or "")
        # This bars it from those calls at once, even if their tuning never ends.
        history = History(call.target, call.problem, call.device, self._database)
        trial = Trial(stage="search", instance=winner.name, fingerprint=self._fingerprint, status=verdict.status)
        history.add(replace(trial, reason=verdict.stored_reason, call_id=history.call_id), winner.values)
        if is_replaced:
            self.is_replaced = True
            tune_call(call, replace(call.options, force=True))
        return False

    def _store(self, check: Check) -> None:
        self._database.add_check(self._key, check)
        self._coverage.checks.append(check)
