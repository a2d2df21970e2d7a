"""Finding, from a sample of the configs, what every config of a user's kernel must do on one call."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuner.measure.compare import Difference
from tuner.measure.guarded import bits, marker
from tuner.measure.outcomes import Comparer, Outcome, Written, holds

PROBED = 3  # configs. One would do, if it could not be the one that is wrong.


@dataclass(frozen=True, kw_only=True)
class Consensus:
    """With the sample, all that a new worker needs to make the expected results again."""

    baseline: int | None  # a position in the sample, or None if no config matches the reference
    outputs: tuple[str, ...]  # written without being read
    inputs: tuple[str, ...]  # read without being written
    scratch: tuple[str, ...] = ()
    share: float = 1.0  # of the sample, whose values are the baseline's
    mismatches: tuple[int, ...] = ()
    writes_nothing: bool = False
    drawn: "Drawn | None" = None
    probed: tuple[str, ...] = ()  # the tensors that may be given other values


@dataclass(frozen=True)
class Drawn:
    """A second set of values, in which some of the call's tensors are drawn at random."""

    names: tuple[str, ...]
    signed: bool
    consensus: Consensus


class Expected:
    """The results to match: the reference's if there is one, and else the baseline's."""

    def __init__(self, comparer: Comparer, sample: Sequence[Any], consensus: Consensus) -> None:
        self.comparer, self.outputs = comparer, consensus.outputs
        self._referenced, baseline = comparer.checks.reference is not None, Outcome({}, False)
        if consensus.baseline is not None:
            baseline = comparer.outcome(sample[consensus.baseline], self.outputs)
        if self._referenced:
            self._expected = _reference(comparer, self.outputs, baseline)
            self._names = [*self._expected.tensors, *consensus.inputs]
        else:
            self._expected = baseline
            names = (*comparer.memory.start, *(baseline.returned or ()))
            self._names = [name for name in names if name not in consensus.scratch]

    def fault(self, outcome: Outcome) -> Difference | None:
        return self.comparer.fault(outcome, self._expected, self._names, self._referenced)


def find_consensus(comparer: Comparer, sample: Sequence[Any], probed: Sequence[str]) -> Consensus:
    """Each plan of the sample has run once and stayed within the tensors' storage."""
    outputs, inputs = find_roles(comparer, sample[:PROBED], probed)
    consensus = Consensus(baseline=None, outputs=outputs, inputs=inputs, probed=tuple(probed))
    if comparer.checks.reference is None:
        return _by_majority(comparer, sample, consensus)
    right, counts = Expected(comparer, sample, consensus), {}
    for at, plan in enumerate(sample):
        outcome = comparer.outcome(plan, outputs)
        if not right.fault(outcome):
            counts[at] = sum(_counts(outcome, outputs).values())
    most = max(counts, key=counts.__getitem__, default=None)
    mismatches = tuple(at for at in range(len(sample)) if most is None or counts.get(at) != counts[most])
    return replace(consensus, baseline=most, mismatches=mismatches)


def _by_majority(comparer: Comparer, sample: Sequence[Any], consensus: Consensus) -> Consensus:
    names = list(comparer.memory.start)
    kinds: dict[str, list[Written]] = {}  # for each tensor, one result of each kind. Kind 0 is "as it was".
    kinds_of, counts, writes_outside, forms = [], [], [], []
    for plan in sample:
        outcome = comparer.outcome(plan, consensus.outputs)
        for name in outcome.tensors.keys() - kinds.keys():
            kinds[name] = [comparer.untouched(name)]
        kinds_of.append(
            Counter({name: _kind(comparer, name, kinds[name], each) for name, each in outcome.tensors.items()})
        )
        counts.append(_counts(outcome, consensus.outputs))
        writes_outside.append(outcome.writes_outside)
        forms.append(tuple((outcome.returned or {}).items()))
    changed = [name for name in names if name in kinds]
    written = [*changed, *sorted(kinds.keys() - names)]  # with what a function returns, which is never scratch
    scratch = [name for name in changed if len(_largest([each[name] for each in kinds_of])) <= len(sample) / 2]
    if len(scratch) == len(written):  # then they are the results, which leaves no majority
        scratch = []
    results = [
        (form, *(each[name] for name in written if name not in scratch))
        for form, each in zip(forms, kinds_of, strict=True)
    ]
    majority = _largest(results)
    if len(majority) <= len(sample) / 2:
        unrepeatable = [_unrepeatable(comparer, plan, scratch) for plan in sample]
        first = min(range(len(sample)), key=lambda at: bool(unrepeatable[at]))
        scratch += unrepeatable[first]
        majority = [at for at, result in enumerate(results) if result == results[first]]
    # Of those that agree on the values, the baseline writes the elements that most of them write, and no more.
    sizes = {at: sum(count for name, count in counts[at].items() if name not in scratch) for at in majority}
    size = sorted(sizes.values())[len(majority) // 2]
    may_write_outside = sum(writes_outside[at] for at in majority) > len(majority) / 2
    complete = [at for at in majority if sizes[at] >= size and writes_outside[at] <= may_write_outside]
    baseline = min(complete or majority, key=lambda at: (writes_outside[at] != may_write_outside, sizes[at]))
    mismatches = tuple(at for at in range(len(sample)) if at not in complete)
    consensus = replace(consensus, share=len(majority) / len(sample), writes_nothing=not written)
    return replace(consensus, baseline=baseline, scratch=tuple(scratch), mismatches=mismatches)


def _kind(comparer: Comparer, name: str, kinds: list[Written], result: Written) -> int:
    """Both ways, since the bound follows the expected values, and zeros that a wrong config left say nothing."""
    for at, kind in enumerate(kinds):
        if not comparer.difference(name, result, kind) and not comparer.difference(name, kind, result):
            return at
    kinds.append(result)
    return len(kinds) - 1


def _largest(results: Sequence[Any]) -> list[int]:
    [(commonest, _)] = Counter(results).most_common(1)
    return [at for at, result in enumerate(results) if result == commonest]


def _counts(outcome: Outcome, outputs: Collection[str]) -> dict[str, int]:
    """How many elements of each output it writes. One that it accumulates into counts in full."""
    results = {name: outcome.tensors[name] for name in outputs}
    return {name: int(each.mask.sum()) if each.complete else len(each.mask) for name, each in results.items()}


def _unrepeatable(comparer: Comparer, plan: Any, scratch: Collection[str]) -> list[str]:
    first, second = comparer.outcome(plan), comparer.outcome(plan)
    return [name for name in first.tensors if name not in scratch and comparer.fault(first, second, [name], False)]


def find_roles(
    comparer: Comparer, plans: Sequence[Any], probed: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The outputs and the inputs, found by running with one tensor at a time filled with something else.

    What a run changes does not tell: memory from `torch.empty` often holds the last call's results.
    """
    start, outputs, inputs = comparer.memory.start, [], []
    for plan in plans:
        plain = comparer.outcome(plan)
        for name, tensor in start.items():
            if name in outputs or not tensor.numel() or name not in probed:
                continue
            # An integer may be an index, a length or a lock, so 0 is tried first, and another only if it is written.
            fills = [marker(tensor)] if tensor.is_floating_point() else [0, marker(tensor)][: 2 - comparer.checks.loops]
            for fill in fills:
                changes, values = comparer.run(plan, {name: fill})
                read = comparer.fault(Outcome.of(changes, values), plain, {*start, *plain.tensors} - {name}, False)
                if name not in plain.tensors and holds(values[name], fill).all():
                    inputs += [name] * bool(read)
                    break
            else:
                own = plain.tensors.get(name) or comparer.untouched(name)
                outputs += [name] * bool(fill and not read and comparer.overwritten(name, own, values[name]).complete)
    return tuple(outputs), tuple(name for name in start if name in inputs and name not in outputs)


def _reference(comparer: Comparer, outputs: Collection[str], baseline: Outcome) -> Outcome:
    """What it returns. It too runs again over markers, since it may pass on parts of a tensor as they were."""
    (results, forms), known = comparer.execution.referenced({}), baseline.returned or {}
    expected = {}
    for name, values in results.items():
        if name in comparer.memory.start:
            start = comparer.untouched(name).values
            expected[name] = Written(values, bits(values.to(start.dtype)) != bits(start))
        else:
            expected[name] = Written(values, torch.ones_like(values, dtype=torch.bool))
    if marks := {name: marker(comparer.memory.start[name]) for name in outputs if name in expected}:
        marked, _ = comparer.execution.referenced(marks)
        for name, mark in marks.items():
            values, dtype = expected[name].values, comparer.memory.start[name].dtype
            # Zeros that no right config writes are the caller's to provide.
            needed = expected[name].mask | ~holds(values.to(dtype), 0)
            needed |= name in baseline.tensors and baseline.tensors[name].complete and baseline.tensors[name].mask
            expected[name] = Written(values, needed & ~holds(marked[name].to(dtype), mark), complete=True)
    # It may compute in a wider dtype, and may leave a function's result to the first config that it accepts.
    if forms is None:
        expected |= {name: each for name, each in baseline.tensors.items() if name in known}
        return Outcome(expected, False, baseline.returned)
    return Outcome(
        expected,
        False,
        {name: each._replace(dtype=known.get(name, each._replace(dtype=None)).dtype) for name, each in forms.items()},
    )
