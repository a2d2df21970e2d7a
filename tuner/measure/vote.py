"""Finding, from a panel of configs, what every config of a user's kernel must do on one call."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuner.measure.judge import Judge, Outcome, Written, bits, holds, marker
from tuner.measure.replica import HookedPlan
from tuner.runtime.arguments import with_tensors

_PROBED = 3  # configs. One would do, if it could not be the one that is wrong.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """With the panel, all that a new worker needs to make the standard again."""

    baseline: int | None  # a position in the panel, or None if no config matches the reference
    outputs: tuple[str, ...]  # written without being read
    inputs: tuple[str, ...]  # read without being written
    scratch: tuple[str, ...] = ()
    share: float = 1.0  # of the panel, whose values are the baseline's
    dissenters: tuple[int, ...] = ()


class Standard:
    """The results to match: the reference's if there is one, and else the baseline's."""

    def __init__(
        self, judge: Judge, arguments: Mapping[str, Any], panel: Sequence[HookedPlan], verdict: Verdict
    ) -> None:
        self._judge, self.outputs, self._referenced = judge, verdict.outputs, judge.checks.reference is not None
        baseline = (
            Outcome({}, False) if verdict.baseline is None else judge.outcome(panel[verdict.baseline], self.outputs)
        )
        if self._referenced:
            self._expected = Outcome(_reference(judge, arguments, self.outputs, baseline), False)
            self._names = [*self._expected.tensors, *verdict.inputs]
        else:
            self._expected = baseline
            self._names = [name for name in judge.replica.start if name not in verdict.scratch]

    def fault(self, outcome: Outcome) -> str | None:
        return self._judge.fault(outcome, self._expected, self._names, self._referenced)


def hold_vote(
    judge: Judge, arguments: Mapping[str, Any], panel: Sequence[HookedPlan], probed: Sequence[str]
) -> Verdict:
    """Each plan of the panel has run once without harm."""
    outputs, inputs = _roles(judge, panel[:_PROBED], probed)
    verdict = Verdict(baseline=None, outputs=outputs, inputs=inputs)
    if judge.checks.reference is None:
        return _by_majority(judge, panel, verdict)
    standard, counts = Standard(judge, arguments, panel, verdict), {}
    for at, plan in enumerate(panel):
        outcome = judge.outcome(plan, outputs)
        if not standard.fault(outcome):
            counts[at] = sum(_counts(outcome, outputs).values())
    most = max(counts, key=counts.__getitem__, default=None)
    dissenters = tuple(at for at in range(len(panel)) if most is None or counts.get(at) != counts[most])
    return replace(verdict, baseline=most, dissenters=dissenters)


def _by_majority(judge: Judge, panel: Sequence[HookedPlan], verdict: Verdict) -> Verdict:
    names = list(judge.replica.start)
    kinds: dict[str, list[Written]] = {}  # for each tensor, one result of each kind. Kind 0 is "as it was".
    ballots, counts, strays = [], [], []
    for plan in panel:
        outcome = judge.outcome(plan, verdict.outputs)
        for name in outcome.tensors.keys() - kinds.keys():
            kinds[name] = [judge.untouched(name)]
        ballots.append(Counter({name: _kind(judge, kinds[name], each) for name, each in outcome.tensors.items()}))
        counts.append(_counts(outcome, verdict.outputs))
        strays.append(outcome.strays)
    written = [name for name in names if name in kinds]
    scratch = [name for name in written if len(_largest([each[name] for each in ballots])) <= len(panel) / 2]
    if len(scratch) == len(written):  # then they are the results, which leaves no majority
        scratch = []
    votes = [tuple(each[name] for name in written if name not in scratch) for each in ballots]
    party = _largest(votes)
    if len(party) <= len(panel) / 2:
        unsteady = [_unrepeatable(judge, plan, scratch) for plan in panel]
        first = min(range(len(panel)), key=lambda at: bool(unsteady[at]))
        scratch += unsteady[first]
        party = [at for at, vote in enumerate(votes) if vote == votes[first]]
    # Of those that agree on the values, the baseline writes the elements that most of them write, and no more.
    sizes = {at: sum(count for name, count in counts[at].items() if name not in scratch) for at in party}
    size = sorted(sizes.values())[len(party) // 2]
    may_stray = sum(strays[at] for at in party) > len(party) / 2
    sound = [at for at in party if sizes[at] >= size and strays[at] <= may_stray]
    baseline = min(sound or party, key=lambda at: (strays[at] != may_stray, sizes[at]))
    dissenters = tuple(at for at in range(len(panel)) if at not in sound)
    share = len(party) / len(panel)
    return replace(verdict, baseline=baseline, scratch=tuple(scratch), share=share, dissenters=dissenters)


def _kind(judge: Judge, kinds: list[Written], result: Written) -> int:
    for at, kind in enumerate(kinds):
        if not judge.difference(result, kind):
            return at
    kinds.append(result)
    return len(kinds) - 1


def _largest(votes: Sequence[Any]) -> list[int]:
    [(winner, _)] = Counter(votes).most_common(1)
    return [at for at, vote in enumerate(votes) if vote == winner]


def _counts(outcome: Outcome, outputs: Collection[str]) -> dict[str, int]:
    """How many elements of each output it writes. One that it accumulates into counts in full."""
    results = {name: outcome.tensors[name] for name in outputs}
    return {name: int(each.mask.sum()) if each.complete else len(each.mask) for name, each in results.items()}


def _unrepeatable(judge: Judge, plan: HookedPlan, scratch: Collection[str]) -> list[str]:
    first, second = judge.outcome(plan), judge.outcome(plan)
    return [name for name in first.tensors if name not in scratch and judge.fault(first, second, [name], False)]


def _roles(judge: Judge, plans: Sequence[HookedPlan], probed: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The outputs and the inputs, found by running with one tensor at a time filled with something else.

    What a run changes does not tell: memory from `torch.empty` often holds the last call's results.
    """
    start, outputs, inputs = judge.replica.start, [], []
    for plan in plans:
        plain = judge.outcome(plan)
        for name, tensor in start.items():
            if name in outputs or not tensor.numel() or name not in probed:
                continue
            # An integer may be an index, a length or a lock, so 0 is tried first, and another only if it is written.
            fills = [marker(tensor)] if tensor.is_floating_point() else [0, marker(tensor)][: 2 - judge.checks.loops]
            for fill in fills:
                changes, values = judge.run(plan, {name: fill})
                read = judge.fault(Outcome.of(changes, values), plain, start.keys() - {name}, False)
                if name not in plain.tensors and holds(values[name], fill).all():
                    inputs += [name] * bool(read)
                    break
            else:
                own = plain.tensors.get(name) or judge.untouched(name)
                outputs += [name] * bool(fill and not read and judge.overwritten(own, values[name]).complete)
    return tuple(outputs), tuple(name for name in start if name in inputs and name not in outputs)


def _reference(
    judge: Judge, arguments: Mapping[str, Any], outputs: Collection[str], baseline: Outcome
) -> dict[str, Written]:
    """What it returns. It too runs again over markers, since it may pass on parts of a tensor as they were."""
    expected = {}
    for name, values in _ask_reference(judge, arguments, {}).items():
        start = judge.untouched(name).values
        expected[name] = Written(values, bits(values.to(start.dtype)) != bits(start))
    if marks := {name: marker(judge.replica.start[name]) for name in outputs if name in expected}:
        marked = _ask_reference(judge, arguments, marks)
        for name, mark in marks.items():
            values, dtype = expected[name].values, judge.replica.start[name].dtype
            # Zeros that no right config writes are the caller's to provide.
            needed = expected[name].mask | ~holds(values.to(dtype), 0)
            needed |= name in baseline.tensors and baseline.tensors[name].complete and baseline.tensors[name].mask
            expected[name] = Written(values, needed & ~holds(marked[name].to(dtype), mark), complete=True)
    return expected


def _ask_reference(judge: Judge, arguments: Mapping[str, Any], fills: Mapping[str, float]) -> dict[str, torch.Tensor]:
    replica = judge.replica
    assert judge.checks.reference is not None
    replica.reset(fills)
    results = judge.checks.reference(with_tensors(arguments, replica.tensors))
    if not isinstance(results, Mapping) or not results:
        raise TypeError(f"reference must return the expected tensors by name, got a {type(results).__name__}")
    for name, result in results.items():
        if name not in replica.tensors:
            raise ValueError(f"reference returned {name!r}, and the call's tensors are {', '.join(replica.tensors)}")
        if (shape := getattr(result, "shape", None)) != (wanted := replica.tensors[name].shape):
            raise ValueError(f"reference returned {name} with shape {shape and (*shape,)}, expected {(*wanted,)}")
    return {name: each.detach().to(replica.start[name].device).reshape(-1).clone() for name, each in results.items()}
