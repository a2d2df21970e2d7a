"""Finds the table that ships with a target: a kernel's `table`, or the package's in the GPU model's folder."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

from tuner.core.target import Target
from tuner.history.history import History
from tuner.storage.database import Database

FOLDER = Path(__file__).parents[1] / "instances" / "shipped"
SWITCH = "_TUNER_SHIPPED"  # not public: another folder, or empty for none

_opened = functools.cache(Database)


def shipped_history(history: History) -> History | None:
    """Return the same problem's history in the target's shipped table, or None if there is no table.

    The package's tables store a problem under the name of the GPU that it was measured on.
    """
    if history.target.table:
        table = table_of(history.target)
        return History(history.target, history.problem, history.device, table, history.key) if table else None
    folder = os.environ.get(SWITCH, FOLDER)
    if not folder or not (found := _shipped(folder, history.key.operation, history.key.device)):
        return None
    database, product = found
    return History(history.target, history.problem, history.device, database, replace(history.key, device=product))


def table_of(target: Target) -> Database | None:
    """Open the table that a target names, if it does."""
    if target.table and not target.table.exists():
        target.warn(f"its table {target.table} does not exist; `tuner export` writes it")
        return None
    return _opened(str(target.table)) if target.table else None


def serves(model: str, device: str) -> bool:
    """Return whether a model's folder, such as `h100`, serves a GPU: its name must contain that word.

    A MIG slice is never served, since it has too few SMs.
    """
    words = re.findall(r"[a-z0-9]+", device.lower())
    return model in words and "mig" not in words


@functools.cache
def _shipped(folder: str | Path, operation: str, device: str) -> tuple[Database, str] | None:
    for path in sorted(Path(folder).glob("*/*.json")):
        if path.stem == operation and serves(path.parent.name, device):
            database = Database(str(path))
            return next(((database, key.device) for key, _ in database.winners()), None)
    return None
