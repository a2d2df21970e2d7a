"""`tuner export` and `tuner import`."""

from argparse import Namespace
from pathlib import Path

from tuner import registry
from tuner.cli.shared import database_of, print_json, say
from tuner.errors import ArgumentError
from tuner.history.tables import export_table, import_table
from tuner.storage.table import is_table
from tuner.workers.executor import default_executor


def run_export(arguments: Namespace) -> None:
    path = _table_file(arguments)
    entries, left_out = export_table(database_of(arguments), path, registry.inspector(default_executor()))
    for sentence in left_out:
        say(f"tuner: left out, since {sentence}", stderr=True)
    if arguments.json:
        # "predictors" is a released field, of models that tables no longer hold.
        return print_json({"entries": len(entries), "predictors": 0, "left_out": left_out})
    say(f"wrote {path}: entries {len(entries):,}")


def run_import(arguments: Namespace) -> None:
    path, database = _table_file(arguments), database_of(arguments)
    entries, taken = import_table(path, database, registry.inspector(default_executor()))
    unknown = sorted({entry.key.operation for entry in entries} - registry.targets().keys())
    if arguments.json:
        return print_json({"entries": len(entries), "taken": taken, "unknown_operations": unknown})
    say(f"took {taken:,} of {len(entries):,} entries into {database.name}")
    if taken < len(entries):
        say("For the others it has a result that is as fast or as new, or has found their instance wrong.")
    if unknown:
        say(f"Entries of operations that are not known here are validated when they are used: {', '.join(unknown)}")


def _table_file(arguments: Namespace) -> Path:
    if not arguments.table or not is_table(Path(arguments.table)):
        raise ArgumentError(f"{arguments.command} takes a table's file, whose name ends in .json")
    return Path(arguments.table).expanduser()
