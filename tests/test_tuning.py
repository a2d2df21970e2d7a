"""Budgets, resuming, the final, and the sampler."""

import dataclasses
import random
import sqlite3

import optuna
import planted
import pytest
from support import ON_GPU, layer_norm_arguments, randn
from tuner.tuning.sampling import FamilyStudy, make_guide

import tuner
from tuner.tuning.final import choose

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
    assert all(words in printed.err for words in ("GB/s", "of ceiling", "vs default", "vs torch", first.instance.name))

    again = function.tune(*arguments, trials=1, quiet=True)
    assert (again.new_trials, again.time_us, len(again.trials)) == (0, first.time_us, len(first.trials))
    assert capsys.readouterr().err == ""

    more = function.tune(*arguments, trials=50, quiet=True)
    assert (more.new_trials, more.instance.config["effort"]) == (2, 0)
    assert more.summary()["speedup_over_default"] > 2
    assert function.select(*arguments).instance == more.instance

    # A forced search that has room for the default alone still has to beat the stored winner.
    forced = function.tune(*arguments, trials=1, force=True, quiet=True)
    assert (forced.new_trials, forced.instance) == (1, more.instance)
    assert sqlite3.connect(db).execute("select count(*) from trials where stage = 'search'").fetchone() == (4,)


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


def search(sampler, seed, trials):
    """A bowl with holes in it, and a parameter without order."""
    grid = [(a, b, kind) for a in range(24) for b in range(24) for kind in "pq" if (a + 2 * b) % 3]
    candidates = [tuner.Instance(family="f", config={"a": a, "b": b, "kind": kind, "one": 1}) for a, b, kind in grid]
    study, tried = FamilyStudy(candidates, make_guide(sampler, seed), seed), {}
    for _ in range(trials):
        instance = study.ask()
        assert instance in candidates and instance not in tried
        a, b, kind, _ = instance.config.values()
        tried[instance] = 1 + (a - 17) ** 2 + (b - 6) ** 2 + 30 * (kind == "p")
        study.tell(instance, None if a == 0 else tried[instance])
    return tried


@pytest.mark.parametrize("sampler", ["tpe", "random", optuna.samplers.RandomSampler(seed=1)])
def test_a_sampler_names_valid_instances_once_and_repeats_with_its_seed(sampler):
    assert list(search(sampler, 3, 24)) == list(search(sampler, 3, 24)) != list(search(sampler, 4, 24))


def test_tpe_learns_from_what_it_is_told():
    late = {name: sorted(list(search(name, 0, 60).values())[30:])[15] for name in ("tpe", "random")}
    assert late["tpe"] < late["random"] / 3


def test_a_search_can_use_up_its_candidates():
    candidates = [tuner.Instance(family="f", config={"a": a}) for a in range(20)]
    study, asked = FamilyStudy(candidates, make_guide("tpe", 0), 0), []
    study.tell(candidates[7], 1.0)
    while study.untried:
        asked.append(study.ask())
        study.tell(asked[-1], 1 + random.Random(len(asked)).random())
    assert sorted(each.config["a"] for each in asked) == [a for a in range(20) if a != 7]


def test_a_family_that_is_far_behind_gets_few_trials():
    sound = planted.dispatcher("none").operation

    def family(name, effort):
        def plan(problem, config, device):
            return planted.plan(problem, {"fault": "none", "effort": effort}, device)

        return tuner.Family(name=name, parameters={"copy": range(40)}, default=lambda *_: {"copy": 0}, plan=plan)

    function = tuner.Dispatcher(dataclasses.replace(sound, families=[family("slow", 1), family("fast", 0)]))
    tuned = function.tune(*layer_norm_arguments(), trials=40, sampler="random", quiet=True)
    slow = [trial for trial in tuned.trials if trial.stage == "search" and trial.instance.startswith("slow")]
    assert tuned.instance.family == "fast"
    assert any(trial.status == "slow" for trial in slow)
    assert len(slow) < 16 or ON_GPU  # there, many are asked for while the first binary compiles


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_a_problem_with_no_elements_can_be_tuned(shape):
    tuned = tuner.ops.reduce.tune(randn(*shape), "sum", dims=0, trials=2, quiet=True)
    assert tuned.summary()["failures"] == [] and tuned.time_us > 0
