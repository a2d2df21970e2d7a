"""`tuner shortlist`: print the few configs that best cover a target's tuned keys, as lines to paste."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tuner import registry
from tuner.cli.shared import database_of, print_json, say
from tuner.cli.stored import stored_name
from tuner.core.names import AUTHORS, LISTED, as_source
from tuner.errors import ArgumentError
from tuner.history.inspection import Inspector
from tuner.history.labels import distinct_labels
from tuner.history.listing import WinnerRow, list_winners
from tuner.storage.database import Database
from tuner.tuning.display import INTERPRETER_NOTE, compact_table, console, optional
from tuner.tuning.recheck import by_stored_key, case_of
from tuner.tuning.shortlist import Shortlist, shortlist
from tuner.tuning.task import Request
from tuner.workers.executor import default_executor, first_location
from tuner.workloads.reading import read_workload

_MOST_CONFIGS = 32


def run_shortlist(arguments: Namespace) -> None:
    if not arguments.name:
        raise ArgumentError("shortlist takes the name of a decorated kernel, a function or an operation")
    if not 1 <= arguments.count <= _MOST_CONFIGS:
        raise ArgumentError(f"-n: expected a whole number from 1 to {_MOST_CONFIGS}, got {arguments.count}")
    database, executor = database_of(arguments), default_executor()
    name, inspector = stored_name(database, arguments.name), registry.inspector(executor)
    device = executor.device(location := first_location(executor))
    rows = _tuned_rows(name, device.name, database, inspector)
    workload = read_workload(Path(arguments.workload)) if arguments.workload else []
    requests = _requests(rows, workload, database, inspector)
    if workload and not any(request.calls for request in requests.values()):
        raise ArgumentError(f"--workload: it has no call of a key that {name} is tuned for")
    found = shortlist(list(requests.values()), arguments.count, executor, location, database, by_calls=bool(workload))
    for failure in found.failures:
        say(f"nothing more was timed for {failure}", stderr=True)
    labels = list(requests)
    if arguments.json:
        configs = [
            dict(instance.values) if instance.family == LISTED else {"family": instance.family, **instance.values}
            for instance in found.instances
        ]
        keys = [
            {
                "problem": label,
                "share": key.share,
                "config": key.instance and found.instances.index(key.instance),
                "loss": key.loss,
            }
            for label, key in zip(labels, found.keys, strict=True)
        ]
        return print_json({"configs": configs, "loss": found.loss, "keys": keys, "new_trials": found.new_trials})
    _print(found, labels, "the recorded calls" if workload else "the mean key")
    if not device.is_gpu:
        say(INTERPRETER_NOTE)


def _tuned_rows(name: str, device: str, database: Database, inspector: Inspector) -> list[WinnerRow]:
    if name not in inspector.targets:
        raise ArgumentError(f"{name} is not defined here, so --import its module")
    rows = [row for listed in list_winners(database, inspector, name) for row in listed if row.winner]
    if any(row.winner and row.winner.default_instance == AUTHORS for row in rows):
        raise ArgumentError(f"{name} has hard-coded launches and no list of configs; `tuner show` has their changes")
    if not (rows := [row for row in rows if row.runs and row.key.device == device]):
        raise ArgumentError(f"{name} has no winner of its present code on {device}, so tune it first")
    return sorted(rows, key=lambda row: row.key.min_bytes)


def _requests(
    rows: Sequence[WinnerRow], workload: Sequence[Request], database: Database, inspector: Inspector
) -> dict[str, Request]:
    """Return a request for each key whose call can be rebuilt, by its label."""
    recorded, labels = by_stored_key(workload, database), distinct_labels(row.key for row in rows)
    requests: dict[str, Request] = {}
    for row in rows:
        assert row.winner
        target, calls = inspector.targets[row.key.operation], recorded.get((row.key.operation, row.key.problem))
        case = case_of(target, row.key, row.winner, calls.case if calls else None, database)
        if case is None or case.skip_reason:
            outcome = f"only its stored times count, since {case.skip_reason}" if case else "it has no saved call"
            say(f"{labels[row.key]}: {outcome}; give --workload", stderr=True)
        if case is not None:
            requests.setdefault(labels[row.key], Request(target, case, calls.calls if calls else 0))
    if not requests:
        raise ArgumentError("no call of it was saved, so record some with TUNER_RECORD and give --workload")
    return requests


def _print(found: Shortlist, labels: Sequence[str], weighed: str) -> None:
    for instance in found.instances:
        say(f"{as_source(instance.name, instance.values)},")
    table = compact_table("problem")
    table.columns[0].overflow = "fold"
    for heading in ("weight", "best line", "loses"):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, key in zip(labels, found.keys, strict=True):
        line = str(found.instances.index(key.instance) + 1) if key.instance else "none runs"
        table.add_row(label, f"{key.share:.0%}", line, optional("{:.1%}", key.loss))
    console().print(table, soft_wrap=False)
    say(f"Against the keys' winners, these lose {found.loss:.1%} on {weighed}. New trials: {found.new_trials:,}.")
    if uncovered := sum(key.instance is None for key in found.keys):
        say(f"None of them is known to run {uncovered:,} of the keys, which that figure leaves out. Give a larger -n.")
