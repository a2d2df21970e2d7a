"""The program's own memory that a tuning changes in place, and must give back as it was."""

from collections import Counter
from collections.abc import Mapping

import torch


class Borrowed:
    """`tensors` are those behind the addresses among a call's arguments. Others are noted as a function writes them."""

    def __init__(self, tensors: Mapping[str, torch.Tensor] | None = None) -> None:
        self.tensors = dict(tensors or {})
        self.originals = {name: tensor.clone() for name, tensor in self.tensors.items()}
        self._restored = [(self.tensors[name], original) for name, original in self.originals.items()]
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor] | None] = {}  # by address; None once it is restored
        self._writes: Counter[tuple[str, int]] = Counter()

    def note_write(self, config: str, tensor: torch.Tensor) -> None:
        """Say, once in a run, that a config is about to write a tensor that is older than the run.

        It is restored only if a second run writes it too. What is written once is a table that is filled on first use,
        and the function remembers that it has done so.
        """
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self._saved:
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._saved[address] = memory, memory.clone()
        self._writes[config, address] += 1
        if self._writes[config, address] > 1 and (saved := self._saved[address]):
            self._saved[address] = None
            self._restored.append(saved)

    def restore(self) -> None:
        for memory, original in reversed(self._restored):
            memory.copy_(original)
