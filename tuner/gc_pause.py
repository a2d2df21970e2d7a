"""Keeps Python's garbage collector out of work that makes many objects and no garbage, such as an import."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # the most objects that an interpreter freezes by itself


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector. A full collection scans all of torch's objects, which takes a tenth of a second.

    A program that has disabled the collector or frozen its objects keeps that state.
    """
    if not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    gc.collect(1)  # or the program's recent garbage would wait for a full collection
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # freeze and unfreeze move the objects to the oldest generation, so no allocation scans them
        gc.unfreeze()
        gc.enable()
