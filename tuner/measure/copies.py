"""Copies of a real call's tensors as the inputs. Each launch starts from the call's values, so it may work in place."""

import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.core.snapshot import Snapshot
from tuner.measure.clock import Call, Clock, ColdClock, StoredClock, WallClock
from tuner.measure.compare import Difference
from tuner.measure.comparer import Comparer
from tuner.measure.consensus import Consensus, Expected, find_consensus
from tuner.measure.dummy_values import work_digest
from tuner.measure.execution import Execution
from tuner.measure.given_clock import ClockTimes, GivenClock
from tuner.measure.inputs import CheckedRun, Inputs, Inspect, Mismatch, Results, verify
from tuner.measure.outcomes import Roles, Runs
from tuner.measure.roles import probed_plans
from tuner.measure.uniform_inputs import add_doubts, add_drawn

_RACE_SECONDS = 0.01
_OWN_SAMPLES = 5  # for a time that is compared with a user's `do_bench`
_SLOW_REFERENCE_US = 5000.0
_FLUSHES = 5  # times the size of L2
_FLUSH_US = 150.0  # about what a launch's reset and flush add to it


class Findings(NamedTuple):
    values: object  # describes the call's values, as far as they decide its work or what a comparison can show
    times: ClockTimes | None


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
        self._consensus = Consensus(baseline=None)
        self._drawn_names: Sequence[str] = ()
        self._right_plans: Sequence[Any] = ()  # those of the sample that have given the right result
        self._given = checks.do_bench and GivenClock(checks.do_bench, self._own_time, self._benchmarked)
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
        self._expected, self._consensus = [Expected(comparer, comparer.sample, consensus)], consensus
        if drawn := consensus.drawn:
            second, self._drawn_names = comparer.with_drawn(drawn.names, drawn.signed), drawn.names
            self._expected.append(Expected(second, comparer.sample, drawn.consensus))
        self.sets = len(self._expected)
        wrong = {*consensus.mismatches, *(drawn.consensus.mismatches if drawn else ())}
        self._right_plans = [plan for at, plan in enumerate(comparer.sample) if at not in wrong]

    # From one call to the next, for a tuning in the background

    def findings(self) -> Findings:
        memory, outputs = self._execution.memory, self._consensus.roles.outputs
        doubts = add_doubts(self._consensus, self._expected) if self._expected else self._consensus
        memory.reset()
        tensors = memory.tensors.items()
        integers = {name: tensor for name, tensor in tensors if not tensor.is_floating_point() and name not in outputs}
        values = work_digest(integers, {}), len(memory.snapshot.regions), doubts.dummies, doubts.blank
        return Findings(values, self._given.known if self._given else None)

    def take_over(self, findings: Findings) -> bool:
        if (is_alike := findings.values == self.findings().values) and self._given and findings.times:
            self._given.known = findings.times
        return is_alike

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

    def results(self, plans: Sequence[Any], draw: int) -> list[Results]:
        """Partial sums count as they are, since the caller may add them in any order. Scratch does not count."""
        execution, roles, probed = self._execution, self._expected[0].comparer.roles, self._consensus.probed
        floats = [name for name, tensor in execution.memory.small.items() if tensor.is_floating_point()]
        drawn = [name for name in floats if name in probed and name not in self._checks.reset_to_zero]
        # Every second draw is positive, for code that takes a logarithm or a root.
        runs = Runs(execution.with_drawn(drawn, bool(draw % 2), draw) if draw else execution, Roles())
        with runs.memory.protected():
            outcomes = [runs.run(plan) for plan in plans]
        return [
            {
                name: (tensor.values, tensor.mask)
                for name, tensor in outcome.tensors.items()
                if name not in roles.scratch
            }
            for outcome in outcomes
        ]

    def repeat_seconds(self, plan: Any) -> float:
        return _RACE_SECONDS if self._expected and self._device.is_gpu else 0

    # The clock

    def ceiling(self, problem: Problem) -> float | None:
        if not (self._checks.arithmetic and self._device.is_gpu):
            return None
        from tuner.measure.ceiling import ceiling  # it defines kernels, which most tunings never need

        return ceiling(self._checks.arithmetic, problem, self._flush.device)

    def reference_time(self) -> float | None:
        """A slow reference is timed once. Its first run was that of the verification."""
        memory, call = self._execution.memory, self._execution.reference_call()

        def restore() -> None:
            memory.reset()
            memory.forget_writes()

        clock = ColdClock(call, restore, self._flush, 1) if self._device.is_gpu else WallClock(call, restore)
        times = clock.sample(1)
        return statistics.median(times + clock.sample(_OWN_SAMPLES - 1) if times[0] < _SLOW_REFERENCE_US else times)

    def timed_calls(self, plan: Any) -> list[Call]:
        return [self._execution.bind(plan)]

    def time_once(self, call: Call) -> float:
        if self._given or not self._device.is_gpu:
            return 0.0
        return self._own_clock(call, 1).sample(1)[0]

    def clock(self, plan: Any, calls: list[Call], once: float, duration: float) -> Clock:
        if self._given:
            return StoredClock(self._given.times(plan, self._right_plans))
        return self._own_clock(calls[0], 1 + int(duration / 2 / (once + _FLUSH_US)))

    def compare_clocks(self) -> bool:
        """Take one step of comparing a user's clock with the tuner's, and return False if none was left."""
        return bool(self._given and self._given.compare_clocks(self._right_plans))

    def _own_clock(self, call: Call, launches: int) -> Clock:
        self._execution.memory.reset()
        restore = self._execution.memory.restorer(self._carried)
        return ColdClock(call, restore, self._flush, launches) if self._device.is_gpu else WallClock(call, restore)

    def _own_time(self, plan: Any) -> float:
        [[call]] = self.comparable_calls([plan])
        return statistics.median(self._own_clock(call, 1).sample(_OWN_SAMPLES if self._device.is_gpu else 1))

    def _benchmarked(self, plan: Any) -> Call:
        """Return what a user's `do_bench` gets. It times all of that, so only what can change the work is restored.

        That is an integer such as a counter or a lock, or any tensor of a kernel that loops on what it reads.
        """
        memory, [[call]] = self._execution.memory, self.comparable_calls([plan])
        deciding = [
            name for name in self._carried if self._checks.loops or not memory.tensors[name].is_floating_point()
        ]
        restore = memory.restorer(deciding)
        memory.reset()

        def restore_and_call() -> None:
            restore()
            call()

        return restore_and_call if deciding else call

    @property
    def _carried(self) -> Collection[str]:
        """The tensors that a timed run must find as the call had them. With no consensus, that may be any."""
        tensors = self._execution.memory.tensors
        return (
            {name for expected in self._expected for name in expected.carried} & tensors.keys()
            if self._expected
            else tensors
        )
