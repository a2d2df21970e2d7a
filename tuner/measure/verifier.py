"""Running a candidate on inputs whose results are known."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tuner.core.operation import Operation, as_tuple
from tuner.core.problem import Fill, Problem, fill_inputs
from tuner.measure.compare import mismatch
from tuner.measure.guarded import Guarded
from tuner.runtime.executable import Executable, Launches, Tensors

# The interpreter runs programs one by one, so it has no races to find and is slow at looking for them.
_INTERPRETER_REPEAT_SECONDS = 1.0
_TORCH_REPEAT_SECONDS = 0.5  # `torch.cdist` can take a hundred times as long as the winner


class WrongResult(Exception):
    """The candidate ran, and did something that it must not."""


class Mismatch(WrongResult):
    """The same, where nothing that later candidates rely on has come to harm."""


@dataclass(frozen=True)
class _Case:
    inputs: Sequence[Guarded]
    expected: Tensors
    exact: bool


class Verifier:
    """Holds freshly drawn inputs, random and exact, with their reference outputs."""

    def __init__(self, operation: Operation, problem: Problem, location: torch.device) -> None:
        self._operation, self._problem, self._location = operation, problem, location
        self._tolerance = operation.tolerance(problem) if callable(operation.tolerance) else operation.tolerance
        self._cases = [self._case(problem.fill_random, False), *(self._case(f, True) for f in problem.exact_fills())]
        self._checksums = self._input_checksums()

    def _case(self, fill: Fill, exact: bool) -> _Case:
        guarded = {name: Guarded(spec, self._location) for name, spec in self._problem.inputs.items()}
        inputs = {name: each.tensor for name, each in guarded.items()}
        fill_inputs(self._problem, inputs, fill)
        return _Case(list(guarded.values()), as_tuple(self._operation.reference(self._problem, **inputs)), exact)

    def _input_checksums(self) -> list[int]:
        return torch.stack([each.checksum() for case in self._cases for each in case.inputs]).tolist()

    def verify(self, executable: Executable, repeats: int = 0) -> None:
        """Run every case, then `repeats` more runs, and raise `WrongResult` at the first fault."""
        specs = {**self._problem.outputs, **executable.workspace} if isinstance(executable, Launches) else {}
        written = {name: Guarded(spec, self._location) for name, spec in specs.items()}
        passed: dict[int, Tensors] = {}
        on_gpu = math.inf if isinstance(executable, Launches) else _TORCH_REPEAT_SECONDS
        seconds, deadline = _INTERPRETER_REPEAT_SECONDS if self._location.type == "cpu" else on_gpu, math.inf
        for run in range(len(self._cases) + repeats):
            number = run % len(self._cases)
            if run == len(self._cases):
                deadline = time.monotonic() + seconds
            elif time.monotonic() > deadline:
                break
            outputs = self._run(executable, self._cases[number], written)
            if number not in passed or not all(map(torch.equal, outputs, passed[number])):
                self._compare(outputs, self._cases[number], written, f" in run {run + 1}" if number in passed else "")
                passed[number] = [output.clone() for output in outputs]
            for each in written.values():
                each.poison()
        self._check_memory(written)

    def _run(self, executable: Executable, case: _Case, written: dict[str, Guarded]) -> Tensors:
        inputs = [each.tensor for each in case.inputs]
        if not isinstance(executable, Launches):
            return executable(inputs)
        executable.launch([*inputs, *(each.tensor for each in written.values())])
        return [written[name].tensor for name in self._problem.outputs]

    def _compare(self, outputs: Tensors, case: _Case, written: dict[str, Guarded], when: str) -> None:
        for (name, spec), actual, expected in zip(self._problem.outputs.items(), outputs, case.expected, strict=True):
            if actual.dtype != spec.dtype:
                raise WrongResult(f"{name} has dtype {actual.dtype}, expected {spec.dtype}")
            exact = case.exact and (name in written or not self._operation.eager_rounds)
            if fault := mismatch(actual, expected, exact=exact, tolerance=self._tolerance):
                if name in written and (unwritten := int((written[name].unwritten() & (actual != expected)).sum())):
                    fault = f"has {unwritten} of {actual.numel()} elements left unwritten"
                raise WrongResult(f"{name} {fault}{when}")

    def _check_memory(self, written: dict[str, Guarded]) -> None:
        for name, each in written.items():
            if not each.all_poison():
                raise WrongResult(f"{name} was written out of bounds")
        names = list(self._problem.inputs) * len(self._cases)
        for name, before, after in zip(names, self._checksums, self._input_checksums(), strict=True):
            if before != after:
                raise WrongResult(f"{name} is an input, and it or the memory around it was changed")
