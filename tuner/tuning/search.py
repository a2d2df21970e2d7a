"""The search: keep the compilers and the timing worker busy with what Optuna asks for."""

import math
import random
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tuner.registry.family import Instance
from tuner.registry.operation import TORCH
from tuner.registry.space import Space
from tuner.tuning.options import Options
from tuner.tuning.sampling import FamilyStudy, make_guide
from tuner.tuning.task import Candidate, Task
from tuner.workers.worker import Failure

MOST_CANDIDATES = 200_000  # of one family; a larger space is searched through a random part of it
_FAIR_TRIALS = 8
_FAR_BEHIND = 1.5
_TIMING_QUEUE = 2  # enough that the GPU does not wait while a trial is stored and the next is asked for


class Search:
    def __init__(self, task: Task, options: Options) -> None:
        self._task = task
        # The default and earlier winners go first, even where the family's preferences would skip them.
        self._first = [task.default, *(entry.instance for entry in task.entries() if entry.instance)]
        self._studies: dict[str, FamilyStudy] = {}
        for family in task.catalogue.operation.families:
            if candidates := self._candidates(family.name, options):
                self._studies[family.name] = FamilyStudy(
                    candidates, make_guide(options.sampler, options.seed), options.seed
                )
        earlier = {trial.instance: trial.time_us for trial in task.searched} | dict.fromkeys(task.history.wrong)
        for name, time in earlier.items():
            if (instance := task.usable(name)) and instance.family in self._studies:
                self._studies[instance.family].tell(instance, time)
        untried = sum(study.untried for study in self._studies.values())
        self.remaining = int(max(min(options.trial_limit(task.device.is_gpu) - len(task.searched), untried), 0))
        self._compiling: list[Candidate] = []
        self._timing: dict[Future[tuple[float, bool]], Instance] = {}

    def _candidates(self, family: str, options: Options) -> list[Instance]:
        space = Space(self._task.catalogue, family, self._task.problem, self._task.device)
        space.narrow(options.trials or 1)
        if space.size <= MOST_CANDIDATES:
            preferred = list(space)
        else:
            preferred = [space.at(at) for at in random.Random(options.seed).sample(range(space.size), MOST_CANDIDATES)]
        return list(dict.fromkeys([*(each for each in self._first if each.family == family), *preferred]))

    def run(self, seconds: float) -> None:
        """Search until the trials or the seconds are spent. What has been asked for is always finished."""
        task = self._task
        if not self.remaining:
            return
        prepared = task.prepare()
        while True:
            self._advance()
            timed = any(trial.time_us for trial in task.history.trials)
            out_of_time = task.elapsed > seconds and (timed or self._compiling or self._timing)
            if self.remaining and not out_of_time and self._has_room():
                self._ask()
            elif self._compiling or self._timing:
                busy: list[Future[Any]] = [*self._timing, *task.crew.compiling]
                if not any(candidate.compiled for candidate in self._compiling):
                    wait(busy, return_when=FIRST_COMPLETED)
            else:
                return
            if prepared.done():
                prepared.result()

    def _has_room(self) -> bool:
        crew = self._task.crew
        compilers_free = len(crew.compiling) < crew.compilers and len(self._compiling) < 2 * crew.compilers
        return compilers_free and len(self._timing) <= _TIMING_QUEUE

    def _ask(self) -> None:
        first = (each for each in self._first if each != TORCH and self._studies[each.family].can_ask(each))
        if instance := next(first, None):
            self._studies[instance.family].ask(instance)
        else:
            instance = self._next_study().ask()
        self.remaining -= 1
        try:
            self._compiling.append(self._task.compile(instance))
        except Failure as failure:
            self._tell(instance, failure)

    def _next_study(self) -> FamilyStudy:
        """Families take turns, but one that is far behind after its first few trials waits for the others to end."""
        best = min((time for study in self._studies.values() for time in study.times), default=math.inf)

        def rank(study: FamilyStudy) -> tuple[bool, int]:
            return len(study.times) >= _FAIR_TRIALS and min(study.times) > _FAR_BEHIND * best, study.tried

        return min((study for study in self._studies.values() if study.untried), key=rank)

    def _advance(self) -> None:
        """Store what has been timed, and hand what has been compiled to the timing worker."""
        for future in [future for future in self._timing if future.done()]:
            instance = self._timing.pop(future)
            try:
                self._tell(instance, *future.result())
            except Failure as failure:
                self._tell(instance, failure)
        for candidate in [candidate for candidate in self._compiling if candidate.compiled]:
            self._compiling.remove(candidate)
            try:
                candidate.wait()
                self._timing[self._task.crew.trial(candidate.plan, self._task.timeout)] = candidate.instance
            except Failure as failure:
                self._tell(candidate.instance, failure)

    def _tell(self, instance: Instance, outcome: float | Failure, slow: bool = False) -> None:
        trial = self._task.record("search", instance, outcome, slow=slow)
        self._studies[instance.family].tell(instance, trial.time_us)
