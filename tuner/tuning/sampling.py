"""Asking Optuna for instances, so that it names only valid ones and none twice."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, create_trial

from tuner.registry.family import Instance

_RANDOM_STARTS = 16


class FamilyStudy(BaseSampler):
    """An in-memory study of one family's candidates, with itself as the sampler.

    A `guide`, which is any Optuna sampler, proposes a point, and the nearest untried candidate is
    what the study records. So the guide learns from real configs, and no trial is spent on a
    combination that the rules refuse. Without a guide, the order is random.
    """

    def __init__(self, candidates: Sequence[Instance], guide: BaseSampler | None, seed: int | None) -> None:
        self._candidates = candidates
        self._rows = {instance: row for row, instance in enumerate(candidates)}
        self._untried = np.ones(len(candidates), dtype=bool)
        self._guide, self._random = guide, np.random.default_rng(seed)
        self._asked: dict[Instance, optuna.Trial] = {}
        self.times: list[float] = []  # what it has been told; infinite for a failure
        self._chosen = 0
        self._insisting = False

        # Optuna sees each parameter as an index into the values in use, in order if they are numbers.
        self._space: dict[str, BaseDistribution] = {}
        columns = []
        for name in candidates[0].config:
            values = list(dict.fromkeys(instance.config[name] for instance in candidates))
            if len(values) > 1:
                ordered = all(isinstance(value, int | float) for value in values)
                index = {value: at for at, value in enumerate(sorted(values) if ordered else values)}
                choices = range(len(values))
                self._space[name] = IntDistribution(0, choices[-1]) if ordered else CategoricalDistribution(choices)
                columns.append([index[instance.config[name]] for instance in candidates])
        self._points = np.array(columns, dtype=np.int32).reshape(len(columns), len(candidates)).T
        self._steps = np.array([math.inf if isinstance(d, IntDistribution) else 1 for d in self._space.values()])

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self)
        optuna.logging.set_verbosity(verbosity)

    @property
    def untried(self) -> int:
        return int(self._untried.sum())

    @property
    def tried(self) -> int:
        return len(self._candidates) - self.untried

    def can_ask(self, instance: Instance) -> bool:
        return instance in self._rows and bool(self._untried[self._rows[instance]])

    def ask(self, insist: Instance | None = None) -> Instance:
        self._insisting = insist is not None
        self._chosen = self._random.choice(np.flatnonzero(self._untried)) if insist is None else self._rows[insist]
        trial = self._study.ask(self._space)
        self._untried[self._chosen] = False
        instance = self._candidates[self._chosen]
        self._asked[instance] = trial
        return instance

    def tell(self, instance: Instance, time: float | None) -> None:
        """Report a trial, asked for here or stored by an earlier run. A failure counts as the worst."""
        self.times.append(math.inf if time is None else time)
        value = math.log(self.times[-1])
        if instance in self._asked:
            self._study.tell(self._asked.pop(instance), value)
        elif self.can_ask(instance):
            row = self._rows[instance]
            self._untried[row] = False
            self._study.add_trial(create_trial(params=self._params(row), distributions=self._space, value=value))

    def _params(self, row: int) -> dict[str, int]:
        return dict(zip(self._space, self._points[row].tolist(), strict=True))

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        told = trial.number - len(self._asked)
        if self._guide is not None and not self._insisting and told >= _RANDOM_STARTS:
            guide = self._guide
            joint = guide.sample_relative(study, trial, guide.infer_relative_search_space(study, trial))
            point = [
                joint[n] if n in joint else guide.sample_independent(study, trial, n, d) for n, d in self._space.items()
            ]
            rows = np.flatnonzero(self._untried)
            distances = np.square(np.minimum(np.abs(self._points[rows] - point), self._steps)).sum(axis=1)
            self._chosen = self._random.choice(rows[distances == distances.min()])
        return self._params(self._chosen)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._params(self._chosen)[param_name]

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self._guide is not None:
            self._guide.before_trial(study, trial)

    def after_trial(self, study: optuna.Study, trial: FrozenTrial, *outcome: Any, **named: Any) -> None:
        if self._guide is not None:
            self._guide.after_trial(study, trial, *outcome, **named)


def make_guide(sampler: str | BaseSampler, seed: int | None) -> BaseSampler | None:
    if not isinstance(sampler, str):
        return copy.deepcopy(sampler)  # a sampler remembers its study, and each family has its own
    if sampler != "tpe":
        return None
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        return TPESampler(seed=seed, multivariate=True, constant_liar=True)
