"""Copies of a real call's tensors as the inputs. Each launch starts from the call's values, so it may work in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.snapshot import Snapshot
from tuner.measure.clock import Call, Clock, ColdClock, GivenClock, WallClock
from tuner.measure.compare import Difference
from tuner.measure.comparer import Comparer
from tuner.measure.consensus import Consensus, Expected, find_consensus
from tuner.measure.execution import Execution
from tuner.measure.inputs import CheckedRun, Inputs, Inspect, Mismatch, verify
from tuner.measure.roles import probed_plans
from tuner.measure.uniform_inputs import add_doubts, add_drawn

_RACE_SECONDS = 0.01
_FLUSHES = 5  # times the size of L2
_FLUSH_US = 150.0  # about what a launch's reset and flush add to it


class InputCopies(Inputs):
    """Until it has a consensus, it checks only that a candidate stays within the tensors' storage."""

    mismatch = Mismatch

    def __init__(
        self,
        snapshot: Snapshot,
        checks: Checks,
        device: Device,
        location: torch.device,
        execution: Callable[..., Execution] = Execution,
    ) -> None:
        self._execution, self._checks, self._device = execution(snapshot, checks, device, location), checks, device
        self._expected: list[Expected] = []  # for the call's values, and for drawn ones
        self._drawn_names: Sequence[str] = ()
        self.has_large_tensors = bool(self._execution.memory.regions)
        self._execution.changes()  # so that loading torch's kernels is no part of a candidate's timeout
        cache = torch.cuda.get_device_properties(location).L2_cache_size if device.is_gpu else 0
        self._flush = torch.zeros(_FLUSHES * cache // 4, dtype=torch.float32, device=location)

    def end_job(self) -> None:
        self._execution.memory.borrowed.restore()

    # The reference

    def find_consensus(self, sample: Sequence[Any], probed: Sequence[str]) -> Consensus:
        """Find the right result from a sample of the plans, and hold every later plan to it."""
        comparer, self._expected = Comparer(self._execution, sample), []
        borrowed = self._execution.memory.borrowed.tensors if probed else {}
        probed = [*probed, *(name for name, tensor in borrowed.items() if tensor.is_floating_point())]
        with self._execution.memory.protected():
            self._execution.find_written_pages(sample, probed_plans(sample), probed)
            consensus = find_consensus(comparer, sample, probed)
            with suppress(AssertionError, ValueError, torch.linalg.LinAlgError):  # a reference may refuse drawn values
                consensus = add_drawn(comparer, consensus, probed)
            self._expect(comparer, consensus)
            return add_doubts(consensus, self._expected)

    def run_once(self, plan: Any) -> None:
        """Check only that a plan runs within the tensors' storage. It is to join a sample, so the consensus is void."""
        self._expected, self.sets = [], 1
        verify(self, plan)

    def expect(self, sample: Sequence[Any], consensus: Consensus) -> None:
        """Take over the consensus that an earlier worker has found."""
        self._execution.find_written_pages(sample, probed_plans(sample), consensus.probed)
        self._expect(Comparer(self._execution, sample), consensus)

    def _expect(self, comparer: Comparer, consensus: Consensus) -> None:
        self._expected = [Expected(comparer, comparer.sample, consensus)]
        if drawn := consensus.drawn:
            second, self._drawn_names = comparer.with_drawn(drawn.names, drawn.signed), drawn.names
            self._expected.append(Expected(second, comparer.sample, drawn.consensus))
        self.sets = len(self._expected)

    # Verifying

    def describe(self, fault: Difference, number: int) -> str:
        return f"with drawn values in {', '.join(self._drawn_names)}: " * (number % self.sets) + str(fault)

    @contextmanager
    def checked_runs(self, plan: Any) -> Iterator[CheckedRun]:
        executions = [expected.comparer.execution for expected in self._expected] or [self._execution]
        launches = [execution.bind(plan) for execution in executions]

        def run(number: int, inspect: Inspect) -> None:
            if not self._expected:
                Comparer(self._execution).run(plan)
                return
            expected, execution = self._expected[at := number % self.sets], executions[at]
            comparer = expected.comparer
            if number < self.sets:
                inspect([], lambda: expected.fault(plan, comparer.outcome(plan)))
            else:
                comparer.reset()
                launches[at](
                    lambda: inspect([execution.checksum()], lambda: expected.fault(plan, comparer.last_outcome()))
                )

        with ExitStack() as protected:
            for execution in executions:
                protected.enter_context(execution.memory.protected())
            yield run

    def same_bits(self, plan: Any, other: Any) -> bool:
        """Return whether two plans give the very same bits in every result, on each set of values."""
        with self._execution.memory.protected():
            return all(expected.comparer.same_bits(plan, other) for expected in self._expected)

    def repeat_seconds(self, plan: Any) -> float:
        return _RACE_SECONDS if self._expected and self._device.is_gpu else 0

    # The clock

    def timed_calls(self, plan: Any) -> list[Call]:
        return [self._execution.bind(plan)]

    def time_once(self, call: Call) -> float:
        if self._checks.do_bench or not self._device.is_gpu:
            return 0.0
        return ColdClock(call, self._execution.memory.reset, self._flush, 1).sample(1)[0]

    def clock(self, calls: list[Call], once: float, duration: float) -> Clock:
        [call], reset = calls, self._execution.memory.reset

        def from_the_start() -> None:
            reset()
            call()

        if self._checks.do_bench:
            return GivenClock(from_the_start, self._checks.do_bench)
        if not self._device.is_gpu:
            return WallClock(from_the_start)
        return ColdClock(call, reset, self._flush, 1 + int(duration / 2 / (once + _FLUSH_US)))
