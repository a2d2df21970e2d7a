"""Workers that outlast a tuning, since a model's first step tunes one kernel after another."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from tuner import settings
from tuner.core.device import Device
from tuner.workers.compilers import Compilers
from tuner.workers.crew import Crew
from tuner.workers.helper import import_path
from tuner.workers.roster import Roster

IDLE_SECONDS = 30.0  # then they end, and the timing worker's CUDA context with it


class _Standing:
    """A crew for each GPU, lent to one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.crew: Crew | None = None
        self.surroundings: Any = None
        self.fingerprints: dict[str, str] = {}
        self.timer: threading.Timer | None = None

    def dismiss(self) -> None:
        if self.crew is not None:
            self.crew.roster.close()
        self.crew, self.fingerprints = None, {}

    def retire(self) -> None:
        with self.lock:
            if self.timer is threading.current_thread():
                self.dismiss()


_standing: dict[tuple[Device, torch.device], _Standing] = {}
os.register_at_fork(after_in_child=_standing.clear)


@contextmanager
def standing_crew(device: Device, location: torch.device, name: str, fingerprint: str) -> Iterator[Crew]:
    """A crew for the kernel of this name. It is a new one if the kernel's code or the environment has changed."""
    standing = _standing.setdefault((device, location), _Standing())
    with standing.lock:
        if standing.timer:
            standing.timer.cancel()
        if _surroundings() != standing.surroundings or standing.fingerprints.get(name, fingerprint) != fingerprint:
            standing.dismiss()
        standing.fingerprints[name] = fingerprint
        crew = standing.crew = standing.crew or _crew(device, location, Roster())
        try:
            yield crew
            crew.clear().result()
        except BaseException:
            standing.dismiss()
            raise
        standing.surroundings = _surroundings()  # only now, since a tuning's own imports add to the environment
        standing.timer = threading.Timer(IDLE_SECONDS, standing.retire)
        standing.timer.daemon = True
        standing.timer.start()


@contextmanager
def local_crew(device: Device, location: torch.device) -> Iterator[Crew]:
    """A crew of this process's own threads."""
    with closing(Roster(local=True)) as roster:
        yield _crew(device, location, roster)


def _surroundings() -> object:
    return dict(os.environ), import_path(), os.getcwd()


def _crew(device: Device, location: torch.device, roster: Roster) -> Crew:
    return Crew(device, location, roster, Compilers(roster, settings.workers()))
