"""The search of a hard-coded launch's options on a simulated GPU, and what then runs under `patch()`."""

import json
import math
import sqlite3
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from commanding import Terminal
from simulated import GPU, Simulator
from triton.experimental import gluon
from user_kernels import LOCATION

import tuner
from tuner.errors import LeftAlone, NotReached
from tuner.runtime.devices import running_device
from tuner.runtime.triton_api.interception import intercept_launches
from tuner.runtime.triton_api.launching import watching_launches
from tuner.targets.decorated.saved_calls import saved_call
from tuner.targets.hard_coded import launching, stored
from tuner.targets.hard_coded.target import HardCodedTarget
from tuner.tuning.options import Options
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.worker import Failure

HERE = replace(GPU, name=running_device(torch.empty(0, device=LOCATION).device).name)
OPTIONS = ("num_warps", "num_stages", "maxnreg")


@triton.jit
def square(x, y, n, seed, BLOCK: tl.constexpr = 16):
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + tile, tl.dot(tl.load(x + tile), tl.load(x + tile)), tile < n)


def arguments(n, seed=2**30):
    return torch.ones(256, device=LOCATION), torch.empty(256, device=LOCATION), n, seed


def request(*lengths, kernel=square, options=None, **fields):
    """A request for calls of these lengths, of which the first is searched on."""
    target = TARGETS.setdefault(kernel, HardCodedTarget(kernel))
    calls = (target.arguments((1,), arguments(n), options or {"num_stages": 2}) for n in lengths)
    first, *others = (target.saved_case(json.dumps(saved_call(call, [], target.plain)), None) for call in calls)
    return Request(target, first, others=others, **fields)


TARGETS = {}


class Machine(Simulator):
    """`cost` gives a time from a call's length and its warps, stages and limit of registers."""

    def __init__(self, db):
        super().__init__(db, self._time, devices=(HERE,))
        self.tried_options = []

    def _time(self, problem, plan, device):
        options = plan.launches[0].options
        values = options.get("num_warps", 4), options["num_stages"], options.get("maxnreg")
        self.tried_options.append(values)
        return self.cost(problem.arguments["n"], *values)

    def optimize(self, cost, *requests, **options):
        self.cost, self.timed = cost, []
        outcomes = tune(requests, self, self.gpus(), self.database, Options(**options), quiet=True)
        return [outcome if isinstance(outcome, Exception) else outcome.instance.values for outcome in outcomes]


@pytest.fixture
def machine(db):
    return Machine(db)


@pytest.fixture
def launched():
    """A function that launches `square` as under `patch()`, and returns the options that Triton gets."""

    def launch(n, *, grid=(1,), seed=2**30, **options):
        seen = []
        with watching_launches(lambda kernel, args, kwargs: seen.append(kwargs)):
            square[grid](*arguments(n, seed), **options or {"num_stages": 2})
        return {name: value for name, value in seen[-1].items() if name in OPTIONS}

    intercept_launches(launching.launch)
    yield launch
    intercept_launches(None)
    tuner.configure()


def valley(n, warps, stages, registers):
    """The best is 1 warp with 7 stages and 32 registers, which no first round has."""
    return 100 + 10 * math.log2(warps) + 4 * abs(stages - 7) - 5 * (registers == 32)


def test_the_search_follows_the_gain_and_tries_few_candidates(machine):
    assert machine.optimize(valley, request(200)) == [{"maxnreg": 32, "num_stages": 7, "num_warps": 1}]
    assert len(machine.timed) < 45


def test_a_launch_gets_the_change_of_its_key_and_any_other_stays(machine, launched, capsys, tmp_path):
    machine.optimize(lambda n, warps, stages, registers: 100 - 20 * (stages == 5), request(200))
    Terminal(capsys)(f"export {tmp_path}/table.json")
    for database in ("", tmp_path / "table.json"):
        tuner.configure(db=database)
        for _ in range(2):
            assert (
                launched(200)
                == launched(129, seed=2**29 + 5)
                == launched(256, grid=lambda meta: (1,))
                == {"num_stages": 5}
            )
            assert launched(128) == launched(257) == launched(200, grid=(2,)) == {"num_stages": 2}
            assert launched(200, num_stages=3) == {"num_stages": 3}
    with pytest.raises(TypeError, match="seed"):
        square[(1,)](*arguments(200)[:3])


def test_a_tuned_kernel_keeps_its_own_config(machine, launched):
    machine.optimize(
        lambda n, warps, stages, registers: 100 - 20 * (stages == 5),
        request(200, options={"num_warps": 4, "num_stages": 2, "num_ctas": 1}),
    )
    seen = []
    with watching_launches(lambda kernel, args, kwargs: seen.append(kwargs["num_stages"])):
        tuner.autotune([triton.Config({}, num_stages=2)], [])(square)[(1,)](*arguments(200))
    assert seen == [2] and launched(200, num_warps=4, num_stages=2, num_ctas=1)["num_stages"] == 5


@pytest.mark.parametrize(("time", "change"), [(97.5, {}), (96.5, {"num_stages": 4})])
def test_a_change_must_gain_3_percent(machine, time, change):
    assert machine.optimize(lambda n, *values: time if values == (4, 4, None) else 100, request(200)) == [change]


@pytest.mark.parametrize(("time", "warps"), [(101.5, 2), (102.5, 4)])
def test_a_change_must_lose_under_2_percent_on_every_call(machine, time, warps):
    def cost(n, warps, stages, registers):
        return (50 + stages if n == 200 else time) if warps == 2 else 90 if (warps, stages) == (4, 5) else 100

    [change] = machine.optimize(cost, request(200, 210, 220))
    assert change.get("num_warps", 4) == warps and change.get("num_stages") == (5 if warps == 4 else None)


def test_a_stored_change_goes_when_a_later_run_has_a_call_that_loses(machine, launched):
    def cost(n, warps, stages, registers):
        return 100 if stages != 5 else 80 if n == 200 else 110

    assert machine.optimize(cost, request(200)) == [{"num_stages": 5}]
    assert machine.optimize(cost, request(201)) == [{}] and not machine.timed
    assert launched(200) == {"num_stages": 2}


@pytest.mark.parametrize("status", ["wrong", "illegal_access", "crash"])
@pytest.mark.parametrize("is_same_run", [True, False])
def test_a_fault_of_one_value_bars_its_option_on_all_keys(machine, launched, status, is_same_run):
    def cost(n, warps, stages, registers):
        if (n, warps) == (100, 8):
            raise Failure(status, "planted")
        return 100 - 30 * (warps == 2) - 10 * (stages == 4)

    first, second = request(200, gpu_us=2), request(100, gpu_us=1)
    if is_same_run:
        assert machine.optimize(cost, first, second) == [{"num_stages": 4}] * 2
    else:
        assert machine.optimize(cost, first) == [{"num_stages": 4, "num_warps": 2}]
        assert machine.optimize(cost, second) == [{"num_stages": 4}]
    assert launched(200) == {"num_stages": 4 if is_same_run else 2}


def test_a_fault_of_two_values_together_bars_both_options(machine):
    def cost(n, warps, stages, registers):
        if (warps, stages) == (8, 6):
            raise Failure("wrong", "planted")
        return 100 - 30 * (warps == 2) - 10 * (stages == 4) - 5 * (registers == 32)

    assert machine.optimize(cost, request(200)) == [{"maxnreg": 32}]


def test_a_config_that_does_not_fit_bars_nothing(machine):
    def cost(n, warps, stages, registers):
        if stages > 4:
            raise Failure("resources", "shared memory")
        return 100 - 5 * stages

    assert machine.optimize(cost, request(200)) == [{"num_stages": 4}]


def test_exact_replaces_a_change_of_the_bits(machine):
    def cost(n, warps, stages, registers):
        return 100 - 30 * (warps == 2) - 10 * (stages == 4)

    assert machine.optimize(cost, request(200)) == [{"num_stages": 4, "num_warps": 2}]
    assert machine.optimize(cost, request(200, 201, exact=True)) == [{"num_stages": 4}]


def test_keys_are_taken_by_gpu_time_and_a_second_run_goes_on(machine):
    requests = [request(n, gpu_us=time) for n, time in ((20, 1), (40, 3), (80, 2))]
    reached = []
    for _ in requests:
        outcomes = machine.optimize(valley, *requests, seconds=0.001)
        reached.append([not isinstance(outcome, NotReached) for outcome in outcomes].index(True))
    assert reached == [1, 2, 0]
    assert all(len(change) == 3 for change in machine.optimize(valley, *requests))
    assert machine.optimize(valley, *requests) and not machine.timed


@triton.jit
def takes_stages(x, y, n, seed, num_stages: tl.constexpr):
    tile = tl.zeros((16, 16), tl.float32)
    tl.store(y, tl.sum(tl.dot(tile, tile)) + num_stages)


def test_an_option_that_is_a_parameter_stays(machine):
    machine.optimize(valley, request(200, kernel=takes_stages))
    assert {stages for _, stages, _ in machine.tried_options} == {2}


@triton.jit
def wait_for(flag):
    while tl.atomic_cas(flag, 0, 1) == 1:
        pass


@triton.jit
def spins(x, y, n, seed):
    wait_for(x)


@triton.jit
def polls(x, y, n, seed):
    seen = 0.0
    while seen == 0:
        seen = tl.load(x, volatile=True)


@triton.jit
def signals(x, y, n, seed):
    tl.atomic_add(x, 1, scope="sys")


@triton.jit
def reads_its_lane(x, y, n, seed):
    tl.store(y, tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1))


@gluon.jit
def in_gluon(x, y, n, seed):
    pass


@triton.jit
def searches(x, y, n, seed):
    while seed < n:
        seed += tl.load(x + seed).to(tl.int32)


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (spins, None, "spin on memory"),
        (polls, None, "spin on memory"),
        (signals, None, "other ranks"),
        (reads_its_lane, None, "inline assembly"),
        (in_gluon, None, "Gluon"),
        (square, {"launch_pdl": True}, "dependent launch"),
        (square, {"launch_cooperative_grid": True}, "cooperative launch"),
        (searches, None, None),
    ],
)
def test_what_options_could_break_is_left_alone(machine, kernel, options, cause):
    [outcome] = machine.optimize(valley, request(200, kernel=kernel, options=options))
    assert (isinstance(outcome, LeftAlone) and cause in str(outcome) and not machine.timed) if cause else outcome


def test_a_table_cannot_set_what_optimize_would_not(machine, launched, db):
    machine.optimize(lambda n, warps, stages, registers: 100 - 20 * (stages == 5), request(200))
    for config in ({"BLOCK": 8}, {"num_stages": "5"}, {"n": 1}, {"num_warps": 3}):
        with sqlite3.connect(db) as connection:
            connection.execute("update config_values set config = ?", [json.dumps(config)])
        tuner.configure()
        assert launched(200) == {"num_stages": 2}


def test_a_damaged_database_fails_no_launch(launched, db):
    db.write_text("no database")
    with pytest.warns(UserWarning, match="runs as its author wrote it, since the database cannot be read"):
        assert launched(200) == {"num_stages": 2}


def test_all_ranks_run_what_the_first_one_has(machine, launched, tmp_path, monkeypatch):
    machine.optimize(lambda n, warps, stages, registers: 100 - 20 * (stages == 5), request(200))
    for databases, stages in ((("", tmp_path / "empty.db"), 5), ((tmp_path / "empty.db", ""), 2)):
        monkeypatch.setattr(stored, "job_store", lambda store=torch.distributed.HashStore(): store)  # noqa: B008
        for database in databases:
            tuner.configure(db=database)
            assert launched(200) == {"num_stages": stages}


def test_dynamo_compiles_no_more_of_a_launch_that_it_leaves_to_python_than_without_us(machine, launched):
    machine.optimize(lambda n, warps, stages, registers: 100 - 20 * (stages == 5), request(200))

    @torch.compiler.disable(recursive=False)
    def launch(x, y):
        square[(1,)](x, y, 256, 2**30, num_stages=2)
        square.run(x, y, 256, 2**30, num_stages=2, grid=(1,), warmup=False)

    def graphs():
        torch.compiler.reset()
        found = []
        model = torch.compile(lambda x, y: launch(x, y) or y + 1, backend=lambda graph, _: found.append(1) or graph)
        assert [model(*arguments(0)[:2]).mean() for _ in range(3)] == [17] * 3
        return len(found)

    assert launched(200) == {"num_stages": 5}
    patched = graphs()
    intercept_launches(None)
    assert patched <= graphs()


def test_exact_mode_applies_only_changes_that_keep_the_bits_and_disabled_applies_none(machine, launched, monkeypatch):
    machine.optimize(
        lambda n, warps, stages, _: 100 - 20 * (stages == 5 if n < 256 else warps == 2), request(200), request(300)
    )
    assert [launched(200), launched(300)] == [{"num_stages": 5}, {"num_stages": 2, "num_warps": 2}]
    torch.use_deterministic_algorithms(True)
    try:
        assert [launched(200), launched(300)] == [{"num_stages": 5}, {"num_stages": 2}]
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("TUNER_DISABLE", "1")
    tuner.configure()
    assert launched(200) == {"num_stages": 2}
