"""Draws random inputs, and inputs whose results are exact, and verifies candidates against the reference on both."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.operation import as_tuple
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Fill, Problem, fill_inputs
from tuner.core.tensors import TensorSpec
from tuner.measure.ceiling import ceiling
from tuner.measure.clock import LAUNCH_US, Call, Clock, GraphClock, WallClock, copies_to_overflow_cache, time_once
from tuner.measure.compare import ACCUMULATION, Difference, largest, largest_moves, mismatch, perturb
from tuner.measure.guarded import Guarded, checksum, spread_exponents
from tuner.measure.inputs import CheckedRun, Inputs, Inspect, Results, WrongResult
from tuner.runtime.executable import Launches, Tensors, bind

_TORCH_REPEAT_SECONDS = 0.5  # `torch.cdist` can take a hundred times as long as the winner


@dataclass(frozen=True)
class _Values:
    inputs: Sequence[Guarded]
    expected: Tensors
    exact: bool


class DrawnInputs(Inputs):
    def __init__(self, problem: Problem, checks: Checks, device: Device, location: torch.device) -> None:
        self._problem, self._checks, self._device, self._location = problem, checks, device, location
        self._ceiling = ceiling(checks.arithmetic, problem, location) if device.is_gpu else None
        self._values = [
            self._draw(problem.fill_random, False),
            *(self._draw(fill, True) for fill in problem.exact_fills()),
        ]
        self._checksums = self._input_checksums()
        self._copies = self._make_copies()
        self.sets = len(self._values)
        self._tolerance = checks.tolerance_for(problem)
        self._sensitivities: dict[int, torch.Tensor] = {}  # by output

    def _draw(self, fill: Fill, exact: bool) -> _Values:
        guarded = {name: Guarded(spec, self._location) for name, spec in self._problem.inputs.items()}
        inputs = {name: buffer.tensor for name, buffer in guarded.items()}
        fill_inputs(self._problem, inputs, fill)
        return _Values(list(guarded.values()), self._reference(list(inputs.values())), exact)

    def _reference(self, inputs: Tensors) -> Tensors:
        assert self._checks.reference is not None
        return as_tuple(self._checks.reference(self._problem, **dict(zip(self._problem.inputs, inputs, strict=True))))

    def _sensitivity(self, output: int) -> torch.Tensor:
        """Measure how far a rounding of the random inputs moves each element of this output."""

        def move(draw: int) -> torch.Tensor:
            inputs = [buffer.tensor for buffer in self._values[0].inputs]
            spans = [tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).clone() for tensor in inputs]
            perturb(spans, self._tolerance or ACCUMULATION, draw)
            moved = [span.as_strided(tensor.shape, tensor.stride()) for span, tensor in zip(spans, inputs, strict=True)]
            return self._reference(moved)[output] - self._values[0].expected[output]

        if output not in self._sensitivities:
            self._sensitivities[output] = largest_moves(move)
        return self._sensitivities[output]

    def _input_checksums(self) -> list[int]:
        return torch.stack([checksum(buffer.memory) for values in self._values for buffer in values.inputs]).tolist()

    @contextmanager
    def checked_runs(self, plan: Plan | TorchPlan) -> Iterator[CheckedRun]:
        executable = bind(self._problem, plan, self._device, self._location)
        specs = {**self._problem.outputs, **executable.workspace} if isinstance(executable, Launches) else {}
        written = {name: Guarded(spec, self._location) for name, spec in specs.items()}

        def run(number: int, inspect: Inspect) -> None:
            values = self._values[number % self.sets]
            inputs = [buffer.tensor for buffer in values.inputs]
            if isinstance(executable, Launches):
                executable.launch([*inputs, *(buffer.tensor for buffer in written.values())])
                outputs: Tensors = [written[name].tensor for name in self._problem.outputs]
            else:
                outputs = executable(inputs)
            inspect(outputs, lambda: self._fault(outputs, values, written))
            for buffer in written.values():
                buffer.poison()

        yield run
        self._check_memory(written)

    def _fault(self, outputs: Tensors, values: _Values, written: dict[str, Guarded]) -> Difference | None:
        found = []
        for at, (name, spec) in enumerate(self._problem.outputs.items()):
            actual, expected = outputs[at], values.expected[at]
            if actual.dtype != spec.dtype:
                return Difference(f"{name} has dtype {actual.dtype}, expected {spec.dtype}")
            if values.exact:
                rounds = self._checks.eager_rounds and name not in written
                fault = mismatch(actual, expected, tolerance=self._tolerance, whole_numbers=True, exact=not rounds)
            else:
                moves = functools.partial(self._sensitivity, at)
                fault = mismatch(actual, expected, tolerance=self._tolerance, sensitivity=moves)
            if fault and name in written and (count := int((written[name].unwritten() & (actual != expected)).sum())):
                fault = Difference(f"has {count} of {actual.numel()} elements left unwritten")
            found.append(fault and fault.of(name))
        return largest(found)

    def _check_memory(self, written: dict[str, Guarded]) -> None:
        for name, buffer in written.items():
            if not buffer.all_poison():
                raise WrongResult(f"{name} was written out of bounds")
        names = list(self._problem.inputs) * self.sets
        for name, before, after in zip(names, self._checksums, self._input_checksums(), strict=True):
            if before != after:
                raise WrongResult(f"{name} is an input, and it or the memory around it was changed")

    def results(self, plans: Sequence[Any], draw: int) -> list[Results]:
        def fill(inputs: Mapping[str, torch.Tensor]) -> None:
            self._problem.fill_random(inputs)
            for tensor in inputs.values():
                if draw and tensor.is_floating_point():
                    tensor.copy_(spread_exponents(tensor))

        inputs = self._problem.make_inputs(self._location)
        fill_inputs(self._problem, inputs, fill)
        runs = [bind(self._problem, plan, self._device, self._location) for plan in plans]
        outputs = [[output.flatten() for output in run(list(inputs.values()))] for run in runs]
        return [
            {
                name: (flat, torch.ones_like(flat, dtype=torch.bool))
                for name, flat in zip(self._problem.outputs, flats, strict=True)
            }
            for flats in outputs
        ]

    def repeat_seconds(self, plan: Plan | TorchPlan) -> float:
        if isinstance(plan, TorchPlan):
            return _TORCH_REPEAT_SECONDS
        return math.inf if self._device.is_gpu else 0  # the interpreter runs one program at a time

    def ceiling(self, problem: Problem) -> float | None:
        return self._ceiling

    def timed_calls(self, plan: Plan | TorchPlan) -> list[Call]:
        executable = bind(self._problem, plan, self._device, self._location)
        if not isinstance(executable, Launches):
            return [functools.partial(executable, inputs) for inputs, _ in self._copies]
        workspace = [Guarded(spec, self._location).tensor for spec in executable.workspace.values()]
        return [
            functools.partial(executable.launch, [*inputs, *outputs, *workspace]) for inputs, outputs in self._copies
        ]

    def time_once(self, call: Call) -> float:
        return time_once(call) if self._device.is_gpu else 0.0

    def clock(self, plan: Any, calls: list[Call], once: float, duration: float) -> Clock:
        if not self._ceiling:
            return WallClock(calls[0])
        estimate = max(1e6 * self._problem.min_bytes / self._ceiling + 3, once - LAUNCH_US)
        # A kernel that is far from memory-bound gains little from L2, and need not visit every copy.
        calls = calls[: math.ceil(10 * duration / estimate)]
        return GraphClock(calls * math.ceil(duration / (estimate * len(calls))))

    def _make_copies(self) -> list[tuple[Tensors, Tensors]]:
        """Make enough sets of inputs and outputs that no timed launch finds its tensors in L2."""
        problem, location = self._problem, self._location
        count = copies_to_overflow_cache(problem.min_bytes, location) if self._device.is_gpu else 1
        return [
            (
                list(problem.make_inputs(location).values()),
                [Guarded(spec, location).tensor for spec in problem.outputs.values()],
            )
            for _ in range(count)
        ]
