"""`tuner export` and `tuner import`."""

from argparse import Namespace
from pathlib import Path

from tuner import registry
from tuner.cli.shared import database_of, print_json, say
from tuner.errors import ArgumentError
from tuner.history.tables import export_table, import_table
from tuner.storage.table import is_table
from tuner.targets.decorated.exporting import export_module
from tuner.workers.executor import default_executor

_MOST_NAMED = 10  # unknown operations that `import` lists by name


def run_export(arguments: Namespace) -> None:
    is_module = Path(arguments.table or "").suffix == ".py"
    path, export = (
        (Path(arguments.table).expanduser(), export_module) if is_module else (_table_file(arguments), export_table)
    )
    count, left_out = export(database_of(arguments), path, registry.inspector(default_executor()))
    for sentence in left_out:
        say(f"tuner: left out, since {sentence}", stderr=True)
    if arguments.json:
        return print_json({"entries": count, "left_out": left_out})
    say(f"wrote {path}: entries {count:,}")


def run_import(arguments: Namespace) -> None:
    path, database = _table_file(arguments), database_of(arguments)
    entries, taken = import_table(path, database, inspector := registry.inspector(default_executor()))
    unknown = sorted({entry.key.operation for entry in entries} - inspector.targets.keys())
    if arguments.json:
        return print_json({"entries": len(entries), "taken": taken, "unknown_operations": unknown})
    say(f"took {taken:,} of {len(entries):,} entries into {database.name}")
    if taken < len(entries):
        say("For the others it has a result that is as fast or as new, or has found their instance wrong.")
    if unknown:
        more = f" and {len(unknown) - _MOST_NAMED:,} more" * (len(unknown) > _MOST_NAMED)
        names = ", ".join(unknown[:_MOST_NAMED]) + more
        say(f"Entries of operations and kernels that are not known here are validated when they are used: {names}")


def _table_file(arguments: Namespace) -> Path:
    if not arguments.table or not is_table(Path(arguments.table)):
        module = ", or a module's, which ends in .py" * (arguments.command == "export")
        raise ArgumentError(f"{arguments.command} takes a table's file, whose name ends in .json{module}")
    return Path(arguments.table).expanduser()
