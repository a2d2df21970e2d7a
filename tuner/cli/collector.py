"""Keeping Python's garbage collector out of a command's bulk work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan the millions of objects that bulk work keeps."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # freeze and unfreeze move the objects to the oldest generation, so no allocation scans them
        gc.unfreeze()
        gc.enable()
