"""Whatever the kind of result and the order of the calls, a faulty config never runs where it is wrong."""

import itertools
import warnings

import planted_faults as planted
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from user_kernels import LOCATION

import tuner

NUMBERS = itertools.count()
# A call's length, how many of its elements are live, whether its values are zeros, and its flag.
WHOLE, RAGGED, FLAGGED = (64, 64, False, False), (61, 61, False, False), (64, 64, False, True)
CALLS = [WHOLE, RAGGED, FLAGGED, (80, 80, False, True), (64, 0, False, False), (64, 1, True, False)]


@st.composite
def config_lists(draw, is_faulty):
    """Draw tile sizes, and one fault for a minority of them."""
    blocks = draw(st.lists(st.sampled_from([8, 16, 32]), min_size=3, max_size=6))
    places = st.sets(st.sampled_from(range(len(blocks))), min_size=1, max_size=(len(blocks) - 1) // 2)
    faulty, fault = draw(places) if is_faulty else (), draw(st.sampled_from(planted.FAULTS))
    return [
        triton.Config({"BLOCK": block, "FAULT": fault * (at in faulty)}, num_stages=1 + at, pre_hook=planted.note_fault)
        for at, block in enumerate(blocks)
    ]


def run(is_kernel, kind, configs, calls):
    """Make the calls, assert that each is right, and return the warnings."""
    options = {"name": f"planted{next(NUMBERS)}", "do_bench": planted.faulty_is_fastest}
    tuned = tuner.autotune(configs, ["KIND"], **options)(planted.kernel if is_kernel else planted.function)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for n, live, is_zero, flag in calls:
            x, y, spare = (torch.rand(size, device=LOCATION) + 1 for size in (n, n, 96))
            x, before = x * (not is_zero), y.clone()
            arguments = x, y, spare, torch.tensor([live], device=LOCATION), n, kind, flag
            (tuned[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)] if is_kernel else tuned)(*arguments)
            tiles = triton.cdiv(n, tuned.best_config.kwargs["BLOCK"])
            assert planted.is_right(kind, flag, x, before, y, live, tiles), (n, live, tuned.best_config.kwargs)
    return [str(warning.message) for warning in said if warning.category is UserWarning]


SEQUENCES = st.lists(st.sampled_from(CALLS), min_size=2, max_size=3, unique=True)


@settings(max_examples=30)
@given(st.booleans(), st.sampled_from(planted.KINDS), config_lists(is_faulty=True), SEQUENCES)
def test_a_faulty_config_never_runs_on_a_call_where_it_is_wrong(is_kernel, kind, configs, calls):
    run(is_kernel, kind, configs, calls)


@settings(max_examples=16)
@given(st.booleans(), st.sampled_from(planted.KINDS), config_lists(is_faulty=False), SEQUENCES)
def test_with_no_fault_no_config_is_refused(is_kernel, kind, configs, calls):
    assert not run(is_kernel, kind, configs, calls)
