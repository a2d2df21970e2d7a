"""The state of one case while it is tuned, which the consensus, the search and the final share."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from tuner.core.case import Case
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.plan import Plan, TorchPlan
from tuner.core.target import Target
from tuner.errors import TuningError
from tuner.history.barred import Barred, barred_options, withdraw_barred
from tuner.history.history import History
from tuner.history.plans import main_launch
from tuner.measure.consensus import Consensus
from tuner.runtime.executable import Resources
from tuner.runtime.triton_api.errors import error_summary
from tuner.storage.database import Database
from tuner.storage.records import FAULTS, Trial
from tuner.tuning.turns import Turns
from tuner.workers.executor import Executor
from tuner.workers.pool import Compiling, WorkerPool
from tuner.workers.worker import Failure

Place = tuple[Device, torch.device]


@dataclass(frozen=True)
class Request:
    """A case to tune. With `recheck`, only a final of those candidates is held, and the first is the one to beat."""

    target: Target
    case: Case
    calls: int = 1
    recheck: Sequence[str] = ()
    to_time: Sequence[str] = ()  # candidates to time in place of a search, before the final
    others: Sequence[Case] = ()  # further calls of the key, on which the winner must hold too
    gpu_us: float = 0  # what all calls of the key took in a profiled program
    turns: Turns | None = None  # those of a tuning in the background, which may raise `Paused`
    exact: bool = False  # only a candidate that gives the very bits of the case's incumbent may replace it


@dataclass(frozen=True)
class Compiled:
    """A candidate with its plan and its binaries, which may still be compiling."""

    instance: Instance
    plan: Plan | TorchPlan
    binaries: list[Compiling]


@dataclass(frozen=True)
class Sample:
    """The sampled candidates that compile and run, and the result that they agree on. An empty sample has none."""

    instances: Sequence[Instance]
    plans: Sequence[Any]
    consensus: Consensus | None
    is_resumed: bool = False  # they have agreed on an earlier call, in a tuning in the background

    @property
    def parts(self) -> list[Consensus]:
        """The consensus on the call's values, and that on drawn ones if there is one."""
        drawn = self.consensus and self.consensus.drawn
        return [part for part in (self.consensus, drawn and drawn.consensus) if part]

    @property
    def mismatches(self) -> list[Instance]:
        return [self.instances[at] for part in self.parts for at in part.mismatches]


class Task:
    """A request on one GPU. Leaving it as a context manager ends its turn on the timing worker."""

    def __init__(
        self, request: Request, database: Database, pool: WorkerPool, place: Place, timeout: float, spent: float = 0
    ) -> None:
        """Start a task. `spent` is the seconds that this run has already given to the case."""
        self.request, self.target, self.case, self.problem = request, request.target, request.case, request.case.problem
        self.database, self.pool, self.timeout = database, pool, timeout
        self.device, self._place, self.timer = place[0], place, pool.timer(self.case, *place)
        earlier = request.turns or Turns()
        self._started = time.monotonic() - spent - earlier.seconds
        self.history = History(self.target, self.problem, self.device, database)
        self.default = self.target.default(self.problem, self.device)
        self.recorded = list(earlier.recorded)  # the trials that this tuning has stored
        self.sample: Sample | None = None  # set once the right result is settled
        self.resources: dict[Instance, Resources] = {}
        self.passed_over: dict[str, str] = {}  # the fast candidates that may not replace the incumbent, with the reason
        self.first_failure: Failure | None = None
        self.on_trial: Callable[[], None] = lambda: None
        self._set_up: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.on_trial = lambda: None  # the callback refers back to the task, which would make a cycle
        if kind is None or issubclass(kind, TuningError):
            self.timer.close()
        else:
            self.timer.abort()

    @contextmanager
    def on_other_call(self, case: Case) -> Iterator["Task"]:
        """Give the timing worker's turn to another call of the key. Afterwards this task's inputs are made again."""
        self.timer.close()
        request = replace(self.request, case=case, others=())
        with Task(request, self.database, self.pool, self._place, self.timeout) as other:
            self.timer = other.timer  # which a run that is stopped aborts
            yield other
        if not self.timer.is_aborted:
            self.timer, self._set_up = self.pool.timer(self.case, *self._place), None

    @property
    def turns(self) -> Turns | None:
        """The turns of a tuning that can pause. One in this process cannot, since its workers end with the call."""
        return self.request.turns if self.timer.isolated else None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def best_us(self) -> float | None:
        return min((trial.time_us for trial in self.history.trials if trial.time_us), default=None)

    def floor_us(self) -> float:
        """Return the least possible time, or 0 with no ceiling. A stored winner's ceiling spares starting a worker."""
        if not self.case.has_floor:
            return 0
        stored = (winner.ceiling_bytes_per_s for _, winner in self.history.stored_winners)
        ceiling = None if self._set_up else next(stored, None)
        if ceiling is None and self.device.is_gpu:
            self.set_up().result()
            ceiling = self.timer.ceiling
        return 1e6 * self.problem.min_bytes / ceiling if ceiling else 0

    def barred(self) -> Barred:
        """Return the options of a hard-coded launch that no candidate may change."""
        return barred_options(self.database, self.target, self.device.name) if self.case.follows_author else Barred({})

    def read_history(self) -> None:
        """Read the history again, with what other runs have stored meanwhile."""
        self.history = History(self.target, self.problem, self.device, self.database, self.history.key)

    def start_new_search(self) -> None:
        self.database.begin([self.history.key], force=True)
        self.read_history()

    def set_up(self, *, draw_again: bool = False) -> Future[None]:
        """Have the timing worker make the inputs, unless it has them."""
        if self._set_up is None or (draw_again and self.case.has_fresh_inputs):
            self._set_up = self.timer.set_up()
        return self._set_up

    def compile(self, instance: Instance) -> Compiled | Failure:
        """Start compiling a candidate. Returns a failure if its plan raises."""
        try:
            plan = self.target.plan(self.problem, instance, self.device)
            return Compiled(instance, plan, self.case.compile(self, plan) if self.device.is_gpu else [])
        except Exception as error:
            return Failure("error", f"its plan raised {error_summary(error)}")

    def fingerprint(self, instance: Instance) -> str:
        return str(self.target.fingerprint(self.problem, instance, self.device))

    def trial(self, stage: str, instance: Instance, outcome: float | Failure, *, slow: bool = False) -> Trial:
        """Describe a candidate's time or failure as a trial, without storing it."""
        return Trial(
            stage=stage,
            instance=instance.name,
            fingerprint=self.fingerprint(instance),
            status=outcome.status if isinstance(outcome, Failure) else "slow" if slow else "ok",
            time_us=None if isinstance(outcome, Failure) else outcome,
            reason=outcome.reason if isinstance(outcome, Failure) else None,
            elapsed_s=self.elapsed,
            call_id=self.history.call_id,
            **self.resources.get(instance, Resources())._asdict(),
        )

    def record(self, stage: str, instance: Instance, outcome: float | Failure, *, slow: bool = False) -> Trial:
        """Store a trial, before anything else is done with it."""
        if self.timer.is_aborted:  # then a failure is that of a worker which was stopped
            raise TuningError("the run has ended")
        if isinstance(outcome, Failure):
            outcome.__traceback__ = None  # its frames lead to the caller's, and would keep its tensors alive
            self.first_failure = self.first_failure or outcome
        trial = self.trial(stage, instance, outcome, slow=slow)
        self.history.add(replace(trial, reason=trial.reason and self.case.without_data(trial.reason)), instance.values)
        if self.case.follows_author and trial.status in FAULTS:
            withdraw_barred(self.database, self.target, self.device.name)
        self.recorded.append(trial)
        self.on_trial()
        return trial

    # What the case may ask of the workers. `CaseWorkers` describes these.

    def compile_launches(self, plan: Any) -> list[Compiling]:
        return self.pool.compile(self.problem, plan, self.device)

    def compile_by_running(self, plan: Any) -> list[Compiling]:
        self.set_up()
        return [self.pool.compile_function(self.timer, self.device, plan, self.timeout)]

    def has_binary(self, plan: Any) -> bool:
        launch = main_launch(self.problem, plan)
        return launch is not None and self.pool.has_binary(self.problem, plan, launch, self.device)

    def use_graphs(self, plans: Sequence[Any]) -> None:
        self.timer.use_graphs(plans, self.timeout * len(plans)).result()


@contextmanager
def standalone_task(
    request: Request, executor: Executor, location: torch.device, database: Database, timeout: float
) -> Iterator[Task]:
    """Provide a task for work that is no part of a tuning run."""
    place = executor.device(location), location
    with executor.pool([request.target]) as pool, Task(request, database, pool, place, timeout) as task:
        yield task


def awaited_binaries(compiled: Compiled | Failure) -> list[Compiling]:
    return [] if isinstance(compiled, Failure) else [binary for binary in compiled.binaries if not binary.done()]


def first_compiled(compiling: Mapping[Instance, Compiled | Failure]) -> Instance | None:
    """Return the first candidate that waits for no binary."""
    return next((instance for instance, compiled in compiling.items() if not awaited_binaries(compiled)), None)


def wait_for_a_binary(compiling: Iterable[Compiled | Failure], seconds: float = 1) -> None:
    """Wait until one of these candidates gets a binary, unless one has all of them by now."""
    if all(awaited := list(map(awaited_binaries, compiling))):
        wait({binaries[0] for binaries in awaited}, seconds, FIRST_COMPLETED)


def ready(compiled: Compiled | Failure) -> Compiled:
    """Wait for a candidate's binaries, or raise the failure of its plan or of a compile."""
    if isinstance(compiled, Failure):
        raise compiled
    for binary in compiled.binaries:
        if too_large := binary.result():
            raise Failure("resources", error_summary(too_large.error()))
    return compiled
