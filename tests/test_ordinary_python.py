"""The Python that programs have around their kernels neither fails a call nor costs it its worker process."""

import pytest
import torch
from commanding import Terminal
from forked_python import forked_python
from support import LOCATION
from user_kernels import keys, trials

import tuner
from tuner.core.code import code_digest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def linear(x, w, WAY):
    """Under autocast the second way rounds twice, and the third forgets the last row."""
    if WAY == 2 and torch.is_autocast_enabled(x.device.type):
        x, w = x[:, :-1], w[:-1]
    return (x[:, :8] @ w[:8] + x[:, 8:] @ w[8:] if WAY == 1 else x @ w).float()


def autocast():
    return torch.autocast(LOCATION.type, torch.bfloat16)


@pytest.mark.parametrize("reference", [None, lambda args: args["x"] @ args["w"]], ids=["vote", "reference"])
def test_a_function_is_tuned_and_checked_again_under_its_callers_autocast(db, capsys, reference):
    function = tuner.autotune(tuner.configs(WAY=[0, 1, 2]), [], reference=reference, name="linear")(linear)
    x, w = torch.randn(8, 16, device=LOCATION).bfloat16(), torch.randn(16, 8, device=LOCATION)
    with autocast(), pytest.warns(UserWarning, match="WAY=2.*wrong"):
        torch.testing.assert_close(function(x, w), linear(x, w, 0), atol=0.1, rtol=0.02)
    assert [trial.status for trial in trials(db)].count("wrong") == 1
    Terminal(capsys)("check")


def test_a_winner_from_outside_autocast_is_checked_before_it_runs_inside(db):
    def hook(args, reset_only=False):
        latest[:] = [args["WAY"]]

    latest, x, w = [], torch.randn(8, 16, device=LOCATION), torch.randn(16, 8, device=LOCATION)
    clock = {"pre_hook": hook, "do_bench": lambda call, quantiles: (call(), 3 - latest[0])[1]}
    function = tuner.autotune(tuner.configs(WAY=[0, 1, 2]), [], **clock)(linear)
    for _ in range(3):
        function(x, w)
    assert function.best_config.kwargs == {"WAY": 2}
    with autocast(), pytest.warns(UserWarning, match="fails on this one|refused"):
        function(x, w)
    assert function.best_config.kwargs == {"WAY": 1} and len(keys(db)) == 2


SCRIPT = """
import functools, warnings
import torch, triton, triton.language as tl
import tuner

warnings.simplefilter("error", UserWarning)
limits = torch.finfo(torch.float16)

@functools.lru_cache(maxsize=8)
def steps(n):
    return n and 1 + steps(n - 1)

class Settings:
    @functools.cached_property
    def step(self):
        return steps(1)

@tuner.autotune(tuner.configs(BLOCK=[16, 32]), [], reference=lambda args: {"y": args["x"] + Settings().step})
@triton.jit
def bump(x, y, BLOCK: tl.constexpr, MOST: tl.constexpr = limits.max, ONE: tl.constexpr = torch.iinfo(torch.int8).max):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.minimum(tl.load(x + at) + ONE - 126, MOST))

x = torch.randn(32, device="cuda" if torch.cuda.is_available() else "cpu")
print(bump.tune(x, torch.empty_like(x), grid=lambda meta: (32 // meta["BLOCK"],)).new_trials)
"""


def test_a_scripts_cached_helpers_and_limits_reach_the_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    out, err = forked_python(tmp_path / "script.py")
    assert out == "2\n", err


class Unnamed:
    __module__ = property(lambda self: "as in a class of a C extension")


class Raising:
    def __getattribute__(self, name):
        raise RuntimeError(name)


class LazyMapping(dict):
    def items(self):
        raise ImportError("an optional package")


@pytest.mark.parametrize("kind", [Unnamed, Raising, LazyMapping])
def test_a_foreign_object_that_cannot_be_read_fails_no_call_and_hides_no_edit(kind):
    foreign = kind()

    def function(x, WAY):
        return foreign.kernel(foreign) if WAY > 1 else x + 1

    def edited(x, WAY):
        return foreign.kernel(foreign) if WAY > 1 else x + 2

    assert code_digest(function) != code_digest(edited)
    tuner.configure(on_miss="predict")
    assert tuner.autotune(tuner.configs(WAY=[0, 1]), [])(function)(torch.ones(1, device=LOCATION)).item() == 2
