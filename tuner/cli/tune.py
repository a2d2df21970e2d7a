"""`tuner tune`: tune one problem or a workload, on this machine or on a Ray cluster."""

import math
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tuner import settings
from tuner.cli.flags import problem_from_arguments
from tuner.cli.shared import database_of, output_file, print_json, say
from tuner.cli.spaces import FAMILY, TIME, write_space
from tuner.core.target import Target
from tuner.errors import ArgumentError, LeftAlone, NotReached, TuningError
from tuner.gc_pause import without_garbage_collection
from tuner.registry import target_named
from tuner.storage.database import Database
from tuner.tuning.display import console, print_winners
from tuner.tuning.options import Options
from tuner.tuning.result import Summary, Tuned, summary_of
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import default_executor, first_location
from tuner.workloads.reading import read_workload

_ALWAYS_READ = 2000  # lines of a workload that are read however small --seconds is


def run_tune(arguments: Namespace) -> None:
    arguments.exact = settings.is_exact()
    options = Options(**{name: getattr(arguments, name) for name in Options.__dataclass_fields__})
    if bool(arguments.operation) == bool(arguments.workload):
        raise ArgumentError("tune takes either an operation with its flags, or --workload FILE")
    if arguments.ray is not None and not arguments.workload:
        raise ArgumentError("--ray needs --workload FILE")
    if arguments.workload:
        requests = _workload(Path(arguments.workload), arguments.started + (options.seconds or math.inf) / 2)
    else:
        target = target_named(arguments.operation)
        requests = [Request(target, target.case(problem_from_arguments(target, arguments)))]
    database = database_of(arguments)
    if arguments.save_space:
        _check_space_file(arguments, requests[0].target, database)
    options = options.with_seconds_left(arguments.started)
    outcomes = (
        (_tune_locally if arguments.ray is None else _tune_on_cluster)(arguments, requests, database, options)
        if requests
        else []
    )
    if left := sum(isinstance(outcome, NotReached) for outcome in outcomes):
        later = "the same command takes those with no winner first"
        say(f"{left:,} of {len(outcomes):,} problems were not reached within --seconds; {later}", stderr=True)
        outcomes = [outcome for outcome in outcomes if not isinstance(outcome, NotReached)]
    for reason, count in Counter(str(outcome) for outcome in outcomes if isinstance(outcome, LeftAlone)).items():
        say(f"{count:,} of {len(outcomes):,} problems are left as they are: {reason}", stderr=True)
    outcomes = [outcome for outcome in outcomes if not isinstance(outcome, LeftAlone)]
    summaries = [outcome for outcome in outcomes if not isinstance(outcome, TuningError)]
    if arguments.json:
        print_json(summaries)
    else:
        print_winners(console(), summaries)
        if stored := sum(not summary["new_trials"] for summary in summaries):
            say(f"{stored} of {len(outcomes)} had no trial left to run; a larger --trials or --force searches on.")
    if failures := [str(outcome) for outcome in outcomes if isinstance(outcome, TuningError)]:
        raise TuningError("\ntuner: ".join(failures))


@without_garbage_collection()
def _workload(path: Path, until: float) -> list[Request]:
    """Read the requests of a workload that need tuning, and stop reading at the time `until`.

    A run can read far more lines than it can tune, and a recording lists the most frequent calls first.
    """

    def go_on(line: int) -> bool:
        if line > _ALWAYS_READ and time.monotonic() > until:
            say(f"half of --seconds is over, so {path} is read only up to line {line - 1:,}", stderr=True)
            return False
        return True

    requests = read_workload(path, go_on)
    chosen = [
        request for request in requests if request.target.has_choice(request.case.problem) or request.case.skip_reason
    ]
    if len(chosen) < len(requests):
        say(
            f"{len(requests) - len(chosen):,} of {len(requests):,} keys have a single config, and need no tuning",
            stderr=True,
        )
    return chosen


def _tune_locally(
    arguments: Namespace, requests: Sequence[Request], database: Database, options: Options
) -> list[Summary]:
    executor = default_executor()
    locations = (executor.gpus() if arguments.workload else []) or [first_location(executor)]
    outcomes = tune(requests, executor, locations, database, options, quiet=False)
    if arguments.save_space and isinstance(outcomes[0], Tuned):
        _save_space(Path(arguments.save_space).expanduser(), requests[0].target, outcomes[0])
    return list(map(summary_of, outcomes))


def _tune_on_cluster(
    arguments: Namespace, requests: Sequence[Request], database: Database, options: Options
) -> list[Summary]:
    if not find_spec("ray"):
        raise ArgumentError("--ray needs Ray: install instance-tuner's extra `ray`")
    from tuner.cluster.driver import tune_on_ray

    return tune_on_ray(arguments.ray, requests, arguments.imports, arguments.patch, database, options)


def _check_space_file(arguments: Namespace, target: Target, database: Database) -> None:
    # A row that is missing from a recorded space means that it is not valid, so all must have been tried.
    if arguments.sampler != "exhaustive" or arguments.workload or arguments.trials or arguments.seconds:
        raise ArgumentError("--save-space needs --sampler exhaustive, one problem, and neither --trials nor --seconds")
    output_file("--save-space", arguments.save_space, {"the database": database.name})
    names = {name.lower() for family in target.searched_families for name in family.parameters}
    if taken := names & {FAMILY, TIME}:
        raise ArgumentError(f"--save-space: a recorded space cannot have a parameter named {min(taken)}")


def _save_space(path: Path, target: Target, tuned: Tuned) -> None:
    """Save the search-stage times, which were all measured alike. An instance that failed the final gets no time."""
    times = {trial.instance: trial.time_us for trial in tuned.trials if trial.stage == "search"}
    times |= {trial.instance: None for trial in tuned.trials if trial.reason and trial.instance in times}
    instances = {name: target.existing(name) for name in sorted(times)}
    write_space(
        path, [(instance.family, instance.config, times[name]) for name, instance in instances.items() if instance]
    )
