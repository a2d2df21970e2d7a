"""Find the tensors that a launch may write, from the stores in its TTIR. If in doubt, a tensor counts as written."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tuner.core.device import Device
from tuner.core.plan import Buffer, Launch
from tuner.core.tensors import TensorSpec
from tuner.runtime.arguments import leaves
from tuner.runtime.triton_api.binary import Binary, IrOperation

_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_STORES = ("store", "atomic", "scatter", "descriptor_reduce")  # these write through their first operand
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")
_KNOWN_DIALECTS = ("tt.", "arith.", "math.", "scf.", "ub.", "builtin.")

_known: dict[Hashable, list[bool] | None] = {}


def written_tensors(launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> set[str]:
    """Return the names of the tensors that a launch may write: all if there is no TTIR (the interpreter, Gluon)."""
    names = [leaf.name for leaf in leaves(launch.args).values() if isinstance(leaf, Buffer)]
    if not device.is_gpu:
        return set(names)
    binary = Binary(launch, specs, device)
    if binary.key not in _known:
        ttir = binary.ttir()
        _known[binary.key] = ttir and _are_written(*ttir)
    flags = _known[binary.key]
    if flags is None or len(flags) != len(names):
        return set(names)
    return {name for name, flag in zip(names, flags, strict=True) if flag}


def _are_written(pointers: Sequence[int], operations: Sequence[IrOperation]) -> list[bool]:
    origins: dict[Hashable, list[Hashable]] = defaultdict(list)  # the values that each is computed from
    written: list[Hashable] = []
    for operation in operations:
        if operation.name in _OPAQUE or not operation.name.startswith(_KNOWN_DIALECTS):
            written += operation.operands
        elif any(word in operation.name for word in _STORES):
            written += operation.operands[:1]
        elif operation.carried:
            # A loop's or a branch's operands, block arguments, yields and results correspond when counted from the end.
            for values in (operation.operands, operation.results, *operation.carried):
                for place, value in enumerate(reversed(values)):
                    origins[id(operation), place].append(value)
            for values in (operation.results, *operation.carried[::2]):
                for place, value in enumerate(reversed(values)):
                    origins[value].append((id(operation), place))
        elif operation.name not in _LOADS:
            for value in operation.results:
                origins[value] += operation.operands
    reached = set(written)
    while written:
        new = set(origins[written.pop()]) - reached
        reached |= new
        written += new
    return [pointer in reached for pointer in pointers]
