"""The search loop. Each round asks for a new binary per free core, and records the results as they arrive."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.forks import import_in_thread
from tuner.search import stopping
from tuner.search.pool import Pick, Pool

if TYPE_CHECKING:
    from tuner.search.study import Study

_FREE_TRIALS = 8  # trials per round of candidates that are already compiled
_LEAST_COMPILES, _MOST_COMPILES = 4, 32
_PENDING_SHARE = 0.75  # the share of a full round's compiles that may still run when the next round starts
_SWEEP = 128  # trials per round in an exhaustive search

# `measure(picks, left)` starts trials and returns the times of those that end, with None for a failure. It stops
# waiting for compiles once at most `left` trials are pending, and later calls continue those. If it leaves more than
# `left` pending, the search ends.
Measure = Callable[[list[Pick], int], Mapping[Pick, float | None]]


def load_optuna() -> type["Study"]:
    """Import Optuna and return `Study`. This takes 0.25 s, so it is best done while the first binaries compile."""
    return import_in_thread("tuner.search.study").Study


class Search:
    """A search over the pools of one or more families.

    It runs up to `trials` trials, including the `spent` ones of earlier runs. With a `patience`, it may stop early.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        sampler: Any,
        seed: int | None,
        *,
        trials: float,
        spent: int = 0,
        patience: int | None,
        cores: int,
    ) -> None:
        self.floor = 0.0  # the least possible time, once it is known
        self._studies = {pool.family: load_optuna()(pool, sampler, seed) for pool in pools}
        self._allowed, self._patience = trials - spent, patience
        # A short search needs several rounds to learn from, more than it needs every core.
        self._width = int(max(min(cores, trials / 4, _MOST_COMPILES), _LEAST_COMPILES))
        self._sweep = sampler == "exhaustive"
        self._starts: list[Pick] = []
        self._running: list[Pick] = []
        self._trials: list[tuple[tuple[str, int], float]] = []

    def recall(self, pick: Pick, time: float | None) -> None:
        """Learn from a trial of an earlier run."""
        study = self._studies[pick.pool.family]
        if study.sampler.untried[pick.row]:
            study.insist(pick.row)
            self._tell(pick, time)
            self.has_binary(pick)

    def start_with(self, picks: Iterable[Pick]) -> None:
        self._starts += picks

    def has_binary(self, pick: Pick) -> None:
        family, binary = pick.binary
        self._studies[family].built[binary] = True

    def is_too_large(self, pick: Pick) -> None:
        self._studies[pick.pool.family].is_too_large(pick.row)

    def needs_no_binaries(self) -> None:
        for study in self._studies.values():
            study.built[:] = True

    @property
    def remaining(self) -> int:
        """The largest number of trials that the search may still start."""
        untried = 0 if self._has_stopped else sum(int(study.sampler.untried.sum()) for study in self._studies.values())
        return int(max(min(self._allowed, untried), 0))

    def run(self, measure: Measure, go_on: Callable[[], bool] = lambda: True) -> bool:
        """Run rounds until the search ends or `go_on` returns False. Return whether the search finished."""
        while self.remaining or (self._running and not self._has_stopped):
            if not go_on():
                return False
            picks = self._round(self.remaining)
            self._allowed -= len(picks)
            self._running += picks
            left = min(int(_PENDING_SHARE * self._width), len(self._running) - (not picks))
            for pick, time in measure(picks, left).items():
                self._running.remove(pick)
                self._tell(pick, time)
            if len(self._running) > left:
                return False
        return True

    @property
    def _has_stopped(self) -> bool:
        return self._patience is not None and (
            stopping.at_ceiling(self._best, self.floor) or stopping.stalled(self._trials, self._patience)
        )

    @property
    def _best(self) -> float:
        return min((study.best for study in self._studies.values()), default=math.inf)

    def _tell(self, pick: Pick, time: float | None) -> None:
        self._trials.append((pick.binary, time or math.inf))
        self._studies[pick.pool.family].tell(pick.row, time or math.inf)

    def _round(self, most: int) -> list[Pick]:
        picks: list[Pick] = []
        compiles, busy = 0, len({pending.binary for pending in self._running})
        while self._starts and len(picks) < most:
            pick = self._starts.pop(0)
            study = self._studies[pick.pool.family]
            if study.sampler.untried[pick.row]:
                study.insist(pick.row)
                compiles += not study.built[pick.binary[1]]
                self.has_binary(pick)
                picks.append(pick)

        def fill(count: int, compiled: bool | None) -> None:
            for _ in range(min(count, most - len(picks))):
                if (study := self._next_study(compiled)) is None:
                    return
                picks.append(study.ask(study.untried(compiled)))
                self.has_binary(picks[-1])

        leader = self._next_study(None)
        if leader is None or not leader.sampler.weighs_compiles:
            fill((_SWEEP if self._sweep else self._width) - len(picks) - busy, None)
            return picks
        # Compiling on every core takes no longer than on one, so a round fills all the free cores or none.
        # Candidates that are already compiled go first, and are timed while the compilers work.
        compiling = compiles > 0 if picks else leader.sampler.wants_compile(leader.untried(True))
        if self._trials or not compiling:
            fill(_FREE_TRIALS - len(picks), True)
        if compiling:
            fill(self._width - compiles - busy, False)
        return picks

    def _next_study(self, compiled: bool | None) -> "Study | None":
        best = self._best
        turns = sorted(self._studies.values(), key=lambda study: study.claim(best))
        return next((study for study in turns if study.untried(compiled).any()), None)
