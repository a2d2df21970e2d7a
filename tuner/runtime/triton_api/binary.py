"""Specialise, compile and load the binary that a launch needs."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tuner.core.code import digest
from tuner.core.device import Device
from tuner.core.plan import Launch
from tuner.core.tensors import TensorSpec
from tuner.runtime.arguments import with_tensors
from tuner.runtime.triton_api.compiler import Source, load_driver
from tuner.runtime.triton_api.kernels import is_kernel
from tuner.runtime.triton_api.launching import direct_launch

# Triton unloads a kernel that is no longer referenced, even if a CUDA graph still launches it.
_loaded: dict[tuple[Any, int], Any] = {}


@dataclass(frozen=True)
class _Pointer:
    """A stand-in for a tensor, with only what Triton reads when it specialises a kernel."""

    spec: TensorSpec

    @property
    def dtype(self) -> Any:
        return self.spec.dtype

    def data_ptr(self) -> int:
        return self.spec.alignment

    def ptr_range(self) -> int:
        return self.spec.span * self.spec.dtype.itemsize


class IrOperation(NamedTuple):
    """One TTIR operation, with its values given by their ids."""

    name: str
    operands: list[int]
    results: list[int]
    carried: list[list[int]]  # for each of its blocks: the arguments, then the operands of the last operation


class Binary:
    """A launch, specialised as Triton would for tensors like `specs`. Launches with one `key` share a binary."""

    def __init__(self, launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> None:
        self._kernel = launch.kernel
        self._target = GPUTarget(device.backend, device.arch, device.warp_size)
        # Triton's own default for fused multiply-adds changes between versions.
        self._options = {"enable_fp_fusion": True, **launch.options}
        arguments = with_tensors(launch.args, {name: _Pointer(spec) for name, spec in specs.items()})
        positional, parameters = [], self._kernel.signature.parameters
        if any(param.kind is param.VAR_POSITIONAL for param in parameters.values()):
            *before, rest = (
                arguments.pop(name) for name, param in parameters.items() if param.kind < param.KEYWORD_ONLY
            )
            positional = [*before, *rest]
        self._bound, self._specialisation, _ = _binder(self._kernel, self._target)(*positional, **arguments)
        # Two functions can print alike, so those passed as arguments stand in the key as themselves.
        functions = (self._kernel, *filter(is_kernel, launch.args.values()))
        self.key = (functions, repr(self._specialisation), repr(sorted(self._options.items())))

    @property
    def name(self) -> str:
        """A digest that identifies the binary like `key`, but is the same in every process."""
        functions, *rest = self.key
        return digest(repr([*(function.cache_key for function in functions), *rest]))

    @property
    def source(self) -> Source:
        _, signature, constants, attributes = self._kernel._pack_args(
            make_backend(self._target), dict(self._options), self._bound, self._specialisation, self._options
        )
        return Source(self._kernel, signature, constants, attributes, self._options, self._target)

    def compile(self) -> Any:
        return self.source.compile()

    def ttir(self) -> tuple[list[int], list[IrOperation]] | None:
        """Return the ids of the pointer and descriptor arguments in order, and all operations, or None with no TTIR."""
        compiled, context = self.compile(), ir.context()
        if "ttir" not in compiled.asm:
            return None
        ir.load_dialects(context)
        make_backend(self._target).load_dialects(context)
        with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:
            file.write(compiled.asm["ttir"])
            file.flush()
            module = ir.parse_mlir_module(file.name, context)
        operations: list[IrOperation] = []
        blocks: dict[int, dict[int, list[list[int]]]] = {}  # by region

        def visit(op: Any) -> None:  # `walk` visits an operation after those nested in it
            operands = [op.get_operand(at).id() for at in range(op.get_num_operands())]
            results = [op.get_result(at).id() for at in range(op.get_num_results())]
            inside = (blocks.get(op.get_region(at).id(), {}) for at in range(op.get_num_regions()))
            carried = [values for region in inside for pair in region.values() for values in pair]
            operations.append(IrOperation(op.get_name(), operands, results, carried))
            if block := op.get_block():
                arguments = [block.get_argument(at).id() for at in range(block.get_num_arguments())]
                blocks.setdefault(block.get_parent().id(), {})[block.id()] = [arguments, operands]

        module.walk(visit)
        entry = module.get_function(module.get_entry_func_name())
        arguments = map(entry.args, range(entry.get_num_args()))
        pointers = [arg.id() for arg in arguments if str(arg.get_type()).startswith(("!tt.ptr", "!tt.tensordesc"))]
        return pointers, [op for op in operations if op.name not in ("tt.func", "builtin.module")]

    def resources(self, index: int) -> tuple[int, int, int]:
        """Return the registers, spills and bytes of shared memory used on GPU `index`, which must be current."""
        compiled = self.loaded(index)
        return compiled.n_regs, compiled.n_spills, compiled.metadata.shared

    def load(self, index: int, grid: tuple[int, ...]) -> tuple[Callable[..., None], list[Any], dict[str, int]]:
        """Load the binary onto GPU `index`, which must be current.

        Returns a function, its arguments, and the positions among them that the caller fills in: one
        for each kernel parameter, by name, and the stream's under "".
        """
        run, fixed = direct_launch(self.loaded(index))
        head = [*(*grid, 1, 1)[:3], None, *fixed]
        positions = {"": 3} | {name: len(head) + at for at, name in enumerate(self._bound)}
        return run, [*head, *self._bound.values()], positions

    def loaded(self, index: int) -> Any:
        if (self.key, index) not in _loaded:
            compiled = self.compile()
            load_driver()
            direct_launch(compiled)  # Triton raises only at the first load of a binary that is too large
            _loaded.setdefault((self.key, index), compiled)
        return _loaded[self.key, index]


@functools.cache
def _binder(kernel: JITFunction, target: GPUTarget) -> Callable[..., Any]:
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
