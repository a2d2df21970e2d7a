"""Decides which configs of a sample are right, for a call with no reference."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuner.measure.compare import true_count
from tuner.measure.comparer import Comparer
from tuner.measure.guarded import bits
from tuner.measure.intermediates import is_scratch, stops_short, summed_dim
from tuner.measure.outcomes import Outcome, Roles, Written
from tuner.measure.roles import find_roles

_MOST_GROUPS = 6  # of configs that agree: the largest ones get further experiments
_REPEATS = 3  # runs of a config that no other agrees with
_NEUTRAL = (0, -math.inf, math.inf)  # what an output must hold for a sum, a maximum or a minimum to be taken into it


@dataclass(frozen=True)
class Vote:
    """What one config does, small enough to be kept for the whole sample."""

    results: Counter[str]  # numbers each tensor's distinct results. Number 0 is the tensor as it was
    counts: dict[str, int]  # the written elements of each output
    forms: Hashable  # of what a function returns
    writes_outside: bool
    needs_clearing: bool
    reads_stale: bool


@dataclass(frozen=True)
class Decision:
    baseline: int  # a position in the sample
    right: list[int]
    share: float  # of the sample, that has the baseline's values
    unrepeatable: tuple[str, ...]  # the tensors in which the baseline differs from run to run
    needs_clearing: bool  # some right config relies on the caller to clear an output


def written_counts(outcome: Outcome, outputs: Collection[str]) -> dict[str, int]:
    """Return how many elements of each output a run writes. An output that it accumulates into counts in full."""
    tensors = {name: outcome.tensors[name] for name in outputs}
    return {name: true_count(tensor.mask) if tensor.complete else len(tensor.mask) for name, tensor in tensors.items()}


class Election:
    """The votes of a sample of plans. `comparer` has the roles that their differences have brought to light."""

    def __init__(
        self, comparer: Comparer, sample: Sequence[Any], probed: Sequence[str], settled: Collection[str] = ()
    ) -> None:
        """`settled` are the tensors that a reference has verified, and that have no part in the vote."""
        self._sample, self._probed, self._settled = sample, probed, settled
        self._vote(comparer)
        for find in (self._more_outputs, self._scratch, self._partial_sums):
            if self._disputed and (roles := find()) != self.comparer.roles:
                self._vote(self.comparer.with_roles(roles))

    def _vote(self, comparer: Comparer) -> None:
        results: dict[str, list[Written]] = {}
        self.comparer, self._votes = comparer, list[Vote]()
        ignored = {*comparer.roles.scratch, *self._settled}
        outputs = [name for name in comparer.roles.outputs if name not in ignored]

        def number(name: str, tensor: Written) -> int:
            known = results.setdefault(name, [])
            for at, other in enumerate(known, 1):
                if comparer.agree(name, tensor, other):
                    return at
            known.append(tensor)
            return len(known)

        for plan in self._sample:
            outcome = comparer.outcome(plan)
            compared = {name: tensor for name, tensor in outcome.tensors.items() if name not in ignored}
            vote = Vote(
                results=Counter({name: number(name, tensor) for name, tensor in compared.items()}),
                counts=written_counts(outcome, outputs),
                forms=tuple((outcome.returned or {}).items()),
                writes_outside=outcome.writes_outside,
                needs_clearing=outcome.needs_clearing,
                reads_stale=outcome.reads_stale,
            )
            self._votes.append(vote)
        for name, known in results.items():
            if any(name not in vote.results for vote in self._votes):  # a change within rounding counts as none
                same = {
                    at for at, tensor in enumerate(known, 1) if comparer.agree(name, tensor, comparer.untouched(name))
                }
                for vote in self._votes:
                    vote.results[name] *= vote.results[name] not in same
        self._names = sorted(results)
        self._disputed = [
            name
            for name in self._names
            if len({(vote.results[name], vote.counts.get(name)) for vote in self._votes}) > 1
        ]

    def _groups(self) -> list[list[int]]:
        """Return the positions of the configs that agree on all values, the largest group first."""
        groups = defaultdict(list)
        for at, vote in enumerate(self._votes):
            groups[vote.forms, *(vote.results[name] for name in self._names)].append(at)
        return sorted(groups.values(), key=len, reverse=True)

    # What the differences say of the tensors

    def _more_outputs(self) -> Roles:
        """Probe a config of each group, since only one of them may overwrite a tensor or use it at all."""
        names = [name for name in self._disputed if name in self._probed and name not in self.comparer.roles.outputs]
        writers = {max(range(len(self._votes)), key=lambda at: self._votes[at].results[name]) for name in names}
        chosen = sorted({group[0] for group in self._groups()[:_MOST_GROUPS]} | writers)
        return find_roles(self.comparer, [self._sample[at] for at in chosen], names)

    def _scratch(self) -> Roles:
        def is_read_back(name: str) -> bool:
            pairs = [
                (plan, vote) for plan, vote in zip(self._sample, self._votes, strict=True) if vote.counts.get(name)
            ]
            distinct = {(vote.results[name], vote.counts[name]): plan for plan, vote in pairs}
            return is_scratch(self.comparer, name, [plan for plan, _ in pairs], list(distinct.values()), self._probed)

        scratch = tuple(filter(is_read_back, self._disputed))
        # If nothing else is written, they are the results.
        return replace(self.comparer.roles, scratch=scratch if self._settled or len(scratch) < len(self._names) else ())

    def _partial_sums(self) -> Roles:
        summed = {}
        for name in self._disputed:
            counts = [vote.counts.get(name) for vote in self._votes]
            plans = [self._sample[counts.index(count)] for count, _ in Counter(counts).most_common() if count]
            if len(plans) > 1 and (dim := summed_dim(self.comparer, name, plans, self._probed)) is not None:
                summed[name] = dim
        return replace(self.comparer.roles, summed=summed)

    # Who is right

    def decide(self) -> Decision:
        """Choose the largest group that agrees, after the groups that rely on stale values have lost."""
        groups = self._groups()
        support = {group[0]: len(group) for group in groups}
        for loser in groups[:_MOST_GROUPS]:
            rivals = [group for group in groups[:_MOST_GROUPS] if group is not loser and group[0] in support]
            if winner := next((group for group in rivals if self._loses_to(loser[0], group[0])), None):
                support[winner[0]] += support.pop(loser[0])  # it confirms the values that it does compute
        tied = [group for group in groups if support.get(group[0]) == max(support.values())]
        unrepeatable = {group[0]: self._unrepeatable(group[0]) if len(group) == 1 else () for group in tied}
        chosen = min(tied, key=lambda group: (bool(unrepeatable[group[0]]), -self._agreement(group[0]), group[0]))
        baseline, right = self._complete(chosen)
        needs_clearing = any(self._votes[at].needs_clearing for at in right)
        return Decision(baseline, right, support[chosen[0]] / len(self._votes), unrepeatable[chosen[0]], needs_clearing)

    def _loses_to(self, at: int, rival_at: int) -> bool:
        """Return whether a config differs from a rival only by stale values that the rival overwrites."""
        comparer, vote, rival = self.comparer, self._votes[at], self._votes[rival_at]
        plan, rival_plan = self._sample[at], self._sample[rival_at]
        if rival.reads_stale or rival.writes_outside:
            return False
        if vote.reads_stale:
            return any(
                not comparer.differs(comparer.run(plan, fills), comparer.run(rival_plan, fills), self._names)
                for fills in map(self._cleared, _NEUTRAL)
            )
        if not (short := self._short_outputs(at, rival_at)):
            return False
        outcome, full = comparer.outcome(plan), comparer.outcome(rival_plan)
        for name in short:
            part, whole = outcome.tensors[name], full.tensors[name]
            values = torch.where(part.mask, bits(part.values), bits(whole.values)).view(whole.values.dtype)
            outcome.tensors[name] = replace(whole, values=values)
        return not comparer.differs(outcome, full, self._names)

    def _cleared(self, neutral: float) -> dict[str, float]:
        start = self.comparer.memory.start
        return {name: neutral if start[name].is_floating_point() else 0 for name in self.comparer.uncleared}

    def _short_outputs(self, at: int, rival_at: int) -> list[str]:
        """Return the outputs that a rival writes in full, and of which this config drops the tail."""
        counts, rival_counts = self._votes[at].counts, self._votes[rival_at].counts
        names = [
            name for name in counts if counts[name] < rival_counts[name] == self.comparer.memory.start[name].numel()
        ]
        outcome = self.comparer.outcome(self._sample[at]) if names else None
        return [name for name in names if outcome and stops_short(self.comparer, name, outcome.tensors[name])]

    def _unrepeatable(self, at: int) -> tuple[str, ...]:
        comparer = self.comparer
        first, *others = (comparer.run(self._sample[at]) for _ in range(_REPEATS))
        return tuple(name for name in self._names if any(comparer.differs(other, first, [name]) for other in others))

    def _agreement(self, at: int) -> int:
        """Count, over all tensors, the configs that have this config's result in the tensor."""
        results = self._votes[at].results
        return sum(vote.results[name] == results[name] for vote in self._votes for name in self._names)

    def _complete(self, group: list[int]) -> tuple[int, list[int]]:
        """Return a baseline, and the configs of a group that write what most of it writes and no more outside.

        The others have the right values by luck, since an output often holds the last call's results.
        """
        votes = self._votes
        group = [at for at in group if not votes[at].reads_stale] or group
        sizes = {at: sum(votes[at].counts.values()) for at in group}
        ordered = sorted(group, key=sizes.__getitem__)
        usual, fullest = ordered[len(group) // 2], ordered[-1]
        is_short = set(self._short_outputs(usual, fullest)) & set(self.comparer.uncleared)
        size = sizes[fullest if is_short and not votes[fullest].needs_clearing else usual]
        may_write_outside = 2 * sum(votes[at].writes_outside for at in group) > len(group)
        right = [at for at in group if sizes[at] >= size and votes[at].writes_outside <= may_write_outside]
        baseline = min(
            right or group,
            key=lambda at: (votes[at].writes_outside != may_write_outside, sizes[at], votes[at].needs_clearing),
        )
        return baseline, right
