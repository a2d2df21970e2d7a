"""Which config runs a call that this process has not seen: the stored one, one tuned now, or a predicted one."""

import itertools
import math
import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton

from tuner import settings
from tuner.dispatch.selection import configured_database
from tuner.errors import NotTunedError, TuningError
from tuner.measure.host_lock import host_lock
from tuner.runtime.triton_api import UNFIT, Binary
from tuner.targets.kernel.call import Call, CallProblem
from tuner.targets.kernel.kernel import Kernel
from tuner.targets.kernel.marks import is_unfinished
from tuner.targets.kernel.reports import say_once
from tuner.tuning.entries import as_entries, describe
from tuner.workers.roster import TIMING_THREAD

_LOCKS = 256  # files, which all kernels and keys of a host share
_NEIGHBOURS = 16


class Choice(NamedTuple):
    config: triton.Config
    tuned_now: bool = False
    provisional: bool = False  # a later call with this key may be able to tune


def choose(kernel: Kernel, call: Call) -> Choice:
    configs = kernel.pruned(call)
    call.refuse_conflicts(configs)
    if (len(configs) == 1 and not kernel.asked["reference"]) or kernel.place()[0].backend == "cpu":
        return Choice(configs[0])
    return _Chooser(kernel, kernel.problem(call, configs)).choose()


class _Chooser:
    def __init__(self, kernel: Kernel, problem: CallProblem) -> None:
        self._kernel, self._problem, self._target = kernel, problem, kernel.target
        self._device, self._location = kernel.place()
        self._database = configured_database()
        self._subject = describe(self._target, problem, self._device)
        self._policy = settings.on_miss("tune")

    def choose(self) -> Choice:
        stored = self._stored()
        if stored and (self._policy != "tune" or not self._has_more_to_try()):
            return Choice(stored)
        if self._policy == "error":
            where = f"{self._database.name} has no winner among its configs on {self._device.name}"
            raise NotTunedError(f"{self._kernel.name} is not tuned for {self._problem.label}: {where}")
        if self._policy != "tune":
            return Choice(self._predicted())
        if self._cannot_tune_now():
            return Choice(stored or self._predicted(), provisional=True)
        if self._database.read_only:
            say_once(self._kernel, f"misses are predicted and not tuned, since {self._database.name} is a table")
            return Choice(stored or self._predicted())
        name = zlib.crc32(repr((self._database.name, self._kernel.name, self._subject.problem)).encode()) % _LOCKS
        with host_lock(f"kernel-{name}"):
            if (stored := self._stored()) and not self._has_more_to_try():
                return Choice(stored)
            return self._tuned(stored)

    def _stored(self) -> triton.Config | None:
        entries = as_entries(self._database.winners(self._subject), self._target, self._problem, self._device)
        valid = (entry.instance for entry in entries if entry.same_source and entry.instance)
        return next((self._problem.candidates[instance.name] for instance in valid), None)

    def _has_more_to_try(self) -> bool:
        return is_unfinished(
            self._database.history(self._subject, [self._kernel.fingerprint]), self._problem.candidates
        )

    def _cannot_tune_now(self) -> bool:
        """While a graph is traced or captured, inside another kernel's tuning, and on a call that launches nothing."""
        call = self._problem.call
        if threading.current_thread().name.startswith(TIMING_THREAD):
            return True
        if call.grid is None or (self._device.is_gpu and torch.cuda.is_current_stream_capturing()):
            return True
        # A mistake in the call itself is raised from here, as Triton would raise it.
        return not math.prod(call.plan(next(iter(self._problem.candidates.values()))).launches[0].grid)

    def _tuned(self, stored: triton.Config | None) -> Choice:
        # Imported here, so that a process which only dispatches never loads Optuna.
        from tuner.targets.kernel.room import NotEnoughMemory
        from tuner.targets.kernel.tuning import tune_call

        try:
            tuned = tune_call(self._kernel, self._problem, self._database, self._device, self._location)
        except NotEnoughMemory as shortage:
            say_once(self._kernel, f"{self._problem.label} is predicted and not tuned, because {shortage}", "room")
            return Choice(stored or self._predicted())
        except TuningError as error:
            raise TuningError(f"{self._kernel.name}: {error}") from None
        return Choice(self._problem.candidates[tuned.instance.name], tuned_now=True)

    def _predicted(self) -> triton.Config:
        """Never one that has failed on this problem, and one that was wrong on another only if no other is left."""
        kernel, database, candidates = self._kernel, self._database, self._problem.candidates
        trials = database.history(self._subject, [kernel.fingerprint]).trials
        reasons = {trial.instance: trial.reason for trial in trials if trial.reason}
        timed = [trial.instance for trial in sorted(trials, key=lambda trial: trial.time_us or 0) if trial.time_us]
        faulty = set(database.faulty_instances(kernel.name, self._device.name, [kernel.fingerprint]))
        guesses = itertools.chain(timed, self._ranked()) if self._policy != "default" else ()
        sound = (name for name in itertools.chain(guesses, candidates) if name not in faulty)
        for name in itertools.chain(sound, candidates):
            if name in candidates and name not in reasons:
                if not (reason := self._misfit(candidates[name])):
                    return candidates[name]
                reasons[name] = reason
        listed = "; ".join(itertools.islice(dict.fromkeys(reasons.values()), 3))
        raise TuningError(f"{kernel.name}: {self._problem.label}: every config has failed ({listed})")

    def _ranked(self) -> Iterator[str]:
        """The predictor's choices, which need the grid, and then the winners of the nearest problems, however far."""
        if ranking := self._kernel.selector.ranking(self._problem, self._device, self._database):
            if self._problem.call.grid is not None:
                yield from (each.instance.name for each in ranking)
            yield from (each.instance for each in ranking.neighbours(_NEIGHBOURS))

    def _misfit(self, config: triton.Config) -> str | None:
        """Only its binary shows whether a config fits the GPU."""
        try:
            if self._device.is_gpu:
                [launch] = self._problem.call.plan(config).launches
                Binary(launch, self._problem.inputs, self._device).load(self._location.index, launch.grid)
        except UNFIT as error:
            return " ".join(str(error).split())[-200:]
        return None
