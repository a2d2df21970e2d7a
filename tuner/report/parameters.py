"""The report's section on which parameters matter: Optuna's importances, and a heat map of the top two.

Importance is the mean decrease in impurity. On recorded spaces that evaluator finds the parameters with the largest
effect twice as well as PED-ANOVA does, and fANOVA can take minutes for one search.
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
_MOST_TRIALS = 128  # per study
_TREES = 8
_MOST_NAMED = 5  # kernels that the section's answer names
_IMPORTED = "was imported from a table, which holds its winner but not its search"
_KERNEL = ["operation", "device", "family"]


def parameters(stored: Stored) -> Section:
    """Build the section on parameter importances. A search that was not evaluated shows its kernel's means."""
    timed = stored.searched.dropna(subset="time_us")
    studies, groups = _studies(stored, timed), timed.groupby(["id", "family"])
    chosen, rows = in_turns(studies, _KERNEL, MOST_STUDIES), []
    with quiet_optuna():
        for study in chosen.itertuples():
            found = _importances(stored, groups.get_group((study.id, study.family)))
            rows += [(study.id, study.operation, study.device, study.family, *pair) for pair in found.items()]
    importances = pd.DataFrame(rows, columns=["id", *_KERNEL, "parameter", "importance"]).astype({"importance": float})
    table = importances.groupby([*_KERNEL, "parameter"], as_index=False).importance.sum()
    table = table.merge(importances.groupby(_KERNEL, as_index=False).agg(problems=("id", "nunique")), on=_KERNEL)
    table["importance"] /= table.problems
    table = table.sort_values([*_KERNEL, "importance"], ascending=[True, True, True, False], ignore_index=True)
    by_problem, by_kernel = dict(list(importances.groupby("id"))), dict(list(table.groupby(_KERNEL)))
    charts = {}
    for study in studies.itertuples():
        ranked = by_problem.get(study.id, by_kernel.get((study.operation, study.device, study.family)))
        if ranked is not None:
            names = ranked.parameter.tolist()
            charts[study.id] = {"family": study.family, "own": study.id in by_problem, "names": names}
            charts[study.id] |= {"importances": rounded(ranked.importance)}
            charts[study.id] |= _heat_map(stored, groups.get_group((study.id, study.family)), names)
    answer = _answer(table, importances.id.nunique(), len(studies) if len(chosen) < len(studies) else 0)
    return Section("parameters", "Which parameters matter?", answer, {"importances": table}, charts)


def why_no_chart(stored: Stored) -> dict[int, str]:
    """Say for each listed problem why its search or its parameters would have no chart."""
    timed = stored.searched.groupby(["id", "family"]).time_us.count().groupby("id").max()
    tried, reasons = set(stored.trials.id[stored.trials.elapsed_s > 0]), {}
    is_sampled = (timed >= LEAST_TRIALS).sum() > MOST_STUDIES
    for number in stored.problems.id[stored.problems.listed].tolist():
        if number not in timed:
            reasons[number] = "had only a final, on another search's finalists" if number in tried else _IMPORTED
        elif timed[number] < LEAST_TRIALS:
            reasons[number] = f"has {counted(timed[number], 'timed trial')}, and importances take {LEAST_TRIALS}"
        elif not is_sampled:
            reasons[number] = "has no parameter that varied with its times"
        else:
            reasons[number] = (
                f"is not among the {MOST_STUDIES} searches that were evaluated; --only TEXT narrows a report"
            )
    return reasons


def _studies(stored: Stored, timed: pd.DataFrame) -> pd.DataFrame:
    """Return, for each problem, the fastest family among those with at least `LEAST_TRIALS` timed trials."""
    families = timed.groupby(["id", "family"], as_index=False).time_us.agg(["min", "size"])
    enough = families[families["size"] >= LEAST_TRIALS]
    return stored.about(enough.sort_values("min").drop_duplicates("id")[["id", "family"]])


def _importances(stored: Stored, trials: pd.DataFrame) -> dict[str, float]:
    """Return each parameter's importance, largest first.

    The objective is speed rather than time, so that a few very slow instances do not dominate.
    """
    trials = trials.iloc[:: len(trials) // (_MOST_TRIALS + 1) + 1]
    ranks = {name: _ranks(column) for name, column in _columns(stored, trials).items() if len(set(column)) > 1}
    if not ranks or trials.time_us.nunique() < 2:
        return {}
    spaces: dict[str, BaseDistribution] = {name: IntDistribution(0, max(column)) for name, column in ranks.items()}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
    for index, speed in enumerate((trials.time_us.min() / trials.time_us).tolist()):
        params = {name: column[index] for name, column in ranks.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=spaces, value=speed))
    return get_param_importances(study, evaluator=MeanDecreaseImpurityImportanceEvaluator(n_trees=_TREES, seed=0))


def _columns(stored: Stored, trials: pd.DataFrame) -> dict[str, list[Any]]:
    return columns(stored.values(trials.id.iloc[0], trials.instance))


def _ranks(values: Sequence[Any]) -> list[int]:
    rank = {value: index for index, value in enumerate(choices(values))}
    return [rank[value] for value in values]


def _heat_map(stored: Stored, trials: pd.DataFrame, ranked: Sequence[str]) -> dict[str, Any]:
    """Return a heat map of the two most important parameters. A cell is [column, row, share of the best speed]."""
    values = _columns(stored, trials)
    axes = {name: values.get(name, [None] * len(trials)) for name in ranked[:2]}
    if len(axes) < 2:  # a kernel with one parameter
        axes[""] = [""] * len(trials)
    best: dict[tuple[int, ...], float] = {}
    for *cell, time in zip(*map(_ranks, axes.values()), trials.time_us.tolist(), strict=True):
        best[tuple(cell)] = min(time, best.get(tuple(cell), math.inf))
    least = min(best.values())
    return {
        "axes": [{"name": name, "values": list(map(str, choices(column)))} for name, column in axes.items()],
        "cells": [[*cell, round(least / time, 2)] for cell, time in best.items()],
    }


def _answer(table: pd.DataFrame, evaluated: int, sampled_from: int) -> str:
    if table.empty:
        return f"This takes a search with {LEAST_TRIALS} timed trials of one kernel, and there is none."
    kernels = sorted(table.groupby(_KERNEL), key=lambda pair: -pair[1].problems.iloc[0])
    sentences = []
    for (operation, _, family), rows in kernels[:_MOST_NAMED]:
        leaders = [
            f"{row.parameter} ({row.importance:.0%})" for row in rows[:2].itertuples() if row.importance >= 0.005
        ]
        rest = f", of {counted(len(rows), 'parameter')} that varied" * (len(rows) > len(leaders))
        sentences.append(f"For {operation}{f' ({family})' * (family != 'config')}: {' and '.join(leaders)}{rest}.")
    if len(kernels) > _MOST_NAMED:
        sentences.append(f"The table has {counted(len(kernels) - _MOST_NAMED, 'more kernel')}.")
    sample = f", a sample of {sampled_from:,}" if sampled_from else ""
    return " ".join([*sentences, f"This comes from {counted(evaluated, 'search')}{sample}."])
