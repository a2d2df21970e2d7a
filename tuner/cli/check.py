"""`tuner check`: verify and time again the winners whose code or toolchain has changed."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from tuner import registry
from tuner.cli.shared import database_of, most_slowdown, print_json, say
from tuner.core.device import INTERPRETER
from tuner.errors import TuningError
from tuner.history.inspection import Inspector
from tuner.storage.table_entry import title
from tuner.text import one_line
from tuner.tuning.display import INTERPRETER_NOTE
from tuner.tuning.options import Options
from tuner.tuning.recheck import FAILING, Finding, recheck
from tuner.workers.executor import default_executor
from tuner.workloads.reading import read_workload


def run_check(arguments: Namespace) -> None:
    allowed = most_slowdown(arguments)
    database, timeout = database_of(arguments), Options(timeout=arguments.timeout).timeout
    executor, findings = default_executor(), []
    inspector = registry.inspector(executor)
    workload = read_workload(Path(arguments.workload)) if arguments.workload else []
    for finding in recheck(
        database, inspector, executor, workload, most_slowdown=allowed, timeout=timeout, update=arguments.update
    ):
        findings.append(finding)
        if not arguments.json and finding.verdict != "current":
            say(_describe(finding))
    if arguments.json:
        print_json(list(map(_summary, findings)))
    else:
        counts = ", ".join(
            f"{count:,} {word}" for word, count in Counter(finding.verdict for finding in findings).items()
        )
        say(f"{database.name}: {counts or 'no winners'}")
        if timed := [finding for finding in findings if finding.best]:
            say("The outcome is stored." if arguments.update else "Nothing is stored without --update.")
        if any(finding.key.device == INTERPRETER.name for finding in timed):
            say(INTERPRETER_NOTE)
    if failing := [
        finding
        for finding in findings
        if finding.verdict in FAILING or (arguments.strict and _is_in_doubt(finding, inspector))
    ]:
        first = f"{title(failing[0].key)} ({failing[0].verdict})"
        raise TuningError(f"{len(failing):,} of {len(findings):,} entries did not pass, the first being {first}")


def _is_in_doubt(finding: Finding, inspector: Inspector) -> bool:
    """Return whether `--strict` fails a finding for being unchecked.

    An entry is excused if its GPU model is not on this machine and its source is known to be unchanged.
    """
    key = finding.key
    is_elsewhere = key.device not in inspector.devices and inspector.is_current(key, finding.winner)
    return finding.verdict == "unchecked" and not is_elsewhere


def _describe(finding: Finding) -> str:
    winner, stale = finding.winner, f" (stale: {finding.stale})" if finding.stale else ""
    verdict = "not checkable here" if finding.verdict == "unchecked" else finding.verdict
    lines = [f"{verdict}: {title(finding.key)}{stale}", f"  {one_line(finding.reason)}"]
    if finding.time_us:
        lines.append(f"  {winner.time_us:,.1f} us then, {finding.time_us:,.1f} us now")
    if finding.best not in (None, winner.instance):
        lines.append(f"  the winner is now {finding.best}, with {finding.best_us:,.1f} us")
    return "\n".join(lines)


def _summary(finding: Finding) -> dict[str, Any]:
    key, winner = finding.key, finding.winner
    stored = {"operation": key.operation, "problem": key.label, "device": key.device}
    stored |= {"toolchain": key.toolchain, "instance": winner.instance}
    found = {name: value for name, value in vars(finding).items() if name not in ("key", "winner")}
    return {**stored, "stored_us": winner.time_us, **found}
