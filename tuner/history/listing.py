"""Lists the winners of a database for the commands, by the same ranking that dispatch uses."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from tuner.core.fingerprint import code_of, version_of
from tuner.core.names import LISTED, family_of
from tuner.history.inspection import Inspector
from tuner.history.loading import translate
from tuner.history.validity import Validity
from tuner.history.winner import ranked
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, SearchedList, StoredProblem, Trial, Winner


class WinnerRow(NamedTuple):
    """The winner of one stored problem. A key has a row for each winner if its calls are pruned to different lists."""

    stored: StoredProblem
    winner: Winner | None
    runs: bool = False  # False if a call here takes another toolchain's row, or has a miss
    displaced: Winner | None = None  # the stored winner, where it is no longer a candidate and a finalist runs
    tuned: datetime | None = None  # when the winner was stored, or last found to be of the current code
    is_current: bool = True  # whether the winner is of the imported code, or else of the code that ran last

    @property
    def other_versions(self) -> int:
        """The number of other versions of the code for which the problem has a winner."""
        codes = {code_of(won.fingerprint) for won in self.stored.winners if family_of(won.instance) == LISTED}
        return max(len(codes) - 1, 0)

    @property
    def version_note(self) -> str:
        """What to say of the code's version, which is nothing where a problem has only the current one."""
        if not self.is_current:
            return "earlier version" + (f", of {self.tuned:%Y-%m-%d %H:%M}" if self.tuned else "")
        return f"current version of {self.other_versions + 1}" if self.other_versions else ""

    @property
    def key(self) -> ProblemKey:
        return self.stored.key


def list_winners(database: Database, inspector: Inspector, operation: str | None = None) -> list[list[WinnerRow]]:
    """Return the rows of each problem and device, for one target or for all.

    The rows that run come first, and of those the winner of the longest list. Every stored problem has a row.
    """
    groups: dict[tuple[str, ...], list[StoredProblem]] = defaultdict(list)
    for stored in database.overview.problems(operation):
        key = stored.key
        problem = inspector.problem(key) if "@" in key.problem else None  # release 0.1 wrote such a key otherwise
        text = inspector.targets[key.operation].key(problem) if problem else key.problem
        groups[key.operation, text, key.device].append(stored)
    lister = _Lister(database, inspector, operation, [stored for group in groups.values() for stored in group])
    # Most keys have one winner, which runs. Only the others need their finalists, which are most of the rows.
    rows = {name: lister.rows(group) for name, group in groups.items() if _has_one_winner(group)}
    others = [name for name in groups if name not in rows or not rows[name][0].runs]
    database.overview.add_trials([stored for name in others for stored in groups[name]], "finals")
    rows |= {name: lister.rows(groups[name]) for name in others}
    return [rows[name] for name in groups]


def _has_one_winner(group: Sequence[StoredProblem]) -> bool:
    winners, lists = group[0].winners, group[0].lists
    return len(group) == len(winners) == 1 and all(searched.call_id == winners[0].call_id for searched in lists)


class _Lister:
    def __init__(
        self, database: Database, inspector: Inspector, operation: str | None, problems: Sequence[StoredProblem]
    ) -> None:
        self._database, self._inspector = database, inspector
        self._read_list, self._dates = functools.cache(database.config_list), database.overview.dates(operation)
        names = {stored.id: stored.key.operation for stored in problems}
        self._newest_code = {names.get(number): code_of(text) for number, text in reversed(self._dates)}

    def rows(self, group: list[StoredProblem]) -> list[WinnerRow]:
        """Return the rows of one problem on one device. For a GPU that is not here, the newest toolchain counts."""
        key = group[0].key
        if target := self._inspector.targets.get(key.operation):
            for stored in group:
                translate(stored, target)
        rows = self._running(group, self._inspector.toolchains.get(key.device, key.toolchain))
        for stored in group:
            if all(row.stored is not stored for row in rows):
                alone = self._running([stored], stored.key.toolchain) if len(group) > 1 else []
                rows += [row._replace(runs=False) for row in alone] or [WinnerRow(stored, self._least_changed(stored))]
        return list(map(self._dated, rows))

    def _dated(self, row: WinnerRow) -> WinnerRow:
        if row.winner is None:
            return row
        is_current = self._inspector.is_current(row.key, row.winner)
        if is_current is None and family_of(row.winner.instance) == LISTED:
            is_current = code_of(row.winner.fingerprint) == self._newest_code.get(row.key.operation)
        elif is_current is False:  # other checks leave the code as it is
            is_current = self._inspector.staleness(row.key, row.winner) != "source"
        tuned = self._dates.get((row.stored.id or 0, row.winner.fingerprint))
        return row._replace(tuned=tuned, is_current=is_current is not False)

    def _running(self, group: list[StoredProblem], toolchain: str) -> list[WinnerRow]:
        """Return a row for each distinct winner that the stored calls get under a toolchain."""
        rows: dict[Winner, WinnerRow] = {}
        for call_id, stored, searched in _calls(group):
            listed = self._listed(stored.key, call_id, searched)
            validity = _StoredValidity(self._inspector, group, toolchain, listed)
            results = ranked(group, validity, self._read_list)
            if listed is None:  # the call's configs are unknown, so only its own winner counts
                results = (result for result in results if result.row.call_id == call_id and result.won)
            if result := next(results, None):
                rivals = (
                    () if result.won else (row for row in result.stored.winners if row.call_id == result.row.call_id)
                )
                displaced = (row for row in rivals if not validity.valid_name(row) and validity.change(row) != "source")
                rows.setdefault(result.winner, WinnerRow(result.stored, result.winner, True, next(displaced, None)))
        return list(rows.values())

    def _listed(self, key: ProblemKey, call_id: str, searched: SearchedList | None) -> Collection[str] | None:
        """Return the configs that a stored call has now, as far as that is known, or else those of its last search."""
        target = self._inspector.targets.get(key.operation)
        listed = target.stored_listed(lambda: self._database.saved_call(key, call_id)) if target else None
        if listed is not None:
            return listed
        names = searched and (searched.names or self._read_list(searched.digest))
        return (target and target.still_listed(names or ())) or names or None

    def _least_changed(self, stored: StoredProblem) -> Winner | None:
        def is_of_other_source(winner: Winner) -> bool:
            return self._inspector.code_change(stored.key, winner.instance, winner.fingerprint) == "source"

        return min(stored.winners, key=is_of_other_source, default=None)


def _calls(group: Sequence[StoredProblem]) -> list[tuple[str, StoredProblem, SearchedList | None]]:
    """Return each tuned call with its problem and its last searched list. The longest list comes first."""
    calls: dict[str, tuple[str, StoredProblem, SearchedList | None]] = {}
    for stored in group:
        for searched in stored.lists:
            calls.setdefault(searched.call_id, (searched.call_id, stored, searched))
        timed = (trial.call_id for trial in stored.trials if trial.time_us)
        for call_id in (*(winner.call_id for winner in stored.winners), *timed):
            calls.setdefault(call_id, (call_id, stored, None))
    return sorted(calls.values(), key=lambda call: -call[2].size if call[2] else 0)


class _StoredValidity(Validity):
    """Validity as a command sees it. For code that is not imported, the newest winner's version counts as current."""

    def __init__(
        self, inspector: Inspector, group: Sequence[StoredProblem], toolchain: str, listed: Collection[str] | None
    ) -> None:
        self._inspector, self._group, self._key = inspector, group, group[0].key
        self._target = inspector.targets.get(self._key.operation)
        self.toolchain, self.listed = toolchain, listed
        self.remembers_wrong = bool(self._target and self._target.remembers_wrong)

    def valid_name(self, row: Trial | Winner) -> str | None:
        if self.listed:
            return row.instance if row.instance in self.listed else None
        if self._target is None or self.listed is None:
            return row.instance
        return None if self._inspector.refusal(self._key, row) else self._target.resolve(row.instance).name

    def change(self, row: Trial | Winner) -> str | None:
        return self._change(row.instance, row.fingerprint)

    def list_change(self, searched: SearchedList) -> str | None:
        return self._change(f"{LISTED}:", searched.fingerprint)

    def _change(self, name: str, fingerprint: str) -> str | None:
        if (change := self._inspector.code_change(self._key, name, fingerprint)) or self._inspector.knows_code(
            self._key
        ):
            return change
        winners = (winner for stored in self._group for winner in stored.winners)
        newest = next(
            (winner.fingerprint for winner in winners if family_of(winner.instance) == family_of(name)), fingerprint
        )
        return None if newest == fingerprint or version_of(newest) == version_of(fingerprint) else "source"
