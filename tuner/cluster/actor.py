"""The Ray actor, which runs the usual tuning pipeline on one GPU and forwards database calls to the driver."""

import os
import pickle
import queue
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray
import torch

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.errors import ArgumentError
from tuner.history.history import problem_key
from tuner.registry import hard_coded_targets, include, kernel_targets, target_named
from tuner.runtime.devices import gpu_id
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.patching import patch
from tuner.tuning.options import Options
from tuner.tuning.result import Summary, summary_of
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import first_location, local_executor


class SentRequest(NamedTuple):
    name: str
    problem: Problem | None  # of an operation
    saved: Sequence[tuple[str, str | None]]  # each saved call, with the name of its file in `ActorConfig.values`
    calls: int
    is_hard_coded: bool


@dataclass(frozen=True)
class ActorConfig:
    imports: Sequence[tuple[str, bytes | None]]  # a file's name and contents, or a module's name
    folders: Sequence[str]  # the folders that the driver imported from, in case this node has them too
    patch: bool
    requests: bytes  # the pickled `SentRequest`s, which can be loaded only after the imports
    values: Mapping[str, bytes]
    database: str  # the database's name, for messages
    cores: int


class ActorInfo(NamedTuple):
    name: str
    keys: Sequence[ProblemKey]
    fingerprints: Sequence[str]
    device: Device
    gpu: str | None  # the GPU's UUID


def default_fingerprint(request: Request, device: Device) -> str:
    """Return the fingerprints of the families' defaults. Two machines that agree on them have the same source."""
    target, problem = request.target, request.case.problem
    return " ".join(
        str(target.fingerprint(problem, instance, device)) for instance in target.family_defaults(problem, device)
    )


def assigned_location(gpus: Sequence[int | str]) -> torch.device:
    """Return the GPU that Ray assigned to this process, or the interpreter's device. Call it before using any GPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))  # Ray can be configured not to set it
    location = first_location(local_executor)
    if gpus and not local_executor.device(location).is_gpu:
        cause = "TRITON_INTERPRET is set there" if location.type == "cuda" else "torch finds none there"
        raise ArgumentError(f"--ray: an actor on {socket.gethostname()} was given GPU {gpus[0]}, but {cause}")
    return location


class DatabaseCall(NamedTuple):
    """A call for the driver to make on its database."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Relay:
    """A proxy for the driver's database or one of its attributes, which turns each call into a `DatabaseCall`."""

    def __init__(self, ask: Callable[[DatabaseCall], Any], *path: str) -> None:
        self._ask, self._path = ask, path

    def __getattr__(self, name: str) -> "_Relay":
        return _Relay(self._ask, *self._path, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(DatabaseCall(".".join(self._path), args, kwargs))


class TuningActor:
    """A Ray actor that tunes in a background thread and hands that thread's database calls to the driver.

    An actor cannot call the driver, so `start` and `answer` return the next database call, or the summaries at the
    end. The search waits for each answer, and so never gets ahead of what is stored.
    """

    def __init__(self) -> None:
        self._database_calls: queue.SimpleQueue[DatabaseCall | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "tuner-run")
        self._folder = tempfile.TemporaryDirectory(prefix="tuner-imports-")

    def join(self, config: ActorConfig) -> ActorInfo:
        os.environ["TUNER_WORKERS"] = str(config.cores)
        self._location = assigned_location(ray.get_gpu_ids())
        device = local_executor.device(self._location)
        local_executor.start(self._location)
        sys.path[:] = [self._folder.name, *sys.path, *config.folders]
        files = {name: Path(self._folder.name, name) for name, contents in config.imports if contents is not None}
        for name, contents in config.imports:  # write all files before importing any, since one may import another
            if contents is not None:
                files[name].write_bytes(contents)
        if config.patch:
            patch()
        for name, _ in config.imports:
            include(str(files.get(name, name)))
        for name, contents in config.values.items():
            Path(self._folder.name, name).write_bytes(contents)
        known: dict[bool, Mapping[str, DecoratedTarget]] = {False: kernel_targets(), True: hard_coded_targets()}
        self._requests = []
        for name, problem, saved, calls, is_hard_coded in pickle.loads(config.requests):
            if problem:
                case = (target := target_named(name)).case(problem)
                case.check_memory(device, lambda: local_executor.memory(self._location))
                self._requests.append(Request(target, case, calls))
            elif kernel := known[is_hard_coded].get(name):
                first, *others = (
                    kernel.saved_case(call, file and Path(self._folder.name, file)) for call, file in saved
                )
                self._requests.append(Request(kernel, first, calls, others=others))
            else:
                raise ArgumentError(f"--import: it defines no kernel {name} on {socket.gethostname()}")
        self._database = cast(Database, _Relay(self._ask))
        self._database.name, self._database.read_only = config.database, False
        return ActorInfo(
            f"process {os.getpid()} on {socket.gethostname()}",
            [problem_key(request.target, request.case.problem, device) for request in self._requests],
            [default_fingerprint(request, device) for request in self._requests],
            device,
            gpu_id(self._location) if device.is_gpu else None,
        )

    def start(self, numbers: Sequence[int], options: Options) -> DatabaseCall | list[Summary]:
        requests = [self._requests[at] for at in numbers]
        self._run = self._thread.submit(
            tune, requests, local_executor, [self._location], self._database, options, quiet=True
        )
        self._run.add_done_callback(lambda _: self._database_calls.put(None))
        return self._next()

    def answer(self, value: Any) -> DatabaseCall | list[Summary]:
        self._answers.put(value)
        return self._next()

    def _next(self) -> DatabaseCall | list[Summary]:
        return self._database_calls.get() or list(map(summary_of, self._run.result()))

    def _ask(self, database_call: DatabaseCall) -> Any:
        with self._asking:
            self._database_calls.put(database_call)
            return self._answers.get()
