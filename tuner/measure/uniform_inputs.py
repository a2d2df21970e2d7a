"""Makes up for a call whose values cannot tell configs apart, as in a warm-up on zeros.

Floats are replaced by drawn ones for a second comparison. What is left in doubt is noted, for a later call to settle.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tuner.measure.comparer import Comparer
from tuner.measure.consensus import Consensus, Drawn, Expected, find_consensus
from tuner.measure.dummy_values import dummy_level, uniform_floats, work_digest
from tuner.measure.roles import find_roles, probed_plans


def add_drawn(comparer: Comparer, consensus: Consensus, probed: Sequence[str]) -> Consensus:
    """Add what the configs that agree on the call's values do on drawn ones, if the call needs that."""
    agreeing = [at for at in range(len(comparer.sample)) if at not in consensus.mismatches]
    plans, uniform = [comparer.sample[at] for at in agreeing], uniform_floats(comparer, probed)
    if not plans or not _read(comparer, plans, uniform, consensus.roles.outputs):
        return consensus
    # On zeros an input may pass for an output, or a sum for an input, so the roles are found again.
    drawn = comparer.with_drawn(uniform, signed=True)
    # A logarithm or a root of a negative value would leave nothing to compare.
    results = (tensor.values[tensor.mask] for tensor in drawn.run(plans[0]).tensors.values())
    if not (signed := not any(values.is_floating_point() and values.isnan().any() for values in results)):
        drawn = comparer.with_drawn(uniform, signed)
    if not (names := _read(drawn, plans, uniform, find_roles(drawn, probed_plans(plans), uniform).outputs)):
        return consensus
    del drawn, results
    found = find_consensus(comparer.with_drawn(names, signed), plans, probed)
    if found.baseline is None:  # the reference may hold only for the kind of values that the caller gives
        return consensus
    refused = [agreeing[at] for at in found.mismatches]
    found = replace(found, baseline=agreeing[found.baseline], mismatches=tuple(refused))
    return replace(consensus, drawn=Drawn(names, signed, found))


def add_doubts(consensus: Consensus, expected: Sequence[Expected]) -> Consensus:
    """Note the call's dummy tensors, and whether it had no work. `expected` has the call's own values first."""
    comparer, drawn = expected[0].comparer, consensus.drawn
    memory, written = comparer.memory, {name for results in expected for name in results.written}
    # A config that adds into an output is right only while the caller clears it, and new memory may be 0 by chance.
    needs_clearing = consensus.needs_clearing or (drawn and drawn.consensus.needs_clearing)
    cleared = set(comparer.marked) - set(comparer.uncleared) if needs_clearing else set()
    read = (memory.tensors.keys() - written) | cleared | memory.large.keys() | set(drawn.names if drawn else ())
    memory.reset()
    tensors = {
        name: memory.tensors[name] for name in memory.snapshot.views if name not in comparer.checks.reset_to_zero
    }
    levels = {name: dummy_level(tensor) for name, tensor in tensors.items() if name in read and tensor.numel()}
    is_blank = all(results.is_blank for results in expected)
    return replace(
        consensus,
        dummies={name: level for name, level in levels.items() if level is not None},
        blank=work_digest(tensors, memory.snapshot.arguments) if is_blank else "",
    )


def _read(comparer: Comparer, plans: Sequence[Any], names: Sequence[str], outputs: Collection[str]) -> tuple[str, ...]:
    """Return the tensors that are neither outputs nor atomic sums. Configs may rely on the zeros in those."""
    left = [name for name in names if name not in outputs]
    probes = probed_plans(plans) if left and comparer.checks.atomics else ()
    sums = {name for plan in probes for name in comparer.run(plan).tensors}
    return tuple(name for name in left if name not in sums)
