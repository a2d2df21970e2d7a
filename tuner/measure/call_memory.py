"""Running a user's kernel on copies of one call's tensors, and seeing what it wrote."""

import copy
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
import triton

from tuner.core.case import Checks, Snapshot
from tuner.core.device import Device
from tuner.core.plan import ConfigPlan
from tuner.measure.guarded import INTEGERS
from tuner.measure.inputs import Mismatch, WrongResult
from tuner.measure.snapshot import load_snapshot
from tuner.runtime.arguments import with_tensors
from tuner.runtime.executable import bind_launch


@dataclass(frozen=True)
class Changes:
    """What differs from the start of a run."""

    masks: dict[str, torch.Tensor] = field(default_factory=dict)  # flat, for each tensor with a changed element
    writes_outside: bool = False  # whether the storage outside all the tensors has changed


class CallMemory:
    """Two copies: one that stays as the call found it, and one to run on."""

    def __init__(self, snapshot: Snapshot, checks: Checks, device: Device, location: torch.device) -> None:
        self._snapshot, self._checks, self._device, self._location = snapshot, checks, device, location
        self._original = load_snapshot(snapshot, location)
        self.start = self._stored(self._original)
        for name in self.start.keys() & checks.reset_to_zero:
            self.start[name].zero_()
        self._checksum = self._original.view(torch.int64).sum()
        self._work = self._original.clone()
        self.now = self._stored(self._work)
        self.tensors = {
            name: self._work.view(view.dtype).as_strided(view.shape, view.strides, view.offset // view.dtype.itemsize)
            for name, view in snapshot.views.items()
        }
        self.arguments = snapshot.arguments
        # For descriptors that a kernel makes itself. The user's allocator is a setting of the caller's thread.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=location))

    def with_drawn(self, names: Collection[str], signed: bool) -> Self:
        """With other values at the start, which are the same in every worker. The two share the copy to run on."""
        other = copy.copy(self)
        other._original = self._original.clone()
        other.start = self._stored(other._original)
        for name in names:
            random = torch.Generator(self._location).manual_seed(zlib.crc32(name.encode()))
            values = torch.randn(other.start[name].shape, device=self._location, generator=random)
            other.start[name].copy_(values if signed else values.abs_())
        other._checksum = other._original.view(torch.int64).sum()
        return other

    def reset(self, fills: Mapping[str, float] | None = None) -> None:
        self._work.copy_(self._original)
        for name, value in (fills or {}).items():
            self.now[name].fill_(value)

    def bind(self, plan: ConfigPlan) -> Callable[..., None]:
        """A launch between the hooks, in Triton's order. `inspect` runs before the hook that may undo the launch."""
        [launch], checks = plan.launches, self._checks
        run = bind_launch(launch, self.tensors, self._device, self._location)
        named = with_tensors({**launch.options, **launch.args}, self.tensors)
        named |= {"grid": (lambda _: launch.grid) if plan.grid_is_function else launch.grid, "warmup": False}

        def call(inspect: Callable[[], None] | None = None) -> None:
            for hook in (plan.hook, checks.pre_hook):
                if hook:
                    hook(named)
            try:
                run()
            except Exception as error:
                if checks.post_hook:
                    checks.post_hook(named, exception=error)
                raise
            if inspect:
                inspect()
            if checks.post_hook:
                checks.post_hook(named, exception=None)

        return call

    def changes(self, keep: Collection[str] = ()) -> tuple[Changes, dict[str, torch.Tensor]]:
        """What has changed since the call began, and flat copies of those tensors and of the ones to `keep`."""
        differences = self._work ^ self._original
        parts = self._stored(differences, as_bits=True)
        masks = {name: part != 0 for name, part in parts.items()}
        flags = [mask.any() for mask in masks.values()]
        flags.append(torch.cat([differences[start:end] for start, end in self._snapshot.guards]).any().bool())
        for part in parts.values():
            part.zero_()
        *changed, outside, writes_outside = torch.stack([*flags, differences.view(torch.int64).any()]).tolist()
        if outside:
            raise Mismatch("it writes outside the storage of its tensors")
        flat = {name: mask.reshape(-1) for (name, mask), flag in zip(masks.items(), changed, strict=True) if flag}
        return Changes(flat, writes_outside), {name: self.now[name].reshape(-1).clone() for name in {*flat, *keep}}

    def checksum(self) -> torch.Tensor:
        return self._work.view(torch.int64).sum()

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Only a fault that leaves the original copy alone lets the worker go on."""
        try:
            yield
        finally:
            if self._original.view(torch.int64).sum() != self._checksum:
                raise WrongResult("it writes far outside its tensors")

    def _stored(self, memory: torch.Tensor, *, as_bits: bool = False) -> dict[str, torch.Tensor]:
        """The tensors, as they lie in `memory`, with each broadcast dim counted once."""
        tensors = {}
        for name, view in self._snapshot.views.items():
            size = view.dtype.itemsize
            shape = [n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides, strict=True)]
            typed = memory.view(INTEGERS[size] if as_bits else view.dtype)
            tensors[name] = typed.as_strided(shape, view.strides, view.offset // size)
        return tensors
