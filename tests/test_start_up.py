"""How workers start, and what keeps the compilers' work short."""

import sys
import textwrap
import uuid

import numpy as np
import pytest
import triton
import triton.language as tl
from forked_python import forked_python
from support import CONV, H100, NORM, eventually, in_compiling_worker, output_of, problem, processes_with, python

import tuner
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api.binary import Binary
from tuner.runtime.triton_api.shared_memory import compile_if_it_fits
from tuner.search.pool import Pick, Pool
from tuner.search.rounds import Search
from tuner.workers.helper import compile_helper
from tuner.workers.jobs import compile_in_process
from tuner.workers.transport import dumps
from tuner.workers.worker import Worker

LIBRARY = """
import torch, triton, triton.language as tl
{first}
import tuner

def reference(args):
    return {{"y": args["x"] + 1}}

@tuner.autotune(tuner.configs(BLOCK=[16, 32]), [], reference=reference)
@triton.jit
def add_one(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at) + 1)
"""
PROGRAM = """
import contextlib, os, warnings, library, torch
from tuner.workers import helper
warnings.simplefilter("error")
x = torch.ones(32, device="cuda" if torch.cuda.is_available() else "cpu")
library.add_one[lambda meta: (32 // meta["BLOCK"],)](x, y := torch.empty_like(x))
assert y.sum() == 64
with contextlib.suppress(ChildProcessError):
    print("a child:", os.waitpid(-1, os.WNOHANG))
print(sorted({each.is_copy for _, each in helper._started}))
"""


@pytest.mark.parametrize(
    ("first", "copies"),
    [
        ("", "[True]"),
        ("torch.set_default_dtype(torch.float16)", "[False]"),
        ("data = bytearray(2**28)", "[False]"),
        ("import numpy; mapped = numpy.memmap(__file__, mode='r')", "[False]"),
        ("kept = torch.library.Library('only_once', 'DEF')", "[False, True]"),
    ],
)
def test_workers_come_from_a_copy_of_the_caller_where_that_works(tmp_path, first, copies):
    (tmp_path / "library.py").write_text(LIBRARY.format(first=first))
    (tmp_path / "program.py").write_text(PROGRAM)
    assert forked_python(tmp_path / "program.py")[0].strip() == copies


def test_an_unused_copy_holds_no_pipe_and_ends_with_its_caller():
    script = """
        import os, torch
        ours, theirs = os.pipe()
        import tuner
        os.close(theirs)
        assert os.read(ours, 1) == b""
        print(len(tuner.workers.helper._started), flush=True)
        os._exit(0)
    """
    marker = uuid.uuid4().hex
    both = [python("-c", textwrap.dedent(script), TUNER_ON_MISS=each, MARKER=marker) for each in ("", "error")]
    assert [output_of(each).strip() for each in both] == ["1", "0"]
    eventually(lambda: not processes_with(marker), 20)


def test_the_program_hears_nothing_that_libraries_say_of_the_fork():
    script = """
        import os, torch, warnings
        os.register_at_fork(before=lambda: warnings.warn("a fork"), after_in_child=lambda: os.write(2, b"forked"))
        import tuner
        os.write(2, b"%d" % len(tuner.workers.helper._started))
    """
    assert forked_python("-c", textwrap.dedent(script))[1] == "1"


def _sources(state, launches, specs):
    return [dumps(Binary(each, specs, H100).source) for each in launches]


def test_a_compile_worker_imports_no_torch():
    if compile_helper().is_copy:
        pytest.skip("it is a copy of this process")
    worker = Worker(compile_helper())
    try:
        for target, flags in ((NORM, {"shape": "8x16"}), (CONV, {"shape": "2x8x6x6", "weight_shape": "8x8x3x3"})):
            plan = target.plan(each := problem(target, **flags), target.default(each, H100), H100)
            for sent in in_compiling_worker(_sources, nonempty_launches(plan)[:1], plan_specs(each, plan)):
                assert worker.call(300, compile_in_process, sent) is None
        assert not worker.call(10, lambda state: "torch" in sys.modules)
    finally:
        worker.stop()


@triton.jit
def product(a, b, c, steps, SIDE: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(a + at + step * 64 * SIDE), tl.load(b + at + step * 64 * SIDE).T, total)
    tl.store(c + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], total)


def _compile_twice(state, kernel, stages, folder):
    import torch

    args = dict.fromkeys("abc", tuner.Buffer(name="x")) | {"steps": 9, "SIDE": 256}
    launch = tuner.Launch(kernel=kernel, grid=(1,), args=args, options={"num_stages": stages})
    binary = Binary(launch, {"x": tuner.TensorSpec.of(torch.empty(64, dtype=torch.float16))}, H100)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder)
        return compile_if_it_fits(binary.source), any(folder.glob("*/*.llir")), binary.compile().metadata.shared


def test_a_compile_ends_early_only_if_the_binary_would_not_fit(tmp_path):
    verdict, is_lowered, shared = in_compiling_worker(_compile_twice, product, 4, tmp_path)
    assert verdict == (shared, 227 * 1024) and not is_lowered
    verdict, _, shared = in_compiling_worker(_compile_twice, product, 3, tmp_path)
    assert verdict is None and 100_000 < shared < 227 * 1024


def grid_search(**options):
    pool = Pool("own", {"a": range(12), "b": range(12)}, np.indices((12, 12)).reshape(2, -1).T)
    return pool, Search([pool], "gp", 0, **{"patience": None, "cores": 8} | options)


def test_configs_that_are_larger_than_one_that_does_not_fit_come_last():
    (pool, search), order = grid_search(trials=144), []
    search.is_too_large(Pick(pool, pool.find({"a": 6, "b": 8})))
    assert search.run(lambda picks, left: order.extend(picks) or dict.fromkeys(picks, 1.0))
    larger = [each.config["a"] >= 6 and each.config["b"] >= 8 for each in order]
    assert larger == [False] * 120 + [True] * 24


def test_a_slow_compile_keeps_no_core_idle():
    (_, search), running, busy, ended = grid_search(trials=60), [], [], []

    def measure(picks, left):
        running.extend(picks)
        busy.append(len(running))
        done, running[:] = running[left:], running[:left]  # the first is the slowest
        ended.extend(done)
        return {pick: 1.0 + pick.row for pick in done}

    assert search.run(measure) and len(set(ended)) == len(ended) == 60 and not running
    assert set(busy[:-7]) == {8}
