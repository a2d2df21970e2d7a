"""The commands on what is stored under a name: `tuner show`, `tuner forget`, and `tuner explain` of a kernel."""

import math
import re
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from tuner import registry
from tuner.cli.shared import database_of, print_json, say
from tuner.core.fingerprint import version_of
from tuner.core.names import short_name
from tuner.errors import ArgumentError
from tuner.history.inspection import Inspector
from tuner.history.labels import distinct_labels
from tuner.history.listing import WinnerRow, list_winners
from tuner.history.loading import translate
from tuner.storage.database import Database
from tuner.storage.records import Trial
from tuner.tuning.display import INTERPRETER_NOTE, compact_table, console, optional, print_winners, print_wrapped
from tuner.tuning.result import describe_configs, summarise
from tuner.workers.executor import default_executor

_MOST_LISTED = 50  # winners that `show` prints one by one with no name
_STALE = {
    "source": "its kernel has changed since, so a call has a miss",
    "checks": "its reference, tolerance or clock has changed since, so it is stale",
    "toolchain": "this process has another toolchain, so it is stale",
}


def stored_name(database: Database, name: str) -> str:
    """Return the stored name that `name` refers to. A kernel's module may be left out if only one kernel matches."""
    if database.keys_of(name):
        return name
    names = database.operations()
    same = [stored for stored in names if registry.folded(stored) == registry.folded(name)]
    found = same or [stored for stored in names if registry.folded(stored).endswith(f".{registry.folded(name)}")]
    if len(found) == 1:
        return found[0]
    if found:
        raise ArgumentError(f"{name!r} may be {' or '.join(found[:5])}, so give the whole name")
    operations = ", ".join(registry.dispatchers())
    raise ArgumentError(
        f"{database.name} has nothing under {name!r}: expected a name from `tuner show`, or one of {operations}"
    )


def run_show(arguments: Namespace) -> None:
    database, inspector = database_of(arguments), registry.inspector(default_executor())
    name = stored_name(database, arguments.name) if arguments.name else None
    rows = [row for listed in list_winners(database, inspector, name) for row in listed if row.winner]
    rows.sort(key=lambda row: (row.key.operation, row.key.device, row.key.min_bytes))
    is_detailed = arguments.json or name or len(rows) <= _MOST_LISTED
    configs, summaries = database.overview.configs(name) if is_detailed else None, []
    labels = distinct_labels(row.key for row in rows)
    for row in rows:
        key, winner = row.key, row.winner
        assert winner is not None
        summary = summarise(key, winner) | {"stale": inspector.staleness(key, winner), "runs": row.runs}
        summary |= {"problem": labels[key], "version": row.version_note or None}
        summary["invalid"] = _invalidity(row, inspector)
        if configs is not None:
            default = configs[key.operation, winner.default_instance] if winner.default_instance else None
            summary |= describe_configs(winner, configs[key.operation, winner.instance], default)
        summaries.append(summary)
    if arguments.json:
        print_json(summaries)
    elif not summaries:
        say(f"{database.name} has no winners yet; `tuner tune` stores them.")
    elif is_detailed:
        print_winners(console(), summaries)
        if any(row.version_note and not inspector.knows_code(row.key) for row in rows):
            say("The version that ran last is taken for the current one. With --import, the code itself is read.")
    else:
        _print_totals(summaries)


def _invalidity(row: WinnerRow, inspector: Inspector) -> str | None:
    """Return why calls ignore a row's stored winner, if it is no longer a valid candidate, and otherwise None."""
    if (ignored := row.displaced or (None if row.runs else row.winner)) is None:
        return None
    is_unlisted = row.displaced or (inspector.knows_code(row.key) and not inspector.staleness(row.key, ignored))
    return inspector.invalidity(row.key, ignored) or (
        f"{ignored.instance} is not among its configs" if is_unlisted else None
    )


def _print_totals(summaries: Sequence[Mapping[str, Any]]) -> None:
    groups = defaultdict(list)
    for summary in summaries:
        groups[summary["operation"], summary["device"]].append(summary)
    table = _table(["name", "device"], ["winners", "stale", "invalid", "vs default"])
    for names, group in groups.items():
        gains = [summary["speedup_over_default"] for summary in group if summary["speedup_over_default"]]
        counts = len(group), *(sum(bool(summary.get(what)) for summary in group) for what in ("stale", "invalid"))
        mean = statistics.geometric_mean(gains) if gains else None
        table.add_row(*names, *(f"{count:,}" for count in counts), optional("{:.2f}x", mean))
    console().print(table, soft_wrap=False)
    say(f"{len(summaries):,} winners in all. `tuner show NAME` lists those of one name.")
    if any(summary["interpreted"] for summary in summaries):
        say(INTERPRETER_NOTE)


def run_forget(arguments: Namespace) -> None:
    if not arguments.name:
        raise ArgumentError("forget takes the name of an operation or a decorated kernel")
    database = database_of(arguments)
    keys = database.keys_of(name := stored_name(database, arguments.name))
    labels = distinct_labels(keys)
    if arguments.key is not None:
        words = re.compile(rf"(?<![\w.]){re.escape(arguments.key.strip())}(?![\w.])")
        example, keys = labels[keys[0]], [key for key in keys if arguments.key.strip() and words.search(labels[key])]
        if not keys:
            raise ArgumentError(
                f"--key: no key of {name} has {arguments.key!r} in its label, which reads like {example!r}"
            )
    database.forget(keys)
    if arguments.json:
        return print_json({"operation": name, "forgotten": [labels[key] for key in keys]})
    say(f"deleted the results of {len(keys):,} key{'s' * (len(keys) > 1)} of {name} from {database.name}")


def explain_stored(arguments: Namespace) -> None:
    database, inspector = database_of(arguments), registry.inspector(default_executor())
    name = stored_name(database, arguments.operation)
    rows = [row for listed in list_winners(database, inspector, name) for row in listed]
    rows.sort(key=lambda row: (row.key.device, row.key.min_bytes))
    database.overview.add_trials(stored := list(dict.fromkeys(row.stored for row in rows)), "all")
    if target := inspector.targets.get(name):
        for problem in stored:
            translate(problem, target)
    labels, configs = distinct_labels(row.key for row in rows), database.overview.configs(name)
    explained = [_explain_row(row, labels[row.key], inspector) for row in rows]

    def shown(trial: Mapping[str, Any]) -> str:
        return short_name(trial["instance"], configs[name, trial["instance"]])

    if arguments.json:
        return print_json({"operation": name, "keys": explained})
    out = console()
    for explanation in explained:
        print_wrapped(out, "{name} for {problem} on {device} ({toolchain})".format(name=name, **explanation))
        print_wrapped(
            out,
            f"picks {explanation['instance']}, because {explanation['reason']}"
            if explanation["instance"]
            else explanation["reason"],
        )
        table = _table(["config"], ["search us", "final us", "registers", "spills", "shared bytes"])
        for trial in (trial for trial in explanation["trials"] if not trial["reason"]):
            times = (optional("{:,.1f}", trial[stage]) for stage in ("search_us", "final_us"))
            used = (optional("{:,}", trial[what]) for what in ("registers", "spills", "shared_bytes"))
            table.add_row(shown(trial), *times, *used)
        out.print(table, soft_wrap=False)
        for trial in (trial for trial in explanation["trials"] if trial["reason"]):
            print_wrapped(out, f"refused {shown(trial)} as {trial['status']}: {trial['reason']}")
    if name not in inspector.targets:
        out.print("With --import of its module, this also says whether the kernel has changed since.")


def _explain_row(row: WinnerRow, label: str, inspector: Inspector) -> dict[str, Any]:
    key, winner, tried = row.key, row.winner, row.stored.trials
    about = {"problem": label, "device": key.device, "toolchain": key.toolchain, "runs": row.runs}
    if winner is None:
        why = "every config has failed" if row.stored.settled else "its tuning has not ended"
        return about | {
            "instance": None,
            "stale": None,
            "reason": f"it has no winner, since {why}",
            "trials": _rows_by_config(tried),
        }
    same_code = (trial for trial in tried if version_of(trial.fingerprint) == version_of(winner.fingerprint))
    trials = _rows_by_config([trial for trial in same_code if trial.call_id == winner.call_id or trial.reason])
    if winner not in row.stored.winners:
        reason = f"it is the fastest finalist that is left, with {winner.time_us:,.1f} us"
        return about | {
            "instance": winner.instance,
            "stale": inspector.staleness(key, winner),
            "reason": reason,
            "trials": trials,
        }
    reason = f"it won the final with {winner.time_us:,.1f} us"
    # Winners of other config lists did not run in this final, so none of them is the runner-up.
    won = {stored.instance for stored in row.stored.winners}
    if others := [trial["final_us"] for trial in trials if trial["final_us"] and trial["instance"] not in won]:
        reason += f", against {min(others):,.1f} for the next" + " (within the noise)" * (min(others) < winner.time_us)
    if winner.default_us:
        reason += f", and is {winner.default_us / winner.time_us:.2f}x as fast as the first config"
    if stale := inspector.staleness(key, winner):
        reason += f"; but {_STALE[stale]}"
    elif invalidity := _invalidity(row, inspector):
        reason += f"; but {invalidity}"
    return about | {"instance": winner.instance, "stale": stale, "reason": reason, "trials": trials}


def _rows_by_config(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return one row per config: the finalists first, then the others by search time, then the refused ones."""
    rows: dict[str, dict[str, Any]] = {}
    for trial in trials:
        used = {name: getattr(trial, name) for name in ("registers", "spills", "shared_bytes")}
        row = rows.setdefault(trial.instance, {"instance": trial.instance, "search_us": None, "final_us": None} | used)
        row |= {f"{trial.stage}_us": trial.time_us, "status": trial.status, "reason": trial.reason}
        row |= {name: value for name, value in used.items() if value is not None}
    return sorted(rows.values(), key=lambda row: (row["final_us"] or math.inf, row["search_us"] or math.inf))


def _table(texts: Sequence[str], numbers: Sequence[str]) -> Table:
    table = compact_table()
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table
