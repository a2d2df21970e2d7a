"""Builds a snapshot's regions in a worker, from the caller's bytes or from random floats and saved values."""

import zlib

import torch

from tuner.core.snapshot import FilePart, GpuMemory, Snapshot, View
from tuner.core.tensors import stored_shape
from tuner.measure.guarded import INTEGERS
from tuner.runtime.ipc import open_shared

_CHUNK = 2**26  # elements that are drawn at a time
_DEVIATIONS = 7  # standard deviations between the minimum and the maximum of a few thousand normal values


def tensor_in(memory: torch.Tensor, view: View, *, stored: bool = False, as_bits: bool = False) -> torch.Tensor:
    """Return a tensor that views a region's bytes. With `stored`, each broadcast dim counts once."""
    spec, size = view.spec, view.spec.dtype.itemsize
    typed = memory[view.offset : view.offset + spec.span * size].view(INTEGERS[size] if as_bits else spec.dtype)
    return typed.as_strided(stored_shape(spec) if stored else spec.shape, view.strides)


def build_region(snapshot: Snapshot, at: int, location: torch.device) -> torch.Tensor:
    size, misalignment, source = snapshot.regions[at]
    if isinstance(source, GpuMemory):
        return open_shared(source, size, location)
    memory = torch.empty(misalignment + size, dtype=torch.uint8, device=location)[misalignment:]
    fill_region(memory, snapshot, at, is_large=True)
    return memory


def build_tensors(snapshot: Snapshot, location: torch.device) -> dict[str, torch.Tensor]:
    """Build one copy of each of a snapshot's tensors, with no guards."""
    regions = {at: build_region(snapshot, at, location) for at in range(len(snapshot.regions))}
    nothing = torch.empty(0, dtype=torch.uint8, device=location)
    return {
        name: tensor_in(nothing if view.region is None else regions[view.region], view)
        for name, view in snapshot.views.items()
    }


def fill_region(memory: torch.Tensor, snapshot: Snapshot, at: int, *, is_large: bool = False) -> None:
    """Fill memory with a region's contents. Random values are seeded, so every worker gets the same ones."""
    if isinstance(source := snapshot.regions[at].source, FilePart):
        file = torch.from_file(source.path, True, source.offset + len(memory), dtype=torch.uint8, device="cpu")
        memory.copy_(file[source.offset :])
        return
    if isinstance(source, GpuMemory):
        memory.copy_(original := open_shared(source, len(memory), memory.device))
        torch.cuda.synchronize(original.device)  # it is closed on return, so no config can reach it
        return
    views = {name: view for name, view in snapshot.views.items() if view.region == at}
    floats = [name for name, view in views.items() if view.spec.dtype.is_floating_point]
    memory.zero_()
    for name in floats[: 1 if is_large else None]:
        bounds = snapshot.ranges.get(name)
        # A constant large tensor gets random values. A small one need not, since it is verified on other values too.
        if is_large and bounds and bounds[0] == bounds[1]:
            bounds = None
        random, dtype = torch.Generator(memory.device).manual_seed(zlib.crc32(name.encode())), views[name].spec.dtype
        if name == floats[0]:  # the first also fills the storage around the tensors
            lead = views[name].offset % dtype.itemsize
            parts = memory[lead : len(memory) - (len(memory) - lead) % dtype.itemsize].view(dtype).split(_CHUNK)
        else:
            parts = (tensor_in(memory, views[name], stored=True),)
        for part in parts:
            part.copy_(_drawn(part, bounds, random))
    if snapshot.values and views:
        from safetensors import safe_open

        with safe_open(snapshot.values, "pt") as saved:
            for name in sorted(views.keys() & saved.keys(), key=lambda name: name not in floats):
                tensor_in(memory, views[name], stored=True, as_bits=True).copy_(saved.get_tensor(name))


def _drawn(like: torch.Tensor, bounds: tuple[float, float] | None, random: torch.Generator) -> torch.Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32) if like.itemsize > 1 else torch.float32
    values = torch.randn(like.shape, dtype=dtype, device=like.device, generator=random)
    if bounds is None:
        return values
    least, most = bounds
    return values.mul_(most / _DEVIATIONS - least / _DEVIATIONS).add_(least / 2 + most / 2).clamp_(least, most)
