"""The steps of tuning one case, for any target: find the right result, search, hold the final, store the winner."""

from collections.abc import Iterable
from dataclasses import replace

from tuner.core.case import Case
from tuner.core.family import Instance
from tuner.history.coverage import Coverage, stored_checks
from tuner.history.evidence import store_evidence
from tuner.tuning.check import passed_check
from tuner.tuning.consensus import compare_sample, shuffled
from tuner.tuning.final import hold_final, stored_winner
from tuner.tuning.option_search import OptionSearch
from tuner.tuning.options import SHORT_LIST, Options
from tuner.tuning.pausing import compare_clocks_in_steps, pause_if_late, resumed_sample
from tuner.tuning.result import Tuned
from tuner.tuning.search import TaskSearch, resume_search
from tuner.tuning.task import Sample, Task
from tuner.tuning.trials import run_trials


def start_search(task: Task, options: Options) -> tuple[Sample | None, TaskSearch | OptionSearch | None]:
    """Run the trials that come before the search, and return their sample and the search, if there is one to run."""
    if task.case.follows_author:
        return compare_sample(task, None), None if task.request.recheck else OptionSearch(task, options.trials)
    # What made every candidate fail may lie outside the fingerprint, as a wrong grid or a full GPU does.
    if task.history.all_failed and not task.request.recheck:
        task.start_new_search()
    resumed = resumed_sample(task)
    sample = _compare_sample(task, options, resumed) if task.case.needs_sample and not _is_done(task, options) else None
    task.sample = sample or Sample([], [], None)
    if sample and not sample.is_resumed:
        pause_if_late(task)
    compare_clocks_in_steps(task)
    listed, tried = task.target.listed(task.problem), {trial.instance for trial in task.history.trials}
    added = shuffled(name for name in task.history.added if name not in tried)[: options.trials or SHORT_LIST]
    run_trials(task, [listed[name] for name in added])
    run_trials(task, _paused_round(task, sample))
    run_trials(task, _untried(task, task.request.to_time))
    if task.request.recheck or task.request.to_time or (sample and not sample.instances):
        return sample, None
    return sample, resume_search(task, _search_options(task, options), sample.instances if sample else ())


def finish(task: Task, sample: Sample | None, new_trials: int) -> Tuned:
    """Hold the final unless the stored one still stands, and return the winner."""
    case, is_recheck = task.case, bool(task.request.recheck)
    task.history.store_search(case.call_to_store() if task.recorded or is_recheck or case.is_live else None)
    winner = hold_final(task, sample) if is_recheck or _has_new_calls(task) or not task.history.is_final else None
    best = stored_winner(task)
    instance = task.history.instance(best)
    if winner and winner.instance == instance:
        checks = winner.checks
    elif sample and sample.consensus and instance in sample.instances:
        checks = list(filter(None, [passed_check(task, instance, sample.consensus)]))
    else:
        checks = []
    for check in checks:
        task.database.add_check(task.history.key, check)
    if not is_recheck:  # the earlier search knows far more candidates than this final
        store_evidence(task.history, best)
    default = task.history.usable(best.winner.default_instance or "")
    return Tuned(
        instance=instance,
        trials=task.history.trials,
        new_trials=new_trials,
        seconds=task.elapsed,
        _key=task.history.key,
        _winner=best.winner,
        _default=default,
        _recorded=task.recorded,
        _comparison=winner.comparison if winner else None,
        _passed_over=list(dict.fromkeys(task.passed_over.values())),
    )


def _paused_round(task: Task, sample: Sample | None) -> list[Instance]:
    """Return the candidates that a search in the background has had compiled, and has yet to try."""
    known = {trial.instance for trial in task.history.trials} | {
        new.name for new in (sample.instances if sample else ())
    }
    compiled = task.request.turns.compiled if task.request.turns and not task.request.recheck else ()
    names = (name for name in compiled if name not in known)
    return list(filter(None, map(task.history.usable, names)))


def _untried(task: Task, names: Iterable[str]) -> list[Instance]:
    known = {trial.instance for trial in task.history.searched} | task.history.failed.keys()
    return list(filter(None, (task.history.usable(name) for name in names if name not in known)))


def _is_done(task: Task, options: Options) -> bool:
    """Return whether a workload that is tuned again can skip this case. A live call may have new values, so cannot."""
    if task.request.recheck or task.request.to_time or task.case.is_live or not task.history.is_final:
        return False
    if _has_new_traits(task, task.case) or _has_new_calls(task):
        return False
    return not resume_search(task, _search_options(task, options)).remaining


def _has_new_calls(task: Task) -> bool:
    """Return whether a stored winner must pass a final again, to be compared with an incumbent or on other calls."""
    return bool(task.case.incumbent) or any(_has_new_traits(task, case) for case in task.request.others)


def _has_new_traits(task: Task, case: Case) -> bool:
    """Return whether the winner was verified only on other calls. Then what was refused on those stays refused."""
    if not (best := task.history.best):
        return False
    winner = task.history.instance(best)
    if winner.name not in task.target.listed(case.problem) or not (traits := task.target.traits(case.problem, winner)):
        return False
    coverage = Coverage(stored_checks(task.database, task.history.key, winner.name, task.fingerprint(winner)))
    return bool(coverage.passed and coverage.new_traits(traits))


def _compare_sample(task: Task, options: Options, resumed: Sample | None) -> Sample:
    sample, best = compare_sample(task, options.trials, resumed), task.history.best
    if (
        best
        and not best.stale
        and task.history.instance(best) in sample.mismatches
        and not _has_new_traits(task, task.case)
    ):
        task.start_new_search()  # more candidates have changed the majority
    run_trials(task, [instance for instance in sample.mismatches if instance.name not in task.history.wrong])
    return sample


def _search_options(task: Task, options: Options) -> Options:
    """Adapt the options to a list of configs. A short one is tried in full, and a failure does not count as a trial."""
    listed = task.target.listed(task.problem)
    if options.trials:
        failures = sum(not trial.time_us for trial in task.history.searched if trial.instance in listed)
        return replace(options, trials=options.trials + failures)
    return replace(options, sampler="exhaustive") if 0 < len(listed) <= SHORT_LIST else options
