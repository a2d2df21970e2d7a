"""Ranking instances for a problem that was never tuned. Nothing but the arguments decides the result."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tuner.core.device import Device
from tuner.core.family import Config, Instance
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.prediction.mending import Judge
from tuner.prediction.plans import Grid, binary_of, grid_of, try_plan
from tuner.prediction.predictor import Predictor, encode, encode_value, forest_inputs
from tuner.prediction.similarity import FAR, describe_problem

_RIVALS = 4  # binaries beside the favourite and the default's
_MOST_SETTINGS = 64  # of a family's run-time parameters
_REACH = 2.0  # the distance over which a problem's say in a binary's record falls to 1/e
_DEFAULT_BONUS = 0.015  # in choosing the favourite: the default's binaries are needed anyway
# Each binary in use costs some call a compile, so similar problems keep to one favourite. Others are looked at only if
# it has lost this much on the nearest problems, or is expected to on this one. They must then seem faster by a margin.
_POOR = 0.1
_MARGINS = {"favourite": 0, "winner": 0.04, "default": 0.1, "mended": 0.2}


@dataclass(frozen=True)
class Neighbour:
    problem: str
    distance: float
    instance: str  # its winner


@dataclass(frozen=True)
class Ranked:
    instance: Instance
    slowdown: float  # the expected time, over that of the best instance
    binary: str  # whose it is: a key of `_MARGINS`


class _Base(NamedTuple):
    """A valid instance of a binary, and a test for the same with other run-time values."""

    instance: Instance
    whose: str
    admits: Callable[[Config], bool]


class _Scored(NamedTuple):
    loss: float
    base: _Base
    setting: Config

    @property
    def instance(self) -> Instance:
        return replace(self.base.instance, config={**self.base.instance.config, **self.setting})


def _ranked(scored: _Scored) -> Ranked:
    return Ranked(scored.instance, math.exp(scored.loss), scored.base.whose)


def _merit(scored: _Scored) -> float:
    return scored.loss + _MARGINS[scored.base.whose]


class Ranker:
    """A predictor, with its names resolved in an operation as it is now. `origin` is "tuned" or "shipped"."""

    def __init__(self, target: Target, predictor: Predictor, origin: str) -> None:
        self.target, self.predictor, self.origin = target, predictor, origin
        self.resolve = functools.cache(target.existing)
        self.settings = functools.cache(self._settings)
        self.faulty = list(filter(None, map(self.resolve, predictor.faulty)))
        self.choices = [self.resolve(name) for name in predictor.choices]
        self.binaries = {self.binary(each) for each in self.choices if each}

    def run_time(self, family: str) -> dict[str, float]:
        parameters = self.target.families[family].parameters
        known = self.predictor.run_time.get(family, {})
        return {
            name: power for name, power in known.items() if name in parameters and name in self.predictor.parameters
        }

    def binary(self, instance: Instance) -> Hashable:
        return binary_of(instance, self.run_time(instance.family))

    def _settings(self, family: str) -> tuple[list[Config], np.ndarray]:
        """The choices of a family's run-time values, as they are and encoded."""
        names = list(self.run_time(family))
        values = [list(self.target.families[family].parameters[name]) for name in names]
        while math.prod(map(len, values)) > _MOST_SETTINGS:
            del max(values, key=len)[1::2]
        choices = list(itertools.product(*values))
        encoded = np.array([list(map(encode_value, each)) for each in choices])
        return [dict(zip(names, each, strict=True)) for each in choices], encoded


class Ranking:
    """Iterating gives valid instances, the most promising first, or none if the problem is far from all evidence.

    Of several rankers, the first of those that have seen the nearest problem decides. What any knows to be faulty is
    barred.
    """

    def __init__(self, rankers: Sequence[Ranker], problem: Problem, device: Device, failed: Collection[str]) -> None:
        self._problem, self._device, self._failed = problem, device, failed
        self._faulty = [instance for each in rankers for instance in each.faulty]
        target = rankers[0].target
        self._judge = functools.cache(lambda family: Judge(target, family, problem, device))
        # The target's default, but found by the judges, which then need not ask the same rules again.
        valid = (j.default for j in map(self._judge, target.families) if j.allows(j.default.config))
        self.default = next(valid, None) or target.default(problem, device)
        self._features = describe_problem(problem, self.default.family)
        distances = [(each, each.predictor.atlas.distances(self._features)) for each in rankers]
        self._ranker, self._distances = min(distances, key=lambda pair: pair[1].min())
        self._nearest = np.argsort(self._distances, kind="stable")
        self._alike = self._ranker.predictor.atlas.of_family(self.default.family)

    @property
    def origin(self) -> str:
        return self._ranker.origin

    def neighbours(self, most: int) -> list[Neighbour]:
        predictor, nearest = self._ranker.predictor, self._nearest[:most].tolist()
        return [Neighbour(predictor.labels[at], float(self._distances[at]), predictor.winners[at]) for at in nearest]

    @property
    def is_far(self) -> bool:
        return bool(self._distances.min() > FAR or not self._alike.any())

    def __iter__(self) -> Iterator[Ranked]:
        if self.is_far:
            return
        seen = set(map(self._ranker.binary, self._faulty))
        queue: list[_Scored] = []
        for favourite, record in self._favourites():
            queue = sorted(self._score([("favourite", favourite)], seen), key=_merit)
            queue = list(itertools.dropwhile(lambda each: not self._is_valid(each), queue))
            if queue:
                while queue and max(record, queue[0].loss) <= _POOR:
                    yield from map(_ranked, filter(self._is_valid, [queue.pop(0)]))
                break
        everything = sorted(queue + self._score(self._rivals(), seen), key=_merit)
        yield from map(_ranked, filter(self._is_valid, everything))

    def _favourites(self) -> Iterator[tuple[Instance | None, float]]:
        """The binary that did best on all problems of this kind, then the default's; each with its loss on the nearest.

        No length has a say in the choice, so a stream of shapes does not wander between binaries.
        """
        predictor = self._ranker.predictor
        overall = predictor.losses[self._alike].mean(0)
        weights = np.exp(-self._distances / _REACH) * (self._distances <= FAR)
        records = (predictor.losses * weights[:, None]).sum(0) / weights.sum()
        best = int(overall.argmin())
        if overall[best] < overall[0] - _DEFAULT_BONUS:
            yield self._mend(self._ranker.choices[best - 1]), float(records[best])
        yield self.default, float(records[0])

    def _rivals(self) -> Iterator[tuple[str, Instance | None]]:
        yield "default", self.default
        in_reach = self._nearest[self._distances[self._nearest] <= FAR].tolist()
        served_by = dict.fromkeys(self._ranker.predictor.served_by[at] for at in in_reach)
        for choice in [each for each in served_by if each is not None][:_RIVALS]:
            if base := self._mend(self._ranker.choices[choice]):
                yield "winner" if self._ranker.binary(base) in self._ranker.binaries else "mended", base

    def _score(self, offers: Iterable[tuple[str, Instance | None]], seen: set[Hashable]) -> list[_Scored]:
        """The expected loss of each run-time setting of each binary that has not been seen."""
        ranker, predictor, problem = self._ranker, self._ranker.predictor, self._problem
        variants: list[tuple[_Base, Config]] = []
        configs, grids = [], []
        for whose, base in offers:
            if base and (binary := ranker.binary(base)) not in seen:
                seen.add(binary)
                if plan := try_plan(ranker.target, problem, base, self._device):
                    settings, encoded, launched = self._variants(base, grid_of(problem, plan))
                    admits = self._judge(base.family).varying(base.config, ranker.run_time(base.family))
                    variants += zip(itertools.repeat(_Base(base, whose, admits)), settings)
                    configs.append(encoded)
                    grids.append(launched)
        if not variants:
            return []
        about = predictor.atlas.place(self._features), problem.flops, problem.min_bytes, self._device.processors
        inputs = forest_inputs(*about, encode(self.default, predictor.parameters), np.vstack(configs), np.vstack(grids))
        return [
            _Scored(loss, *each) for loss, each in zip(predictor.forest.predict(inputs).tolist(), variants, strict=True)
        ]

    def _is_valid(self, scored: _Scored) -> bool:
        instance = scored.instance
        return (instance == self.default or scored.base.admits(instance.config)) and instance.name not in self._failed

    def _mend(self, instance: Instance | None) -> Instance | None:
        if instance is not None:
            with suppress(Exception):  # a family that does not apply here may have no default to mend with
                config = self._judge(instance.family).mend(instance.config, self._ranker.run_time(instance.family))
                return None if config is None else replace(instance, config=config)
        return None

    def _variants(self, base: Instance, grid: Grid) -> tuple[list[Config], np.ndarray, np.ndarray]:
        """Its run-time settings, their encoded configs, and their grids, scaled from its own to save plans."""
        parameters, powers = self._ranker.predictor.parameters, self._ranker.run_time(base.family)
        settings, encoded = self._ranker.settings(base.family)
        own, columns = np.array([encode(base, parameters)]), [1 + parameters.index(name) for name in powers]
        others = [at for at, setting in enumerate(settings) if not setting.items() <= base.config.items()]
        configs = np.repeat(own, 1 + len(others), axis=0)
        configs[1:, columns] = encoded[others]
        scales = np.exp2(((configs - own)[:, columns] * list(powers.values())).sum(1))
        grids = np.column_stack([np.maximum(np.round(grid.programs * scales), 1), np.full(len(configs), grid.warps)])
        return [{}, *(settings[at] for at in others)], configs, grids
