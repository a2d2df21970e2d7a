"""Writes the winners of decorated kernels as a Python module that does not depend on this package."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tuner.core.names import LISTED, family_of
from tuner.errors import DatabaseError
from tuner.files import read_text, write_text
from tuner.history.inspection import Inspector
from tuner.history.listing import list_winners
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, Values, Winner
from tuner.storage.table import MOST_BYTES
from tuner.storage.table_entry import title
from tuner.targets.decorated.keys import PREFIX, stored_lengths

_TEMPLATE = Path(__file__).with_name("exported.py")
_PLACE = "_WINNERS: dict[str, list[str]] = {}\n"
_WORDS = {"none": None, "True": True, "False": False}  # in a stored key


def export_module(database: Database, path: Path, inspector: Inspector) -> tuple[int, list[str]]:
    """Write the winners that calls run. Returns their number, and a sentence for each key that was left out."""
    chosen: list[tuple[ProblemKey, Winner]] = []
    left_out = []
    for listed in list_winners(database, inspector):
        won = [(row.key, row.winner, row.runs) for row in listed if row.winner]
        if won and family_of(won[0][1].instance) == LISTED and '"tensors":' in won[0][0].problem:
            chosen += [(key, winner) for key, winner, runs in won if runs]
            if not won[0][2]:
                is_edited = inspector.staleness(*won[0][:2]) == "source"
                why = (
                    "is of an earlier version of its kernel" if is_edited else "has no winner among its present configs"
                )
                left_out.append(f"{title(won[0][0])} {why}")
    if not chosen:
        raise DatabaseError(f"database {database.name} has no winners of decorated kernels as they are now")
    template, rows = _TEMPLATE.read_text(), defaultdict(list)
    if (
        path.exists()
        and (old := read_text(path, "a module", MOST_BYTES)).strip()
        and template.split("\n")[0] not in old
    ):
        raise DatabaseError(f"{path} exists and was not written by `tuner export`, so it is left as it is")
    configs = database.overview.configs()
    for key, winner in sorted(chosen, key=lambda pair: (pair[0].operation, pair[0].problem, pair[0].device)):
        try:
            rows[key.operation].append(f"        {json.dumps(_row(key, configs[key.operation, winner.instance]))!r},\n")
        except (ValueError, TypeError, AttributeError):
            raise DatabaseError(f"{title(key)} has a damaged key") from None
    text = "".join(f"    {name!a}: [\n{''.join(lines)}    ],\n" for name, lines in rows.items())
    write_text(path, template.replace(_PLACE, f"{_PLACE[:-2]}\n{text}}}\n"))
    return len(chosen), left_out


def _row(key: ProblemKey, config: Values) -> list[Any]:
    fields = json.loads(key.problem)
    dtypes = dict(kind.split(" ")[:2] for kind in fields.pop("tensors"))
    values = {
        name.removeprefix(PREFIX): stored_lengths(value) or _WORDS.get(value, value)
        if isinstance(value, str)
        else value
        for name, value in fields.items()
    }
    return [key.device, values, dtypes, config]
