"""One problem being tuned: what the search and the final both need."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.plan import Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.storage.database import Database
from tuner.storage.schema import Trial
from tuner.tuning.entries import Entry, describe, stored_winners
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

    def wait(self) -> None:
        """Wait for the binaries, or raise their `Failure`."""
        for binary in self.binaries:
            binary.result()


class Task:
    def __init__(
        self, catalogue: Catalogue, problem: Problem, device: Device, database: Database, crew: Crew, timeout: float
    ) -> None:
        self.catalogue, self.problem, self.device = catalogue, problem, device
        self.database, self.crew, self.timeout = database, crew, timeout
        self.subject = describe(catalogue, problem, device)
        self.fingerprints = list(catalogue.fingerprints.values())
        self.history = database.history(self.subject, self.fingerprints)
        self.default = catalogue.default(problem, device)
        self.on_trial: Callable[[], None] = lambda: None
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.history.trials if trial.stage == "search"]

    def usable(self, name: str) -> Instance | None:
        return self.catalogue.usable(name, self.problem, self.device)

    def entries(self) -> list[Entry]:
        return stored_winners(self.database, self.catalogue, self.problem, self.device)

    def prepare(self) -> Future[None]:
        return self.crew.prepare(self.catalogue.operation, self.problem)

    def compile(self, instance: Instance) -> Candidate:
        """Start compiling an instance, or raise the `Failure` of its plan."""
        try:
            plan = self.catalogue.plan(self.problem, instance, self.device)
            return Candidate(instance, plan, self.crew.compile(self.problem, plan))
        except Exception as error:
            raise Failure("error", f"its plan raised {type(error).__name__}: {error}") from error

    def record(self, stage: str, instance: Instance, outcome: float | Failure, *, slow: bool = False) -> Trial:
        """Store a trial, before anything else is done with it."""
        failed = isinstance(outcome, Failure)
        trial = Trial(
            stage=stage,
            instance=instance.name,
            fingerprint=self.catalogue.fingerprints[instance.family],
            status=outcome.status if isinstance(outcome, Failure) else "slow" if slow else "ok",
            time_us=None if isinstance(outcome, Failure) else outcome,
            reason=str(outcome) if failed else None,
            elapsed_s=self.elapsed,
        )
        self.database.add_trial(self.subject, trial)
        self.history.trials.append(trial)
        self.on_trial()
        return trial
