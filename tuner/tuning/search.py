"""The search of one problem, with its trials run by the workers and stored."""

import math
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future

from tuner.core.family import Instance
from tuner.prediction.forest import regressor
from tuner.search.rounds import Pick, Search
from tuner.search.stopping import COLD_PATIENCE, WARM_PATIENCE
from tuner.tuning.candidates import Candidates
from tuner.tuning.options import Options
from tuner.tuning.starts import borrowed_picks, known_instances
from tuner.tuning.task import Candidate, Task
from tuner.workers.worker import Failure

_TIMING_QUEUE = 2  # enough that the GPU does not wait while a trial is stored
_PATIENCE_WITH_TIME = 4  # times the usual, when there is a time budget to spend

Timing = Future[tuple[float, bool]] | Failure


class TaskSearch:
    """`earlier` are the instances that this run has tried on other problems, whose binaries may serve here.

    `cold_starts` are tried first if no other problem has anything to lend.
    """

    def __init__(
        self, task: Task, options: Options, earlier: Collection[Instance], cold_starts: Collection[Instance] = ()
    ) -> None:
        self._task = task
        known = known_instances(task)
        if not task.searched:  # so there is work to come, and the workers can start on it now
            task.prepare()
            _compile(task, task.default)
        self._candidates = candidates = Candidates(task, options, known)
        blind = options.sampler in ("random", "exhaustive")
        borrowed, warm = ([], False) if blind else borrowed_picks(task, candidates)
        patience = (WARM_PATIENCE if warm else COLD_PATIENCE) * (_PATIENCE_WITH_TIME if options.seconds else 1)
        self._search = search = Search(
            list(candidates.pools.values()),
            options.sampler,
            options.seed,
            trials=options.trial_limit(task.device.is_gpu),
            spent=len(task.searched),
            patience=patience if options.stops_early else None,
            cores=task.crew.compilers.count,
        )
        for name, outcome in (
            {t.instance: t.time_us for t in task.searched} | dict.fromkeys(task.history.wrong)
        ).items():
            if pick := candidates.find(task.usable(name)):
                search.recall(pick, outcome)
        starts = known if borrowed else [*known, *cold_starts]
        search.start_with([*filter(None, map(candidates.find, starts)), *borrowed])
        if task.searched:
            search.floor = task.floor_us()
        if not task.device.is_gpu:
            search.needs_no_binaries()
        elif search.remaining:
            for pick in candidates.compiled(earlier):
                search.has_binary(pick)
        self.tried: list[Instance] = []

    @property
    def remaining(self) -> int:
        return self._search.remaining

    def run(self, until: float, deadline: float) -> bool:
        """Start no round after `until` and no trial after `deadline`, once one has a time. True if it is over."""
        task = self._task

        def measure(picks: list[Pick]) -> Iterator[float | None]:
            instances = list(map(self._candidates.instance, picks))
            self.tried += instances
            yield from run_trials(task, instances, deadline)
            self._search.floor = task.floor_us()

        return self._search.run(measure, lambda: time.monotonic() < until or not task.best_us)


def run_trials(task: Task, instances: list[Instance], deadline: float = math.inf) -> Iterator[float | None]:
    """Compile all at once, and verify, time and store each in order. The times end early at the deadline."""
    prepared = task.prepare()
    candidates = [_compile(task, instance) for instance in instances]
    regressor()  # imported while the workers start
    timing: deque[tuple[Instance, Timing]] = deque()
    for instance, candidate in zip(instances, candidates, strict=True):
        ready = isinstance(candidate, Failure) or candidate.compiled
        while timing and (len(timing) > _TIMING_QUEUE or not ready or time.monotonic() > deadline):
            yield _store(task, *timing.popleft())
        limit = deadline if task.best_us else math.inf
        if time.monotonic() > limit:
            break
        try:
            timing.append((instance, _submit(task, candidate, limit)))
        except TimeoutError:
            break
    while timing:
        yield _store(task, *timing.popleft())
    prepared.result()


def _compile(task: Task, instance: Instance) -> Candidate | Failure:
    try:
        return task.compile(instance)
    except Failure as failure:
        return failure


def _submit(task: Task, candidate: Candidate | Failure, deadline: float) -> Timing:
    if isinstance(candidate, Failure):
        return candidate
    try:
        candidate.wait(deadline)
    except Failure as failure:
        return failure
    return task.crew.trial(candidate.plan, task.timeout)


def _store(task: Task, instance: Instance, timing: Timing) -> float | None:
    outcome: float | Failure
    try:
        outcome, slow = (timing, False) if isinstance(timing, Failure) else timing.result()
    except Failure as failure:
        outcome, slow = failure, False
    return task.record("search", instance, outcome, slow=slow).time_us
