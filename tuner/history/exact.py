"""Exact mode: finds a problem's first valid config, and the config that is stored as giving its very bits."""

import itertools
from collections.abc import Collection, Iterator

from tuner.core.code import digest
from tuner.core.family import Instance
from tuner.core.space import ValidInstances
from tuner.core.traits import Traits
from tuner.forks import cached_property
from tuner.history.coverage import MOST_CHECKS, stored_checks
from tuner.history.history import History
from tuner.history.ranking import Ranking
from tuner.storage.database import Database
from tuner.storage.records import KILLED, Check, ProblemKey, Trial, Winner

_MOST_CONTENDERS = 32


class ExactConfigs:
    """What may run one call in exact mode. A stored choice holds only for calls with the same traits."""

    def __init__(self, history: History) -> None:
        self._history, self._target, self._problem = history, history.target, history.problem

    def valid(self) -> Iterator[Instance]:
        """Yield the candidates in the author's order. One that cannot run, or has been faulty elsewhere, comes last."""
        history, postponed = self._history, []
        failed, faulty, ranking = history.failed, history.faulty, Ranking([history])
        for instance in self._in_order():
            if instance.name in faulty:
                continue
            is_suspect = instance.name not in self.timed and ranking.is_suspect(instance)
            if is_suspect or (instance.name in failed and not _may_pass_again(failed[instance.name])):
                postponed.append(instance)
            else:
                yield instance
        yield from postponed

    def _in_order(self) -> Iterator[Instance]:
        target, problem, device = self._target, self._problem, self._history.device
        yield from target.in_default_order(problem, device)
        if not target.listed(problem):  # an operation whose defaults have failed
            yield from ValidInstances(target, problem, device)

    @cached_property
    def first(self) -> Instance | None:
        return next(self.valid(), None)

    @cached_property
    def timed(self) -> list[str]:
        """The candidates that have been verified and timed on this key: the winner, and then the fastest first."""
        history = self._history
        trials = sorted((trial.time_us, trial.instance) for trial in next(history.searches(), []) if trial.time_us)
        results = [result.name for result in history.results()]
        return list(dict.fromkeys([*results[:1], *(name for _, name in trials), *results]))

    @property
    def contenders(self) -> list[Instance]:
        """The candidates that are faster than the first valid one, the fastest first."""
        first, failed = self.first, self._history.failed
        names = itertools.takewhile(lambda name: first and name != first.name, self.timed)
        usable = filter(None, (self._history.usable(name) for name in names if name not in failed))
        return list(itertools.islice(usable, _MOST_CONTENDERS))

    @property
    def chosen(self) -> Instance | None:
        """The candidate that was last chosen for such calls, if it is still valid and its code has not changed."""
        history, wanted = self._history, self.first and self.check_of(self.first)
        for check in reversed(self._checks) if wanted else ():
            is_alike = all(
                getattr(check, name) == getattr(wanted, name) for name in ("exact_for", "constants", "lengths")
            )
            instance = history.usable(check.instance) if is_alike and check.instance not in history.faulty else None
            if instance and check.fingerprint == self._fingerprint(instance):
                return instance
        return None

    @property
    def is_undecided(self) -> bool:
        """Whether a check on this call could find a faster config. A key gets a limited number of those."""
        if not self._target.checks.verify or not self._history.best or not self.contenders or self.chosen:
            return False
        assert self.first
        baseline = self.check_of(self.first).exact_for
        return sum(check.exact_for == baseline for check in self._checks) < MOST_CHECKS

    def check_of(self, instance: Instance) -> Check:
        """Return the record that chooses a candidate for calls like this one."""
        assert self.first
        traits = self._target.traits(self._problem, self.first, of_all_configs=True) or Traits(constants="", lengths={})
        baseline = digest(self.first.name + self._fingerprint(self.first))
        return Check(
            instance=instance.name, fingerprint=self._fingerprint(instance), exact_for=baseline, **vars(traits)
        )

    @cached_property
    def _checks(self) -> list[Check]:
        key = self._history.key
        return [check for toolchain, check in self._history.database.checks(key) if toolchain == key.toolchain]

    def _fingerprint(self, instance: Instance) -> str:
        return str(self._target.fingerprint(self._problem, instance, self._history.device))


def _may_pass_again(failure: Trial) -> bool:
    return failure.status in ("timeout", KILLED) or "out of memory" in str(failure.reason)


def keeps_bits(database: Database, key: ProblemKey, winner: Winner) -> bool | None:
    """Return whether a winner of `tuner optimize` gives the bits of the launch that it replaces, if that is known."""
    return on_all_calls(
        [check.same_bits for check in stored_checks(database, key, winner.instance, winner.fingerprint)]
    )


def on_all_calls(same_bits: Collection[bool | None]) -> bool | None:
    """Return True if the bits were equal on every call, False if they differed on one, and else None."""
    return False if False in same_bits else None if None in same_bits or not same_bits else True
