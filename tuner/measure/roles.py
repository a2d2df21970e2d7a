"""Finds out by experiment what the configs do with each tensor: read it, overwrite it, or update it in place."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from tuner.measure.comparer import Comparer
from tuner.measure.guarded import marker
from tuner.measure.outcomes import Outcome, Roles, holds


def probed_plans(sample: Sequence[Any]) -> list[Any]:
    """Return the plans to experiment on. One would do, if it could not be the wrong one or the odd one."""
    return [sample[at] for at in sorted({0, len(sample) // 2, len(sample) - 1})] if sample else []


def find_roles(comparer: Comparer, plans: Sequence[Any], names: Iterable[str]) -> Roles:
    """Add the roles of these tensors to the comparer's, by running with one at a time filled with something else.

    What a run changes does not tell, since memory from `torch.empty` often holds the last call's results.
    """
    start, known = comparer.memory.start, comparer.roles
    found = {"output": set(known.outputs), "updated": set(known.updated), "input": set(known.inputs), None: set()}
    names = [name for name in names if name in start and start[name].numel()]
    for plan in plans if names else ():
        plain = comparer.run(plan)
        for name in names:
            if name not in found["output"] or name in comparer.checks.restored:
                found[_role(comparer, plan, plain, name)].add(name)
    # `restore_value` says that the old values matter, so there a config that overwrites them proves nothing.
    outputs = found["output"] - (found["updated"] & set(comparer.checks.restored))
    return Roles(
        outputs=tuple(name for name in start if name in outputs),
        updated=tuple(name for name in start if name in found["updated"]),
        inputs=tuple(name for name in start if name in found["input"] - outputs),
    )


def _role(comparer: Comparer, plan: Any, plain: Outcome, name: str) -> str | None:
    """Return "output", "updated" or "input", or None if the plan does not use the tensor or that cannot be told."""
    start = comparer.memory.start
    # An integer may be an index, a length or a lock, so 0 is tried first, and another value only if it is written.
    mark = marker(start[name])
    fills = [mark] if start[name].is_floating_point() else [0] if comparer.checks.loops else [0, mark]
    for fill in fills:
        filled = comparer.run(plan, {name: fill})
        is_read = partial(comparer.differs, filled, plain, {*start, *plain.tensors} - {name})
        if name not in plain.tensors and holds(filled.tensors[name].values, fill).all():
            return "input" if is_read() else None
    if not fill:
        return None
    written = comparer.overwritten(name, comparer.tensor(plain, name), filled.tensors[name])
    return "updated" if not written.complete else None if is_read() else "output"
