"""Whether a call's memory can be copied at all."""

import bisect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.core.device import Device
from tuner.runtime.arguments import leaves
from tuner.tuning.run import INTERPRETER_BYTES

_COPIES = 5  # the pristine one, the one to run on, their difference, and two configs' results
_WORKER_BYTES = 2**30  # a CUDA context, and what flushes L2
_LEAST_ADDRESS = 2**32


class NotEnoughMemory(Exception):
    """The copies do not fit. The message says how much they need."""


def make_room(size: int, device: Device, location: torch.device) -> None:
    """Raise `NotEnoughMemory` unless tuning fits, if need be after torch has given back what it holds in reserve."""
    needed = _COPIES * size + _WORKER_BYTES
    if not device.is_gpu:
        if size > 8 * INTERPRETER_BYTES:
            raise NotEnoughMemory(f"its tensors take {size >> 20:,} MiB, too much for the interpreter")
    elif torch.cuda.mem_get_info(location)[0] < needed:
        torch.cuda.empty_cache()
        if (free := torch.cuda.mem_get_info(location)[0]) < needed:
            raise NotEnoughMemory(f"the copies of its tensors need {needed >> 20:,} MiB, and {free >> 20:,} are free")


def foreign_memory(arguments: Mapping[str, Any]) -> str | None:
    """Why the kernel may reach memory that is not among its tensors, as a grouped matmul does through a table."""
    for name, leaf in leaves(arguments).items():
        if not isinstance(leaf, torch.Tensor) and hasattr(leaf, "data_ptr"):
            return f"{name} is a {type(leaf).__name__}, which cannot be copied"
        if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int64, torch.uint64) and leaf.numel():
            leaf = int(leaf.view(torch.int64).max())
        if type(leaf) is int and leaf >= _LEAST_ADDRESS and _is_mapped(leaf):
            return f"{name} holds an address, and the memory behind it is neither copied nor compared"
    return None


def _is_mapped(address: int) -> bool:
    """CUDA reserves its addresses in the process's own space, so they are listed too."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    bounds = [int(bound, 16) for line in lines for bound in line.split(maxsplit=1)[0].split(b"-")]
    return bisect.bisect(bounds, address) % 2 == 1
