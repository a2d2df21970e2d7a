"""The steps of tuning one case, for any target: the right result, the search, the final, the stored winner."""

import math
from dataclasses import replace

from tuner.history.evidence import store_evidence
from tuner.tuning.consensus import Sample, compare_sample, shuffled
from tuner.tuning.final import hold_final, stored_winner
from tuner.tuning.options import SHORT_LIST, Options
from tuner.tuning.result import Tuned
from tuner.tuning.search import TaskSearch
from tuner.tuning.task import Task
from tuner.tuning.trials import run_trials


class Steps:
    """Making it runs the trials that come before the search."""

    def __init__(self, task: Task, options: Options) -> None:
        self._task, self._options = task, options
        self._sample: Sample | None = None
        # What made every candidate fail may lie outside the fingerprint, as a wrong grid or a full GPU does.
        if task.history.all_failed and not task.request.recheck:
            task.start_new_search()
        target = task.target
        if not target.draws_inputs and (target.checks.verify or target.is_function) and not self._is_done():
            self._sample = self._compare_sample()
        added = shuffled(task.history.added)[: options.trials or SHORT_LIST]
        run_trials(task, list(map(task.target.resolve, added)))
        has_work = not task.request.recheck and (self._sample is None or self._sample.instances)
        compiled = self._sample.instances if self._sample else ()
        self._search = TaskSearch(task, self._search_options(), compiled) if has_work else None

    @property
    def remaining(self) -> int:
        return self._search.remaining if self._search else 0

    def search(self, until: float = math.inf, deadline: float = math.inf) -> bool:
        """True if the search has come to its own end."""
        return self._search.run(until, deadline) if self._search else True

    def finish(self, new_trials: int) -> Tuned:
        task = self._task
        task.history.store_list()
        if (call := task.request.case.call) and (task.recorded or task.request.recheck or task.request.case.is_live):
            task.database.save_call(task.history.key, call)
        if task.request.recheck or not task.history.is_final:
            hold_final(task)
        best = stored_winner(task)
        assert best.winner is not None
        if not task.request.recheck:  # the earlier search knows far more candidates than this final
            store_evidence(task.history, best.instance.name)
        return Tuned(
            instance=best.instance,
            trials=task.history.trials,
            new_trials=new_trials,
            seconds=task.elapsed,
            _key=task.history.key,
            _winner=best.winner,
            _recorded=task.recorded,
            _sample=self._sample,
        )

    def _is_done(self) -> bool:
        """A workload that is tuned again passes quickly over its finished cases. A live call may have other values."""
        task = self._task
        if task.request.recheck or task.request.case.is_live or not task.history.is_final:
            return False
        return not TaskSearch(task, self._search_options()).remaining

    def _compare_sample(self) -> Sample:
        task = self._task
        sample, best = compare_sample(task, self._options.trials), task.history.best
        if best and not best.stale and best.instance in sample.mismatches:  # more candidates have changed the majority
            task.start_new_search()
        run_trials(task, [each for each in sample.mismatches if each.name not in task.history.wrong])
        return sample

    def _search_options(self) -> Options:
        """A short list is tried in full. Of a list, `trials` counts the candidates that get a time."""
        task, options = self._task, self._options
        if (listed := task.target.listed(task.problem)) is None:
            return options
        if options.trials:
            return replace(options, trials=options.trials + sum(not trial.time_us for trial in task.history.searched))
        return replace(options, sampler="exhaustive") if len(listed) <= SHORT_LIST else options
