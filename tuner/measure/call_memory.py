"""The copies of one call's tensors that configs run on, and what a run has changed in them."""

import copy
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.snapshot import ALIGNMENT, Region, Snapshot
from tuner.core.tensors import TensorSpec
from tuner.measure.guarded import GUARD, GUARD_BYTES, bits, checksum, guard_bytes, spread_exponents
from tuner.measure.inputs import Mismatch, WrongResult
from tuner.measure.large import COMPARED_SHARE, LargeRegion
from tuner.measure.regions import build_region, fill_region, tensor_in
from tuner.measure.snapshot import large_bytes, large_regions


class CallMemory:
    """Holds two copies of the small tensors: one that stays as the call found it, and one to run on.

    `tensors` are what a launch gets. `start` has the values to compare with: those of each small tensor, and the
    compared pages of each large one. `small` has the small tensors as they are now, and `large` the others' regions.
    """

    def __init__(self, snapshot: Snapshot, checks: Checks, device: Device, location: torch.device) -> None:
        self.snapshot, self.borrowed, self._location = snapshot, snapshot.borrowed, location
        most = large_bytes(device) // COMPARED_SHARE
        self.regions = {
            at: LargeRegion(build_region(snapshot, at, location), most)
            for at in large_regions(snapshot, checks, device)
        }
        views = snapshot.views.items()
        self.large = {name: self.regions[view.region] for name, view in views if view.region in self.regions}
        self._original = self._small_regions()
        self.start = self._small(self._original) | self.borrowed.originals
        for name in self.start.keys() & checks.reset_to_zero:
            self.start[name].zero_()
        self._checksum, self._work = checksum(self._original), self._original.clone()
        self.small = self._small(self._work) | self.borrowed.tensors
        self.tensors = {
            name: tensor_in(
                self.large[name].memory if name in self.large else self._work[self._places[view.region]], view
            )
            for name, view in views
        } | self.borrowed.tensors
        filled = {
            view.region
            for name, view in views
            if view.region is not None
            and name in self.small
            and _fills(self.small[name], snapshot.regions[view.region])
        }
        self._with_gaps = [at for at in self._places if at is not None and at not in filled]

    def aliases(self, names: Collection[str]) -> set[str]:
        """Return the tensors that overlap any of these."""
        spans = {
            name: (tensor.data_ptr(), tensor.data_ptr() + TensorSpec.of(tensor).span * tensor.itemsize)
            for name, tensor in self.tensors.items()
        }
        return {
            name
            for name, (start, end) in spans.items()
            if any(start < spans[other][1] and spans[other][0] < end for other in names)
        }

    def _small_regions(self) -> torch.Tensor:
        """Lay the small regions out in one buffer, with guards between them."""
        self._places: dict[int | None, slice] = {None: slice(0, 0)}
        self._guards, used = [], 0
        for at, region in enumerate(self.snapshot.regions):
            if at not in self.regions:
                start = used + GUARD_BYTES + (region.misalignment - used) % ALIGNMENT
                self._guards.append(slice(used, start))
                self._places[at] = slice(start, used := start + region.size)
        self._guards.append(slice(used, size := used + GUARD_BYTES + -used % ALIGNMENT))
        memory = guard_bytes(size, self._location)
        for number, place in self._places.items():
            if number is not None:
                fill_region(memory[place], self.snapshot, number)
        return memory

    def with_drawn(self, names: Collection[str], signed: bool, draw: int = 0) -> Self:
        """Return a memory in which these tensors start with random values. The two share the copy to run on.

        Each `draw` above 0 gives other values, which also differ widely in size.
        """
        other = copy.copy(self)
        other._original = self._original.clone()
        other.start = self.start | self._small(other._original)
        other.start |= {name: self.start[name].clone() for name in self.borrowed.tensors}
        for name in names:
            seed = zlib.crc32(name.encode()) + draw  # alike in every worker
            random = torch.Generator(self._location).manual_seed(seed)
            values = torch.randn(other.start[name].shape, device=self._location, generator=random)
            values = spread_exponents(values, random) if draw else values
            other.start[name].copy_(values if signed else values.abs_())
        other._checksum = checksum(other._original)
        return other

    def reset(self, fills: Mapping[str, float] | None = None) -> None:
        """Restore the starting values, and then fill the tensors in `fills`."""
        self._work.copy_(self._original)
        self.borrowed.restore()
        for name, tensor in self.borrowed.tensors.items():
            tensor.copy_(self.start[name])
        for region in self.copied:
            region.reset()
        for name, value in (fills or {}).items():
            if name in self.large:
                self.large[name].fill(self.tensors[name].dtype, value)
            else:
                self.small[name].fill_(value)

    def restorer(self, names: Collection[str]) -> Callable[[], None]:
        """Return a function that restores the starting values of these tensors alone."""
        views = self.snapshot.views
        places = {views[name].region for name in names if name in views and name not in self.large}
        pairs = [(self._work[self._places[at]], self._original[self._places[at]]) for at in places]
        pairs += [(tensor, self.start[name]) for name, tensor in self.borrowed.tensors.items() if name in names]
        regions = {self.large[name] for name in names if name in self.large and self.large[name].is_copied}

        def restore() -> None:
            for tensor, values in pairs:
                tensor.copy_(values)
            for region in regions:
                region.reset()

        return restore

    def changes(self) -> tuple[dict[str, torch.Tensor], bool]:
        """Return a flat mask for each tensor that has changed, and whether the storage outside the tensors has.

        A page of a large tensor that the sample leaves alone counts as outside. A changed guard raises `Mismatch`.
        """
        elsewhere = [region.changed_pages() & ~region.expected for region in self.copied]
        elsewhere += map(self._changed_gaps, self._with_gaps)
        masks = {
            name: bits(self.small[name] if name in self.small else self.read(name).view_as(start)) != bits(start)
            for name, start in self.start.items()
        }
        guards = torch.cat([self._work[guard] for guard in self._guards])
        writes_guards, *flags = torch.stack(
            [part.any() for part in (guards != GUARD, *masks.values(), *elsewhere)]
        ).tolist()
        changed, writes_outside = flags[: len(masks)], any(flags[len(masks) :])
        if writes_guards:
            raise Mismatch("it writes outside the storage of its tensors")
        flat = {name: mask.reshape(-1) for (name, mask), flag in zip(masks.items(), changed, strict=True) if flag}
        return flat, writes_outside

    def _changed_gaps(self, region: int) -> torch.Tensor:
        """Return a mask of the changed bytes of a small region that belong to none of its tensors."""
        place = self._places[region]
        aligned = slice(place.start - (lead := place.start % ALIGNMENT), place.stop)
        differences = (self._work[aligned] != self._original[aligned])[lead:]
        for view in self.snapshot.views.values():
            if view.region == region:
                tensor_in(differences.view(torch.uint8), view, stored=True, as_bits=True).zero_()
        return differences

    def read(self, name: str) -> torch.Tensor:
        """Return a flat copy of the compared part of a tensor, as it is now."""
        if name in self.large:
            return self.large[name].read(self.tensors[name].dtype).view(-1)
        return self.small.get(name, self._work[:0]).reshape(-1).clone()

    def checksum(self) -> torch.Tensor:
        large = (region.read(torch.int64) for region in self.copied)
        return sum((part.sum() for part in (*large, *map(bits, self.borrowed.tensors.values()))), checksum(self._work))

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Raise `WrongResult` on leaving if the originals have changed, since the worker cannot go on then."""
        try:
            yield
        finally:
            is_intact = checksum(self._original) == self._checksum
            if not (is_intact and all(map(LargeRegion.is_intact, self.regions.values()))):
                raise WrongResult("it writes far outside its tensors")

    def _small(self, memory: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the small tensors as they lie in `memory`, with each broadcast dim counted once."""
        views = ((name, view) for name, view in self.snapshot.views.items() if name not in self.large)
        return {name: tensor_in(memory[self._places[view.region]], view, stored=True) for name, view in views}

    # The large tensors

    @property
    def copied(self) -> list[LargeRegion]:
        return [region for region in self.regions.values() if region.is_copied]

    def copy_region(self, region: LargeRegion) -> None:
        """Give later runs a copy of a large region, in the place of the caller's own memory."""
        if not region.is_copied:
            region.copy(next(name for name, other in self.large.items() if other is region))
            views = self.snapshot.views
            self.tensors.update({name: tensor_in(other.memory, views[name]) for name, other in self.large.items()})

    def forget_writes(self) -> None:
        """Make the next reset restore every page of the large copies."""
        for region in self.copied:
            region.forget_writes()


def _fills(tensor: torch.Tensor, region: Region) -> bool:
    """Return whether each byte of a region belongs to an element of this tensor."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes == region.size and tensor.permute(by_stride).is_contiguous()
