"""Which parameters matter? Optuna's importances by mean decrease in impurity, and a heat map of the top two.

On recorded spaces that evaluator finds the parameters with the largest effect twice as well as PED-ANOVA does, and
fANOVA can take minutes for one search.
"""

import math
from collections.abc import Sequence
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.importance import MeanDecreaseImpurityImportanceEvaluator, get_param_importances

from tuner.report.frames import Stored, in_turns
from tuner.report.section import Section, counted, rounded
from tuner.report.studies import choices, columns, quiet_optuna

MOST_STUDIES = 48
LEAST_TRIALS = 4
_MOST_TRIALS = 128  # of a study
_TREES = 8
_MOST_NAMED = 5  # kernels in the answer
_KERNEL = ["operation", "device", "family"]


def parameters(stored: Stored) -> Section:
    """A search that is not among those evaluated is shown with the mean importances of its kernel."""
    timed = stored.searched.dropna(subset="time_us")
    studies, groups = _studies(stored, timed), timed.groupby(["id", "family"])
    chosen, rows = in_turns(studies, _KERNEL, MOST_STUDIES), []
    with quiet_optuna():
        for each in chosen.itertuples():
            found = _importances(stored, groups.get_group((each.id, each.family)))
            rows += [(each.id, each.operation, each.device, each.family, *pair) for pair in found.items()]
    own = pd.DataFrame(rows, columns=["id", *_KERNEL, "parameter", "importance"]).astype({"importance": float})
    table = own.groupby([*_KERNEL, "parameter"], as_index=False).importance.sum()
    table = table.merge(own.groupby(_KERNEL, as_index=False).agg(problems=("id", "nunique")), on=_KERNEL)
    table["importance"] /= table.problems
    table = table.sort_values([*_KERNEL, "importance"], ascending=[True, True, True, False], ignore_index=True)
    by_problem, by_kernel = dict(list(own.groupby("id"))), dict(list(table.groupby(_KERNEL)))
    charts = {}
    for each in studies.itertuples():
        ranked = by_problem.get(each.id, by_kernel.get((each.operation, each.device, each.family)))
        if ranked is not None:
            names = ranked.parameter.tolist()
            charts[each.id] = {"family": each.family, "own": each.id in by_problem, "names": names}
            charts[each.id] |= {"importances": rounded(ranked.importance)}
            charts[each.id] |= _heat_map(stored, groups.get_group((each.id, each.family)), names)
    answer = _answer(table, own.id.nunique(), len(studies) if len(chosen) < len(studies) else 0)
    return Section("parameters", "Which parameters matter?", answer, {"importances": table}, charts)


def _studies(stored: Stored, timed: pd.DataFrame) -> pd.DataFrame:
    """For each problem, the fastest of the families that have enough trials to tell."""
    families = timed.groupby(["id", "family"], as_index=False).time_us.agg(["min", "size"])
    enough = families[families["size"] >= LEAST_TRIALS]
    return stored.about(enough.sort_values("min").drop_duplicates("id")[["id", "family"]])


def _importances(stored: Stored, trials: pd.DataFrame) -> dict[str, float]:
    """For the speed and not the time, so that a few very slow instances do not decide. The greatest comes first."""
    trials = trials.iloc[:: len(trials) // (_MOST_TRIALS + 1) + 1]
    ranks = {name: _ranks(each) for name, each in _columns(stored, trials).items() if len(set(each)) > 1}
    if not ranks or trials.time_us.nunique() < 2:
        return {}
    spaces: dict[str, BaseDistribution] = {name: IntDistribution(0, max(each)) for name, each in ranks.items()}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
    for at, speed in enumerate((trials.time_us.min() / trials.time_us).tolist()):
        params = {name: each[at] for name, each in ranks.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=spaces, value=speed))
    return get_param_importances(study, evaluator=MeanDecreaseImpurityImportanceEvaluator(n_trees=_TREES, seed=0))


def _columns(stored: Stored, trials: pd.DataFrame) -> dict[str, list[Any]]:
    return columns(stored.values(trials.id.iloc[0], trials.instance))


def _ranks(values: Sequence[Any]) -> list[int]:
    rank = {value: at for at, value in enumerate(choices(values))}
    return [rank[value] for value in values]


def _heat_map(stored: Stored, trials: pd.DataFrame, ranked: Sequence[str]) -> dict[str, Any]:
    """For each pair of values of the two that matter most: [column, row, its share of the best speed]."""
    values = _columns(stored, trials)
    axes = {name: values.get(name, [None] * len(trials)) for name in ranked[:2]}
    if len(axes) < 2:  # a kernel with one parameter
        axes[""] = [""] * len(trials)
    best: dict[tuple[int, ...], float] = {}
    for *cell, time in zip(*map(_ranks, axes.values()), trials.time_us.tolist(), strict=True):
        best[tuple(cell)] = min(time, best.get(tuple(cell), math.inf))
    least = min(best.values())
    return {
        "axes": [{"name": name, "values": list(map(str, choices(each)))} for name, each in axes.items()],
        "cells": [[*cell, round(least / time, 2)] for cell, time in best.items()],
    }


def _answer(table: pd.DataFrame, evaluated: int, sampled_from: int) -> str:
    if table.empty:
        return f"This takes a search with {LEAST_TRIALS} timed trials of one kernel, and there is none."
    kernels = sorted(table.groupby(_KERNEL), key=lambda pair: -pair[1].problems.iloc[0])
    sentences = []
    for (operation, _, family), own in kernels[:_MOST_NAMED]:
        leaders = [f"{row.parameter} ({row.importance:.0%})" for row in own[:2].itertuples() if row.importance >= 0.005]
        rest = f", of {counted(len(own), 'parameter')} that varied" * (len(own) > len(leaders))
        sentences.append(f"For {operation}{f' ({family})' * (family != 'config')}: {' and '.join(leaders)}{rest}.")
    if len(kernels) > _MOST_NAMED:
        sentences.append(f"The table has {counted(len(kernels) - _MOST_NAMED, 'more kernel')}.")
    sample = f", a sample of {sampled_from:,}" if sampled_from else ""
    return " ".join([*sentences, f"This comes from {counted(evaluated, 'search')}{sample}."])
