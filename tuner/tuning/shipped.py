"""The tables that come with the package: a folder for each GPU model, and in it a table for each operation."""

import functools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.storage.database import Database
from tuner.storage.schema import CaseKey

FOLDER = Path(__file__).parents[1] / "instances" / "shipped"
SWITCH = "_TUNER_SHIPPED"  # not public: another folder, or empty for none


@dataclass(frozen=True)
class Shipped:
    database: Database
    device: str  # the product that it was measured on

    def own(self, subject: CaseKey) -> CaseKey:
        """The same problem, as this table would know it."""
        return replace(subject, device=self.device)


def shipped_for(subject: CaseKey) -> Shipped | None:
    folder = os.environ.get(SWITCH, FOLDER)
    return _shipped(folder, subject.operation, subject.device) if folder else None


def serves(model: str, device: str) -> bool:
    """The folder `h100` serves each product with that word in its name. A MIG slice has too few SMs to count as one."""
    words = re.findall(r"[a-z0-9]+", device.lower())
    return model in words and "mig" not in words


@functools.cache
def _shipped(folder: str | Path, operation: str, device: str) -> Shipped | None:
    for path in sorted(Path(folder).glob("*/*.json")):
        if path.stem == operation and serves(path.parent.name, device):
            database = Database(str(path))
            return next((Shipped(database, subject.device) for subject, _ in database.winners()), None)
    return None
