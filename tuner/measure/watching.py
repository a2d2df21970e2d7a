"""Watches what a run does to memory: the order of its accesses, and its writes to tensors of the program."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tuner.core.borrowed import Borrowed
from tuner.core.device import Device
from tuner.core.tensors import TensorSpec
from tuner.runtime.launches import watched_launch
from tuner.runtime.stores import tensor_accesses, written_tensors
from tuner.runtime.torch_api import DispatchMode, has_storage, operator_tensors
from tuner.runtime.triton_api.interpreter import watching_accesses
from tuner.runtime.triton_api.launching import watching_launches


class ReadBack(DispatchMode):
    """Collects in `names` the tensors that have been written, and read since their last write."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], device: Device) -> None:
        super().__init__()
        self.names, self._written, self._device = set[str](), set[str](), device
        self._spans = {
            name: range(tensor.data_ptr(), tensor.data_ptr() + TensorSpec.of(tensor).span * tensor.itemsize)
            for name, tensor in tensors.items()
        }

    def note(self, address: int, is_write: bool) -> None:
        names = {name for name, span in self._spans.items() if address in span}
        if is_write:
            self._written |= names
            self.names -= names
        else:
            self.names |= names & self._written

    @contextmanager
    def watching_function(self) -> Iterator[None]:
        """Note the accesses of torch's operators and of Triton's launches."""

        def note_launch(*call: Any) -> None:
            launch, specs, tensors = watched_launch(*call)
            for name, is_write in tensor_accesses(launch, specs, self._device):
                self.note(tensors[name].data_ptr(), is_write)

        with self, watching_launches(note_launch) if self._device.is_gpu else watching_accesses(self.note):
            yield

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        # These use only a tensor's shape or storage. The interpreter has such calls around each launch.
        if not (function.is_view or name.endswith("_like") or name.startswith(("new_", "set_"))):
            accesses = [pair for pair in operator_tensors(function, args, kwargs) if _is_plain(pair[0])]
            if len({tensor.data_ptr() for tensor, _ in accesses}) > 1 or name != "copy_":
                for tensor, is_write in sorted(accesses, key=lambda access: access[1]):
                    self.note(tensor.data_ptr(), is_write)
        return function(*args, **kwargs or {})


class ProgramWrites(DispatchMode):
    """Tells `borrowed` of each write to a tensor that is neither among the copies nor made by the run itself."""

    def __init__(self, borrowed: Borrowed, config: str, copies: Collection[torch.Tensor], device: Device) -> None:
        super().__init__()
        self._borrowed, self._config, self._device = borrowed, config, device
        self._known = {0, *map(_storage_address, copies)}

    @contextmanager
    def watching_function(self) -> Iterator[None]:
        def note_launch(*call: Any) -> None:
            launch, specs, tensors = watched_launch(*call)
            if any(_storage_address(tensor) not in self._known for tensor in tensors.values()):
                for name in written_tensors(launch, specs, self._device):
                    self._note_write(tensors[name])

        with self, watching_launches(note_launch):
            yield

    def _note_write(self, tensor: torch.Tensor) -> None:
        if (address := _storage_address(tensor)) not in self._known:
            self._known.add(address)
            self._borrowed.note_write(self._config, tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor, is_written in operator_tensors(function, args, kwargs):
            if is_written:
                self._note_write(tensor)
        result = function(*args, **kwargs or {})
        is_new = not any(returned.alias_info for returned in function._schema.returns)
        if is_new or function.overloadpacket.__name__ == "lift_fresh":  # which `torch.tensor` ends with
            results = result if isinstance(result, list | tuple) else [result]
            self._known.update(_storage_address(tensor) for tensor in results if isinstance(tensor, torch.Tensor))
        return result


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and has_storage(tensor)


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_plain(tensor) else 0
