"""A problem's candidates: each family's preferred instances, as a pool for the search."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tuner.core.family import Family, Instance
from tuner.core.space import Space
from tuner.history.plans import binary_of, grid_of, run_time_parameters
from tuner.search.pool import Pick, Pool
from tuner.tuning.options import Options
from tuner.tuning.task import Task

MOST_CANDIDATES = 2**20  # per family; of a larger space, a random subset is searched


class Candidates:
    """A pool of candidates for each family. `included` instances are added even if preferences would skip them."""

    def __init__(self, task: Task, options: Options, included: Sequence[Instance]) -> None:
        self._task = task
        pools = (self._pool(family, options, included) for family in task.target.searched_families)
        self.pools = {pool.family: pool for pool in pools if pool}

    def instance(self, pick: Pick) -> Instance:
        return self._task.target.families[pick.pool.family]._of(pick.config)

    def find(self, instance: Instance | None, *, any_run_time: bool = False) -> Pick | None:
        if instance is None or instance.family not in self.pools:
            return None
        pool = self.pools[instance.family]
        row = pool.find(instance.config, any_run_time=any_run_time)
        return None if row is None else Pick(pool, row)

    def most_like(self, instance: Instance, programs: int) -> Pick | None:
        """Return the binary nearest to another problem's instance, with run-time values for about `programs`."""
        if instance.family not in self.pools:
            return None
        pool, task = self.pools[instance.family], self._task

        def misfit(pick: Pick) -> float:
            plan = task.target.try_plan(task.problem, self.instance(pick), task.device)
            return abs(np.log(grid_of(task.problem, plan).programs / programs)) if plan else np.inf

        rows = pool.nearest_binary(instance.config).tolist()
        return min((Pick(pool, row) for row in rows[:: len(rows) // 32 + 1]), key=misfit)

    def compiled(self, earlier: Iterable[Instance]) -> Iterator[Pick]:
        """Yield a pick for each binary that is compiled already, among the instances that earlier problems tried."""
        task = self._task
        known = (tried for tried in earlier if tried.family in self.pools)
        run_time = {family: pool.run_time for family, pool in self.pools.items()}
        for instance in {binary_of(tried.name, run_time): tried for tried in known}.values():
            pick = self.find(instance, any_run_time=True)
            plan = pick and task.target.try_plan(task.problem, self.instance(pick), task.device)
            if pick and plan and task.case.is_compiled(task, plan):
                yield pick

    def _pool(self, family: Family, options: Options, included: Sequence[Instance]) -> Pool | None:
        task = self._task
        space = Space(task.target, family.name, task.problem, task.device)
        space.narrow(options.trials or 1)
        if not space.size:
            return None
        if space.size <= MOST_CANDIDATES:
            points = space.points(np.arange(space.size))
        else:
            points = space.points(
                np.random.default_rng(options.seed).choice(space.size, MOST_CANDIDATES, replace=False)
            )
        family_included = [instance for instance in included if instance.family == family.name]
        for instance in family_included:
            point = [
                list(map(str, values)).index(str(instance.config.get(name)))
                for name, values in family.parameters.items()
            ]
            if not (points == point).all(1).any():
                points = np.vstack([points, point])
        base = family_included[0] if family_included else space.at(space.size // 2)
        return Pool(
            family.name, family.parameters, points, run_time_parameters(task.target, task.problem, base, task.device)
        )
