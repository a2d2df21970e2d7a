"""Stop a compile once its shared memory is known to exceed the GPU's, which saves five sixths of the compile."""

import tempfile
from contextlib import suppress
from typing import Any, NamedTuple
from unittest.mock import patch

from triton._C.libtriton import ir, nvidia
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import OutOfResources

from tuner.runtime.triton_api.compiler import Source

# The shared memory that one program may use, by architecture. Other GPUs refuse a binary only when it is loaded.
_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class TooLarge(NamedTuple):
    required: int
    limit: int

    def error(self) -> Exception:
        """Return the error that Triton would raise on loading this binary."""
        return OutOfResources(self.required, self.limit, "shared memory")


def is_about_shared_memory(reason: str | None) -> bool:
    return "out of resource: shared memory" in (reason or "")


class _Stop(BaseException):
    pass


def compile_if_it_fits(source: Source) -> TooLarge | None:
    """Compile a source, or stop early and return `TooLarge`. This patches Triton, so no other thread may compile."""
    limit, lower = 1024 * _KIB.get(source.target.arch, 0), CUDABackend.make_llir

    def make_llir(backend: Any, module: Any, *rest: Any) -> Any:
        if limit and (required := _required(module, lambda copy: lower(backend, copy, *rest))) > limit:
            raise _Stop(required)
        return lower(backend, module, *rest)

    try:
        with patch.object(CUDABackend, "make_llir", make_llir):
            source.compile()
    except _Stop as stop:
        return TooLarge(stop.args[0], limit)
    return None


def _required(module: Any, lower: Any) -> int:
    """Return the bytes of shared memory that a module needs, or 0 if it has no `local_alloc`.

    This runs Triton's own passes on a copy of the module, up to the pass that allocates shared memory.
    """
    if "local_alloc" not in (text := module.str_nodebug()):
        return 0
    allocate = nvidia.passes.ttgpuir.add_allocate_shared_memory_nv

    def allocate_and_stop(passes: Any, *rest: Any) -> None:
        allocate(passes, *rest)
        passes.run(copy, "shared memory")
        raise _Stop

    # An error here is left for the compile itself to raise.
    with (
        suppress(_Stop, RuntimeError),
        tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file,
        patch.object(nvidia.passes.ttgpuir, "add_allocate_shared_memory_nv", allocate_and_stop),
    ):
        copy = None
        file.write(text)
        file.flush()
        copy = ir.parse_mlir_module(file.name, module.context)
        copy.context = module.context
        lower(copy)
    return (copy and copy.get_int_attr("ttg.shared")) or 0
