"""A region that is too large to be copied for each comparison, such as a KV cache.

Configs that only read it run on the original. For those that write it there is one copy, and only the pages that they
change are compared and restored.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from tuner.measure.guarded import GUARD, GUARD_BYTES, checksum
from tuner.measure.inputs import Mismatch
from tuner.runtime.torch_api import DispatchMode, operator_tensors

COMPARED_SHARE = 4  # at most `large_bytes / COMPARED_SHARE` bytes are compared
_PAGE = 4096
_CHUNK = 2**16  # pages that are scanned at a time


class NoMemoryForCopy(Exception):
    """Raised when a written region's copy does not fit. Only that config fails, since another may only read it."""


class LargeRegion:
    """A large region of memory. `original` holds its bytes as the call found them, and launches get `memory`."""

    def __init__(self, original: torch.Tensor, most_compared: int) -> None:
        self.original = self.memory = original
        self._checksum, self._most = checksum(original), most_compared // _PAGE
        self.is_copied = False
        self.compared = torch.empty(0, dtype=torch.int64, device=original.device)  # the compared pages' numbers

    def is_intact(self) -> bool:
        return bool(checksum(self.original) == self._checksum)

    def copy(self, name: str) -> None:
        original, start = self.original, GUARD_BYTES + int(self.original.storage_offset())
        end = start + len(original)
        try:
            work = torch.empty((end + GUARD_BYTES) // _PAGE + 1, _PAGE, dtype=torch.uint8, device=original.device)
        except torch.OutOfMemoryError:
            raise NoMemoryForCopy(
                f"it writes {name}, and a copy of its {len(original) >> 20:,} MiB does not fit"
            ) from None
        flat, self._pages = work.view(-1), work.view(torch.int64)
        self.memory, self._guards, self.is_copied = flat[start:end], (flat[:start], flat[end:]), True
        self._whole = slice(-(-start // _PAGE), end // _PAGE)  # the pages that have no guard in them
        inside = original[self._whole.start * _PAGE - start : self._whole.stop * _PAGE - start]
        self._original_pages = inside.view(torch.int64).view(-1, _PAGE // 8)
        self._written = torch.zeros(len(work), dtype=torch.bool, device=work.device)  # pages that any run wrote
        self.expected = self._written.clone()  # pages that the sample of configs wrote
        self.forget_writes()
        self.reset()
        self._ends = [self._whole.start - 1, self._whole.stop]
        self._original_ends = self._pages[self._ends]

    def forget_writes(self) -> None:
        """Make the next `reset` restore the whole region, since any page may have changed."""
        self._to_restore: tuple[torch.Tensor, torch.Tensor] | None = None
        self._are_few = int(self._written.sum()) <= self._most

    def reset(self) -> None:
        if self._to_restore:
            self._pages.index_copy_(0, *self._to_restore)
            return
        self.memory.copy_(self.original)
        self._restore_guards()
        if self._are_few:
            numbers = self._written.nonzero()[:, 0]
            self._to_restore = numbers, self._pages[numbers]

    def changed_pages(self) -> torch.Tensor:
        """Return a mask of the pages that differ from the original. Raises `Mismatch` if a guard was overwritten."""
        if any((guard != GUARD).any() for guard in self._guards):
            self.forget_writes()
            raise Mismatch("it writes outside the storage of its tensors")
        changed = self._differing(self._original_pages)
        changed[self._ends] = (self._pages[self._ends] != self._original_ends).any(1)
        if (changed & ~self._written).any():
            self._written |= changed
            self.forget_writes()
        return changed

    def mark(self, dtype: torch.dtype, value: float) -> None:
        """Fill the whole copy with a value, so that a write shows even if it stores what the original holds."""
        self._pages.view(dtype).fill_(value)
        self._mark = self._pages[0].clone()
        self.forget_writes()

    def unmarked_pages(self) -> torch.Tensor:
        return self._differing(self._mark.expand_as(self._original_pages))

    def choose_compared(self) -> None:
        """Choose the pages to compare: the expected ones or, if too many, those at both ends and a random sample."""
        self._written |= self.expected
        self.forget_writes()
        self.reset()
        self.compared = numbers = self.expected.nonzero()[:, 0]
        if len(numbers) > self._most:
            order, end = torch.rand(len(numbers), generator=torch.Generator().manual_seed(0)), self._most // 8
            order[:end] = order[-end:] = -1
            self.compared = numbers[order.argsort()[: self._most].sort().values.to(numbers.device)]

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        """Return a copy of the compared pages, with a row for each."""
        return self._pages[self.compared].view(dtype)

    def fill(self, dtype: torch.dtype, value: float) -> None:
        """Fill the compared pages with a value, and restore the guards."""
        page = torch.full((_PAGE // dtype.itemsize,), value, dtype=dtype, device=self._pages.device)
        self._pages[self.compared] = page.view(torch.int64)
        self._restore_guards()

    def _differing(self, others: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros_like(self._written)
        parts = (tensor.split(_CHUNK) for tensor in (self._pages[self._whole], others, mask[self._whole]))
        for pages, other, found in zip(*parts, strict=True):
            torch.any(pages != other, 1, out=found)
        return mask

    def _restore_guards(self) -> None:
        for guard in self._guards:
            guard.fill_(GUARD)


class WriteToOriginal(BaseException):
    def __init__(self, region: LargeRegion) -> None:
        self.region = region


class ReadOnly(DispatchMode):
    """Raises `WriteToOriginal` before torch changes a tensor that is the caller's own."""

    def __init__(self, regions: Collection[LargeRegion]) -> None:
        super().__init__()
        self._regions = {region.original.untyped_storage().data_ptr(): region for region in regions}

    def check(self, written: Iterable[torch.Tensor]) -> None:
        for tensor in written:
            if region := self._regions.get(tensor.untyped_storage().data_ptr()):
                raise WriteToOriginal(region)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check(tensor for tensor, is_written in operator_tensors(function, args, kwargs) if is_written)
        return function(*args, **kwargs or {})
