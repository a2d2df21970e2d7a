"""Searches one case: resumes from the stored trials, and runs the trials that the sampler asks for."""

import itertools
import time
from collections.abc import Collection, Iterable

from tuner.core.family import Instance
from tuner.history.history import History
from tuner.history.loading import translated
from tuner.history.neighbours import neighbours
from tuner.history.shipped import shipped_history
from tuner.history.similarity import FAR, NEAR, describe_problem
from tuner.runtime.triton_api.shared_memory import is_about_shared_memory
from tuner.search.pool import Pick
from tuner.search.rounds import Search
from tuner.search.stopping import COLD_PATIENCE, WARM_PATIENCE
from tuner.storage.records import Trial
from tuner.tuning.candidates import Candidates
from tuner.tuning.options import Options
from tuner.tuning.task import Task
from tuner.tuning.trials import Trials

_PATIENCE_WITH_TIME = 4  # multiplies the patience when there is a time budget to spend
_MOST_PICKS = 8  # starting points that are taken from similar problems
_NEIGHBOURS = 4
_LOOKED_AT = 16  # how many of each neighbour's fastest instances are considered


class TaskSearch:
    """Connects a sampler's `Search` to the trials of a task."""

    awaited = ()  # unlike an `OptionSearch`, it waits for its compiles

    def __init__(self, task: Task, candidates: Candidates, search: Search) -> None:
        self._task, self._candidates, self._search = task, candidates, search

    @property
    def remaining(self) -> int:
        return self._search.remaining

    def run(self, until: float, deadline: float) -> bool:
        """Run the search, and return whether it has finished.

        Once any trial has a time, no round starts after `until` and no trial after `deadline`.
        """
        task, trials, asked = self._task, Trials(self._task), dict[Instance, Pick]()

        def measure(picks: list[Pick], left: int) -> dict[Pick, float | None]:
            instances = list(map(self._candidates.instance, picks))
            asked.update(zip(instances, picks, strict=True))
            _note_tried(task, instances)
            ended = trials.run(instances, deadline, left)
            self.note_too_large(ended.values())
            self._search.floor = task.floor_us()
            return {asked[instance]: trial.time_us for instance, trial in ended.items()}

        return self._search.run(measure, lambda: time.monotonic() < until or not task.best_us)

    def note_too_large(self, trials: Iterable[Trial]) -> None:
        """Tell the sampler which of these trials needed too much shared memory."""
        for trial in trials:
            if is_about_shared_memory(trial.reason) and (
                pick := self._candidates.find(self._task.history.usable(trial.instance))
            ):
                self._search.is_too_large(pick)


def resume_search(task: Task, options: Options, compiled: Collection[Instance] = ()) -> TaskSearch:
    """Make a search that knows the stored trials. With no similar tuned problem, it starts from the `compiled` ones."""
    history, searched = task.history, task.history.searched
    histories = [history, *filter(None, [shipped_history(history)])]
    known = _known_instances(task, histories)
    if not searched:  # so there is work to come, and the workers can start on it now
        task.set_up()
        task.compile(task.default)
    candidates = Candidates(task, options, known)
    is_guided = options.sampler not in ("random", "exhaustive")
    similar, is_near = _neighbours_picks(task, histories, candidates) if is_guided else ([], False)
    patience = (WARM_PATIENCE if is_near else COLD_PATIENCE) * (_PATIENCE_WITH_TIME if options.seconds else 1)
    search = Search(
        list(candidates.pools.values()),
        options.sampler,
        options.seed,
        trials=options.trial_limit(task.device.is_gpu),
        spent=len(searched),
        patience=patience if options.stops_early else None,
        cores=task.pool.cores,
    )
    for name, time_us in ({trial.instance: trial.time_us for trial in searched} | dict.fromkeys(history.wrong)).items():
        if pick := candidates.find(history.usable(name)):
            search.recall(pick, time_us)
    resumed = TaskSearch(task, candidates, search)
    resumed.note_too_large(searched)
    search.start_with([*filter(None, map(candidates.find, known if similar else [*known, *compiled])), *similar])
    if searched:
        search.floor = task.floor_us()
    _note_tried(task, compiled)
    if not task.device.is_gpu:
        search.needs_no_binaries()
    elif search.remaining:
        earlier = [tried for family in task.target.searched_families for tried in list(task.pool.tried[family])]
        for pick in candidates.compiled(earlier):
            search.has_binary(pick)
    return resumed


def _note_tried(task: Task, instances: Collection[Instance]) -> None:
    for instance in instances:
        task.pool.tried[task.target.families[instance.family]][instance] = None


def _known_instances(task: Task, histories: list[History]) -> list[Instance]:
    """Return the default, this problem's winners (stale, shipped or of other GPUs), and other families' defaults."""
    winners = [row for history in histories for row in history.database.winners(history.key, any_device=True)]
    winners.sort(key=lambda row: row[0].device != task.device.name)
    usable = (task.history.usable(translated(winner, task.target).instance) for _, winner in winners)
    defaults = task.target.family_defaults(task.problem, task.device)
    return list(dict.fromkeys([task.default, *filter(None, usable), *defaults]))


def _neighbours_picks(task: Task, histories: list[History], candidates: Candidates) -> tuple[list[Pick], bool]:
    """Return the binaries most like the fastest of the nearest problems, and whether any of those is near."""
    features, key = describe_problem(task.target, task.problem, task.default.family), task.history.key
    found = [near for near in neighbours(histories, features, _NEIGHBOURS + 1, any_device=True) if near.distance <= FAR]
    if task.history.winners:  # a forced search must not start from this problem's own evidence
        found = [near for near in found if (near.tuned.problem, near.tuned.device) != (key.problem, key.device)]
    rankings = (near.evidence.outcomes[:_LOOKED_AT] for near in found[:_NEIGHBOURS])
    picks: dict[tuple[str, int], Pick] = {}
    for outcome in filter(None, itertools.chain(*itertools.zip_longest(*rankings))):
        instance = task.target.existing(outcome.instance)
        if instance and (pick := candidates.most_like(instance, outcome.programs)):
            picks.setdefault(pick.binary, pick)
        if len(picks) == _MOST_PICKS:
            break
    return list(picks.values()), any(near.distance <= NEAR for near in found)
