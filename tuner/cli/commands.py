"""`tuner list`, and `tuner explain` of an operation."""

import itertools
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from rich.console import Console

from tuner.cli.flags import problem_from_arguments
from tuner.cli.shared import database_of, print_json, say
from tuner.core.space import Space
from tuner.dispatch.selection import MEASURED, Lookup, select
from tuner.errors import ArgumentError
from tuner.history.similarity import FAR
from tuner.registry import target_named, targets
from tuner.targets.operation.target import OperationTarget
from tuner.tuning.display import console, print_wrapped
from tuner.workers.executor import default_executor, first_location
from tuner.workloads.flags import flags_of

_SHOWN = 5  # how many neighbours, and how many ranked instances, `explain` shows


def run_list(arguments: Namespace) -> None:
    chosen = [target_named(arguments.operation)] if arguments.operation else targets().values()
    operations = [_listing(target) for target in chosen]
    if arguments.json:
        return print_json(operations)
    for operation in operations:
        say(f"{operation['operation']}: {operation['summary']}\n  flags: {' '.join(operation['flags'])}")
        for family in operation["families"]:
            say(f"  family {family['family']}")
            if arguments.operation:
                for name, values in family["parameters"].items():
                    say(f"    {name}: {' '.join(map(str, values))}")
                for kind in ("rules", "preferences"):
                    say(f"    {kind}: {', '.join(family[kind]) or 'none'}")


def _listing(target: OperationTarget) -> dict[str, Any]:
    return {
        "operation": target.name,
        "summary": (target.operation.problem.from_call.__doc__ or "").strip().partition("\n")[0],
        "flags": [flag.option for flag in flags_of(target)],
        "families": [
            {
                "family": name,
                "parameters": {parameter: list(values) for parameter, values in family.parameters.items()},
                "rules": [rule.name for rule in target.rules(name)],
                "preferences": list(dict.fromkeys(preference.name for preference in family.preferences)),
            }
            for name, family in target.families.items()
        ],
    }


def run_explain(arguments: Namespace) -> None:
    if not arguments.operation:
        raise ArgumentError("explain takes an operation and its flags, or the name of a decorated kernel")
    target = target_named(arguments.operation)
    problem, executor, database = problem_from_arguments(target, arguments), default_executor(), database_of(arguments)
    device = executor.device(first_location(executor))
    selection = select(target, problem, device, database)
    evidence = None if selection.source in MEASURED else _evidence(Lookup(target, problem, device, database))
    families: list[dict[str, Any]] = []
    for name in target.families:
        space = Space(target, name, problem, device)
        counts = {"family": name, "combinations": space.combinations, "valid": space.size}
        space.narrow()
        families.append(counts | {"preferred": space.size, "refused": [asdict(refusal) for refusal in space.refused]})
    about = {"operation": target.name, "problem": problem.label, "device": device.name}
    if arguments.json:
        picked = {"instance": selection.instance.name, "traits": selection.instance.traits}
        return print_json(about | vars(selection) | picked | {"evidence": evidence, "families": families})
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
        for refused in (refusal for refusal in family["refused"] if refusal["count"]):
            out.print("  rule {rule} refuses {count:,}, for example:".format(**refused))
            print_wrapped(out, f"    {refused['example']}")


def _evidence(lookup: Lookup) -> dict[str, Any] | None:
    if not lookup.ranking.neighbours:
        return None
    neighbours = [
        {
            "problem": neighbour.tuned.label,
            "distance": neighbour.distance,
            "instance": neighbour.evidence.outcomes[0].instance,
        }
        for neighbour in lookup.ranking.neighbours[:_SHOWN]
    ]
    ranking = [
        {
            "instance": ranked.instance.name,
            "slowdown": ranked.slowdown,
            "binary": "default" if ranked.is_default else "winner",
        }
        for ranked in itertools.islice(lookup.ranking, _SHOWN)
    ]
    return {"origin": lookup.origin, "neighbours": neighbours, "ranking": ranking}


def _print_evidence(out: Console, evidence: dict[str, Any]) -> None:
    reach = f"past a distance of {FAR:g} they do not count"
    out.print(f"the nearest {evidence['origin']} problems ({reach}), with their winners:")
    for neighbour in evidence["neighbours"]:
        out.print("  {distance:4.1f}  {problem}  {instance}".format(**neighbour))
    if evidence["ranking"]:
        out.print("the first in the ranking, with their expected time over the best, and whose binary they use:")
    for ranked in evidence["ranking"]:
        out.print("  {slowdown:4.2f}x  {binary:9}  {instance}".format(**ranked))
    out.print()
