"""Budgets, resuming and the final, with real workers."""

import sqlite3

import planted
import pytest
import torch
from support import LOCATION, NORM, ON_GPU, layer_norm_arguments, problem, randn

import tuner
from tuner.storage.database import Database
from tuner.targets.operation.target import OperationTarget
from tuner.tuning.confirmation import choose
from tuner.tuning.options import Options
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import local_executor

OLD, NEW = (tuner.Instance(family="f", config={"v": value}) for value in (1, 2))


def test_a_stored_winner_yields_only_to_a_lead_beyond_the_noise():
    assert choose({OLD: [99, 100, 101], NEW: [98, 99, 100]}, OLD) == OLD
    assert choose({OLD: [100] * 3, NEW: [99.9] * 3}, OLD) == OLD
    assert choose({OLD: [99, 100, 101], NEW: [89, 90, 91]}, OLD) == NEW
    assert choose({OLD: [99, 100, 101], NEW: [98, 99, 100]}, None) == NEW
    assert choose({NEW: [200] * 3}, OLD) == NEW


def test_budgets_count_stored_trials_and_a_faster_instance_takes_over(db, capsys):
    function, arguments = planted.dispatcher("none", efforts=(6, 0, 5)), layer_norm_arguments()
    first = function.tune(*arguments, trials=1)
    assert (first.new_trials, first.instance.config["effort"]) == (1, 6)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(words in printed.err for words in ("GB/s", "vs default", "instance="))
    assert ("of ceiling" in printed.err) == torch.cuda.is_available()

    again = function.tune(*arguments, trials=1, quiet=True)
    assert (again.new_trials, again.time_us, len(again.trials)) == (0, first.time_us, len(first.trials))
    assert capsys.readouterr().err == ""

    more = function.tune(*arguments, trials=50, quiet=True)
    assert (more.new_trials, more.instance.config["effort"]) == (2, 0)
    assert more.summary()["speedup_over_default"] > 2
    assert function.select(*arguments).instance == more.instance

    # A forced search that may try the default alone still has to beat the stored winner.
    forced = function.tune(*arguments, trials=1, force=True, quiet=True)
    assert (forced.new_trials, forced.instance) == (1, more.instance)
    assert sqlite3.connect(db).execute("select count(*) from trials where stage = 'search'").fetchone() == (4,)


def test_a_candidate_that_is_far_behind_is_stored_as_slow():
    tuned = planted.dispatcher("none", efforts=(0, 3)).tune(*layer_norm_arguments(), quiet=True)
    assert [trial.status for trial in tuned.trials if trial.stage == "search"] == ["ok", "slow"]


def test_two_timing_workers_share_a_workload(db):
    target = OperationTarget(planted.dispatcher("none", efforts=(0, 0.001)).operation)
    requests = [Request(target, target.case(problem(NORM, shape=f"{rows}x32"))) for rows in (8, 16, 24)]
    locations = [LOCATION, torch.device("cuda" if ON_GPU else "cpu", torch.cuda.device_count() - 1 if ON_GPU else 1)]
    outcomes = tune(requests, local_executor, locations, Database(str(db)), Options(seconds=600), quiet=True)
    assert [(each.summary()["problem"], each.new_trials) for each in outcomes] == [
        (r.case.problem.label, 2) for r in requests
    ]


def test_a_time_budget_stops_the_search_and_still_gives_a_winner():
    function = planted.dispatcher("none", efforts=(0, *(n / 1000 for n in range(1, 500))))
    assert 1 <= function.tune(*layer_norm_arguments(), seconds=0.001, quiet=True).new_trials < 10


def test_an_instance_that_was_once_wrong_is_not_tried_again():
    function, arguments = planted.dispatcher("none", "race"), layer_norm_arguments()
    assert function.tune(*arguments, quiet=True).new_trials == 2
    assert function.tune(*arguments, force=True, quiet=True).new_trials == 1


@pytest.mark.parametrize(
    "option",
    [{"trials": 0}, {"trials": 1.5}, {"seconds": float("nan")}, {"seed": -1}, {"sampler": "x"}, {"timeout": 0}],
)
def test_a_bad_option_is_named(db, option):
    with pytest.raises(tuner.ArgumentError, match=f"^{next(iter(option))}:"):
        planted.dispatcher("none").tune(*layer_norm_arguments(), **option)
    assert not db.exists()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_a_problem_with_no_elements_can_be_tuned(shape):
    tuned = tuner.ops.reduce.tune(randn(*shape), "sum", dims=0, trials=2, quiet=True)
    assert tuned.summary()["failures"] == [] and tuned.time_us > 0
