"""Copies of a real call's tensors as the inputs. Each launch starts from the call's values, so it may work in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from tuner.core.case import Checks, Snapshot
from tuner.core.device import Device
from tuner.core.plan import ConfigPlan
from tuner.measure.call_memory import CallMemory
from tuner.measure.clock import Call
from tuner.measure.consensus import Consensus, Expected, find_consensus
from tuner.measure.inputs import CheckedRun, Inputs, Inspect, Mismatch
from tuner.measure.outcomes import Comparer, Outcome

_RACE_SECONDS = 0.01


class InputCopies(Inputs):
    """Until it has a consensus, it checks only that a candidate stays within the tensors' storage."""

    mismatch = Mismatch

    def __init__(self, snapshot: Snapshot, checks: Checks, device: Device, location: torch.device) -> None:
        self._memory, self._device = CallMemory(snapshot, checks, device, location), device
        self._comparer = Comparer(self._memory, checks)
        self._expected: Expected | None = None
        self.reset = self._memory.reset
        self._memory.changes()  # so that loading torch's kernels is no part of a candidate's timeout

    def find_consensus(self, sample: Sequence[ConfigPlan], probed: Sequence[str]) -> Consensus:
        with self._memory.protected():
            consensus = find_consensus(self._comparer, sample, probed)
            self.expect(sample, consensus)
        return consensus

    def expect(self, sample: Sequence[ConfigPlan], consensus: Consensus) -> None:
        self._expected = Expected(self._comparer, sample, consensus)

    @contextmanager
    def checked_runs(self, plan: ConfigPlan) -> Iterator[CheckedRun]:
        memory, expected, launch = self._memory, self._expected, self._memory.bind(plan)

        def run(number: int, inspect: Inspect) -> None:
            if expected is None:
                self._comparer.run(plan)
            elif number == 0:
                inspect([], lambda: expected.fault(self._comparer.outcome(plan, expected.outputs)))
            else:
                memory.reset()
                launch(lambda: inspect([memory.checksum()], lambda: expected.fault(Outcome.of(*memory.changes()))))

        with memory.protected():
            yield run

    def repeat_seconds(self, plan: ConfigPlan) -> float:
        return _RACE_SECONDS if self._expected and self._device.is_gpu else 0

    def timed_calls(self, plan: ConfigPlan) -> list[Call]:
        return [self._memory.bind(plan)]
