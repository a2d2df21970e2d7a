"""Writes the winners of decorated kernels as a Python module that does not depend on this package."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import triton.language as tl

from tuner.core.names import LISTED, family_of
from tuner.errors import DatabaseError
from tuner.files import read_text, write_text
from tuner.history.inspection import Inspector
from tuner.history.listing import list_winners
from tuner.storage.database import Database
from tuner.storage.records import FAULTS, ProblemKey, Values, Winner
from tuner.storage.table import MOST_BYTES
from tuner.storage.table_entry import title
from tuner.targets.decorated.keys import PREFIX, VARIANT, stored_lengths

_TEMPLATE = Path(__file__).with_name("exported.py")
_PLACE = "_WINNERS: dict[str, list[str]] = {}\n"
_WORDS = {"none": None, "True": True, "False": False}  # in a stored key


def export_module(database: Database, path: Path, inspector: Inspector) -> tuple[int, list[str]]:
    """Write the winners that calls run. Returns their number, and a sentence for each key that was left out."""
    chosen: list[tuple[ProblemKey, Winner]] = []
    left_out = []
    faulty: dict[tuple[str, ...], set[str]] = defaultdict(set)  # the configs that have failed on any call of a key
    for listed in list_winners(database, inspector):
        won = [(row.key, row.winner, row.runs) for row in listed if row.winner]
        if won and family_of(won[0][1].instance) == LISTED and '"tensors":' in won[0][0].problem:
            trials = (trial for row in listed if row.runs for trial in row.stored.trials)
            faulty[_whole_key(won[0][0])].update(trial.instance for trial in trials if trial.status in FAULTS)
            chosen += [(key, winner) for key, winner, runs in won if runs]
            if not won[0][2]:
                is_edited = inspector.staleness(*won[0][:2]) == "source"
                why = (
                    "is of an earlier version of its kernel" if is_edited else "has no winner among its present configs"
                )
                left_out.append(f"{title(won[0][0])} {why}")
    # The module cannot tell the variants of a key apart, so it gets a winner that has failed on none of them.
    for whole in {_whole_key(key) for key, _ in chosen if f'"{VARIANT}":' in key.problem}:
        rivals = [pair for pair in chosen if _whole_key(pair[0]) == whole]
        right = [pair for pair in rivals if pair[1].instance not in faulty[whole]]
        chosen = [pair for pair in chosen if pair not in rivals] + right[:1]
        left_out += [f"{title(rivals[0][0])} has no winner that is right for all its calls"] * (not right)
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
            row = _row(key, configs[key.operation, winner.instance], database.saved_call(key, winner.call_id))
            rows[key.operation].append(f"        {json.dumps(row)!r},\n")
        except (ValueError, TypeError, AttributeError):
            raise DatabaseError(f"{title(key)} has a damaged key") from None
    text = "".join(f"    {name!a}: [\n{''.join(lines)}    ],\n" for name, lines in rows.items())
    write_text(path, template.replace(_PLACE, f"{_PLACE[:-2]}\n{text}}}\n"))
    return len(chosen), left_out


def _whole_key(key: ProblemKey) -> tuple[str, ...]:
    return key.operation, key.device, re.sub(rf',"{VARIANT}":"\w+"', "", key.problem)


def _row(key: ProblemKey, config: Values, saved_call: str | None) -> dict[str, Any]:
    """Describe a winner for the module. A call that gets it has equal `values` and `dtypes`, and any `lengths`."""
    fields, call = json.loads(key.problem), json.loads(saved_call or "{}")
    fields.pop(VARIANT, None)
    kinds = [kind.split(" ") for kind in fields.pop("tensors")]
    keyed, constants = {name.removeprefix(PREFIX): value for name, value in fields.items()}, call.get("constants", {})
    lengths = {name: _value(value) for name, value in keyed.items() if stored_lengths(value) and name not in constants}
    return {
        "gpu": key.device,
        "values": {name: _value(value) for name, value in (constants | keyed).items() if name not in lengths},
        "lengths": lengths,
        "dtypes": {name: dtype for name, dtype, *_ in kinds},
        "layouts": {name: " ".join(words).removesuffix("unaligned").strip() for name, _, *words in kinds},
        "unaligned": any(words[-1] == "unaligned" for words in kinds),
        "defaults": {name: _value(value) for name, value in call.get("defaults", {}).items()},
        "config": {name: _as_text(value) for name, value in config.items()},
    }


def _as_text(value: Any) -> Any:
    """Return a config's value as the module compares it, which for a Triton dtype is its `str`."""
    dtype = getattr(tl, value[3:], None) if isinstance(value, str) and value.startswith("tl.") else None
    return str(dtype) if isinstance(dtype, tl.dtype) else value


def _value(stored: Any) -> Any:
    return stored_lengths(stored) or _WORDS.get(stored, stored) if isinstance(stored, str) else stored
