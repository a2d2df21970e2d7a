"""What each command does."""

import itertools
import json
import os
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from tuner import settings
from tuner.cli.flags import flags_of, problem_from_arguments
from tuner.cli.spaces import FAMILY, TIME, write_space
from tuner.cli.workload import read_workload
from tuner.directory import catalogue_named, catalogues
from tuner.dispatch.selection import Selector
from tuner.errors import ArgumentError, TuningError
from tuner.prediction.ranking import Ranking
from tuner.prediction.similarity import FAR
from tuner.registry.device import INTERPRETER
from tuner.registry.operation import Catalogue
from tuner.registry.space import Space
from tuner.runtime.devices import default_location, toolchain, tuning_device
from tuner.storage.database import Database
from tuner.storage.schema import Subject, Winner
from tuner.tuning.display import console, print_winners
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned, summarise
from tuner.tuning.run import Request, tune

_SHOWN = 5  # neighbours, and ranked instances


def _database(arguments: Namespace) -> Database:
    return Database(arguments.db or settings.database())


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def run_list(arguments: Namespace) -> None:
    chosen = [catalogue_named(arguments.operation)] if arguments.operation else catalogues().values()
    operations = [_listing(catalogue) for catalogue in chosen]
    if arguments.json:
        return _print_json(operations)
    for operation in operations:
        print(f"{operation['operation']}: {operation['summary']}\n  flags: {' '.join(operation['flags'])}")
        for family in operation["families"]:
            print(f"  family {family['family']}")
            if arguments.operation:
                for name, values in family["parameters"].items():
                    print(f"    {name}: {' '.join(map(str, values))}")
                for kind in ("rules", "preferences"):
                    print(f"    {kind}: {', '.join(family[kind]) or 'none'}")


def _listing(catalogue: Catalogue) -> dict[str, Any]:
    return {
        "operation": catalogue.operation.name,
        "summary": (catalogue.operation.problem.from_call.__doc__ or "").strip().partition("\n")[0],
        "flags": [flag.option for flag in flags_of(catalogue)],
        "families": [
            {
                "family": name,
                "parameters": {parameter: list(values) for parameter, values in family.parameters.items()},
                "rules": [rule.name for rule in catalogue.rules(name)],
                "preferences": [preference.name for preference in family.preferences],
            }
            for name, family in catalogue.families.items()
        ],
    }


def run_tune(arguments: Namespace) -> None:
    options = Options(**{name: getattr(arguments, name) for name in Options.__dataclass_fields__})
    if bool(arguments.operation) == bool(arguments.workload):
        raise ArgumentError("tune takes either an operation with its flags, or --workload FILE")
    if arguments.workload:
        requests = read_workload(Path(arguments.workload))
    else:
        catalogue = catalogue_named(arguments.operation)
        requests = [Request(catalogue, problem_from_arguments(catalogue, arguments))]
    database = _database(arguments)
    if arguments.save_space:
        _check_space_file(Path(arguments.save_space), arguments, requests[0].catalogue, database)
    locations = (_gpus() if arguments.workload else []) or [default_location()]
    outcomes = tune(requests, locations, database, options, quiet=False)
    if arguments.save_space and isinstance(outcomes[0], Tuned):
        _save_space(Path(arguments.save_space), requests[0].catalogue, outcomes[0])
    summaries = [outcome.summary() for outcome in outcomes if not isinstance(outcome, TuningError)]
    if arguments.json:
        _print_json(summaries)
    else:
        print_winners(console(), summaries)
        if stored := sum(not summary["new_trials"] for summary in summaries):
            print(f"{stored} of {len(outcomes)} had no trial left to run; a larger --trials or --force searches on.")
    if failures := [str(outcome) for outcome in outcomes if isinstance(outcome, TuningError)]:
        raise TuningError("\ntuner: ".join(failures))


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", at) for at in range(torch.cuda.device_count())]


def _check_space_file(path: Path, arguments: Namespace, catalogue: Catalogue, database: Database) -> None:
    # A row that is missing from a recorded space means that it is not valid, so all must have been tried.
    if arguments.sampler != "exhaustive" or arguments.workload or arguments.trials or arguments.seconds:
        raise ArgumentError("--save-space needs --sampler exhaustive, one problem, and neither --trials nor --seconds")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ArgumentError(f"--save-space: {path} cannot be written")
    if path.resolve() == Path(database.name).resolve():
        raise ArgumentError(f"--save-space: {path} is the database")
    names = {name.lower() for family in catalogue.operation.families for name in family.parameters}
    if taken := names & {FAMILY, TIME}:
        raise ArgumentError(f"--save-space: a recorded space cannot have a parameter named {min(taken)}")


def _save_space(path: Path, catalogue: Catalogue, tuned: Tuned) -> None:
    """The search's times, which were all taken alike. An instance that failed in the final has none."""
    times = {trial.instance: trial.time_us for trial in tuned.trials if trial.stage == "search"}
    times |= {trial.instance: None for trial in tuned.trials if trial.reason and trial.instance in times}
    instances = {name: catalogue.existing(name) for name in sorted(times)}
    write_space(path, [(each.family, each.config, times[name]) for name, each in instances.items() if each])


def run_explain(arguments: Namespace) -> None:
    if not arguments.operation:
        raise ArgumentError("explain takes an operation and its flags")
    catalogue = catalogue_named(arguments.operation)
    problem, device = problem_from_arguments(catalogue, arguments), tuning_device(default_location())
    selector, database = Selector(catalogue), _database(arguments)
    selection = selector.select(problem, device, database)
    evidence = None if selection.source == "tuned" else _evidence(selector.ranking(problem, device, database))
    families: list[dict[str, Any]] = []
    for name in catalogue.families:
        space = Space(catalogue, name, problem, device)
        counts = {"family": name, "combinations": space.combinations, "valid": space.size}
        space.narrow()
        families.append(counts | {"preferred": space.size, "refused": [asdict(each) for each in space.refused]})
    about = {"operation": catalogue.operation.name, "problem": problem.label, "device": device.name}
    if arguments.json:
        picked = {"instance": selection.instance.name, "traits": selection.instance.traits}
        return _print_json(about | vars(selection) | picked | {"evidence": evidence, "families": families})
    out = console()
    out.print("{operation} of {problem} on {device}".format(**about))
    out.print(f"picks {selection.instance.name}")
    for trait, value in selection.instance.traits.items():
        out.print(f"  {trait}: {value}")
    out.print(f"source: {selection.source}{' (stale)' if selection.stale else ''}, because {selection.reason}\n")
    if evidence:
        _print_evidence(out, evidence)
    for family in families:
        out.print("family {family}: {valid:,} of {combinations:,} valid, {preferred:,} searched".format(**family))
        table = Table("rule", "refused", "for example", box=box.SIMPLE_HEAD)
        table.columns[1].justify = "right"
        for refused in family["refused"]:
            table.add_row(refused["rule"], f"{refused['count']:,}", refused["example"])
        out.print(table, soft_wrap=False)


def _evidence(ranking: Ranking | None) -> dict[str, Any] | None:
    if ranking is None:
        return None
    ranked = [vars(each) | {"instance": each.instance.name} for each in itertools.islice(ranking, _SHOWN)]
    return {"neighbours": [asdict(each) for each in ranking.neighbours(_SHOWN)], "ranking": ranked}


def _print_evidence(out: Console, evidence: dict[str, Any]) -> None:
    out.print(f"the nearest tuned problems (past a distance of {FAR:g} they are no evidence), with their winners:")
    for each in evidence["neighbours"]:
        out.print("  {distance:4.1f}  {problem}  {instance}".format(**each))
    if evidence["ranking"]:
        out.print("the first in the ranking, with their expected time over the best, and whose binary they use:")
    for each in evidence["ranking"]:
        out.print("  {slowdown:4.2f}x  {binary:9}  {instance}".format(**each))
    out.print()


def run_show(arguments: Namespace) -> None:
    database = _database(arguments)
    rows = sorted(database.winners(), key=lambda row: (row[0].operation, row[0].device, row[0].min_bytes))
    summaries = [summarise(*row) | {"stale": _staleness(*row)} for row in rows]
    if arguments.json:
        _print_json(summaries)
    elif summaries:
        print_winners(console(), summaries)
    else:
        print(f"{database.name} has no winners yet; `tuner tune` stores them.")


def _staleness(subject: Subject, winner: Winner) -> str | None:
    """What has changed since, as far as this process can tell: it knows only its own operations and devices."""
    catalogue = catalogues().get(subject.operation)
    if catalogue and winner.fingerprint not in catalogue.fingerprints.values():
        return "source"
    here = [INTERPRETER, *map(tuning_device, _gpus())]
    if any(device.name == subject.device and toolchain(device) != subject.toolchain for device in here):
        return "toolchain"
    return None
