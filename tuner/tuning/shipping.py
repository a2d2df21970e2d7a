"""Exporting a database as a table, and importing one. Nothing that is known to be invalid goes either way."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tuner.errors import DatabaseError
from tuner.prediction.evidence import FORMAT, is_evidence, predictor_of
from tuner.prediction.fitting import spread_out
from tuner.storage.database import Database
from tuner.storage.table import Table, TableEntry, one_line, read_table, title, write_table
from tuner.tuning.inspection import Inspector
from tuner.tuning.learning import learn


def export_table(database: Database, path: Path, inspector: Inspector) -> tuple[Table, list[str]]:
    """What was written, and a sentence for each entry that was left out."""
    everything = database.as_table()
    fitted = {
        (operation, tuned_case.problem, device)
        for operation, device in _groups(everything)
        for tuned_case in spread_out(database, database.evidence.tuned_cases(operation, FORMAT, device))[0]
    }
    entries, left_out = [], []
    for entry in everything.entries:
        if fault := _fault(entry, inspector):
            left_out.append(fault)
        else:  # evidence is most of a table's size, so only that goes in which a fit would take
            kept = entry.key[:3] in fitted and is_evidence(entry.evidence)
            entries.append(entry if kept else replace(entry, evidence=None))
    if not entries:
        raise DatabaseError(f"database {database.name} has no {'valid ' if left_out else ''}winners to export")
    table = Table(entries, {key: each for key, each in everything.predictors.items() if predictor_of(each)})
    write_table(table, path)
    return table, left_out


def import_table(path: Path, database: Database, inspector: Inspector) -> tuple[Table, int]:
    """What was read, and how many of its entries were taken."""
    table = read_table(path)
    if faults := list(_faults(table, inspector)):
        more = f" (and {len(faults) - 1:,} more)" if faults[1:] else ""
        raise DatabaseError(f"table {path} is not imported: {faults[0]}{more}")
    current = {name: list(target.fingerprints.values()) for name, target in inspector.targets.items()}
    taken = database.merge(table, current)
    for operation, device in _groups(table):
        if operation in inspector.targets and device in inspector.devices:
            learn(database, inspector.targets[operation], inspector.devices[device])
    return table, taken


def _groups(table: Table) -> list[tuple[str, str]]:
    return sorted({(entry.subject.operation, entry.subject.device) for entry in table.entries})


def _faults(table: Table, inspector: Inspector) -> Iterator[str]:
    for entry in table.entries:
        if fault := _fault(entry, inspector):
            yield fault
        elif entry.evidence and entry.evidence.format == FORMAT and not is_evidence(entry.evidence):
            yield f"{title(entry.subject)} has damaged evidence"
    for (operation, device), stored in table.predictors.items():
        if stored.format == FORMAT and not predictor_of(stored):
            yield one_line(f"the predictor of {operation} on {device} is damaged")


def _fault(entry: TableEntry, inspector: Inspector) -> str | None:
    objection = inspector.objection(entry.subject, entry.winner)
    return objection and f"{title(entry.subject)} is invalid: {one_line(objection)}"
