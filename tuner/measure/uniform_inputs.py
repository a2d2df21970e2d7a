"""Verifying on drawn values too, where a call's own cannot tell configs apart, as in a warm-up on zeros."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from tuner.measure.consensus import PROBED, Consensus, Drawn, find_consensus, find_roles
from tuner.measure.guarded import bits
from tuner.measure.outcomes import Comparer


def with_drawn(comparer: Comparer, names: Collection[str], signed: bool) -> Comparer:
    return Comparer(comparer.execution.with_drawn(names, signed), comparer.sample)


def add_drawn(comparer: Comparer, consensus: Consensus, probed: Sequence[str]) -> Consensus:
    """With what the configs that agree on the call's values do on drawn ones, if the call needs that."""
    checks, sample = comparer.checks, comparer.sample
    agreeing = [at for at in range(len(sample)) if at not in consensus.mismatches]
    plans = [sample[at] for at in agreeing]
    small = (name for name in probed if name in comparer.memory.small and name not in checks.reset_to_zero)
    uniform = [name for name in small if _is_uniform(comparer.memory.start[name])]
    if not plans or not _read(comparer, plans, uniform, consensus.outputs):
        return consensus
    # On zeros an input may pass for an output, or a sum for an input, so the roles are found again.
    drawn = with_drawn(comparer, uniform, signed=True)
    # A logarithm or a root of a negative value would leave nothing to compare.
    results = (each.values[each.mask] for each in drawn.outcome(plans[0]).tensors.values())
    if not (signed := not any(each.is_floating_point() and each.isnan().any() for each in results)):
        drawn = with_drawn(comparer, uniform, signed)
    if not (names := _read(drawn, plans, uniform, find_roles(drawn, plans[:PROBED], uniform)[0])):
        return consensus
    del drawn, results
    found = find_consensus(with_drawn(comparer, names, signed), plans, probed)
    if found.baseline is None:  # the reference may hold only for the kind of values that the caller gives
        return consensus
    refused = [agreeing[at] for at in found.mismatches]
    found = replace(found, baseline=agreeing[found.baseline], mismatches=tuple(refused))
    return replace(consensus, drawn=Drawn(names, signed, found))


def _read(comparer: Comparer, plans: Sequence[Any], names: Sequence[str], outputs: Collection[str]) -> tuple[str, ...]:
    """Those that are neither outputs nor sums. Configs may differ in whether they rely on the zeros in those."""
    left = [name for name in names if name not in outputs]
    probes = plans[:PROBED] if left and comparer.checks.atomics else ()
    sums = {name for plan in probes for name in comparer.outcome(plan).tensors}
    return tuple(name for name in left if name not in sums)


def _is_uniform(tensor: torch.Tensor) -> bool:
    """Whether it holds floats, and has a NaN, or is the same at both ends of a dim, or is a single 0."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    values = bits(tensor).squeeze()
    if not values.dim():
        return not values.item()
    repeats = (torch.equal(values.select(dim, 0), values.select(dim, -1)) for dim in range(values.dim()))
    return any(repeats) or bool(tensor.isnan().any())
