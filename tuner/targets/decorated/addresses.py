"""Finds raw addresses among a kernel's arguments. The memory behind them cannot be copied to a worker."""

import bisect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.runtime.arguments import leaves

_LEAST_ADDRESS = 2**32


def foreign_memory(arguments: Mapping[str, Any]) -> str | None:
    """Return why the kernel may reach memory outside its tensors, as through a grouped matmul's pointers, or None."""
    for name, leaf in leaves(arguments).items():
        if not isinstance(leaf, torch.Tensor) and hasattr(leaf, "data_ptr"):
            return f"{name} is a {type(leaf).__name__}, which cannot be copied"
        if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int64, torch.uint64) and leaf.numel():
            leaf = int(leaf.view(torch.int64).max())
        if type(leaf) is int and leaf >= _LEAST_ADDRESS and _is_mapped(leaf):
            return f"{name} holds an address, and the memory behind it is neither copied nor compared"
    return None


def _is_mapped(address: int) -> bool:
    """Return whether an address is mapped in this process. That includes CUDA's, which share its address space."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    bounds = [int(bound, 16) for line in lines for bound in line.split(maxsplit=1)[0].split(b"-")]
    return bisect.bisect(bounds, address) % 2 == 1
