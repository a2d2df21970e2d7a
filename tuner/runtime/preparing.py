"""Start the slow set-up of a first launch in background threads. Code that needs a result waits on its lock."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from tuner.runtime.triton_api.compiler import load_driver, triton_hash
from tuner.runtime.triton_api.kernels import interpreting


def prepare_compiles() -> None:
    """Start hashing Triton's files in the background, without starting CUDA."""
    if not interpreting():
        _start(triton_hash, is_left_at_exit=True)


def prepare_launches(location: torch.device) -> None:
    if location.type == "cuda" and not interpreting():
        from tuner.runtime.native import native_module  # later, so that `prepare_compiles` starts at once

        prepare_compiles()
        _start(load_driver, is_left_at_exit=False)
        _start(native_module, is_left_at_exit=False)


@functools.cache
def _start(work: Callable[[], object], *, is_left_at_exit: bool) -> None:
    def quietly() -> None:
        with suppress(Exception):  # it is raised again to whoever needs the result
            work()

    threading.Thread(target=quietly, name="tuner-prepare", daemon=is_left_at_exit).start()
