"""Runs a decorated kernel's configs, its hooks and its reference on the copies of a call's tensors."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
import triton

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.snapshot import Snapshot
from tuner.core.tensors import dtype_name
from tuner.measure.call_memory import CallMemory
from tuner.measure.guarded import bits, marker
from tuner.measure.large import LargeRegion, ReadOnly, WriteToOriginal
from tuner.measure.watching import ReadBack
from tuner.runtime.arguments import leaves, with_tensors
from tuner.runtime.executable import bind_launch
from tuner.runtime.stores import tensor_accesses, written_tensors
from tuner.runtime.torch_api import seed_generators, under_autocast
from tuner.runtime.triton_api.interpreter import watching_accesses

SEED = 0  # of the global random generators, in each run whose result is compared

Launcher = Callable[[bool], None]  # its argument says whether the run's result will be inspected


class Form(NamedTuple):
    """Describes one part of a function's result. For what is neither a tensor nor a number, the text has the value."""

    text: str
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        return f"{self.text} {dtype_name(self.dtype)}" if self.dtype else self.text


@dataclass
class Returned:
    """What a run has returned, by the path to each part. A kernel returns nothing."""

    forms: dict[str, Form] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


class Execution:
    """`returned` is what the last inspected run has returned."""

    def __init__(self, snapshot: Snapshot, checks: Checks, device: Device, location: torch.device) -> None:
        self.memory, self.checks = CallMemory(snapshot, checks, device, location), checks
        self._snapshot, self._device, self._location = snapshot, device, location
        self.returned = Returned()
        self._bound: dict[tuple[str, int], Callable[[], None]] = {}  # by plan, and the number of copied regions
        # For descriptors that a kernel makes itself. The user's allocator is a setting of the caller's thread.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=location))

    def with_drawn(self, names: Collection[str], signed: bool, draw: int = 0) -> Self:
        """Return an execution in which these tensors start with random values."""
        other = copy.copy(self)
        other.memory = self.memory.with_drawn(names, signed, draw)
        return other

    def whole_numbers(self) -> set[int]:
        """Return the call's integer arguments, and the largest value of each small integer tensor."""
        tensors = (self.memory.start[name] for name in self.memory.small)
        numbers = {int(bits(tensor).max()) for tensor in tensors if tensor.numel() and not tensor.is_floating_point()}
        return numbers | {leaf for leaf in leaves(self._snapshot.arguments).values() if type(leaf) is int}

    # What a function does in its own way

    def _launcher(self, plan: Any) -> tuple[dict[str, Any], Launcher]:
        """Return the arguments that hooks get, and a function that runs the plan."""
        [launch], tensors = plan.launches, self.memory.tensors
        if (key := (plan.name, len(self.memory.copied))) not in self._bound:
            self._bound[key] = bind_launch(launch, tensors, self._device, self._location)
        bound = self._bound[key]
        named = with_tensors({**launch.options, **launch.args}, tensors)
        named |= {"grid": (lambda _: launch.grid) if plan.grid_is_function else launch.grid, "warmup": False}
        return named, lambda _: bound()

    def _copy_written(self, plan: Any) -> None:
        """Copy the large tensors that a plan writes."""
        specs = {name: view.spec for name, view in self._snapshot.views.items()}
        for name in sorted(written_tensors(plan.launches[0], specs, self._device) & self.memory.large.keys()):
            self.memory.copy_region(self.memory.large[name])

    def read_back(self, plan: Any) -> set[str]:
        """Return the tensors that a plan reads after its last write to them."""
        tensors = self.memory.tensors
        accesses = ReadBack(tensors, self._device)
        if self._device.is_gpu:
            specs = {name: view.spec for name, view in self._snapshot.views.items()}
            for name, is_write in tensor_accesses(plan.launches[0], specs, self._device):
                accesses.note(tensors[name].data_ptr(), is_write)
        else:
            self.memory.reset()
            with watching_accesses(accesses.note):
                self.bind(plan)()
        return accesses.names

    def _split_reference(self, results: Any) -> tuple[Mapping[str, Any], Returned | None]:
        """Split a reference's result into the expected arguments and, if it says, what must be returned."""
        if not isinstance(results, Mapping) or not results:
            raise TypeError(f"reference must return the expected tensors by name, got a {type(results).__name__}")
        return results, None

    # Running

    def bind(self, plan: Any) -> Callable[..., None]:
        """Return a function that runs a plan between its hooks. Its `inspect` runs before the hook that may undo it."""
        self._protect_originals(plan)
        return self._bind(plan)

    def _protect_originals(self, plan: Any) -> None:
        if len(self.memory.copied) < len(self.memory.regions):
            self._copy_written(plan)

    def _bind(self, plan: Any) -> Callable[..., None]:
        checks, (named, run) = self.checks, self._launcher(plan)

        def call(inspect: Callable[[], None] | None = None) -> None:
            def hook(function: Callable[..., Any] | None, **more: Any) -> None:
                if function:
                    with self._read_only() if inspect else nullcontext():  # a timed run follows an inspected one
                        function(named, **more)

            if inspect:
                seed_generators(self._location, SEED)
            hook(plan.hook)
            hook(checks.pre_hook)
            try:
                run(bool(inspect))
            except Exception as error:
                self.memory.forget_writes()
                hook(checks.post_hook, exception=error)
                raise
            if inspect:
                inspect()
            hook(checks.post_hook, exception=None)

        return call

    def reference_call(self) -> Callable[[], Any]:
        reference, named = self.checks.reference, with_tensors(self._snapshot.arguments, self.memory.tensors)
        assert reference is not None

        def call() -> Any:
            with under_autocast(self.checks.autocast):
                return reference(dict(named))

        return call

    def referenced(self, fills: Mapping[str, float]) -> tuple[dict[str, torch.Tensor], dict[str, Form] | None]:
        """Run the reference. Returns its tensors as `read` would, and the forms of what must be returned if it says."""
        memory = self.memory
        memory.reset(fills)
        memory.forget_writes()
        seed_generators(self._location, SEED)
        with self._read_only():
            given = self.reference_call()()
        results, returned = self._split_reference(given)
        for name, result in results.items():
            if name not in memory.tensors:
                raise ValueError(f"reference returned {name!r}, and the call's tensors are {', '.join(memory.tensors)}")
            if (shape := getattr(result, "shape", None)) != (wanted := memory.tensors[name].shape):
                raise ValueError(f"reference returned {name} with shape {shape and (*shape,)}, expected {(*wanted,)}")
            if name in memory.large and memory.large[name].is_copied:
                memory.tensors[name].copy_(result.detach())
        values = {
            name: memory.read(name) if name in memory.large else result.detach().to(self._location).reshape(-1).clone()
            for name, result in results.items()
            if name in memory.start
        }
        values |= {name: tensor.reshape(-1).clone() for name, tensor in returned.tensors.items()} if returned else {}
        return values, returned.forms if returned else None

    def find_written_pages(self, sample: Sequence[Any], marked: Sequence[Any], probed: Collection[str]) -> None:
        """From now on, compare those pages of the large tensors that the sample or the reference writes.

        The plans in `marked` also run over markers and on drawn floats, since a run may change nothing that it writes.
        """
        memory = self.memory
        for plan in sample:
            self._protect_originals(plan)
        if not memory.copied:
            return

        def note(pages: Callable[[LargeRegion], torch.Tensor], regions: Collection[LargeRegion]) -> None:
            for region in regions:
                region.expected |= pages(region)

        for plan in sample:
            memory.reset()
            self.bind(plan)(lambda: note(LargeRegion.changed_pages, memory.copied))
        if self.checks.reference:
            self.referenced({})
            note(LargeRegion.changed_pages, memory.copied)
        floats = {name for name in probed if memory.tensors[name].is_floating_point()}
        others = [region for name, region in memory.large.items() if name not in floats]
        markable = {
            region: memory.tensors[name]
            for name, region in memory.large.items()
            if region.is_copied and region not in others
        }
        drawn = memory.with_drawn(floats & memory.small.keys(), signed=False)
        for plan in marked if markable else ():
            drawn.reset()
            for region, tensor in markable.items():
                region.mark(tensor.dtype, marker(tensor))
            self.bind(plan)(lambda: note(LargeRegion.unmarked_pages, markable))
        for region in memory.copied:
            region.choose_compared()
        memory.start |= {
            name: region.read(memory.tensors[name].dtype)
            for name, region in memory.large.items()
            if len(region.compared)
        }

    @contextmanager
    def _read_only(self) -> Iterator[None]:
        regions = self.memory.regions.values()
        try:
            with ReadOnly(regions) if regions else nullcontext():
                yield
        except WriteToOriginal:
            raise ValueError("a hook or the reference changes a large tensor that the configs only read") from None

    # The result of the last run

    def changes(self) -> tuple[dict[str, torch.Tensor], bool]:
        """Return a flat mask for each tensor that was returned or has changed, and whether other storage has."""
        masks, writes_outside = self.memory.changes()
        returned = self.returned.tensors.items()
        return masks | {
            name: tensor.new_ones(tensor.numel(), dtype=torch.bool) for name, tensor in returned
        }, writes_outside

    def read(self, name: str) -> torch.Tensor:
        """Return a flat copy of the compared part of an argument or of a returned tensor."""
        returned = self.returned.tensors
        return returned[name].reshape(-1).clone() if name in returned else self.memory.read(name)

    def shape(self, name: str) -> Sequence[int]:
        """Return the shape of the compared part of an argument or of a returned tensor."""
        return getattr(self.memory.start.get(name, self.returned.tensors.get(name)), "shape", ())

    def checksum(self) -> torch.Tensor:
        return sum((bits(tensor).sum() for tensor in self.returned.tensors.values()), self.memory.checksum())
