"""Finds, from a sample of the configs, what every config of a user's kernel or function must do on one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tuner.measure.compare import Difference
from tuner.measure.comparer import Comparer
from tuner.measure.guarded import bits
from tuner.measure.outcomes import Outcome, Roles, Written, holds, markers
from tuner.measure.roles import find_roles, probed_plans
from tuner.measure.voting import Election, written_counts


@dataclass(frozen=True, kw_only=True)
class Consensus:
    """What a sample agrees on. With the sample, it is all that a new worker needs to make the expected results."""

    baseline: int | None  # a position in the sample, or None if no config matches the reference
    roles: Roles = field(default_factory=Roles)
    probed: tuple[str, ...] = ()  # the tensors that may be given other values
    mismatches: tuple[int, ...] = ()
    share: float = 1.0  # of the sample, that has the baseline's values
    unrepeatable: tuple[str, ...] = ()  # no config repeats its own values in these, so only the baseline may run
    voted: tuple[str, ...] = ()  # the reference says nothing of these, so they must be the baseline's
    needs_clearing: bool = False  # some right config relies on the caller to clear an output
    drawn: "Drawn | None" = None
    # What the call's values could not show. `Check` describes these.
    dummies: Mapping[str, int] = field(default_factory=dict)
    blank: str = ""


@dataclass(frozen=True)
class Drawn:
    """A second set of values, in which some of the call's tensors are drawn at random."""

    names: tuple[str, ...]
    signed: bool
    consensus: Consensus


class Expected:
    """The results to match: the reference's if there is one, and else the baseline's."""

    def __init__(self, comparer: Comparer, sample: Sequence[Any], consensus: Consensus) -> None:
        self.comparer = comparer = comparer.with_roles(consensus.roles)
        self._referenced, self._unrepeatable = comparer.checks.reference is not None, consensus.unrepeatable
        self._baseline = None if consensus.baseline is None else sample[consensus.baseline]
        baseline = comparer.outcome(self._baseline) if self._baseline else Outcome({}, False, reads_stale=True)
        self._reads_stale = baseline.reads_stale or bool(consensus.unrepeatable)
        if self._referenced:
            self.outcome = _reference(comparer, baseline)
            self._names = [*self.outcome.tensors, *consensus.roles.inputs]
        else:
            self.outcome = baseline
            names = (*comparer.memory.start, *(baseline.returned or ()))
            self._names = [name for name in names if name not in consensus.roles.scratch]
        self._voted = consensus.voted, baseline
        self.written = baseline.tensors.keys() | self.outcome.tensors.keys()
        roles = consensus.roles
        # The tensors in which a run may read what an earlier one has written.
        self.carried = {*self.written, *roles.updated, *roles.outputs} - (
            set() if consensus.needs_clearing else set(roles.outputs) - set(roles.updated)
        )

    def fault(self, plan: Any, outcome: Outcome) -> Difference | None:
        """Return what is wrong with the outcome of a plan, or None."""
        is_baseline = self._baseline and plan.name == self._baseline.name
        if self._unrepeatable and not is_baseline:
            shown = ", ".join(self._unrepeatable)
            return Difference(f"no config repeats its own {shown}, so only the first runs unless verify=False is given")
        names = [name for name in self._names if name not in self._unrepeatable]
        if fault := self.comparer.fault(outcome, self.outcome, names, referenced=self._referenced):
            return fault
        voted, baseline = self._voted
        if voted and (fault := self.comparer.fault(outcome, baseline, voted)):
            return fault
        if outcome.reads_stale and not self._reads_stale:
            return Difference(f"its result depends on what {' or '.join(self.comparer.uncleared)} held before the call")
        return None

    @property
    def is_blank(self) -> bool:
        """Whether the right result is to write nothing but zeros, which any config may do by mistake."""
        tensors = (self.outcome.tensors[name] for name in self._names if name in self.outcome.tensors)
        return not any((_is_nonzero(tensor.values) & tensor.mask).any() for tensor in tensors)


def _is_nonzero(values: torch.Tensor) -> torch.Tensor:
    return (values.float() if values.itemsize == 1 else values) != 0  # torch has no arithmetic for fp8


def find_consensus(comparer: Comparer, sample: Sequence[Any], probed: Sequence[str]) -> Consensus:
    """Find the right result. Each plan of the sample must have run once, and stayed within the tensors' storage."""
    comparer = comparer.with_roles(find_roles(comparer, probed_plans(sample), probed))
    if comparer.checks.reference is not None:
        return _by_reference(comparer, sample, Consensus(baseline=None, roles=comparer.roles, probed=tuple(probed)))
    election = Election(comparer, sample, probed)
    decision = election.decide()
    return Consensus(
        baseline=decision.baseline,
        roles=election.comparer.roles,
        probed=tuple(probed),
        mismatches=tuple(at for at in range(len(sample)) if at not in decision.right),
        share=decision.share,
        unrepeatable=decision.unrepeatable,
        needs_clearing=decision.needs_clearing,
    )


def _by_reference(comparer: Comparer, sample: Sequence[Any], consensus: Consensus) -> Consensus:
    """Choose as the baseline the config that matches the reference, relies on no stale values and writes the most."""
    expected, ranks, needs_clearing = Expected(comparer, sample, consensus), {}, False
    named, unnamed = list(expected.outcome.tensors), set[str]()
    for at, plan in enumerate(sample):
        if not expected.fault(plan, outcome := comparer.outcome(plan)):
            counts = written_counts(outcome, [name for name in comparer.roles.outputs if name in named])
            ranks[at] = not outcome.reads_stale, sum(counts.values())
            needs_clearing |= outcome.needs_clearing
            unnamed |= outcome.tensors.keys() - named
    right = [at for at in ranks if ranks[at] == max(ranks.values())]
    consensus = replace(consensus, baseline=next(iter(right), None), needs_clearing=needs_clearing)
    if unnamed and len(right) > 1:
        # A reference may leave out a tensor that is meant to differ, so only a majority makes it count.
        election = Election(comparer, [sample[at] for at in right], consensus.probed, settled=named)
        if (decision := election.decide()).share > 0.5:
            roles, baseline = election.comparer.roles, right[decision.baseline]
            voted = tuple(sorted(unnamed - set(roles.scratch)))
            consensus = replace(consensus, roles=roles, baseline=baseline, voted=voted)
            right = [right[at] for at in decision.right]
    return replace(consensus, mismatches=tuple(at for at in range(len(sample)) if at not in right))


def _reference(comparer: Comparer, baseline: Outcome) -> Outcome:
    """Run the reference. It too runs again over markers, since it may pass on parts of a tensor as they were."""
    (results, forms), known = comparer.execution.referenced({}), baseline.returned or {}
    expected = {}
    for name, values in results.items():
        if name in comparer.memory.start:
            start = comparer.untouched(name).values
            expected[name] = Written(values, bits(values.to(start.dtype)) != bits(start))
        else:
            expected[name] = Written(values, torch.ones_like(values, dtype=torch.bool))
    if marks := markers(comparer, (name for name in comparer.roles.outputs if name in expected)):
        marked, _ = comparer.execution.referenced(marks)
        for name, mark in marks.items():
            values, dtype = expected[name].values, comparer.memory.start[name].dtype
            # Zeros that no right config writes are the caller's to provide.
            needed = expected[name].mask | ~holds(values.to(dtype), 0)
            needed |= name in baseline.tensors and baseline.tensors[name].complete and baseline.tensors[name].mask
            expected[name] = Written(values, needed & ~holds(marked[name].to(dtype), mark), complete=True)
    # The reference may compute in a wider dtype, and may leave a function's result to the first config that it accepts.
    if forms is None:
        expected |= {name: tensor for name, tensor in baseline.tensors.items() if name in known}
        return Outcome(expected, False, baseline.returned)
    dtypes = {name: form.dtype for name, form in known.items()}
    return Outcome(expected, False, {name: form._replace(dtype=dtypes.get(name)) for name, form in forms.items()})
