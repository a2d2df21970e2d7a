"""Finds the addresses among a call's arguments, and the tensors behind them, which cannot be copied to a worker."""

import bisect
import gc
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.runtime.arguments import leaves
from tuner.runtime.torch_api import PLAIN_TENSORS, has_storage

_LEAST_ADDRESS = 2**32


def foreign_memory(arguments: Mapping[str, Any]) -> str | None:
    """Return why a kernel may reach memory outside its tensors, as a grouped matmul does through a table, or None."""
    for name, leaf, _ in _addresses(arguments):
        if not isinstance(leaf, torch.Tensor | int):
            return f"{name} is a {type(leaf).__name__}, which cannot be copied"
        return f"{name} holds an address"
    return None


def tensors_behind(arguments: Mapping[str, Any], location: torch.device) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the whole storage behind each address as a flat tensor, and the arguments whose memory no tensor has."""
    tensors = (value for value in gc.get_objects() if type(value) in PLAIN_TENSORS and value.device == location)
    owners = {
        tensor.untyped_storage().data_ptr(): tensor
        for tensor in sorted(tensors, key=torch.Tensor.is_floating_point)
        if tensor.layout == torch.strided and has_storage(tensor) and tensor.numel()
    }
    starts, found, unknown = sorted(owners), dict[int, str](), []
    for name, _, addresses in _addresses(arguments):
        for number, address in enumerate(addresses):
            start = starts[at - 1] if (at := bisect.bisect(starts, address)) else None
            if start and address < start + owners[start].untyped_storage().nbytes():
                found.setdefault(start, f"the tensor at address {number} of {name}")
            else:
                unknown.append(name)
    whole = {name: owners[start].new_empty(0).set_(owners[start].untyped_storage()) for start, name in found.items()}
    return whole, unknown


def _addresses(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[int]]]:
    """Yield the name and the value of each argument that holds addresses, with those addresses."""
    for name, leaf in leaves(arguments).items():
        if not isinstance(leaf, torch.Tensor) and hasattr(leaf, "data_ptr"):
            yield name, leaf, [leaf.data_ptr()]
        elif isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int64, torch.uint64) and leaf.numel():
            if _mapped([int((values := leaf.view(torch.int64)).max())]):
                yield name, leaf, _mapped(values[values >= _LEAST_ADDRESS].tolist())
        elif type(leaf) is int and _mapped([leaf]):
            yield name, leaf, [leaf]


def _mapped(numbers: list[int]) -> list[int]:
    """Return the numbers that are addresses in this process. CUDA reserves its addresses in the process's space too."""
    if max(numbers) < _LEAST_ADDRESS:
        return []
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    bounds = [int(bound, 16) for line in lines for bound in line.split(maxsplit=1)[0].split(b"-")]
    return [number for number in numbers if bisect.bisect(bounds, number) % 2]
