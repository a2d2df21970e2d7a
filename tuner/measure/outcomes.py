"""What one config did to a call's tensors, and how that differs from what another did."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from tuner.core.case import Checks
from tuner.core.plan import ConfigPlan
from tuner.measure.call_memory import CallMemory, Changes
from tuner.measure.compare import ACCUMULATION, mismatch
from tuner.measure.guarded import INTEGERS

_CHUNK = 2**25  # elements compared at a time, which bounds the memory of their float64 forms
_MARKER = 0.4375  # every floating-point format holds it
_TF32_EPSILON, _BF16_EPSILON = 2**-10, 2**-7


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

    @classmethod
    def of(cls, changes: Changes, values: Mapping[str, torch.Tensor]) -> Self:
        return cls({name: Written(values[name], mask) for name, mask in changes.masks.items()}, changes.writes_outside)


def marker(tensor: torch.Tensor) -> float:
    return _MARKER if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 3


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS[tensor.itemsize])


def holds(tensor: torch.Tensor, value: float) -> torch.Tensor:
    return bits(tensor) == bits(torch.full((1,), value, dtype=tensor.dtype, device="cpu")).item()


class Comparer:
    def __init__(self, memory: CallMemory, checks: Checks) -> None:
        self.memory, self.checks = memory, checks
        self._tolerance = None if callable(checks.tolerance) else checks.tolerance
        floats = [torch.finfo(each.dtype).eps for each in memory.start.values() if each.is_floating_point()]
        self._operands = min(max([_TF32_EPSILON, *floats]), _BF16_EPSILON) if checks.multiplies else 0

    def run(
        self, plan: ConfigPlan, fills: Mapping[str, float] | None = None
    ) -> tuple[Changes, dict[str, torch.Tensor]]:
        seen = []
        self.memory.reset(fills)
        self.memory.bind(plan)(lambda: seen.append(self.memory.changes(keep=fills or ())))
        return seen[0]

    def outcome(self, plan: ConfigPlan, outputs: Collection[str] = ()) -> Outcome:
        """A second run, over markers, shows which elements of `outputs` are written, even with what they held."""
        outcome = Outcome.of(*self.run(plan))
        tensors = outcome.tensors
        if outputs:
            _, marked = self.run(plan, {name: marker(self.memory.start[name]) for name in outputs})
            for name in outputs:
                tensors[name] = self.overwritten(tensors.get(name) or self.untouched(name), marked[name])
        return outcome

    def overwritten(self, plain: Written, marked: torch.Tensor) -> Written:
        """It is complete unless the values depend on the markers, as they do where a kernel accumulates."""
        mark = marker(marked)
        mask = plain.mask | ~holds(marked, mark) | holds(plain.values, mark)
        merged = torch.where(mask, bits(marked), bits(plain.values)).view(marked.dtype)
        return Written(plain.values, mask, complete=not self.difference(Written(merged, mask), plain))

    def untouched(self, name: str) -> Written:
        values = self.memory.start[name].reshape(-1)
        return Written(values, torch.zeros_like(values, dtype=torch.bool))

    def difference(self, actual: Written, expected: Written, *, referenced: bool = False) -> str | None:
        """Why the values disagree, or None. Two configs both round, so they may differ by twice what one may."""
        got, wanted = actual.values, expected.values
        if got.dtype == wanted.dtype and torch.equal(bits(got), bits(wanted)):
            return None
        tolerance = self._tolerance
        if tolerance is None and got.is_floating_point():
            epsilon = torch.finfo(got.dtype).eps
            tolerance = ACCUMULATION + (epsilon if referenced else 2 * max(epsilon, self._operands))
        among = actual.mask | expected.mask
        for start in range(0, len(got), _CHUNK):
            a, b, mask = (each[start : start + _CHUNK] for each in (got, wanted, among))
            if not a.is_floating_point():
                a, b = bits(a), bits(b.to(a.dtype))
            elif a.itemsize == 1:  # torch has no arithmetic for fp8
                a = a.float()
            b = b.double() if a.is_floating_point() else b
            if fault := mismatch(a, b, exact=False, tolerance=tolerance, among=mask):
                return f"{fault} (counting from element {start})" if start else fault
        return None

    def fault(self, outcome: Outcome, right: Outcome, names: Collection[str], referenced: bool) -> str | None:
        """The first way in which the named tensors differ from the right ones."""
        whose = "the reference" if referenced else "the baseline"
        for name in (name for name in names if name in outcome.tensors or name in right.tensors):
            actual, expected = (each.tensors.get(name) or self.untouched(name) for each in (outcome, right))
            if actual.complete and expected.complete and (missing := int((expected.mask & ~actual.mask).sum())):
                return f"{name} has {missing} of {len(actual.mask)} elements left unwritten, which {whose} writes"
            if fault := self.difference(actual, expected, referenced=referenced):
                return f"{name} {fault}"
        if outcome.writes_outside and not right.writes_outside:
            return f"it writes outside its tensors, in their storage, where {whose} does not"
        return None
