"""One call of a user's kernel, ready to verify and time its configs."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuner.core.device import Device
from tuner.measure.bench import BaseBench
from tuner.measure.clock import Call, Clock, ColdClock, GivenClock, WallClock
from tuner.measure.judge import Checks, Judge, Outcome
from tuner.measure.replica import HookedPlan, Replica, Setup
from tuner.measure.snapshot import Snapshot
from tuner.measure.verifier import Mismatch
from tuner.measure.vote import Standard, Verdict, hold_vote

_FLUSHES = 5  # times the size of L2
_FLUSH_US = 150.0  # about what a launch's reset and flush add to it
_RACE_SECONDS = 0.01

Decided = tuple[Sequence[Any], Verdict]  # the panel's plans, and their verdict


@dataclass(frozen=True, kw_only=True)
class Recording:
    """A call, as it travels to the worker."""

    snapshot: Snapshot
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor
    setup: Setup
    checks: Checks
    do_bench: Callable[..., Any] | None
    payload: Any  # what the plans will bring along, so that anything which cannot be sent shows at once


class CallBench(BaseBench):
    """Each launch starts from the call's own values, so a kernel may work in place or with atomics."""

    def __init__(self, recording: Recording, decided: Decided | None, device: Device, location: torch.device) -> None:
        super().__init__(device, location)
        self._recording = recording
        self._replica = Replica(recording.snapshot, recording.setup, device, location)
        self._judge = Judge(self._replica, recording.checks)
        self._standard = decided and Standard(self._judge, recording.arguments, *decided)
        cache = torch.cuda.get_device_properties(location).L2_cache_size if device.is_gpu else 0
        self._flush = torch.zeros(_FLUSHES * cache // 4, dtype=torch.float32, device=location)
        self._replica.changes()  # so that loading torch's kernels is no part of a candidate's timeout

    def load(self, plan: HookedPlan) -> None:
        self._replica.bind(plan)

    def screen(self, plan: HookedPlan) -> None:
        with self._replica.watched():
            self._judge.run(plan)

    def vote(self, panel: Sequence[HookedPlan], probed: Sequence[str]) -> Verdict:
        with self._replica.watched():
            verdict = hold_vote(self._judge, self._recording.arguments, panel, probed)
            self._standard = Standard(self._judge, self._recording.arguments, panel, verdict)
        return verdict

    def _verify(self, plan: HookedPlan, repeats: int) -> None:
        if self._standard is None:
            return self.screen(plan)
        standard, replica, passed = self._standard, self._replica, set()

        def judge(outcome: Outcome, when: str) -> None:
            if fault := standard.fault(outcome):
                raise Mismatch(fault + when)

        def look() -> None:
            if (checksum := replica.checksum()) not in passed:
                judge(Outcome.of(*replica.changes()), ", in a later run")
                passed.add(checksum)

        with replica.watched():
            judge(self._judge.outcome(plan, standard.outputs), "")
            launch, deadline = replica.bind(plan), time.monotonic() + _RACE_SECONDS
            for _ in range(repeats if self._device.is_gpu else 0):  # the interpreter has no races
                replica.reset()
                launch(look)
                if time.monotonic() > deadline:
                    break

    def _calls(self, plan: HookedPlan) -> list[Call]:
        return [self._replica.bind(plan)]

    def _time_once(self, calls: list[Call]) -> float:
        if self._recording.do_bench or not self._device.is_gpu:
            return 0.0
        return ColdClock(calls[0], self._replica.reset, self._flush, 1).sample(1)[0]

    def _clock(self, calls: list[Call], once: float, duration: float) -> Clock:
        def afresh() -> None:
            self._replica.reset()
            calls[0]()

        if self._recording.do_bench:
            return GivenClock(afresh, self._recording.do_bench)
        if not self._device.is_gpu:
            return WallClock(afresh)
        return ColdClock(calls[0], self._replica.reset, self._flush, 1 + int(duration / 2 / (once + _FLUSH_US)))
