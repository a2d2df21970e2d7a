"""A kernel is tuned however it reaches its helpers, and an error that all configs share is shown in full."""

import importlib
import sys
import uuid

import pytest
import triton
import triton.language as tl
from user_kernels import RIGHT, add_one, blocks, launch, trials, tuned

import tuner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HELPERS = """
import triton
import triton.language as tl


@triton.jit
def one():
    return 1


@triton.jit
def step(values):
    return values + one()
"""
KERNEL = """
import triton
import triton.language as tl
import {helpers} as helpers
from {helpers} import step, step as renamed


@triton.jit
def one():  # the helpers have another of this name
    return 5


def make():
    @triton.jit
    def kernel(x, y, n, BLOCK: tl.constexpr, FN: tl.constexpr = step):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, {call}(tl.load(x + at, at < n)) + one() - 5, at < n)

    return kernel
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(call):
        helpers, module = (f"module_{uuid.uuid4().hex}" for _ in range(2))
        (tmp_path / f"{helpers}.py").write_text(HELPERS)
        (tmp_path / f"{module}.py").write_text(KERNEL.format(helpers=helpers, call=call))
        importlib.invalidate_caches()
        return importlib.import_module(module)

    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    return load


@pytest.mark.parametrize("call", ["step", "renamed", "helpers.step", "FN"])
def test_a_helper_from_another_module_runs_in_the_workers(db, load, call):
    launch(tuned(blocks(32, 64), load(call).make()))
    assert [trial.reason for trial in trials(db)] == [None] * 2


def test_a_helper_that_the_program_has_put_into_a_module_reaches_the_worker(db, load):
    module = load("helpers.late")
    module.helpers.late = module.step
    launch(tuned(blocks(32, 64), module.make()))
    assert [trial.reason for trial in trials(db)] == [None] * 2


def test_when_every_config_fails_alike_the_error_has_the_first_traceback():
    @triton.jit
    def misspelt(x, y, n, BLOCK: tl.constexpr):
        tl.stroe(y, 0)

    with pytest.raises(tuner.TuningError, match=r"(?s)2 x .*stroe.*The first one's traceback:.*tl\.stroe\(y, 0\)"):
        launch(tuned(blocks(32, 64), misspelt))


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [ValueError("\x00\x1b[2J \udcff {0} %s [/b]" + "x" * 100_000), RuntimeError("out of memory"), Unprintable()],
    ids=["control characters", "out of memory", "no text"],
)
@pytest.mark.parametrize("place", ["hook", "heuristic"])
def test_no_text_in_a_configs_error_ends_the_run(db, error, place):
    def fail(args):
        if args["BLOCK"] == 64:
            raise error
        return RIGHT

    configs = blocks(32, 64, pre_hook=fail if place == "hook" else None)
    kernel = tuned(configs, triton.heuristics({"FAULT": fail} if place == "heuristic" else {})(add_one))
    with pytest.warns(UserWarning, match="refused"):
        launch(kernel)
    [reason] = filter(None, (trial.reason for trial in trials(db)))
    assert type(error).__name__ in reason and reason.isprintable() and len(reason) < 1000
