"""What runs on the cluster: the usual pipeline on one GPU, with a database that is the driver's."""

import os
import pickle
import queue
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from tuner.registry import include, target_named
from tuner.runtime.devices import default_location, tuning_device
from tuner.storage.database import Database
from tuner.storage.schema import CaseKey
from tuner.tuning.entries import describe
from tuner.tuning.options import Options
from tuner.tuning.result import Summary, summary_of
from tuner.tuning.run import Request, check_size, tune
from tuner.workers.helper import helper


@dataclass(frozen=True)
class WorkerConfig:
    imports: Sequence[tuple[str, bytes | None]]  # a file's name and contents, or a module's name
    folders: Sequence[str]  # from which the driver imported those, in case this node has them too
    requests: bytes  # a pickle of (operation's name, problem, calls) for each, which needs those imports
    database: str  # its name, for messages
    cores: int


class Arrival(NamedTuple):
    name: str
    subjects: Sequence[CaseKey]
    fingerprints: dict[str, dict[str, str]]


class Question(NamedTuple):
    """A call for the driver to make on its database."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Relay:
    """Stands for the database, or for one of its attributes."""

    def __init__(self, ask: Callable[[Question], Any], *path: str) -> None:
        self._ask, self._path = ask, path

    def __getattr__(self, name: str) -> "_Relay":
        return _Relay(self._ask, *self._path, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(Question(".".join(self._path), args, kwargs))


class TuningActor:
    """Ray gives an actor no way to call the driver. So the run has a thread, whose questions are the methods' results.

    The search waits for each answer, and so never gets ahead of what is stored.
    """

    def __init__(self) -> None:
        self._questions: queue.SimpleQueue[Question | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "tuner-run")
        self._folder = tempfile.TemporaryDirectory(prefix="tuner-imports-")

    def join(self, config: WorkerConfig) -> Arrival:
        os.environ["TUNER_WORKERS"] = str(config.cores)
        self._location = default_location()
        device = tuning_device(self._location)
        helper(interpret=not device.is_gpu)
        sys.path[:] = [self._folder.name, *sys.path, *config.folders]
        files = {name: Path(self._folder.name, name) for name, contents in config.imports if contents is not None}
        for name, contents in config.imports:  # all before any is imported, since one may import another
            if contents is not None:
                files[name].write_bytes(contents)
        for name, _ in config.imports:
            include(str(files.get(name, name)))
        self._requests = [Request(target_named(name), *rest) for name, *rest in pickle.loads(config.requests)]
        for request in self._requests:
            check_size(request.problem, device, self._location)
        self._database = cast(Database, _Relay(self._ask))
        self._database.name, self._database.read_only = config.database, False
        return Arrival(
            f"process {os.getpid()} on {socket.gethostname()}",
            [describe(each.target, each.problem, device) for each in self._requests],
            {each.target.operation.name: each.target.fingerprints for each in self._requests},
        )

    def start(self, numbers: Sequence[int], options: Options) -> Question | list[Summary]:
        requests = [self._requests[at] for at in numbers]
        self._run = self._thread.submit(tune, requests, [self._location], self._database, options, quiet=True)
        self._run.add_done_callback(lambda _: self._questions.put(None))
        return self._next()

    def answer(self, value: Any) -> Question | list[Summary]:
        self._answers.put(value)
        return self._next()

    def _next(self) -> Question | list[Summary]:
        return self._questions.get() or list(map(summary_of, self._run.result()))

    def _ask(self, question: Question) -> Any:
        with self._asking:
            self._questions.put(question)
            return self._answers.get()
