"""Reads and extends the stored results of one problem on one device, for dispatch and for tuning."""

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.forks import cached_property
from tuner.history.loading import load_problem
from tuner.history.validity import CallValidity
from tuner.history.winner import Result, ranked, searched_lists, unsearched_configs
from tuner.runtime.devices import toolchain
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, SearchedList, StoredProblem, Trial, Values, Winner


def problem_key(target: Target, problem: Problem, device: Device) -> ProblemKey:
    return ProblemKey(
        operation=target.name,
        problem=target.key(problem),
        device=device.name,
        toolchain=toolchain(device),
        label=problem.label,
        flops=problem.flops,
        min_bytes=problem.min_bytes,
    )


class History:
    """The stored results of one problem on one device. Each part is computed lazily, since a hit needs few."""

    def __init__(
        self, target: Target, problem: Problem, device: Device, database: Database, key: ProblemKey | None = None
    ) -> None:
        self.target, self.problem, self.device, self.database = target, problem, device, database
        self.key = key or problem_key(target, problem, device)
        self.validity = CallValidity(target, problem, device, self.key.toolchain)
        self.usable = self.validity.usable
        self._stored = load_problem(database, target, problem, self.key)
        same = (self.key.problem, self.key.toolchain)
        current = (stored for stored in self._stored if (stored.key.problem, stored.key.toolchain) == same)
        self._current = next(current, None) or StoredProblem(self.key)
        self._read_list = functools.cache(database.config_list)

    @cached_property
    def call_id(self) -> str:
        return self.target.call_id(self.problem)

    @cached_property
    def revisions(self) -> tuple[Hashable, Hashable]:
        return self.database.revisions()

    # The trials

    @cached_property
    def trials(self) -> list[Trial]:
        """The trials of the current search that still hold: the times on this call, and the failures on any."""
        return self.trials_on(self.call_id)

    def trials_on(self, call_id: str) -> list[Trial]:
        return list(self.validity.holding(row for row in self._current.trials if row.call_id == call_id or row.reason))

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == "search"]

    @property
    def last_searched(self) -> list[Trial]:
        """The search's trials on whichever call of this key was tuned last."""
        trials = self._current.trials
        return [trial for trial in self.trials_on(trials[-1].call_id) if trial.stage == "search"] if trials else []

    def searches(self) -> Iterator[list[Trial]]:
        """Yield the search's trials on each call of this key that has any: this call, then the latest first."""
        for call_id in dict.fromkeys([self.call_id, *(trial.call_id for trial in reversed(self._current.trials))]):
            trials = [trial for trial in self.trials_on(call_id) if trial.stage == "search"]
            if any(trial.time_us for trial in trials):
                yield trials

    @cached_property
    def wrong(self) -> dict[str, Trial]:
        return self.validity.wrong(self._current)

    @property
    def failed(self) -> dict[str, Trial]:
        return self.validity.failed(self._current)

    @property
    def faulty(self) -> dict[str, Trial]:
        return self.validity.faulty(self._current)

    @property
    def all_failed(self) -> bool:
        """Whether a search has ended and every candidate that it tried has failed."""
        trials = list(self.validity.holding(self._current.trials)) if self._current.settled else []
        return bool(trials) and {row.instance for row in trials} == {row.instance for row in trials if row.reason}

    def add(self, trial: Trial, config: Values) -> None:
        self.database.add_trial(self.key, trial, config)
        self.trials.append(trial)
        self._current.trials.append(trial)
        self._current.settled = False
        if trial.status == "wrong":
            self.wrong[trial.instance] = trial

    # The winners

    def results(self) -> Iterator[Result]:
        """Yield the results that may run, the winner first."""
        return ranked(self._stored, self.validity, self._read_list)

    @property
    def best(self) -> Result | None:
        """The result that a call runs."""
        return next(self.results(), None)

    @property
    def winners(self) -> list[Result]:
        """The results that won a final under the present toolchain and checks."""
        return [result for result in self.results() if result.won and not result.stale]

    @property
    def stored_winners(self) -> list[tuple[ProblemKey, Winner]]:
        """All stored winners, whether or not they may run. The newest comes first."""
        return [(stored.key, winner) for stored in self._stored for winner in stored.winners]

    def instance(self, result: Result) -> Instance:
        instance = self.usable(result.name)
        assert instance is not None
        return instance

    @property
    def is_final(self) -> bool:
        """Whether a final has chosen among the present candidates, under the present toolchain and checks."""
        best, current = self.best, self._current
        interrupted = not current.settled and any(trial.stage != "final" for trial in current.trials)
        lacks_rate = bool(self.key.flops and not current.key.flops)  # the user has given `flops` since
        return bool(best and best.won and not (best.stale or interrupted or lacks_rate or self.added))

    def store_winner(self, winner: Winner | None, finals: Mapping[Trial, Values], *, alone: bool = False) -> bool:
        """Store the end of a final. Returns False, and stores nothing, if another run has stored a winner since.

        With `alone`, the winner replaces those of all other calls of its key.
        """
        timed, current, validity = {trial.instance for trial in finals}, self._current, self.validity
        holding = [
            (row, name) for row in current.winners if (name := validity.valid_name(row)) and not validity.change(row)
        ]
        beaten = [
            row
            for row, name in holding
            if alone or name in self.faulty or (winner and name in timed and self._replaces(winner, row))
        ]
        return self.database.store_winner(
            self.key,
            winner,
            finals=finals,
            seen=[current.untranslated.get(row, row) for row in current.winners],
            beaten=[current.untranslated.get(row, row) for row in beaten],
        )

    def _replaces(self, new: Winner, old: Winner) -> bool:
        """Return whether a new winner serves all calls of an old one.

        The winner of another call stays, unless that call's configs include the new winner and are all listed now.
        """
        if old.call_id == new.call_id:
            return True
        listed = self.validity.listed or ()
        for searched in searched_lists([self._current], old.call_id, self.validity):
            names: Collection[str] | None = searched.names or self._read_list(searched.digest)
            if searched.digest != self.validity.list_digest and not (
                names and new.instance in names and all(name in listed for name in names)
            ):
                return False
        return True

    # A list of configs that has grown

    @property
    def added(self) -> list[str]:
        """The configs that were added to the list after the winner's search, or none if its list is unknown."""
        call_id = best.row.call_id if (best := self.best) else self.call_id
        lists = searched_lists(self._stored, call_id, self.validity)
        new = unsearched_configs(lists, self.validity, self._read_list) or []
        tried = {trial.instance for trial in self.trials_on(call_id)} if new else ()
        return [name for name in new if name not in tried]

    def store_search(self, saved_call: str | None) -> None:
        """Store the listed configs, so that one added later can be told from one that the search passed over."""
        if not (listed := self.target.listed(self.problem)):
            return
        searched = SearchedList(
            call_id=self.call_id,
            fingerprint=str(self.target.fingerprint(self.problem, next(iter(listed.values())), self.device)),
            digest=self.validity.list_digest,
            size=len(listed),
        )
        if saved_call or self._current.lists[:1] != [searched]:
            configs = {name: instance.values for name, instance in listed.items()}
            self.database.add_search(self.key, searched, configs, saved_call)
            self._current.lists.insert(0, searched)
