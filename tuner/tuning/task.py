"""One problem being tuned: what the search and the final both need."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tuner.core.family import Instance
from tuner.core.operation import Target
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.errors import TuningError
from tuner.storage.database import Database
from tuner.storage.schema import Trial
from tuner.tuning.entries import Entry, as_entries, describe
from tuner.workers.crew import Crew
from tuner.workers.worker import Failure


@dataclass(frozen=True)
class Candidate:
    """An instance on its way through the compilers."""

    instance: Instance
    plan: Plan | TorchPlan
    binaries: list[Future[None]]

    @property
    def compiled(self) -> bool:
        return all(binary.done() for binary in self.binaries)

    def wait(self, deadline: float = math.inf) -> None:
        """Wait for the binaries, or raise their `Failure`, or `TimeoutError` at the deadline."""
        for binary in self.binaries:
            binary.result(deadline - time.monotonic() if deadline < math.inf else None)


class Task:
    """`spent` is the seconds that this run has already given to the problem."""

    def __init__(
        self, target: Target, problem: Problem, database: Database, crew: Crew, timeout: float, spent: float = 0
    ) -> None:
        self.target, self.problem, self.device = target, problem, crew.device
        self.database, self.crew, self.timeout = database, crew, timeout
        self._started = time.monotonic() - spent
        self.subject = describe(target, problem, self.device)
        self.fingerprints = list(target.fingerprints.values())
        self.history = database.history(self.subject, self.fingerprints)
        self.default = target.default(problem, self.device)
        self.on_trial: Callable[[], None] = lambda: None
        self._prepared: Future[None] | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.history.trials if trial.stage == "search"]

    def usable(self, name: str) -> Instance | None:
        return self.target.usable(name, self.problem, self.device)

    @property
    def best_us(self) -> float | None:
        return min((trial.time_us for trial in self.history.trials if trial.time_us), default=None)

    def floor_us(self) -> float:
        """The least possible time, or 0 with no GPU. The stored winner's ceiling spares starting a worker for it."""
        ceiling = None if self._prepared else next((each.winner.ceiling_bytes_per_s for each in self.entries()), None)
        if ceiling is None and self.device.is_gpu:
            self.prepare().result()
            ceiling = self.crew.ceiling
        return 1e6 * self.problem.min_bytes / ceiling if ceiling else 0

    def entries(self) -> list[Entry]:
        return as_entries(self.database.winners(self.subject), self.target, self.problem, self.device)

    def prepare(self, *, afresh: bool = False) -> Future[None]:
        if afresh or self._prepared is None:
            self._prepared = self.crew.prepare(self.target.operation, self.problem)
        return self._prepared

    def compile(self, instance: Instance) -> Candidate:
        """Start compiling an instance, or raise the `Failure` of its plan."""
        try:
            plan = self.target.plan(self.problem, instance, self.device)
            return Candidate(instance, plan, self.crew.compilers.compile(self.problem, plan, self.device))
        except Exception as error:
            raise Failure("error", f"its plan raised {type(error).__name__}: {error}") from error

    def record(self, stage: str, instance: Instance, outcome: float | Failure, *, slow: bool = False) -> Trial:
        """Store a trial, before anything else is done with it."""
        if self.crew.roster.closed:  # then a failure is that of a worker which was stopped
            raise TuningError("the run has ended")
        failed = isinstance(outcome, Failure)
        trial = Trial(
            stage=stage,
            instance=instance.name,
            fingerprint=self.target.fingerprints[instance.family],
            status=outcome.status if isinstance(outcome, Failure) else "slow" if slow else "ok",
            time_us=None if isinstance(outcome, Failure) else outcome,
            reason=str(outcome) if failed else None,
            elapsed_s=self.elapsed,
        )
        self.database.add_trial(self.subject, trial)
        self.history.trials.append(trial)
        self.on_trial()
        return trial
