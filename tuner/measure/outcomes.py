"""What one config did to a call's tensors, and the runs that show it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tuner.measure.execution import Execution, Form
from tuner.measure.guarded import bits, marker


@dataclass(frozen=True)
class Written:
    """One tensor after a run, flat."""

    values: torch.Tensor
    mask: torch.Tensor  # the elements that the run is known to have written
    complete: bool = False  # whether it is known to have written no others, and to have read none that it left


@dataclass(frozen=True)
class Outcome:
    """All that one run has written or returned."""

    tensors: dict[str, Written]
    writes_outside: bool
    returned: Mapping[str, Form] | None = None  # None if it is not known
    needs_clearing: bool = False  # its results depend on what the outputs held before
    reads_stale: bool = False  # that is so even for outputs that the caller has not cleared


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What the configs do with each of a call's tensors. `roles.py` finds it out."""

    outputs: tuple[str, ...] = ()  # some config writes them without reading what they held
    updated: tuple[str, ...] = ()  # some config changes them in place
    inputs: tuple[str, ...] = ()  # they are read and not written
    scratch: tuple[str, ...] = ()  # outputs that serve only the config itself, and are not compared
    summed: Mapping[str, int] = field(default_factory=dict)  # partial sums, with the dim that the caller adds up


def holds(tensor: torch.Tensor, value: float) -> torch.Tensor:
    """Return a mask of the elements that have the very bits of `value`."""
    return bits(tensor) == bits(torch.full((1,), value, dtype=tensor.dtype, device="cpu")).item()


def is_constant(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or torch.equal(*bits(tensor).aminmax())


class Runs:
    """Runs plans from the call's starting values. A tensor of partial sums is shown as its sums."""

    def __init__(self, execution: Execution, roles: Roles) -> None:
        self.execution, self.memory, self.roles = execution, execution.memory, roles
        self._unwritten = {name: _unwritten_value(self.memory.start[name]) for name in roles.summed}

    def reset(self, fills: Mapping[str, float] | None = None) -> None:
        self.memory.reset({**(fills or {}), **self._unwritten})

    def run(self, plan: Any, fills: Mapping[str, float] | None = None) -> Outcome:
        """Run a plan once, after filling some tensors. The outcome has those tensors even if they are unchanged."""
        outcomes = []
        self.reset(fills)
        self.execution.bind(plan)(lambda: outcomes.append(self.last_outcome(keep=fills or ())))
        return outcomes[0]

    def last_outcome(self, keep: Collection[str] = ()) -> Outcome:
        masks, writes_outside = self.execution.changes()
        tensors = {}
        for name in {*masks, *keep, *self._unwritten}:
            values = self.execution.read(name)
            mask = masks[name] if name in masks else torch.zeros_like(values, dtype=torch.bool)
            tensors[name] = self._sums(name, values) if name in self._unwritten else Written(values, mask)
        return Outcome(tensors, writes_outside, dict(self.execution.returned.forms))

    def values_after(self, plan: Any, name: str, change: Callable[[Iterable[torch.Tensor]], None]) -> torch.Tensor:
        """Run a plan after `change` has altered the inputs, and return one tensor: for an updated one, before too."""
        self.reset()
        change(tensor for other, tensor in self.memory.small.items() if other not in self._unwritten)
        seen = [self.execution.read(name)] if name in self.roles.updated else []
        self.execution.bind(plan)(lambda: seen.append(self.execution.read(name)))
        if name in self._unwritten:
            return self._sums(name, seen[-1]).values[None]
        return torch.stack([values.to(torch.float64 if values.itemsize == 8 else torch.float32) for values in seen])

    def untouched(self, name: str) -> Written:
        """Return a tensor as a run that writes nothing leaves it."""
        values = self.memory.start[name].reshape(-1) if name in self.memory.start else torch.empty(0)
        if name in self._unwritten:
            return self._sums(name, torch.full_like(values, self._unwritten[name]))
        return Written(values, torch.zeros_like(values, dtype=torch.bool))

    def shape(self, name: str) -> Sequence[int]:
        return [length for dim, length in enumerate(self.execution.shape(name)) if dim != self.roles.summed.get(name)]

    def _sums(self, name: str, values: torch.Tensor) -> Written:
        """Add up what a run has written. A sum counts as written if it has a term at each place that any sum has."""
        dim, values = self.roles.summed[name], values.view(*self.execution.shape(name))
        written = ~values.isnan() if values.is_floating_point() else values != self._unwritten[name]
        terms = written.movedim(dim, -1).reshape(-1, values.shape[dim])
        extent = int((terms.any(0) * torch.arange(1, terms.shape[1] + 1, device=terms.device)).max())
        wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.int64
        sums = torch.where(written, values, 0).sum(dim, dtype=wide).reshape(-1)
        return Written(sums, terms[:, : max(extent, 1)].all(1), complete=True)


def markers(runs: Runs, names: Iterable[str]) -> dict[str, float]:
    return {name: marker(runs.memory.start[name]) for name in names}


def _unwritten_value(tensor: torch.Tensor) -> float:
    return math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min
