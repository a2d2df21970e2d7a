"""`tuner export` and `tuner import`."""

import sys
from argparse import Namespace
from pathlib import Path

from tuner.cli.shared import database_of, print_json
from tuner.errors import ArgumentError
from tuner.registry import targets
from tuner.storage.table import is_table
from tuner.tuning.inspection import Inspector
from tuner.tuning.shipping import export_table, import_table


def run_export(arguments: Namespace) -> None:
    path = _table_file(arguments)
    table, left_out = export_table(database_of(arguments), path, Inspector(targets()))
    for sentence in left_out:
        print(f"tuner: left out, since {sentence}", file=sys.stderr)
    if arguments.json:
        return print_json({"entries": len(table.entries), "predictors": len(table.predictors), "left_out": left_out})
    print(f"wrote {path}: entries {len(table.entries):,}, predictors {len(table.predictors):,}")


def run_import(arguments: Namespace) -> None:
    path, database = _table_file(arguments), database_of(arguments)
    table, taken = import_table(path, database, Inspector(targets()))
    unknown = sorted({entry.subject.operation for entry in table.entries} - targets().keys())
    if arguments.json:
        return print_json({"entries": len(table.entries), "taken": taken, "unknown_operations": unknown})
    print(f"took {taken:,} of {len(table.entries):,} entries into {database.name}")
    if taken < len(table.entries):
        print("For the others it has a result that is as fast or as new, or has found their instance wrong.")
    if unknown:
        print(f"Entries of operations that are not known here are validated when they are used: {', '.join(unknown)}")


def _table_file(arguments: Namespace) -> Path:
    if not arguments.table or not is_table(Path(arguments.table)):
        raise ArgumentError(f"{arguments.command} takes a table's file, whose name ends in .json")
    return Path(arguments.table).expanduser()
