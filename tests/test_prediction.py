"""What dispatch picks for a problem that was never tuned."""

import json
import random
import shutil
import sqlite3
import statistics

import numpy as np
import planted
import pytest
import simulated
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from simulated import GPU, OTHER_GPU
from support import NORM, REDUCE, assert_norm, layer_norm_arguments, output_of, problem, python

import tuner
from tuner.cli import commands
from tuner.cli.main import main
from tuner.core.plan import TorchPlan
from tuner.core.space import Space
from tuner.dispatch.selection import Selector
from tuner.prediction.forest import grow
from tuner.prediction.plans import compiled_form
from tuner.storage.database import Database
from tuner.storage.schema import Trial
from tuner.targets.operation import dispatcher
from tuner.tuning.entries import describe


def norm(shape, dtype="bf16"):
    return problem(NORM, shape=shape, dtype=dtype)


TUNED = [norm(f"{rows}x{columns}") for rows in (4096, 32768) for columns in (512, 1536, 4096)]
UNSEEN = norm("12288x1024")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "tuner.db"
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulated.Lab(monkeypatch, path).tune(NORM, *TUNED)
    return path


@pytest.fixture
def lab(trained, monkeypatch, db):
    shutil.copy(trained, db)
    return simulated.Lab(monkeypatch, db)


def time_of(problem, instance):
    return simulated.cost(problem, NORM.plan(problem, instance, GPU))


def test_predictions_are_near_the_best_and_ahead_of_the_default(lab, db):
    shares, defaults, before = [], [], db.read_bytes()
    for each in (UNSEEN, norm("8191x2048"), norm("20002x768"), norm("6144x3072", "fp16")):
        space, selection = Space(NORM, "tiled", each, GPU), lab.select(NORM, each)
        space.narrow()
        best = min(time_of(each, instance) for instance in space)
        assert (selection.source, selection.stale) == ("predicted", False)
        shares.append(best / time_of(each, selection.instance))
        defaults.append(best / time_of(each, NORM.default(each, GPU)))
    assert min(shares) > 0.85 and statistics.geometric_mean(shares) > max(0.95, statistics.geometric_mean(defaults))
    assert db.read_bytes() == before and not lab.timed


@hypothesis_settings(max_examples=40)
@given(st.integers(0, 70_000), st.integers(0, 5000), st.sampled_from(["bf16", "fp32"]))
def test_every_ranked_instance_is_valid_for_the_very_problem(trained, rows, columns, dtype):
    each = norm(f"{rows}x{columns}", dtype)
    ranking = Selector(NORM).ranking(each, GPU, Database(str(trained)))
    instances = [ranked.instance for ranked in ranking]
    assert len(set(instances)) == len(instances) and bool(instances) != ranking.is_far
    assert not any(NORM.refusal(each, instance, GPU) for instance in instances)
    assert ranking.default == NORM.default(each, GPU)


def test_the_choice_ignores_earlier_calls_and_random_row_counts_need_few_binaries(lab):
    problems = [norm(f"{rows}x1024") for rows in random.Random(0).sample(range(1, 32768), 120)]
    first, second = Selector(NORM), Selector(NORM)
    forwards = [first.select(each, GPU, lab.database).instance for each in problems]
    assert [second.select(each, GPU, lab.database).instance for each in problems[::-1]] == forwards[::-1]
    plans = (NORM.plan(each, instance, GPU) for each, instance in zip(problems, forwards, strict=True))
    assert len({compiled_form(launch) for plan in plans for launch in plan.launches}) <= 12


def test_the_default_runs_far_from_the_evidence_on_another_gpu_and_under_that_policy(lab):
    selection = lab.select(NORM, norm("16x16"))
    assert (selection.source, selection.instance) == ("default", NORM.default(norm("16x16"), GPU))
    assert "is too far" in selection.reason
    crosswise = problem(NORM, shape="1024x8192", dims="1", dtype="bf16")  # no winner's binary suits it
    assert {**lab.select(NORM, crosswise).instance.config, "split": 0} == {
        **NORM.default(crosswise, GPU).config,
        "split": 0,
    }
    assert lab.select(NORM, problem(NORM, shape="12x1024x1024", dtype="bf16")).source == "predicted"
    assert lab.select(NORM, UNSEEN, OTHER_GPU).source == "default"
    assert lab.select(REDUCE, problem(REDUCE, shape="4096x512", dims="0")).source == "default"
    tuner.configure(on_miss="default")
    assert lab.select(NORM, UNSEEN).instance == NORM.default(UNSEEN, GPU)


def test_a_running_process_follows_the_database_and_torch_can_be_predicted(lab):
    selector = Selector(NORM)
    assert selector.select(UNSEEN, GPU, lab.database).instance.family == "tiled"
    lab.time = lambda problem, plan, device: 10 if isinstance(plan, TorchPlan) else 30
    lab.tune(NORM, *TUNED[:5], trials=2, force=True)
    assert selector.select(UNSEEN, GPU, lab.database).instance.name == "torch"


def test_an_entry_whose_source_changed_is_a_hint(lab, db):
    winner = lab.select(NORM, TUNED[4]).instance
    sqlite3.connect(db).executescript("update winners set fingerprint = 'old'; update trials set fingerprint = 'old'")
    selection = lab.select(NORM, TUNED[4])
    assert selection.source == "predicted" and "source of its family has changed" in selection.reason
    assert time_of(TUNED[4], selection.instance) < 1.05 * time_of(TUNED[4], winner)


def test_what_has_failed_is_not_predicted(lab):
    guess, subject = lab.select(NORM, UNSEEN).instance, describe(NORM, UNSEEN, GPU)
    lab.database.begin([subject])
    fault = {"fingerprint": NORM.fingerprints["tiled"], "status": "wrong", "reason": "planted"}
    lab.database.add_trial(subject, Trial(stage="search", instance=guess.name, **fault))
    assert lab.select(NORM, UNSEEN).instance != guess

    lab.tune(NORM, norm("64x64"), trials=1)  # the next predictor bars its binary for every problem
    ranking = list(Selector(NORM).ranking(norm("12288x1280"), GPU, lab.database))
    assert ranking and all({**each.instance.config, "split": 0} != {**guess.config, "split": 0} for each in ranking)


@pytest.mark.parametrize(
    "damage",
    [
        "update predictors set arrays = x'80049500'",
        "update predictors set format = 99; update evidence set format = 99",
        "drop table predictors; drop table evidence; update tuner_schema set version = 1",
    ],
    ids=["damaged", "another format", "schema 1"],
)
def test_an_unusable_predictor_gives_the_default_until_any_tuning_makes_it_again(lab, db, damage):
    sqlite3.connect(db).executescript(damage)
    assert lab.select(NORM, UNSEEN).source == "default" and lab.select(NORM, TUNED[0]).source == "tuned"
    lab.tune(NORM, TUNED[0], trials=1)
    assert not lab.timed and lab.select(NORM, UNSEEN).source == "predicted"
    assert len(Selector(NORM).ranking(UNSEEN, GPU, lab.database).neighbours(99)) == len(TUNED)


def test_a_forest_learns_its_rows_generalises_and_is_the_same_each_time():
    inputs = np.random.default_rng(0).random((500, 5), dtype=np.float32)
    targets = np.sin(5 * inputs[:, 0]) + inputs[:, 1]
    forest = grow(inputs[:400], targets[:400])
    errors = forest.predict(inputs) - targets
    assert forest.is_sound(5) and errors[:400].std() < 0.02 and errors[400:].std() < 0.25 * targets.std()
    assert np.array_equal(grow(inputs[:400], targets[:400]).predict(inputs), forest.predict(inputs))
    assert grow(np.ones((3, 2)), np.arange(3.0)).predict(np.zeros((1, 2))) == [1]


def test_explain_shows_the_evidence(lab, monkeypatch, capsys):
    monkeypatch.setattr(commands, "tuning_device", lambda location: GPU)
    command = ["explain", "norm_bwd_gamma_beta", "--shape", "5000x512", "--dtype", "bf16"]
    assert main([*command, "--json"]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert (explained["source"], explained["instance"]) == (
        "predicted",
        explained["evidence"]["ranking"][0]["instance"],
    )
    nearest = explained["evidence"]["neighbours"][0]
    assert (nearest["problem"], nearest["instance"]) == ("4096x512 bf16", lab.select(NORM, TUNED[0]).instance.name)
    assert main(command) == 0
    assert f"4096x512 bf16  {nearest['instance']}" in capsys.readouterr().out


def test_a_call_runs_the_prediction_with_no_search_library_and_survives_one_that_cannot_run(db, monkeypatch):
    function = planted.dispatcher("none", efforts=(4, 0))
    function.tune(*layer_norm_arguments(24), quiet=True)
    script = """
import sys, planted, support
function, arguments = planted.dispatcher("none", efforts=(4, 0)), support.layer_norm_arguments(30)
support.assert_norm(function(*arguments), *arguments)
selection = function.select(*arguments)
print(selection.source, selection.instance, *{"optuna", "pandas", "scipy", "sklearn"} & set(sys.modules))
"""
    assert output_of(python("-c", script)).split() == ["predicted", "planted:fault=none,effort=0"]

    arguments, bind, bound = layer_norm_arguments(30), dispatcher.bind, []

    def out_of_resources_once(problem, plan, *where):
        bound.append(plan.launches[0].args["spins"])
        if len(bound) == 1:
            raise RuntimeError("out of shared memory")
        return bind(problem, plan, *where)

    monkeypatch.setattr(dispatcher, "bind", out_of_resources_once)
    with pytest.warns(UserWarning, match="effort=0 was predicted but cannot run.*shared memory"):
        assert_norm(function(*arguments), *arguments)
    assert bound[0] == 0 < bound[1]
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError):
        function(*arguments)
