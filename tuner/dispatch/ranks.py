"""Gives all ranks of a `torch.distributed` job the same choice, whatever their hosts and databases.

The first rank to meet a key chooses, and the others read its answer from the job's store. No collective is called, so a
rank that never meets the key holds nobody up.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuner.core.code import digest
from tuner.dispatch.selection import Selection
from tuner.errors import DatabaseError
from tuner.history.history import History
from tuner.runtime.torch_api import job_store
from tuner.storage.table_entry import entry_text, parse_entry

_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 60.0  # then the first rank is taken for dead
# The same for one that has not been heard since this process started. A job's store outlives a restart by `torchrun`.
_RESTART_SECONDS = 3.0
_POLL_SECONDS = 0.02

_started = time.time()
_turns: Counter[str] = Counter()  # how often each key was chosen for, which repeats after `configure` or `tune`


def shared_choice(history: History, choose: Callable[[], Selection], can_run: Callable[[Selection], bool]) -> Selection:
    """Return the choice of the first rank that met this key.

    A rank chooses for itself if the store cannot be reached, or if the answer is a failure or cannot run here.
    """
    if (store := job_store()) is None:
        return choose()
    target, key = history.target, history.key
    name = digest(repr((key.operation, key.problem, key.device, target.version, *target.listed(history.problem))))
    _turns[name] += 1
    name = f"instance-tuner/{name}/{_turns[name]}"
    try:
        while not (is_first := store.add(f"{name}/ranks", 1) == 1) and (answer := _wait(store, name)) is None:
            name += "/again"  # another rank takes the place of the dead one
    except RuntimeError:
        return choose()
    if is_first:
        return _choose_and_publish(store, name, history, choose)
    selection = _accept_answer(json.loads(answer), history) if answer else None
    return selection if selection and can_run(selection) else choose()


def _choose_and_publish(store: Any, name: str, history: History, choose: Callable[[], Selection]) -> Selection:
    answer, done = "", threading.Event()

    def heartbeat() -> None:
        with suppress(RuntimeError):
            while not done.is_set():
                store.set(f"{name}/heartbeat", repr(time.time()))
                done.wait(_HEARTBEAT_SECONDS)

    threading.Thread(target=heartbeat, name="tuner-heartbeat", daemon=True).start()
    try:
        selection = choose()
        entries = list(map(entry_text, history.database.entries(history.key)))
        answer = json.dumps(vars(selection) | {"instance": selection.instance.name, "entries": entries})
        return selection
    finally:
        done.set()
        with suppress(RuntimeError):
            store.set(name, answer)


def _wait(store: Any, name: str) -> bytes | None:
    """Poll for the first rank's answer, or return None once its heartbeat stops.

    A blocking wait would keep the process's other threads from the store.
    """
    heartbeat, sent, heard = f"{name}/heartbeat", 0.0, time.monotonic()
    while not store.check([name]):
        if store.check([heartbeat]) and sent != (sent := float(store.get(heartbeat))):
            heard = time.monotonic()
        if time.monotonic() > heard + (_RESTART_SECONDS if sent < _started else _SILENCE_SECONDS):
            return None
        time.sleep(_POLL_SECONDS)
    return store.get(name)


def _accept_answer(answer: dict[str, Any], history: History) -> Selection | None:
    """Return the first rank's answer as a selection, or None if its instance is not usable here.

    A database that lacks the winner gets it, so that the next job has a hit whichever rank is first.
    """
    entries = [parse_entry(json.loads(text), 1) for text in answer.pop("entries")]
    if entries and not history.best and not history.database.read_only:
        with suppress(DatabaseError):
            history.database.merge(entries)
    instance = history.usable(answer.pop("instance"))
    return Selection(**answer, instance=instance) if instance and instance.name not in history.faulty else None
