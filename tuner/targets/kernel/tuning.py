"""Tuning one call of a user's kernel: copies of its tensors, a vote, and then the usual search and final."""

import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.errors import TuningError
from tuner.measure.call_bench import CallBench, Recording
from tuner.measure.snapshot import Arena
from tuner.measure.vote import Verdict
from tuner.prediction.forest import regressor
from tuner.runtime import triton_api
from tuner.storage.database import Database
from tuner.storage.schema import Trial
from tuner.targets.kernel.call import CallProblem
from tuner.targets.kernel.kernel import Kernel
from tuner.targets.kernel.marks import added_since, leave_mark
from tuner.targets.kernel.reports import report, say_once
from tuner.targets.kernel.room import NotEnoughMemory, foreign_memory, make_room
from tuner.tuning.entries import describe
from tuner.tuning.final import incumbent
from tuner.tuning.learning import learn
from tuner.tuning.options import GPU_TRIALS, Options
from tuner.tuning.result import Tuned
from tuner.tuning.run import conclude
from tuner.tuning.search import TaskSearch, run_trials
from tuner.tuning.task import Candidate, Task
from tuner.workers.crew import PREPARE_SECONDS, Crew, NoBench
from tuner.workers.helper import helper
from tuner.workers.standing import local_crew, standing_crew
from tuner.workers.worker import Failure

FEW = 32  # configs. Up to so many all vote and all are tried.
_PANEL, _LEAST_PANEL, _MOST_PANEL = 16, 5, 64
_CLEAR_SHARE = 0.75  # a smaller majority of a sample may be none among all the configs
_PROBES = 8  # timeouts that a vote gets, beyond one for each voter


def tune_call(
    kernel: Kernel, problem: CallProblem, database: Database, device: Device, location: torch.device
) -> Tuned:
    """Raises `NotEnoughMemory`, having stored no verdict that is due to it, if the copies do not fit."""
    call = problem.call
    arena = Arena(call.tensors)
    make_room(arena.size, device, location)
    cause = foreign_memory(call.arguments)
    if not cause:
        helper(interpret=not device.is_gpu)  # it imports torch while the copies are made
    if device.is_gpu:
        torch.cuda.synchronize()
    with arena.snapshot() as snapshot:
        recording = Recording(
            snapshot=snapshot,
            arguments=call.portable(call.arguments),
            setup=kernel.setup,
            checks=kernel.checks,
            do_bench=kernel.do_bench,
            payload=[kernel.jit, *{id(each): each for each in _payload(problem)}.values()],
        )
        try:
            if not cause:
                with standing_crew(device, location, kernel.name, kernel.fingerprint) as crew:
                    if not (cause := _set_up(crew, problem, recording)):
                        return _Tuning(kernel, problem, database, crew, recording).run()
            say_once(kernel, f"it is tuned in this process, where a crash or a hang is not contained, because {cause}")
            with local_crew(device, location) as crew:
                _set_up(crew, problem, recording)
                return _Tuning(kernel, problem, database, crew, recording).run()
        except NoBench as error:
            _refuse_shortage(error.failure)
            raise TuningError(str(error)) from None


def _payload(problem: CallProblem) -> list[object]:
    values = (each for config in problem.candidates.values() for each in (config.pre_hook, *config.kwargs.values()))
    return [each for each in values if not isinstance(each, int | float | str | None)]


def _set_up(crew: Crew, problem: CallProblem, recording: Recording) -> str | None:
    """Why the call cannot be sent to a worker, or None."""
    ready = crew.set_up(problem.label, partial(CallBench, recording, None))
    if crew.device.is_gpu:
        triton_api.warm_up()  # the winner's first launch would wait for it
    regressor()
    try:
        ready.result()
    except NoBench as error:
        if not error.failure.unsent:
            raise
        return error.failure.reason
    return None


def _refuse_shortage(failure: Failure) -> None:
    if "out of memory" in failure.reason:
        raise NotEnoughMemory(f"the worker ran out of memory ({failure.reason[:120]})")


class _CallTask(Task):
    """Its bench is made once, from the call's own values."""

    def prepare(self, *, afresh: bool = False) -> Future[None]:
        self._prepared = Future()
        self._prepared.set_result(None)
        return self._prepared

    def record(self, stage: str, instance: Instance, outcome: float | Failure, *, slow: bool = False) -> Trial:
        if isinstance(outcome, Failure):
            _refuse_shortage(outcome)
        return super().record(stage, instance, outcome, slow=slow)


class _Tuning:
    def __init__(
        self, kernel: Kernel, problem: CallProblem, database: Database, crew: Crew, recording: Recording
    ) -> None:
        self._kernel, self._problem, self._database, self._crew = kernel, problem, database, crew
        self._recording = recording
        self._task = self._begin(force=False)
        # What made every config fail may lie outside the fingerprint, as a wrong grid does.
        if self._task.history.trials and self._task.history.settled and not incumbent(self._task):
            self._task = self._begin(force=True)

    def _begin(self, *, force: bool) -> Task:
        target, crew = self._kernel.target, self._crew
        self._database.begin([describe(target, self._problem, crew.device)], force=force)
        task = _CallTask(target, self._problem, self._database, crew, self._kernel.timeout)
        task.history = replace(task.history, wrong={t.instance for t in task.history.trials if t.status == "wrong"})
        self._earlier = len(task.history.trials)
        return task

    def run(self) -> Tuned:
        kernel, names = self._kernel, list(self._problem.candidates)
        panel, verdict = self._vote(names) if kernel.checks.verify else ([], None)
        voters = [each.instance for each in panel]
        dissenters = [voters[at] for at in verdict.dissenters] if verdict else []
        if (stored := incumbent(self._task)) and stored.instance in dissenters:  # more configs have turned the vote
            self._task = self._begin(force=True)
        task, few = self._task, len(names) <= FEW and kernel.trials is None
        self._try(each for each in dissenters if each.name not in task.history.wrong)
        added = _spread(added_since(task.history, names))[: kernel.trials or FEW]
        self._try(map(task.target.resolve, added))
        if panel or not kernel.checks.verify:
            failed = sum(not trial.time_us for trial in task.searched)
            options = Options(sampler="exhaustive") if few else Options(trials=kernel.trials and kernel.trials + failed)
            earlier = [*map(task.target.resolve, kernel.tried), *voters]
            search = TaskSearch(task, options, earlier, voters)
            search.run(math.inf, math.inf)
            kernel.tried |= dict.fromkeys(each.name for each in (*voters, *search.tried))
        leave_mark(task.database, task.subject, kernel.fingerprint, names)
        new_trials = sum(trial.stage == "search" for trial in task.history.trials[self._earlier :])
        tuned = conclude(task, new_trials, changed=True)
        learn(task.database, task.target, task.device)
        baseline = voters[verdict.baseline] if verdict and verdict.baseline is not None else None
        report(kernel, tuned, task.history.trials[self._earlier :], verdict, baseline)
        return tuned

    def _try(self, instances: Iterable[Instance]) -> None:
        if listed := list(instances):
            list(run_trials(self._task, listed))

    def _vote(self, names: list[str]) -> tuple[list[Candidate], Verdict | None]:
        """The panel is a sample that no timing has biased: a config that skips work tends to be fast."""
        task, trials = self._task, self._kernel.trials
        broken = {trial.instance for trial in task.history.trials if trial.reason and trial.status != "wrong"}
        size = min(max(trials, _LEAST_PANEL), _PANEL) if trials else FEW if len(names) <= FEW else _PANEL
        waiting = names if len(names) <= size else [names[0], *_spread(names[1:])][:GPU_TRIALS]
        waiting = [name for name in waiting if name not in broken]
        panel: list[Candidate] = []
        verdict = None
        while waiting and len(panel) < _MOST_PANEL:
            panel += self._screen(waiting[:size])
            waiting = waiting[size:]
            if panel and (len(panel) >= _LEAST_PANEL or not waiting):
                verdict = self._count([each.plan for each in panel])
                if verdict.share >= _CLEAR_SHARE:
                    break
        if verdict:
            decided = partial(CallBench, self._recording, ([each.plan for each in panel], verdict))
            self._crew.set_up(self._problem.label, decided, made=True).result()
        return panel, verdict

    def _screen(self, names: Sequence[str]) -> list[Candidate]:
        """Those that compile and run once. Only they can be run in one job."""
        task, crew = self._task, self._crew
        compiling, passed = [], []
        for instance in map(task.target.resolve, names):
            try:
                compiling.append(task.compile(instance))
            except Failure as failure:
                task.record("search", instance, failure)
        for candidate in compiling:
            try:
                candidate.wait()
                crew.ask(PREPARE_SECONDS, CallBench.load, candidate.plan).result()  # the first builds Triton's launcher
                crew.ask(task.timeout, CallBench.screen, candidate.plan).result()
                passed.append(candidate)
            except Failure as failure:
                if candidate.instance.name not in task.history.wrong:
                    task.record("search", candidate.instance, failure)
        return passed

    def _count(self, plans: Sequence[object]) -> Verdict:
        """Other values in a tensor can send a sound kernel astray, so after a failure fewer tensors are probed."""
        tensors = self._problem.call.tensors
        floats = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        attempts = [floats, []] if self._crew.roster.local else [list(tensors), floats, []]
        timeout = self._task.timeout * (len(plans) + _PROBES)
        for probed in attempts:
            try:
                return self._crew.ask(timeout, CallBench.vote, plans, probed).result()
            except Failure as failure:
                _refuse_shortage(failure)
                reason = failure.reason
                if failure.status == "error":
                    break
        raise TuningError(f"{self._problem.label}: the configs could not be compared: {reason}")


def _spread(names: Iterable[str]) -> list[str]:
    """In an order that looks random, but is the same for every call, so that their panels share binaries."""
    return sorted(names, key=lambda name: zlib.crc32(name.encode()) * 0x9E3779B1 % 2**32)
