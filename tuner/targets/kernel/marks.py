"""Which configs a finished search had to choose from, so that those added later can be told from those it passed over.

The mark is a row among the trials, with the stage "configs" and a short digest of each name.
"""

import re
import zlib
from collections.abc import Collection

from tuner.storage.database import Database, History
from tuner.storage.schema import CaseKey, Trial

_STAGE = "configs"


def leave_mark(database: Database, subject: CaseKey, fingerprint: str, names: Collection[str]) -> None:
    digests = "".join(map(_digest, names))
    database.add_trial(subject, Trial(stage=_STAGE, instance=digests, fingerprint=fingerprint, status="ok"))


def added_since(history: History, names: Collection[str]) -> list[str]:
    """The configs that no search has had before it. With no mark, as in an imported entry, none."""
    offered = {each for t in history.trials if t.stage == _STAGE for each in re.findall(".{8}", t.instance)}
    tried = {trial.instance for trial in history.trials}
    return [name for name in names if _digest(name) not in offered and name not in tried] if offered else []


def is_unfinished(history: History, names: Collection[str]) -> bool:
    marked = any(trial.stage == _STAGE for trial in history.trials)
    return marked and (not history.settled or bool(added_since(history, names)))


def _digest(name: str) -> str:
    return f"{zlib.crc32(name.encode()):08x}"
