"""Loading the package leaves the program's garbage collector as it was."""

import gc

import pytest

from tuner.gc_pause import without_garbage_collection


@pytest.mark.parametrize("before", [gc.unfreeze, gc.freeze, gc.disable])
def test_the_collector_keeps_its_state(before):
    def state():
        return gc.isenabled(), gc.get_freeze_count() > 10_000

    gc.unfreeze()
    before()
    try:
        expected = state()
        with without_garbage_collection():
            assert gc.isenabled() == (before is gc.freeze)
        assert state() == expected
    finally:
        gc.enable()
        gc.freeze()
