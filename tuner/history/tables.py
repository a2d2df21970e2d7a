"""Exporting a database as a table, and importing one. Nothing that is known to be invalid goes either way."""

from dataclasses import replace
from pathlib import Path

from tuner.errors import DatabaseError
from tuner.history.evidence import FORMAT, Evidence, parse_features
from tuner.history.inspection import Inspector
from tuner.history.neighbours import TunedCases
from tuner.storage.database import Database
from tuner.storage.table import TableEntry, read_table, title, write_table
from tuner.text import one_line

_MOST_EVIDENCE = 256  # problems of one operation and device. Evidence is most of a table's size


def export_table(database: Database, path: Path, inspector: Inspector) -> tuple[list[TableEntry], list[str]]:
    """What was written, and a sentence for each entry that was left out."""
    everything, spread_out = database.entries(), set()
    for operation, device in {(entry.key.operation, entry.key.device) for entry in everything}:
        tuned = TunedCases(database, operation, device, most=None)
        spread_out |= {(operation, tuned.cases[at].problem, device) for at in tuned.index.spread(_MOST_EVIDENCE)}
    entries, left_out = [], []
    for entry in everything:
        if invalidity := _invalidity(entry, inspector):
            left_out.append(invalidity)
        else:
            kept = entry.identity[:3] in spread_out and not _has_damaged_evidence(entry)
            entries.append(entry if kept else replace(entry, evidence=None))
    if not entries:
        raise DatabaseError(f"database {database.name} has no {'valid ' if left_out else ''}winners to export")
    write_table(entries, path)
    return entries, left_out


def import_table(path: Path, database: Database, inspector: Inspector) -> tuple[list[TableEntry], int]:
    """What was read, and how many of its entries were taken."""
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
