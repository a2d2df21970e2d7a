"""One call of a decorated kernel or function, as a problem and as a case."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.core.case import Case, Checks, DeviceMemory
from tuner.core.code import Read
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.plan import Plan
from tuner.core.problem import Problem
from tuner.core.snapshot import Snapshot
from tuner.core.tensors import TensorSpec
from tuner.core.traits import Traits
from tuner.errors import CopiesDoNotFit
from tuner.measure.compare import without_values
from tuner.measure.large import COMPARED_SHARE
from tuner.measure.snapshot import large_bytes, large_regions
from tuner.runtime.arguments import leaves
from tuner.runtime.torch_api import Autocast
from tuner.targets.decorated.saved_values import with_signs_only
from tuner.text import without_quoted

_INTERPRETER_BYTES = 64 * 2**20  # the most that a call's tensors may take on the interpreter
_COPIES = 5  # of each compared tensor: the original, the one to run on, their difference, and two configs' results
_SHORTEST_TEXT = 4  # characters. A shorter text argument is not looked for in a reason, where it may be part of a word
_WORKER_BYTES = 2**30  # a CUDA context, and what flushes L2


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoratedProblem(Problem):
    key_values: Mapping[str, Any]  # what the decorator's `key` names or returns
    key: Mapping[str, Any]  # the same, as they are stored
    tensor_kinds: tuple[str, ...]  # what the tensors add to the key
    tensors: Mapping[str, TensorSpec]  # their lengths are no part of the key, but tell which calls are alike
    arguments: Mapping[str, Any]  # with a `Buffer` for each tensor
    candidates: Mapping[str, Instance]  # the configs that pruning has left, by name and in order
    plan: Callable[[str], Plan]  # takes a candidate's name
    traits: Callable[[Instance, bool], Traits]  # see `Target.traits`
    title: str
    counted_flops: int = 0  # by the decorator's `flops`
    autocast: Autocast = ()
    variant: str = ""  # names some of the key's calls, if the key's own winner has failed on them

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what a worker does not need, since it is given plans."""
        return vars(self) | {"key_values": {}, "candidates": {}, "plan": None, "traits": None}

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return dict(self.tensors) or {"none": TensorSpec.dense((0,), torch.uint8)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {}

    @property
    def flops(self) -> int:
        return self.counted_flops

    @property
    def label(self) -> str:
        words = [word for kind in self.tensor_kinds for word in kind.split(" ", 1)[1:]]
        return f"{self.title} {'/'.join(dict.fromkeys(words))}".strip() + f", variant {self.variant}" * bool(
            self.variant
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class CallCase(Case):
    """A kernel's case. The inputs are copies of a call's tensors, and a sample of configs gives the right result."""

    problem: DecoratedProblem
    checks: Checks
    snapshot: Snapshot
    saved_call: str | None = None
    skip_reason: str | None = None
    is_left_alone: bool = False
    incumbent: str | None = None
    is_live: bool = False
    reads: Collection[Read] = ()
    allocates = has_floor = False  # a kernel may read only a part of its tensors

    @property
    def needs_sample(self) -> bool:  # type: ignore[override]
        return self.checks.verify

    @property
    def values_file(self) -> Path | None:  # type: ignore[override]
        return Path(self.snapshot.values) if self.snapshot.values else None

    def inputs(self) -> Callable[[Device, torch.device], Any]:
        from tuner.measure.copies import InputCopies  # a process that only dispatches never needs it

        return partial(InputCopies, self.snapshot, self.checks)

    def call_to_store(self) -> str | None:
        return self.saved_call and with_signs_only(self.saved_call)

    def without_data(self, reason: str) -> str:
        if not (self.is_live or self.snapshot.values):
            return reason
        for leaf in leaves(self.problem.arguments).values():
            if type(leaf) is str and len(leaf) >= _SHORTEST_TEXT:
                reason = reason.replace(leaf, "...")
        return without_values(without_quoted(reason))

    def check_memory(self, device: Device, memory: DeviceMemory) -> None:
        if not self.is_live:  # a live call is checked before its tensors are handed over
            self.check_copies(device, memory, written=())

    def check_copies(self, device: Device, memory: DeviceMemory, written: Collection[str]) -> None:
        """Check that the copies fit, with one of each large tensor in `written`. A live call has only free memory."""
        snapshot, label = self.snapshot, self.problem.label
        sizes, large = [region.size for region in snapshot.regions], large_regions(snapshot, self.checks, device)
        if not device.is_gpu:
            if sum(sizes) > _INTERPRETER_BYTES:
                raise CopiesDoNotFit(
                    f"{label}: its tensors take {sum(sizes) >> 20:,} MiB, too much for the interpreter"
                )
            return
        copied = [at for at in large if any(snapshot.views[name].region == at for name in written)]
        compared = sum(size for at, size in enumerate(sizes) if at not in large)
        compared += len(copied) * large_bytes(device) // COMPARED_SHARE
        allocated = [*copied, *(() if self.is_live else large)]
        needed = _COPIES * compared + sum(sizes[at] for at in allocated) + _WORKER_BYTES
        if self.is_live and memory()[0] < needed:
            torch.cuda.empty_cache()
        if (free := memory()[0 if self.is_live else 1]) < needed:
            raise CopiesDoNotFit(
                f"{label}: the copies of its tensors need {needed >> 20:,} MiB, and {free >> 20:,} are free"
            )
