"""What one config did to a call's tensors, and how that differs from what another did."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from tuner.measure.compare import (
    ACCUMULATION,
    ELEMENT_FACTOR,
    Difference,
    largest,
    largest_moves,
    mismatch,
    perturb,
    row_length,
)
from tuner.measure.execution import Changes, Execution, Form
from tuner.measure.guarded import bits, marker

_CHUNK = 2**25  # elements compared at a time, which bounds the memory of their float64 forms
_TF32_EPSILON, _BF16_EPSILON = 2**-10, 2**-7
# Each atomic add rounds the sum again. These allow for about 64 of them into one 16-bit element.
_ATOMIC_EPSILONS, _ATOMIC_ELEMENT_FACTOR = 4, 4.0


@dataclass(frozen=True)
class Written:
    """One tensor after a run, flat."""

    values: torch.Tensor
    mask: torch.Tensor  # the elements that it is known to have written
    complete: bool = False  # whether it is known to have written no others


@dataclass(frozen=True)
class Outcome:
    tensors: dict[str, Written]
    writes_outside: bool
    returned: Mapping[str, Form] | None = None  # None if it is not known

    @classmethod
    def of(cls, changes: Changes, values: Mapping[str, torch.Tensor]) -> Self:
        tensors = {name: Written(values[name], mask) for name, mask in changes.masks.items()}
        return cls(tensors, changes.writes_outside, changes.returned)


def holds(tensor: torch.Tensor, value: float) -> torch.Tensor:
    return bits(tensor) == bits(torch.full((1,), value, dtype=tensor.dtype, device="cpu")).item()


class Comparer:
    """The first plans of `sample` show how sensitive the results are to rounding."""

    def __init__(self, execution: Execution, sample: Sequence[Any] = ()) -> None:
        memory, checks = execution.memory, execution.checks
        self.execution, self.memory, self.checks, self.sample = execution, memory, checks, sample
        self._sensitivities: dict[tuple[str, int], torch.Tensor] = {}
        self._tolerance = None if callable(checks.tolerance) else checks.tolerance
        floats = [torch.finfo(each.dtype).eps for each in memory.tensors.values() if each.is_floating_point()]
        self._operands = min(max([_TF32_EPSILON, *floats]), _BF16_EPSILON) if checks.multiplies else 0

    def run(self, plan: Any, fills: Mapping[str, float] | None = None) -> tuple[Changes, dict[str, torch.Tensor]]:
        seen = []
        self.memory.reset(fills)
        self.execution.bind(plan)(lambda: seen.append(self.execution.changes(keep=fills or ())))
        return seen[0]

    def outcome(self, plan: Any, outputs: Collection[str] = ()) -> Outcome:
        """A second run, over markers, shows which elements of `outputs` are written, even with what they held."""
        outcome = Outcome.of(*self.run(plan))
        tensors = outcome.tensors
        if outputs:
            _, marked = self.run(plan, {name: marker(self.memory.start[name]) for name in outputs})
            for name in outputs:
                tensors[name] = self.overwritten(name, tensors.get(name) or self.untouched(name), marked[name])
        return outcome

    def overwritten(self, name: str, plain: Written, marked: torch.Tensor) -> Written:
        """It is complete unless the values depend on the markers, as they do where a kernel accumulates."""
        mark = marker(marked)
        mask = plain.mask | ~holds(marked, mark) | holds(plain.values, mark)
        merged = torch.where(mask, bits(marked), bits(plain.values)).view(marked.dtype)
        return Written(plain.values, mask, complete=not self.difference(name, Written(merged, mask), plain))

    def untouched(self, name: str) -> Written:
        values = self.memory.start[name].reshape(-1) if name in self.memory.start else torch.empty(0)
        return Written(values, torch.zeros_like(values, dtype=torch.bool))

    def difference(
        self, name: str, actual: Written, expected: Written, *, referenced: bool = False
    ) -> Difference | None:
        """Why the values disagree, or None."""
        got, wanted = actual.values, expected.values
        if len(got) != len(wanted):
            return Difference("has another shape")
        if not len(got) or (got.dtype == wanted.dtype and torch.equal(bits(got), bits(wanted))):
            return None
        (tolerance, factor), among = self._bound(got.dtype, referenced), actual.mask | expected.mask
        compare = partial(mismatch, tolerance=tolerance, element_factor=factor)
        row, found = min(row_length(self.execution.shape(name)), _CHUNK), []
        for start in range(0, len(got), size := _CHUNK // row * row):
            part = slice(start, start + size)
            a, b = got[part], wanted[part]
            if not a.is_floating_point():
                a, b = bits(a), bits(b.to(a.dtype))
            else:
                a, b = a.float() if a.itemsize == 1 else a, b.double()  # torch has no arithmetic for fp8
            shape = (-1, row) if len(a) % row == 0 else (-1,)
            fault = compare(
                a.view(shape), b.view(shape), among=among[part], sensitivity=partial(self._moves, name, len(got), part)
            )
            found.append(fault and replace(fault, text=fault.text + f" (counting from element {start})" * bool(start)))
        return largest(found)

    def fault(self, outcome: Outcome, right: Outcome, names: Collection[str], referenced: bool) -> Difference | None:
        """The worst way in which the named tensors differ from the right ones."""
        return largest(self._faults(outcome, right, names, referenced))

    def _faults(
        self, outcome: Outcome, right: Outcome, names: Collection[str], referenced: bool
    ) -> Iterator[Difference]:
        whose = "the reference" if referenced else "the baseline"
        if right.returned is not None and (text := form_difference(outcome.returned or {}, right.returned, whose)):
            yield Difference(text)
            return
        for name in (name for name in names if name in outcome.tensors or name in right.tensors):
            actual, expected = (each.tensors.get(name) or self.untouched(name) for each in (outcome, right))
            if actual.complete and expected.complete and (missing := int((expected.mask & ~actual.mask).sum())):
                yield Difference(
                    f"{name} has {missing} of {len(actual.mask)} elements left unwritten, which {whose} writes"
                )
            elif fault := self.difference(name, actual, expected, referenced=referenced):
                yield fault.of(name)
        if outcome.writes_outside and not right.writes_outside:
            yield Difference(f"it writes outside its tensors, in their storage, or to pages where {whose} does not")

    def _bound(self, dtype: torch.dtype, referenced: bool) -> tuple[float | None, float]:
        """The tolerance and the factor for one element. Two configs both round, so they may differ by twice as much."""
        if self._tolerance is not None or not dtype.is_floating_point:
            return self._tolerance, ELEMENT_FACTOR
        epsilon = torch.finfo(dtype).eps
        rounding = epsilon if referenced else 2 * max(epsilon, self._operands)
        if "atomic_add" in self.checks.atomics and dtype.itemsize == 2:
            return ACCUMULATION + max(rounding, _ATOMIC_EPSILONS * epsilon), _ATOMIC_ELEMENT_FACTOR
        return ACCUMULATION + rounding, ELEMENT_FACTOR

    def _moves(self, name: str, length: int, part: slice) -> torch.Tensor:
        memory, change = self.memory, max(self._tolerance or ACCUMULATION, self._operands)

        def result(draw: int, perturbed: bool) -> torch.Tensor:
            seen = []
            memory.reset()
            perturb(memory.small.values() if perturbed else (), change, draw)
            self.execution.bind(self.sample[draw % len(self.sample)])(lambda: seen.append(self.execution.read(name)))
            if len(seen[0]) != length:  # that config returns something else
                return seen[0].new_zeros(length, dtype=torch.float32)
            return seen[0].to(torch.float64 if seen[0].itemsize == 8 else torch.float32)

        if (name, length) not in self._sensitivities:
            self._sensitivities[name, length] = largest_moves(lambda draw: result(draw, True) - result(draw, False))
        return self._sensitivities[name, length][part]


def form_difference(actual: Mapping[str, Form], expected: Mapping[str, Form], whose: str) -> str | None:
    """Describe the first part of a result that has another form. An expected dtype of None stands for any."""
    for name in {**expected, **actual}:
        got, right = actual.get(name), expected.get(name)
        if not (got and right and got.text == right.text and right.dtype in (None, got.dtype)):
            return f"{name} is {got or 'missing'}, where {whose} has {f'it {right}' if right else 'none'}"
    return None
