"""Compiling, which needs neither a GPU nor torch."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler import ASTSource
from triton.runtime import cache
from triton.runtime.build import compile_module_from_src

from tuner.forks import ProcessLock, delaying_forks
from tuner.runtime.triton_api.kernels import is_gluon

_PRINTING = re.compile("DUMP|DEBUG|TIMING|DIAGNOSTICS|REPRODUCER|LINE_INFO|_LOC$")

_hash_lock, _driver_lock = ProcessLock(), ProcessLock()


@dataclass(frozen=True)
class Source:
    """A kernel with its specialisation: all that the compiler reads."""

    kernel: Any
    signature: Mapping[str, Any]
    constants: Mapping[tuple[int, ...], Any]
    attributes: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]
    target: GPUTarget

    def compile(self) -> Any:
        """Compile the kernel, or fetch it from Triton's cache on disk."""
        triton_hash()
        return triton.compile(self._ast_source(), target=self.target, options=dict(self.options))

    @property
    def launcher_key(self) -> Hashable:
        """The key for which Triton 3.6 builds a C launcher, or None if it builds none or the key needs the binary."""
        is_built = self.target.backend == "cuda" and hasattr(nvidia_driver, "make_launcher")
        return tuple(self.signature.values()) if is_built and "tensordesc" not in str(self.signature) else None

    def build_launcher(self) -> None:
        """Build the kernel's C launcher into Triton's cache on disk."""
        nvidia_driver.CudaLauncher(self._ast_source(), _NoMetadata())

    def _ast_source(self) -> ASTSource:
        kind = ASTSource
        if is_gluon(self.kernel):
            from triton.experimental.gluon._runtime import GluonASTSource

            kind = GluonASTSource
        return kind(self.kernel, self.signature, self.constants, self.attributes)


class _NoMetadata:
    def __getattr__(self, name: str) -> None:
        return None


def triton_hash() -> str:
    """Return the hash of Triton's own files, which is part of each cache key. The first call takes most of a second."""
    with _hash_lock, delaying_forks():
        return cache.triton_key()


def assume_triton_hash(known: str) -> None:
    cache.triton_key = lambda: known


def load_driver() -> None:
    """Load Triton's module for the GPU driver, which Triton builds first if it is not cached."""
    with _driver_lock:
        triton.runtime.driver.active  # noqa: B018


def build_c_module(name: str, source: str, headers: str) -> ModuleType:
    """Build a C extension module, or fetch it from Triton's cache. The source may include `cuda.h`."""
    return compile_module_from_src(source, name, include_dirs=[headers, *nvidia_driver.include_dirs])


def compiler_settings() -> dict[str, str]:
    """Return the set environment variables that change what Triton compiles, except those that only print."""
    return {name: value for name, value in get_cache_invalidating_env_vars().items() if not _PRINTING.search(name)}
