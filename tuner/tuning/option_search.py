"""Searches the options of a hard-coded launch, in rounds around the fastest candidate so far.

Few options matter and their neighbours are known, so this needs far fewer compiles than a sampler does.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import wait

from tuner.core.family import Instance
from tuner.storage.records import Trial
from tuner.tuning.task import Task, awaited_binaries
from tuner.tuning.trials import Trials
from tuner.workers.pool import Compiling

_ALIKE = 1.015  # times the fastest: of the candidates below this, the one with the fewest changes is searched around
_WAIT_SECONDS = 0.2  # for a round's compiles, before the GPU is given to another case


class OptionSearch:
    """A search that pauses for its compiles. `awaited` has them, and a later search of the case goes on from there."""

    def __init__(self, task: Task, trials: int | None) -> None:
        self._task, self._most_trials = task, trials or math.inf
        self.awaited: Sequence[Compiling] = ()

    @property
    def remaining(self) -> int:
        return len(self._next_round())

    def run(self, until: float, deadline: float) -> bool:
        """Run the rounds whose binaries are ready, and return whether the search has finished."""
        task = self._task
        while instances := self._next_round():
            if time.monotonic() >= until and task.best_us:
                return False
            compiling = [binary for instance in instances for binary in awaited_binaries(task.compile(instance))]
            if pending := wait(compiling, _WAIT_SECONDS).not_done:
                self.awaited = list(pending)
                return False
            Trials(task).run(instances, deadline)
        return True

    def _next_round(self) -> list[Instance]:
        """Return the candidates to try next. There are none once a search has finished on any call of the key."""
        history = self._task.history
        is_new_call = not any(trial.time_us for trial in history.searched)
        if is_new_call and any(not self._untried(trials) for trials in history.searches()):
            return []
        return self._untried(history.searched)

    def _untried(self, trials: Sequence[Trial]) -> list[Instance]:
        task, barred = self._task, self._task.barred()
        listed, failed = task.target.listed(task.problem), task.history.failed
        timed = {
            trial.instance: trial
            for trial in trials
            if trial.time_us and trial.instance not in failed and barred.allows(listed[trial.instance].values)
        }
        wanted = [task.default, *task.case.neighbours(task.default, None, task.device)]
        if timed:
            limit = _ALIKE * min(trial.time_us or 0 for trial in timed.values())
            best = next(name for name in listed if name in timed and (timed[name].time_us or 0) <= limit)
            wanted += task.case.neighbours(listed[best], timed[best].registers or 0, task.device)
        tried = {trial.instance for trial in trials} | failed.keys()
        untried = [new for new in dict.fromkeys(wanted) if new.name not in tried and barred.allows(new.values)]
        return untried[: max(int(min(self._most_trials - len(trials), len(untried))), 0)]
