"""Find the tensors that a launch may write, from the stores in its TTIR. If in doubt, a tensor counts as written."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tuner.core.code import device_code
from tuner.core.device import Device
from tuner.core.plan import Buffer, Launch
from tuner.core.tensors import TensorSpec
from tuner.runtime.arguments import leaves
from tuner.runtime.triton_api.binary import Binary, IrOperation

_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_STORES = ("store", "atomic", "scatter", "descriptor_reduce")  # these write through their first operand
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")
_KNOWN_DIALECTS = ("tt.", "arith.", "math.", "scf.", "ub.", "builtin.")


class _Access(NamedTuple):
    """One load or store in a kernel's TTIR."""

    is_write: bool
    pointers: list[int]  # the positions, among the kernel's pointer arguments, that its address is computed from
    is_cast: bool  # its address has been an integer, and so may be any


_known: dict[Hashable, tuple[int, list[_Access]] | None] = {}  # by binary: its number of pointers, and its accesses


def written_tensors(launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> set[str]:
    """Return the names of the tensors that a launch may write: all if there is no TTIR (the interpreter, Gluon)."""
    return {name for name, is_write in tensor_accesses(launch, specs, device) if is_write}


def tensor_accesses(launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> list[tuple[str, bool]]:
    """Return the tensor of each load and store in the order of the code, and whether it is a store."""
    names = _tensor_names(launch)
    if (accesses := _accesses(launch, specs, device)) is None:
        return [(name, True) for name in names]
    return [(names[at], access.is_write) for access in accesses for at in access.pointers]


def writes_through_addresses(launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> bool:
    """Return whether a launch may write memory that it was given only the address of, as in a table of pointers."""
    if (accesses := _accesses(launch, specs, device)) is None:
        return "pointer_type" in device_code(launch.kernel).triton_names
    return any(access.is_write and access.is_cast for access in accesses)


def _tensor_names(launch: Launch) -> list[str]:
    return [leaf.name for leaf in leaves(launch.args).values() if isinstance(leaf, Buffer)]


def _accesses(launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> list[_Access] | None:
    if not device.is_gpu:
        return None
    binary = Binary(launch, specs, device)
    if binary.key not in _known:
        ttir = binary.ttir()
        _known[binary.key] = ttir and (len(ttir[0]), list(_find_accesses(*ttir)))
    known = _known[binary.key]
    return known[1] if known and known[0] == len(_tensor_names(launch)) else None


def _find_accesses(pointers: Sequence[int], operations: Sequence[IrOperation]) -> Iterator[_Access]:
    origins: dict[Hashable, list[Hashable]] = defaultdict(list)  # the values that each is computed from
    addresses: list[tuple[bool, Sequence[Hashable]]] = []
    for operation in operations:
        if operation.name in _OPAQUE or not operation.name.startswith(_KNOWN_DIALECTS):
            addresses.append((True, operation.operands))
        elif any(word in operation.name for word in _STORES):
            addresses.append((True, operation.operands[:1]))
            continue
        elif operation.name in _LOADS:
            addresses.append((False, operation.operands[:1]))
            continue
        elif operation.carried:
            _link_carried_values(operation, origins)
            continue
        for value in operation.results:
            origins[value] += operation.operands
    casts = {value for operation in operations if operation.name == "tt.int_to_ptr" for value in operation.results}
    for is_write, operands in addresses:
        reached, waiting = set(operands), list(operands)
        while waiting:
            new = set(origins[waiting.pop()]) - reached
            reached |= new
            waiting += new
        positions = [at for at, pointer in enumerate(pointers) if pointer in reached]
        yield _Access(is_write, positions, not reached.isdisjoint(casts))


def _link_carried_values(operation: IrOperation, origins: dict[Hashable, list[Hashable]]) -> None:
    """Link the operands, block arguments, yields and results of a loop or a branch, which correspond from the end."""
    for values in (operation.operands, operation.results, *operation.carried):
        for place, value in enumerate(reversed(values)):
            origins[id(operation), place].append(value)
    for values in (operation.results, *operation.carried[::2]):
        for place, value in enumerate(reversed(values)):
            origins[value].append((id(operation), place))
    if operation.name == "scf.for":  # the loop's variable comes from its bounds and its step
        origins[operation.carried[0][0]] += operation.operands[:3]
