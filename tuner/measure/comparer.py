"""Finds the outcome of a config on one call, and says how it differs from another outcome."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from tuner.forks import cached_property
from tuner.measure.compare import (
    ACCUMULATION,
    ELEMENT_FACTOR,
    Difference,
    differs_by_few_roundings,
    largest,
    mismatch,
    row_length,
    true_count,
)
from tuner.measure.execution import Execution, Form
from tuner.measure.guarded import bits, marker
from tuner.measure.outcomes import Outcome, Roles, Runs, Written, holds, is_constant, markers
from tuner.measure.rounding import Rounding

_CHUNK = 2**25  # elements compared at a time, which bounds the memory of those that differ, in float64
_TF32_EPSILON, _BF16_EPSILON = 2**-10, 2**-7
# Each atomic add rounds the sum again. These allow for about 64 of them into one 16-bit element.
_ATOMIC_EPSILONS, _ATOMIC_ELEMENT_FACTOR = 4, 4.0
_UPDATE_EPSILONS = 4  # of a value: what storing its update may lose, whatever the size of the update
_MOST_SKIPPED, _LEAST_SKIPPED = 0.25, 16  # the share and the number of elements that rounding alone may leave unchanged
_RARE = 0.01  # the share of an 8-bit integer tensor's elements that may be rounded the other way


class Comparer(Runs):
    """Compares the outcomes of plans. Those of `sample` show how sensitive the results are to rounding."""

    def __init__(self, execution: Execution, sample: Sequence[Any] = (), roles: Roles | None = None) -> None:
        super().__init__(execution, roles or Roles())
        self.checks, self.sample = execution.checks, sample
        self._tolerance = None if callable(self.checks.tolerance) else self.checks.tolerance
        tensors = self.memory.tensors.values()
        epsilons = [torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point()]
        self._operands = min(max([_TF32_EPSILON, *epsilons]), _BF16_EPSILON) if self.checks.multiplies else 0
        self._autocast = max((torch.finfo(dtype).eps for _, dtype in self.checks.autocast), default=0)
        change = max(self._tolerance or ACCUMULATION, self._operands, self._autocast)
        self._rounding = Rounding(Runs(execution, self.roles), sample, change)

    def with_roles(self, roles: Roles) -> Self:
        return self if roles == self.roles else type(self)(self.execution, self.sample, roles)

    def with_drawn(self, names: Collection[str], signed: bool) -> Self:
        """Return a comparer, with no roles yet, whose runs start with random values in these tensors."""
        return type(self)(self.execution.with_drawn(names, signed), self.sample)

    @cached_property
    def marked(self) -> list[str]:
        """The outputs that a second run fills with markers."""
        return [name for name in self.roles.outputs if name not in self.roles.summed]

    @cached_property
    def uncleared(self) -> list[str]:
        """The outputs that hold stale values, as memory from `torch.empty` does."""
        return [name for name in self.marked if not is_constant(self.memory.start[name])]

    # Running

    def outcome(self, plan: Any) -> Outcome:
        """Run a plan twice. The run over markers shows each output element that is written, even with what it held."""
        plain = self.run(plan)
        if not self.marked:
            return plain
        outputs, needs_clearing = self._over_markers(plan, plain, self.marked)
        reads_stale = needs_clearing and bool(self.uncleared)
        if reads_stale and self.uncleared != self.marked:
            reads_stale = self._over_markers(plan, plain, self.uncleared)[1]
        return replace(plain, tensors=plain.tensors | outputs, needs_clearing=needs_clearing, reads_stale=reads_stale)

    def _over_markers(self, plan: Any, plain: Outcome, names: Sequence[str]) -> tuple[dict[str, Written], bool]:
        """Return what is written of these outputs, and whether any result depends on what they held."""
        marked = self.run(plan, markers(self, names))
        outputs = {name: self.overwritten(name, self.tensor(plain, name), marked.tensors[name]) for name in names}
        others = plain.tensors.keys() - {*names, *self.roles.scratch, *self.memory.aliases(names)}
        reads_outputs = any(not outputs[name].complete for name in names if name not in self.roles.scratch)
        return outputs, reads_outputs or self.differs(marked, plain, others)

    def overwritten(self, name: str, plain: Written, marked: Written) -> Written:
        """Return what a plain run and one over markers wrote. It is complete unless it depends on the markers."""
        if torch.equal(bits(plain.values), bits(marked.values)):
            return Written(plain.values, torch.ones_like(plain.mask), complete=True)
        mark = marker(marked.values)
        mask = plain.mask | ~holds(marked.values, mark) | holds(plain.values, mark)
        merged = torch.where(mask, bits(marked.values), bits(plain.values)).view(plain.values.dtype)
        expected = replace(plain, complete=True)
        return Written(plain.values, mask, complete=not self.difference(name, Written(merged, mask), expected))

    def tensor(self, outcome: Outcome, name: str) -> Written:
        return outcome.tensors.get(name) or self.untouched(name)

    # Comparing

    def fault(
        self, outcome: Outcome, right: Outcome, names: Collection[str], *, referenced: bool = False
    ) -> Difference | None:
        """Return the worst way in which the named tensors differ from the right ones, or None."""
        return largest(self._faults(outcome, right, names, referenced))

    def differs(self, outcome: Outcome, right: Outcome, names: Collection[str]) -> bool:
        """Return whether there is any fault. It looks at the smallest tensors first, and stops at the first fault."""
        sizes = {name: len(tensor.values) for name, tensor in (outcome.tensors | right.tensors).items()}
        ordered = sorted(sizes.keys() & names, key=lambda name: (sizes[name], name))
        return any(self._faults(outcome, right, ordered, referenced=False))

    def _faults(
        self, outcome: Outcome, right: Outcome, names: Collection[str], referenced: bool
    ) -> Iterator[Difference]:
        whose = "the reference" if referenced else "the baseline"
        if right.returned is not None and (text := _form_difference(outcome.returned or {}, right.returned, whose)):
            yield Difference(text)
            return
        yield from self._tensor_faults(outcome, right, names, referenced, whose)
        if outcome.writes_outside and not right.writes_outside:
            yield Difference(f"it writes outside its tensors, in their storage, or to pages where {whose} does not")

    def _tensor_faults(
        self, outcome: Outcome, right: Outcome, names: Collection[str], referenced: bool, whose: str
    ) -> Iterator[Difference]:
        for name in (name for name in names if name in outcome.tensors or name in right.tensors):
            actual, expected = self.tensor(outcome, name), self.tensor(right, name)
            shown = f"the sum of {name}" if name in self.roles.summed else name
            if actual.complete and expected.complete and (missing := expected.mask > actual.mask).any():
                text = f"has {true_count(missing)} of {len(actual.mask)} elements left unwritten, which {whose} writes"
                yield Difference(text).of(shown)
            elif fault := self.difference(name, actual, expected, referenced=referenced):
                yield fault.of(shown)

    def difference(
        self, name: str, actual: Written, expected: Written, *, referenced: bool = False
    ) -> Difference | None:
        """Return why the values of one tensor disagree, or None."""
        got, wanted = actual.values, expected.values
        if len(got) != len(wanted):
            return Difference("has another shape")
        if not len(got) or (got.dtype == wanted.dtype and torch.equal(bits(got), bits(wanted))):
            return None
        among = actual.mask | expected.mask
        if not got.is_floating_point():
            return self._integer_difference(name, got, wanted.to(got.dtype), among)
        is_update = name in self.roles.updated and not expected.complete and bool(bits(self.memory.start[name]).any())
        compare = partial(self._float_difference, name, got, wanted, among, referenced)
        return compare(of_change=False) or (compare(of_change=True) if is_update else None)

    def agree(self, name: str, one: Written, other: Written) -> bool:
        """Compare both ways, since the bound follows the expected values, and a wrong config may have left zeros."""
        return not self.difference(name, one, other) and not self.difference(name, other, one)

    def bound(self, dtype: torch.dtype, referenced: bool = False) -> tuple[float, float]:
        """Return the tolerance and the factor for one element. Two configs both round, so their bound is doubled."""
        if self._tolerance is not None:
            return self._tolerance, ELEMENT_FACTOR
        epsilon = max(torch.finfo(dtype).eps, self._autocast)
        rounding = epsilon if referenced else 2 * max(epsilon, self._operands)
        if "atomic_add" in self.checks.atomics and dtype.itemsize == 2:
            return ACCUMULATION + max(rounding, _ATOMIC_EPSILONS * epsilon), _ATOMIC_ELEMENT_FACTOR
        return ACCUMULATION + rounding, ELEMENT_FACTOR

    def _float_difference(
        self,
        name: str,
        got: torch.Tensor,
        wanted: torch.Tensor,
        among: torch.Tensor,
        referenced: bool,
        *,
        of_change: bool,
    ) -> Difference | None:
        """Compare the values, or with `of_change` what an update in place has added to them."""
        dtype = self.memory.start[name].dtype if name in self.roles.summed else got.dtype
        tolerance, factor = self.bound(dtype, referenced)
        is_long = len(got) > _CHUNK and min(got.itemsize, wanted.itemsize) > 1
        if is_long and not of_change and differs_by_few_roundings(got, wanted, tolerance, among):
            return None
        row, found = min(row_length(self.shape(name)), _CHUNK), []

        def moves(part: slice) -> torch.Tensor:
            # An element that no config writes moves as an input does, which says nothing of its neighbours.
            return self._rounding.moves(name, got, tolerance, of_change=of_change)[part].where(among[part], 0)

        for start in range(0, len(got), size := _CHUNK // row * row):
            part = slice(start, start + size)
            a, b = got[part], wanted[part]
            if of_change:
                before = self.untouched(name).values[part]
                if skipped := _skipped_updates(a, wanted[part], before):
                    return skipped
                a, b = _changes(a, b, before)
            else:  # torch has no arithmetic for fp8
                a, b = (values.float() if values.itemsize == 1 else values for values in (a, b))
            shape = (-1, row) if len(a) % row == 0 else (-1,)
            bounds: dict[str, Any] = {"tolerance": tolerance, "element_factor": factor, "among": among[part]}
            if fault := mismatch(a.view(shape), b.view(shape), sensitivity=partial(moves, part), **bounds):
                text = "is updated by a change that " * of_change + fault.text
                found.append(replace(fault, text=text + f" (counting from element {start})" * bool(start)))
                if not fault.suggests_tolerance:
                    break
        return largest(found)

    def _integer_difference(
        self, name: str, got: torch.Tensor, wanted: torch.Tensor, among: torch.Tensor
    ) -> Difference | None:
        """Require equal integers, except for a few 8-bit ones that are rounded from floats the other way."""
        if got.dtype in (torch.int8, torch.uint8):
            differs = got != wanted
            count, is_by_one = int(differs.sum()), bool(((got[differs].int() - wanted[differs]).abs() == 1).all())
            is_rare = 0 < count <= max(1, max(_RARE, self._tolerance or 0) * int(among.sum()))
            if is_by_one and is_rare and 2 * self._rounding.is_rounded_from_float(name, got)[differs].sum() > count:
                return None
        return mismatch(bits(got), bits(wanted))


def _changes(got: torch.Tensor, wanted: torch.Tensor, before: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the actual and the expected change of each element. The rounding of the stored value is taken off."""
    wide = torch.float64 if max(got.itemsize, wanted.itemsize) > 2 else torch.float32
    start, wanted, limits = before.to(wide), wanted.to(wide), torch.finfo(got.dtype)
    error = got.to(wide) - wanted
    slack = _UPDATE_EPSILONS * limits.eps * torch.maximum(start.abs(), wanted.abs()).clamp(min=limits.smallest_normal)
    expected = (wanted - start).nan_to_num(0, 0, 0)
    return expected + (error - error.clamp(-slack, slack)).nan_to_num(0, 0, 0), expected


def _skipped_updates(got: torch.Tensor, wanted: torch.Tensor, before: torch.Tensor) -> Difference | None:
    """Find a large share of elements that stay as they were, even if each should change only in its last place."""
    is_due = bits(wanted.to(got.dtype)) != bits(before)
    skipped, due = true_count(is_due & (bits(got) == bits(before))), true_count(is_due)
    if skipped > max(_LEAST_SKIPPED, _MOST_SKIPPED * due) and due > _MOST_SKIPPED * len(got):
        return Difference(f"has {skipped} of {len(got)} elements that are not updated")
    return None


def _form_difference(actual: Mapping[str, Form], expected: Mapping[str, Form], whose: str) -> str | None:
    """Describe the first part of a result that has another form. An expected dtype of None stands for any."""
    for name in {**expected, **actual}:
        got, right = actual.get(name), expected.get(name)
        if not (got and right and got.text == right.text and right.dtype in (None, got.dtype)):
            return f"{name} is {got or 'missing'}, where {whose} has {f'it {right}' if right else 'none'}"
    return None
