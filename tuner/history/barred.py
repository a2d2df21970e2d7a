"""Finds the options that a hard-coded kernel must keep as its author set them, since another value has failed."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tuner.core.target import Target
from tuner.storage.database import Database
from tuner.storage.records import Values


class Barred(NamedTuple):
    """The options that may not change, each with the change that gave a wrong result or crashed."""

    causes: Mapping[str, Values]

    def allows(self, change: Collection[str]) -> bool:
        return self.causes.keys().isdisjoint(change)


def barred_options(database: Database, target: Target, device: str) -> Barred:
    """Blame the faults of all of a kernel's keys on options.

    A change of several options blames them all, unless one of its values has failed by itself too.
    """
    code = target.version[0] if target.version else ""
    names = [name for name, fingerprint in database.faults(target.name, device) if fingerprint.startswith(code)]
    values = database.overview.configs(target.name) if names else {}
    changes = sorted((values[target.name, name] for name in names), key=len)
    alone = [item for change in changes if len(change) == 1 for item in change.items()]
    causes: dict[str, Values] = {}
    for change in changes:
        if len(change) == 1 or not any(item in alone for item in change.items()):
            causes = dict.fromkeys(change, change) | causes
    return Barred(causes)


def withdraw_barred(database: Database, target: Target, device: str) -> None:
    """Delete the winners of all of a kernel's keys that change a barred option."""
    barred, values = barred_options(database, target, device), database.overview.configs(target.name)
    # A key whose winner was wrong has lost it already. Then its faults show that its finalists must go too.
    names_by_key = {
        stored.key: [row.instance for row in stored.winners or stored.trials]
        for stored in database.overview.problems(target.name)
        if stored.key.device == device
    }
    database.withdraw(
        [
            key
            for key, names in names_by_key.items()
            if not all(barred.allows(values[target.name, name]) for name in names)
        ]
    )
