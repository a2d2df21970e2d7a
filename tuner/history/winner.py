"""Decides which stored result a call runs. Dispatch and every command get the winner from `ranked`.

Calls of different sizes can share a key, and their times cannot be compared. So results are ranked within each call,
and the calls are ranked by how well the configs that they searched match the present ones.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from tuner.history.validity import Validity
from tuner.storage.records import SearchedList, StoredProblem, Trial, Winner

ReadList = Callable[[str], Collection[str] | None]  # returns the names in the list with a digest, if they are stored

_NOISE = 0.02  # the share by which a time may differ between two finals


@dataclass(frozen=True)
class Result:
    """A candidate that is valid now and has passed a final, with the same binaries and launches."""

    name: str
    row: Winner | Trial  # a trial if it did not win its final
    stored: StoredProblem
    stale: str | None  # what has changed since: "checks" or "toolchain"

    @property
    def won(self) -> bool:
        return isinstance(self.row, Winner)

    @property
    def time_us(self) -> float:
        return self.row.time_us or 0

    @property
    def winner(self) -> Winner:
        """The result as a winner. A finalist gets the times that were measured beside it from its call's winner."""
        row = self.row
        if isinstance(row, Winner):
            return row
        beside = next((winner for winner in self.stored.winners if winner.call_id == row.call_id), None)
        return Winner(
            fingerprint=row.fingerprint,
            instance=row.instance,
            time_us=self.time_us,
            spread_us=0.0,
            default_us=beside.default_us if beside else None,
            torch_us=beside.torch_us if beside else None,
            ceiling_bytes_per_s=beside.ceiling_bytes_per_s if beside else None,
            default_instance=beside.default_instance if beside else None,
            call_id=row.call_id,
        )


def ranked(stored: Sequence[StoredProblem], validity: Validity, read_list: ReadList) -> Iterator[Result]:
    """Yield the results that may run, the winner first. `stored` has one problem on one device, the newest first.

    The others follow in the order in which they take over if the winner cannot run. A candidate may come twice.
    """
    ranking = _Ranking(stored, validity)
    calls = [row.call_id for problem in stored for row in problem.winners]
    calls += [row.call_id for problem in stored for row in reversed(problem.trials) if row.stage == "final"]
    if len(calls := list(dict.fromkeys(calls))) == 1:
        yield from ranking.of_call(calls[0])
        return

    def mismatch(results: list[Result]) -> tuple[object, ...]:
        first, lists = results[0], searched_lists(stored, results[0].row.call_id, validity, ("checks",))
        count = len(validity.listed or ())
        unsearched = unsearched_configs(lists, validity, read_list)
        longest = max((searched.size for searched in lists), default=count)
        missing = max(count - longest, 0) if unsearched is None else len(unsearched)
        is_same_list = any(searched.digest == validity.list_digest for searched in lists)
        return (
            missing,
            not first.won,
            first.stale == "checks",
            bool(first.stale),
            not is_same_list,
            abs(longest - count),
        )

    by_call = [results for call_id in calls if (results := list(ranking.of_call(call_id)))]
    for results in sorted(by_call, key=mismatch):
        yield from results


def searched_lists(
    stored: Sequence[StoredProblem], call_id: str, validity: Validity, allowed_changes: Collection[str] = ()
) -> list[SearchedList]:
    """Return the lists that were searched on one call, with the present code."""
    lists = (searched for problem in stored for searched in problem.lists if searched.call_id == call_id)
    return [searched for searched in lists if validity.list_change(searched) in (None, *allowed_changes)]


def unsearched_configs(lists: Sequence[SearchedList], validity: Validity, read_list: ReadList) -> list[str] | None:
    """Return the present configs that are in none of these lists, or None if no list's contents are known."""
    if any(searched.digest == validity.list_digest for searched in lists):
        return []
    contents = [read_list(searched.digest) if searched.names is None else searched.names for searched in lists]
    if not (known := [names for names in contents if names is not None]):
        return None
    return [name for name in validity.listed or () if not any(name in names for names in known)]


class _Ranking:
    def __init__(self, stored: Sequence[StoredProblem], validity: Validity) -> None:
        self._stored, self._validity = stored, validity
        self._current = next((problem for problem in stored if problem.key.toolchain == validity.toolchain), None)
        self._faulty = validity.faulty(self._current) if self._current else {}

    def of_call(self, call_id: str) -> Iterator[Result]:
        """Yield the winners of one call, then its other finalists.

        Where a faster winner is no longer a candidate, all compete by time. So a final that saw a shorter list of
        configs cannot hide a better result.
        """
        rows = [(problem, row) for problem in self._stored for row in problem.winners if row.call_id == call_id]
        winners = sorted(filter(None, (self._result(*pair) for pair in rows)), key=self._order)
        if winners and not any(
            problem is winners[0].stored and row.time_us < winners[0].time_us and not self._validity.valid_name(row)
            for problem, row in rows
        ):
            yield winners[0]
            yield from self._with_finalists(winners, call_id)[1:]
        else:
            yield from sorted(self._with_finalists(winners, call_id), key=self._order_within_noise)

    def _with_finalists(self, winners: list[Result], call_id: str) -> list[Result]:
        finalists = []
        for problem in self._stored:
            if problem.winners and all(self._validity.change(row) == "source" for row in problem.winners):
                continue  # they lost to an edited kernel, which says nothing of the best one now
            finals = (row for row in problem.trials if row.stage == "final" and row.call_id == call_id)
            latest = {(row.instance, row.fingerprint): row for row in finals}
            finalists += [self._result(problem, row) for row in latest.values() if row.time_us]
        distinct: dict[str, Result] = {}
        for result in (*winners, *sorted(filter(None, finalists), key=self._order)):
            distinct.setdefault(result.name, result)
        return list(distinct.values())

    def _result(self, problem: StoredProblem, row: Trial | Winner) -> Result | None:
        name = self._validity.valid_name(row)
        if name is None or name in self._faulty or (change := self._validity.change(row)) == "source":
            return None
        stale = change or ("toolchain" if problem.key.toolchain != self._validity.toolchain else None)
        if (stale or problem is not self._current) and self._is_wrong_since(problem, name, change):
            return None
        return Result(name, row, problem, stale)

    def _is_wrong_since(self, problem: StoredProblem, name: str, change: str | None) -> bool:
        """Return whether the last verdict on a candidate, under this or a later toolchain, was that it is wrong.

        If the result's own checks have changed, a verdict under any checks counts.
        """
        validity, age = self._validity, self._stored.index(problem)
        for other in (other for at, other in enumerate(self._stored) if at <= age or not other.winners):
            verdicts = (row for row in reversed(other.trials) if row.status == "wrong" or row.stage == "final")
            relevant = (row for row in verdicts if validity.valid_name(row) == name)
            latest = next((row for row in relevant if validity.change(row) in (None, change)), None)
            if latest and latest.status == "wrong":
                return True
        return False

    def _order(self, result: Result, allowance: float = 0) -> tuple[object, ...]:
        """Return a sort key that puts stale results last, and compares times only under one toolchain."""
        age = self._stored.index(result.stored)
        return result.stale == "checks", bool(result.stale), age, result.time_us - allowance

    def _order_within_noise(self, result: Result) -> tuple[object, ...]:
        """Return a sort key that puts a winner before a finalist that is faster by no more than the noise."""
        row = result.row
        return self._order(result, max(2 * row.spread_us, _NOISE * row.time_us) if isinstance(row, Winner) else 0)
