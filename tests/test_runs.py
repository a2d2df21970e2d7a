"""Whole runs on made-up GPUs: warm starts, early stops, time budgets, and several GPUs."""

import itertools
import sqlite3
from collections import Counter
from types import SimpleNamespace

import pytest
import simulated
from commanding import column_sum
from optuna import samplers
from simulated import GPU, OTHER_GPU
from support import NORM, REDUCE, problem

import tuner
from tuner.errors import NotReached
from tuner.history.plans import main_launch, run_time_parameters
from tuner.tuning import budget, scheduler, search, task, trials
from tuner.tuning.budget import Budget, possible_saving
from tuner.workers.worker import Failure

SHAPE = problem(NORM, shape="8192x1024", dtype="bf16")


def searched(tuned):
    return [trial.instance for trial in tuned.trials if trial.stage == "search"]


def sums(*shapes):
    return list(map(column_sum, shapes))


def test_a_split_is_found_to_need_no_compile():
    assert run_time_parameters(NORM, SHAPE, NORM.default(SHAPE, GPU), GPU) == {"split": 1}


def test_the_main_launch_is_not_one_that_repacks_a_large_input_or_adds_up():
    def launch(*names):
        return tuner.Launch(kernel=None, grid=(8,), args={name: tuner.Buffer(name=name) for name in names})

    launches = [launch("x", "packed"), launch("packed", "mean", "partials"), launch("partials", "dbeta")]
    assert main_launch(SHAPE, tuner.Plan(launches=launches)) is launches[1]


def test_the_default_search_nears_the_exhaustive_best_with_a_part_of_its_compiles_and_then_rests(simulator):
    [tuned] = simulator.tune(NORM, SHAPE)
    compiles = len(simulator.binaries)
    assert searched(tuned)[0] == NORM.default(SHAPE, GPU).name
    assert simulator.tune(NORM, SHAPE)[0].new_trials == 0 and not simulator.binaries
    [best] = simulator.tune(NORM, SHAPE, sampler="exhaustive")
    assert best.time_us > 0.98 * tuned.time_us and compiles < len(simulator.binaries) / 2


def test_a_seed_repeats_a_run(tmp_path):
    runs = [simulated.Simulator(tmp_path / f"{at}.db").tune(NORM, SHAPE, trials=24, seed=at // 2) for at in range(3)]
    first, again, other = (searched(tuned) for [tuned] in runs)
    assert first == again != other


def test_it_stops_at_the_ceiling_unless_a_number_of_trials_was_asked_for(simulator):
    simulator.time = lambda problem, plan, device: 1.01e6 * problem.min_bytes / simulated.CEILING
    assert simulator.tune(NORM, SHAPE)[0].new_trials == 16
    assert simulator.tune(NORM, SHAPE)[0].new_trials == 0
    assert simulator.tune(NORM, SHAPE, trials=30)[0].new_trials == 14


def test_a_search_starts_from_other_gpus_stale_entries_and_similar_problems(simulator, db):
    [first] = simulator.tune(NORM, SHAPE, trials=64)
    assert first.instance != NORM.default(SHAPE, GPU)
    assert searched(simulator.tune(NORM, SHAPE, trials=2, devices=[OTHER_GPU])[0])[1] == first.instance.name

    # With an odd row count the winner is not valid as it is, and with 4 times the columns its split is too large.
    [similar] = simulator.tune(NORM, problem(NORM, shape="8191x4096", dtype="bf16"), trials=2)
    start, winner = NORM.resolve(searched(similar)[1]).config, first.instance.config
    assert all(start[name] == winner[name] for name in ("block", "m_cluster", "m_slice", "k_slice"))
    assert (start["stats_width"], start["split"]) == (1, pytest.approx(winner["split"] / 4, rel=0.4))

    sqlite3.connect(db).executescript(
        "update trials set fingerprint = 'old'; update winners set fingerprint = 'old';"
        "delete from winners where problem_id > 1; delete from evidence"
    )
    assert searched(simulator.tune(NORM, SHAPE, trials=2)[0])[1] == first.instance.name


def test_further_shapes_reuse_the_binaries_of_the_first(simulator):
    simulator.tune(NORM, SHAPE)
    alone = len(simulator.binaries)
    shapes = [problem(NORM, shape=f"{rows}x1024", dtype="fp16") for rows in (8192, 16384, 12288, 6144)]
    simulator.tune(NORM, *shapes)
    assert len(simulator.binaries) < 2 * alone


@pytest.fixture
def clock(monkeypatch):
    """The run's time passes only when a test moves it."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (budget, scheduler, search, task, trials):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_seconds_go_where_calls_times_the_time_to_be_saved_is_largest(simulator, clock):
    rare, called, at_ceiling, less = problems = sums("8192x1024", "8192x1280", "65536x1024", "8192x1536")

    def a_second_each(problem, plan, device):
        clock.now += 1
        return 1e6 * problem.min_bytes / simulated.CEILING if problem == at_ceiling else simulated.cost(problem, plan)

    simulator.time = a_second_each
    outcomes = simulator.tune(REDUCE, *problems, calls=[1, 1000, 1000, 400], seconds=120)
    counts = Counter(problem for _, problem in simulator.timed)
    assert [each.new_trials for each in outcomes] == [counts[each] for each in problems]
    assert counts[called] > counts[less] > counts[rare] >= counts[at_ceiling] == 1
    assert [problem for _, problem in simulator.timed[:5]] == [at_ceiling, called, less, rare, called]
    assert 120 <= clock.now <= 120 + 4 * 6  # only finals run late


def test_seconds_bound_a_long_workload_and_the_same_run_goes_on_with_the_rest(simulator, clock, db):
    problems = sums(*(f"{64 * rows}x1024" for rows in range(1, 201)))

    def a_second_each(problem, plan, device):
        clock.now += 1
        return simulated.cost(problem, plan)

    simulator.time, reached = a_second_each, []
    for _ in range(2):
        start, outcomes = clock.now, simulator.tune(REDUCE, *problems, seconds=30)
        reached.append([at for at, each in enumerate(outcomes) if not isinstance(each, NotReached)])
        assert clock.now - start <= 30 + 1 + 6  # a trial and a final
    assert 199 in reached[0] and len(reached[0]) < 20 and max(reached[1]) < min(reached[0])
    assert sqlite3.connect(db).execute("select count(*) from problems").fetchone()[0] < 40
    assert sum(not isinstance(each, NotReached) for each in simulator.tune(REDUCE, *problems, seconds=1e-3)) == 1


def test_time_that_others_leave_comes_back_to_a_problem_that_was_cut_short(simulator, clock):
    hard, easy = problems = sums("8192x1024", "8192x1280")

    def a_second_each(problem, plan, device):
        clock.now += 1
        first = [each for _, each in simulator.timed].count(easy) == 1
        at_ceiling = 1e6 * problem.min_bytes / simulated.CEILING
        return 2 * at_ceiling if problem == hard or first else at_ceiling

    simulator.time = a_second_each
    simulator.tune(REDUCE, *problems, calls=[2, 1], seconds=200)
    assert [problem for problem, _ in itertools.groupby(each for _, each in simulator.timed)] == [hard, easy] * 2 + [
        hard
    ]


def test_a_budget_follows_the_possible_savings_and_keeps_time_for_the_finals(clock):
    assert (possible_saving(10, 50, 40), possible_saving(10, 50, 55), possible_saving(10, None, 40)) == (100, 5, 0)
    shared = Budget(1000, [6, 3, 1], gpus=1)
    assert shared.grant(6) == pytest.approx(600)
    shared.report(6, finished=True, final_seconds=100)
    assert shared.grant(3) == pytest.approx(0.75 * 800)
    shared.report(3, finished=False, final_seconds=100)
    assert shared.grant(1) == pytest.approx(0.25 * 900)
    assert Budget(1000, [1, 1, 1, 1], gpus=2).grant(1) == pytest.approx(500)


def test_gpus_of_one_model_share_the_problems_and_another_model_tunes_them_all(simulator):
    problems = sums("4096x256", "4096x512", "4096x768")
    outcomes = simulator.tune(REDUCE, *problems, devices=[GPU, GPU, OTHER_GPU], trials=6)
    assert [(each.summary()["device"], each.summary()["problem"]) for each in outcomes] == [
        (device.name, each.label) for device in (GPU, OTHER_GPU) for each in problems
    ]
    visits = Counter(gpu for gpu, _ in set(simulator.timed))
    assert (sorted([visits[0], visits[1]]), visits[2]) == ([1, 2], 3)


def test_an_error_on_one_gpu_ends_the_run_and_blames_no_instance(simulator, db):
    problems = sums("4096x256", "4096x512")
    simulator.time = lambda problem, plan, device: 1 / (problem != problems[0])
    with pytest.raises(ZeroDivisionError):
        simulator.tune(REDUCE, *problems, devices=[GPU, GPU])
    assert sqlite3.connect(db).execute("select count(*) from trials where reason is not null").fetchone() == (0,)


def test_force_starts_again_after_a_run_in_which_one_set_up_failed(simulator):
    problems = sums("4096x256", "4096x512")

    def set_up(case):
        if case.problem == problems[1]:
            raise tuner.TuningError("its reference raised")

    simulator.set_up = set_up
    for _ in range(2):
        good, bad = simulator.tune(REDUCE, *problems, trials=3, force=True)
        assert good.new_trials == 3 and "reference raised" in str(bad)


def test_force_tries_an_instance_that_crashed_and_clears_it_for_other_problems(simulator):
    first, second = sums("4096x256", "4160x256")
    default = REDUCE.default(first, GPU)
    crashing = REDUCE.plan(first, default, GPU)

    def crash(problem, plan, device):
        if plan == crashing:
            raise Failure("crash", "the worker ended with signal 9")
        return simulated.cost(problem, plan)

    tuner.configure(on_miss="default")
    simulator.time = crash
    simulator.tune(REDUCE, first, trials=3)
    assert REDUCE.default(second, GPU) == default != simulator.select(REDUCE, second).instance
    simulator.time = simulated.cost
    assert default.name in searched(simulator.tune(REDUCE, first, trials=3, force=True)[0])
    assert simulator.select(REDUCE, second).instance == default


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["NSGAIISampler", "NSGAIIISampler", "QMCSampler", "RandomSampler"])
def test_optunas_samplers_guide_a_search(simulator, name):
    options = {"population_size": 6} if "NSGA" in name else {}
    [tuned] = simulator.tune(NORM, SHAPE, trials=40, sampler=getattr(samplers, name)(seed=0, **options))
    assert tuned.new_trials == 40


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_those_that_fix_the_points_are_refused_before_any_trial(simulator, db):
    fixed = samplers.PartialFixedSampler({"split": 2}, samplers.RandomSampler())
    for sampler in (samplers.GridSampler({"split": [1, 2]}), samplers.BruteForceSampler(), fixed):
        with pytest.raises(tuner.ArgumentError, match=f"sampler: {type(sampler).__name__} cannot be used, since"):
            simulator.tune(NORM, SHAPE, sampler=sampler)
    assert not db.exists()
