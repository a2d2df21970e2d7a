"""Exports a database as a table, and imports one. Entries that are known to be invalid go neither way."""

from dataclasses import replace
from pathlib import Path

from tuner.errors import DatabaseError
from tuner.history.evidence import FORMAT, Evidence, parse_features
from tuner.history.inspection import Inspector
from tuner.history.neighbours import TunedProblems
from tuner.storage.database import Database
from tuner.storage.table import read_table, write_table
from tuner.storage.table_entry import StoredEvidence, TableEntry, title
from tuner.text import one_line

# Evidence is ten times the size of an entry, so only some problems export it. These are the most and the fewest such
# problems for one operation and device, and the number for the whole table.
_MOST_EVIDENCE, _LEAST_EVIDENCE, _ALL_EVIDENCE = 256, 4, 2048
_CHOSEN_FROM = 8  # they are chosen from this many times as many of the newest problems


def export_table(database: Database, path: Path, inspector: Inspector) -> tuple[int, list[str]]:
    """Write every valid winner. Returns their number, and a sentence for each one that was left out."""
    entries, left_out = _valid_entries(database, inspector)
    evidence = _spread_out_evidence(database, {(entry.key.operation, entry.key.device) for entry in entries})
    for at, entry in enumerate(entries):
        if entry_evidence := evidence.get(entry.identity[:4]):
            entries[at] = replace(entry, evidence=entry_evidence)
    write_table(entries, path)
    return len(entries), left_out


def _valid_entries(database: Database, inspector: Inspector) -> tuple[list[TableEntry], list[str]]:
    """Return the valid entries, the newest first, and a sentence about each invalid one."""
    entries, left_out = [], []
    for entry in database.entries():
        if invalidity := _invalidity(entry, inspector):
            left_out.append(invalidity)
        else:
            entries.append(entry)
    if not entries:
        raise DatabaseError(f"database {database.name} has no {'valid ' if left_out else ''}winners to export")
    return entries, left_out


def _spread_out_evidence(database: Database, groups: set[tuple[str, str]]) -> dict[tuple[str, ...], StoredEvidence]:
    most = min(max(_ALL_EVIDENCE // len(groups), _LEAST_EVIDENCE), _MOST_EVIDENCE)
    found: dict[tuple[str, ...], StoredEvidence] = {}
    for operation, device in groups:
        tuned = TunedProblems(database, operation, device, most=_CHOSEN_FROM * most)
        cases = [tuned.problems[at] for at in tuned.index.spread(most)]
        for case, trials in zip(cases, database.evidence.trials(cases), strict=True):
            if Evidence.parse(trials):
                found[operation, case.problem, device, case.toolchain] = StoredEvidence(FORMAT, case.features, trials)
    return found


def import_table(path: Path, database: Database, inspector: Inspector) -> tuple[list[TableEntry], int]:
    """Merge a table into a database. Returns the table's entries, and how many of them were taken."""
    entries, faults = read_table(path), []
    for entry in entries:
        if invalidity := _invalidity(entry, inspector):
            faults.append(invalidity)
        elif _has_damaged_evidence(entry):
            faults.append(f"{title(entry.key)} has damaged evidence")
    if faults:
        more = f" (and {len(faults) - 1:,} more)" if faults[1:] else ""
        raise DatabaseError(f"table {path} is not imported: {faults[0]}{more}")
    return entries, database.merge(entries, inspector.is_current)


def _has_damaged_evidence(entry: TableEntry) -> bool:
    if entry.evidence is None or entry.evidence.format != FORMAT:
        return False
    return parse_features(entry.evidence.features) is None or Evidence.parse(entry.evidence.trials) is None


def _invalidity(entry: TableEntry, inspector: Inspector) -> str | None:
    cause = inspector.invalidity(entry.key, entry.winner)
    return cause and f"{title(entry.key)} is invalid: {one_line(cause)}"
