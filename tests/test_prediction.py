"""What dispatch picks for a problem that was never tuned."""

import json
import random
import shutil
import sqlite3
import statistics

import planted
import pytest
import simulated
from forked_python import forked_python
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from simulated import GPU, OTHER_GPU
from support import NORM, REDUCE, layer_norm_arguments, problem

import tuner
from tuner.cli.main import main
from tuner.core.plan import TorchPlan
from tuner.core.space import Space
from tuner.dispatch.selection import Lookup
from tuner.history.history import problem_key
from tuner.history.plans import compiled_form
from tuner.history.similarity import FAR
from tuner.storage.database import Database
from tuner.storage.records import Trial


def norm(shape, dtype="bf16"):
    return problem(NORM, shape=shape, dtype=dtype)


TUNED = [norm(f"{rows}x{columns}") for rows in (4096, 32768) for columns in (512, 1536, 4096)]
UNSEEN = norm("12288x1024")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "tuner.db"
    simulated.Simulator(path).tune(NORM, *TUNED)
    return path


@pytest.fixture
def simulator(trained, simulator, db):
    shutil.copy(trained, db)
    return simulator


def time_of(problem, instance):
    return simulated.cost(problem, NORM.plan(problem, instance, GPU))


def test_predictions_are_near_the_best_and_ahead_of_the_default(simulator, db):
    shares, defaults, before = [], [], db.read_bytes()
    for each in (UNSEEN, norm("8191x2048"), norm("20002x768"), norm("6144x3072", "fp16")):
        space, selection = Space(NORM, "tiled", each, GPU), simulator.select(NORM, each)
        space.narrow()
        best = min(time_of(each, instance) for instance in space)
        assert (selection.source, selection.stale) == ("predicted", False)
        shares.append(best / time_of(each, selection.instance))
        defaults.append(best / time_of(each, NORM.default(each, GPU)))
    assert min(shares) > 0.85 and statistics.geometric_mean(shares) > max(0.95, statistics.geometric_mean(defaults))
    assert db.read_bytes() == before and not simulator.timed


@hypothesis_settings(max_examples=40)
@given(st.integers(0, 70_000), st.integers(0, 5000), st.sampled_from(["bf16", "fp32"]))
def test_every_ranked_instance_is_valid_for_the_very_problem(trained, rows, columns, dtype):
    each = norm(f"{rows}x{columns}", dtype)
    ranking = Lookup(NORM, each, GPU, Database(str(trained))).ranking
    instances = [ranked.instance for ranked in ranking]
    assert len(set(instances)) == len(instances) and bool(instances) == (ranking.neighbours[0].distance <= FAR)
    assert not any(NORM.refusal(each, instance, GPU) for instance in instances)
    assert ranking.default == NORM.default(each, GPU)


def test_the_choice_ignores_earlier_calls_and_random_row_counts_need_few_binaries(simulator):
    problems = [norm(f"{rows}x1024") for rows in random.Random(0).sample(range(1, 32768), 120)]
    forwards = [simulator.select(NORM, each).instance for each in problems]
    assert [simulator.select(NORM, each).instance for each in problems[::-1]] == forwards[::-1]
    plans = (NORM.plan(each, instance, GPU) for each, instance in zip(problems, forwards, strict=True))
    assert len({compiled_form(launch) for plan in plans for launch in plan.launches}) <= 12


def test_the_default_runs_far_from_the_evidence_on_another_gpu_and_under_that_policy(simulator):
    selection = simulator.select(NORM, norm("16x16"))
    assert (selection.source, selection.instance) == ("default", NORM.default(norm("16x16"), GPU))
    assert "is too far" in selection.reason
    crosswise = problem(NORM, shape="1024x8192", dims="1", dtype="bf16")  # no winner's binary suits it
    assert {**simulator.select(NORM, crosswise).instance.config, "split": 0} == {
        **NORM.default(crosswise, GPU).config,
        "split": 0,
    }
    assert simulator.select(NORM, problem(NORM, shape="12x1024x1024", dtype="bf16")).source == "predicted"
    assert simulator.select(NORM, UNSEEN, OTHER_GPU).source == "default"
    assert simulator.select(REDUCE, problem(REDUCE, shape="4096x512", dims="0")).source == "default"
    tuner.configure(on_miss="default")
    assert simulator.select(NORM, UNSEEN).instance == NORM.default(UNSEEN, GPU)


def test_a_running_process_follows_the_database_and_torch_can_be_predicted(simulator):
    assert simulator.select(NORM, UNSEEN).instance.family == "tiled"
    simulator.time = lambda problem, plan, device: 10 if isinstance(plan, TorchPlan) else 30
    simulator.tune(NORM, *TUNED[:5], trials=2, force=True)
    assert simulator.select(NORM, UNSEEN).instance.name == "torch"


def test_an_entry_whose_source_changed_is_a_hint(simulator, db):
    winner = simulator.select(NORM, TUNED[4]).instance
    sqlite3.connect(db).executescript("update winners set fingerprint = 'old'; update trials set fingerprint = 'old'")
    selection = simulator.select(NORM, TUNED[4])
    assert selection.source == "predicted" and "source of its kernel has changed" in selection.reason
    assert time_of(TUNED[4], selection.instance) < 1.05 * time_of(TUNED[4], winner)


def test_what_has_failed_is_not_predicted(simulator):
    guess, key = simulator.select(NORM, UNSEEN).instance, problem_key(NORM, UNSEEN, GPU)
    simulator.database.begin([key])
    fault = {"fingerprint": str(NORM.fingerprint(UNSEEN, guess, GPU)), "status": "wrong", "reason": "planted"}
    simulator.database.add_trial(key, Trial(stage="search", instance=guess.name, **fault), {})
    assert simulator.select(NORM, UNSEEN).instance != guess

    # Its binary is barred for every problem.
    ranking = list(Lookup(NORM, norm("12288x1280"), GPU, simulator.database).ranking)
    assert ranking and all({**each.instance.config, "split": 0} != {**guess.config, "split": 0} for each in ranking)


@pytest.mark.parametrize(
    "damage",
    [
        "update evidence set format = 99",
        "update tuner_schema set version = 1;"
        + "".join(
            f"drop table {name};"
            for name in ("evidence", "saved_calls", "config_values", "config_lists", "searched_lists", "checks")
        )
        + "".join(
            f"alter table trials drop column {name};" for name in ("registers", "spills", "shared_bytes", "call_id")
        ),
    ],
    ids=["another format", "schema 1"],
)
def test_without_evidence_the_default_runs_until_any_tuning_makes_it_again(simulator, db, damage):
    sqlite3.connect(db).executescript(damage)
    assert simulator.select(NORM, UNSEEN).source == "default" and simulator.select(NORM, TUNED[0]).source == "tuned"
    simulator.tune(NORM, TUNED[0], trials=1)
    assert not simulator.timed and simulator.select(NORM, UNSEEN).source == "predicted"
    assert len(Lookup(NORM, UNSEEN, GPU, simulator.database).ranking.neighbours) == len(TUNED)


@pytest.mark.parametrize("column", ["features", "trials"])
def test_damaged_evidence_is_passed_over(simulator, db, column):
    sqlite3.connect(db).executescript(f"update evidence set {column} = '[1, 2'")
    assert simulator.select(NORM, UNSEEN).source == "default"


def test_explain_shows_the_evidence(simulator, capsys):
    command = ["explain", "norm_bwd_gamma_beta", "--shape", "5000x512", "--dtype", "bf16"]
    assert main([*command, "--json"]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert (explained["source"], explained["instance"]) == (
        "predicted",
        explained["evidence"]["ranking"][0]["instance"],
    )
    nearest = explained["evidence"]["neighbours"][0]
    assert (nearest["problem"], nearest["instance"]) == (
        "4096x512 bf16",
        simulator.select(NORM, TUNED[0]).instance.name,
    )
    assert main(command) == 0
    assert f"4096x512 bf16  {nearest['instance']}" in capsys.readouterr().out


def test_a_call_runs_the_prediction_with_no_search_library(db):
    function = planted.dispatcher("none", efforts=(4, 0))
    function.tune(*layer_norm_arguments(24), quiet=True)
    script = """
import sys, planted, support
function, arguments = planted.dispatcher("none", efforts=(4, 0)), support.layer_norm_arguments(30)
support.assert_norm(function(*arguments), *arguments)
selection = function.select(*arguments)
print(selection.source, selection.instance, *{"optuna", "pandas", "scipy", "sklearn"} & set(sys.modules))
"""
    assert forked_python("-c", script)[0].split() == ["predicted", "planted:fault=none,effort=0"]
