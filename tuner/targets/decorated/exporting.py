"""Writing the winners of decorated kernels as a Python module that does not depend on this package."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import DatabaseError
from tuner.files import read_text, write_text
from tuner.history.inspection import Inspector
from tuner.history.tables import valid_entries
from tuner.storage.database import Database
from tuner.storage.table import MOST_BYTES
from tuner.storage.table_entry import TableEntry, title
from tuner.targets.decorated.keys import PREFIX, stored_lengths
from tuner.targets.decorated.target import FAMILY

_TEMPLATE = Path(__file__).with_name("exported.py")
_PLACE = "_WINNERS: dict[str, list[str]] = {}\n"


def export_module(database: Database, path: Path, inspector: Inspector) -> tuple[list[TableEntry], list[str]]:
    """What was written, and a sentence for each entry that was left out. Each key has its newest winner."""
    chosen: dict[tuple[str, ...], TableEntry] = {}
    outdated = {}
    for entry in valid_entries(database, inspector)[0]:
        if entry.winner.instance.startswith(f"{FAMILY}:") and '"tensors":' in entry.key.problem:
            if inspector.code_change(entry.key, entry.winner) == "source":
                outdated[entry.identity[:3]] = f"{title(entry.key)} is of an earlier version of its kernel"
            else:
                chosen.setdefault(entry.identity[:3], entry)
    if not chosen:
        raise DatabaseError(f"database {database.name} has no winners of decorated kernels as they are now")
    template, rows = _TEMPLATE.read_text(), defaultdict(list)
    if (
        path.exists()
        and (old := read_text(path, "a module", MOST_BYTES)).strip()
        and template.split("\n")[0] not in old
    ):
        raise DatabaseError(f"{path} exists and was not written by `tuner export`, so it is left as it is")
    for _, entry in sorted(chosen.items()):
        try:
            rows[entry.key.operation].append(f"        {json.dumps(_row(entry))!r},\n")
        except (ValueError, TypeError, AttributeError):
            raise DatabaseError(f"{title(entry.key)} has a damaged key") from None
    listed = "".join(f"    {name!a}: [\n{''.join(own)}    ],\n" for name, own in rows.items())
    write_text(path, template.replace(_PLACE, f"{_PLACE[:-2]}\n{listed}}}\n"))
    return list(chosen.values()), [text for identity, text in outdated.items() if identity not in chosen]


def _row(entry: TableEntry) -> list[Any]:
    fields = json.loads(entry.key.problem)
    dtypes = dict(each.split(" ")[:2] for each in fields.pop("tensors"))
    key = {
        name.removeprefix(PREFIX): stored_lengths(each) or _value(each) if isinstance(each, str) else each
        for name, each in fields.items()
    }
    settings = (each.partition("=") for each in entry.winner.instance.partition(":")[2].split(",") if each)
    return [entry.key.device, key, dtypes, {name: _value(text) for name, _, text in settings}]


def _value(text: str) -> Any:
    """From its form in a config's name."""
    with suppress(ValueError):
        if text.lstrip("-")[:1].isdigit():
            return json.loads(text)
    return {"none": None, "True": True, "False": False}.get(text, text)
