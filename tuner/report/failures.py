"""The report's section on which configs were refused or failed, and why."""

import re

import pandas as pd

from tuner.history.inspection import Inspector
from tuner.report.frames import ABOUT, Stored, in_turns
from tuner.report.section import Section, counted
from tuner.storage.records import FAULTS

MOST_EXPLAINED = 5  # problems per operation, since checking the rules can take a second for each

_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d[\d.e+-]*")


def failures(stored: Stored, inspector: Inspector) -> Section:
    failed = _failed(stored, inspector)
    listed = stored.problems[stored.problems.listed]
    known = listed[listed.operation.isin(list(inspector.targets))]
    samples = [in_turns(problems, ["device"], MOST_EXPLAINED) for _, problems in known.groupby("operation")]
    asked = pd.concat(samples) if samples else known
    refused = _refused(asked, inspector)
    unlisted = stored.failures[~stored.failures.id.isin(listed.id)]
    totals = pd.concat([failed, unlisted]).groupby("status", sort=False).trials.sum()
    counts = ", ".join(f"{count:,} as {status}" for status, count in totals.items())
    sentences = [f"Of the trials, {counts.replace(' as ', ' failed as ', 1)}." if counts else "No trial has failed."]
    if lacking := len(stored.problems) - len(stored.won):
        sentences.append(f"There is no winner for {counted(lacking, 'problem')}: all failed, or the run was stopped.")
    if len(refused):
        sample = (
            f" for {len(asked):,} of the problems (tuner explain has it for any)" if len(asked) < len(known) else ""
        )
        sentences.append(f"The table of refusals has what the rules kept from being tried{sample}.")
        if not asked.device.isin(list(inspector.devices)).all():
            sentences.append("It lacks the rules that ask about a GPU which is not here.")
    tables = {"failures": failed, "refusals": stored.about(refused)}
    return Section("failures", "What was refused or failed, and why?", " ".join(sentences), tables)


def _failed(stored: Stored, inspector: Inspector) -> pd.DataFrame:
    """Return a problem's failures, faults first. Reasons that differ only in numbers share a row, showing the first."""
    columns = ["id", "status", "reason", "instance"]
    failed = list(stored.trials.dropna(subset="reason")[columns].itertuples(index=False, name=None))
    for problem in stored.won[stored.won.listed].itertuples():  # no import has validated an exported table's winners
        if invalidity := inspector.invalidity(problem.problem_key, problem.stored_winner):
            failed.append((problem.id, "invalid", invalidity, problem.stored_winner.instance))
    table = pd.DataFrame(failed, columns=columns).astype({"id": int})
    kinds = table.assign(kind=[_NUMBER.sub("0", reason) for reason in table.reason]).groupby(["id", "status", "kind"])
    table = stored.about(
        kinds.agg(trials=("reason", "size"), reason=("reason", "first"), instance=("instance", "first")).reset_index()
    )
    rank = {status: index for index, status in enumerate(("invalid", *FAULTS))}
    table["rank"] = [rank.get(status, len(rank)) for status in table.status]
    table = table.sort_values(["rank", "id", "trials"], ascending=[True, True, False])
    return table.assign(source=stored.sources(table))[[*ABOUT, "status", "trials", "reason", "instance", "source"]]


def _refused(problems: pd.DataFrame, inspector: Inspector) -> pd.DataFrame:
    rows = []
    for problem in problems.itertuples():
        for space in inspector.spaces(problem.problem_key):
            left = space.combinations
            for refused in space.refused:
                if refused.count:
                    rows.append((problem.id, space.family.name, refused.rule, refused.count, left, refused.example))
                left -= refused.count
    return pd.DataFrame(rows, columns=["id", "family", "rule", "refused", "out_of", "reason"]).astype({"id": int})
