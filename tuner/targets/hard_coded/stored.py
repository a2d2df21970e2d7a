"""Reads the changes that are stored for a hard-coded kernel, once for all of its keys."""

import json
from contextlib import suppress
from typing import Any

from tuner import settings
from tuner.core.code import digest
from tuner.core.names import AUTHORS
from tuner.core.problem import key_text
from tuner.dispatch.selection import configured_database
from tuner.errors import TunerError
from tuner.history.exact import keeps_bits
from tuner.history.inspection import Inspector
from tuner.history.listing import list_winners
from tuner.runtime.torch_api import job_store
from tuner.runtime.triton_api.kernels import constant_names
from tuner.storage.database import Database
from tuner.targets.decorated.keys import PREFIX, VARIANT
from tuner.targets.hard_coded.changes import OPTION_VALUES, Change
from tuner.targets.hard_coded.target import GRID, HardCodedTarget

StoredChanges = dict[str, dict[str, Change]]  # by key, and then by variant. The key's own has the variant ""


def stored_changes(target: HardCodedTarget) -> StoredChanges:
    """Return the changes that hold for the kernel's present code on the current GPU.

    All ranks of a job get those of the first rank that asks, whatever their databases. None waits for another.
    """
    if settings.is_disabled():
        return {}
    try:
        changes = _read(target, configured_database())
    except TunerError as error:
        target.warn(f"it runs as its author wrote it, since the database cannot be read: {error}")
        changes = {}
    if store := job_store():
        identity = target.name, target.version, target.place()[0].name, settings.is_exact()
        name = f"instance-tuner/{digest(repr(identity))}"
        with suppress(RuntimeError):
            return json.loads(store.compare_set(name, "", json.dumps(changes)))
    return changes


def _read(target: HardCodedTarget, database: Database) -> StoredChanges:
    device, location = target.place()
    winners = [
        winner
        for key, winner in database.winners_of(target.name)
        if key.device == device.name and f'"{PREFIX}{GRID}"' in key.problem and winner.instance != AUTHORS
    ]
    if not winners:
        return {}
    if not any(winner.fingerprint.startswith(target.version[0]) for winner in winners):
        target.warn("it runs as its author wrote it, since it or Triton has changed since `tuner optimize`")
    changes: StoredChanges = {}
    values = database.overview.configs(target.name)
    for row, *_ in list_winners(database, Inspector({target.name: target}, {device: location}), target.name):
        if row.runs and row.winner and row.winner in winners and row.key.device == device.name:
            fields, change = json.loads(row.key.problem), values[target.name, row.winner.instance]
            variant = str(fields.pop(VARIANT, ""))
            if settings.is_exact() and not keeps_bits(database, row.key, row.winner):
                continue
            if all(_may_set(target, name, value, variant) for name, value in change.items()):
                changes.setdefault(key_text(fields), {})[variant] = change
    return changes


def _may_set(target: HardCodedTarget, name: str, value: Any, variant: str) -> bool:
    """Return whether `tuner optimize` could have stored a value. A table may be anyone's."""
    if name in constant_names(target.function):
        return bool(variant) and type(value) in (int, float, bool, str)
    return type(value) is int and value in OPTION_VALUES.get(name, ()) and name not in target.jit.arg_names
