"""The driver of a run on Ray. It assigns the problems, and it alone touches the database."""

import logging
import math
import operator
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from tuner import settings
from tuner.cluster.actor import ActorConfig, ActorInfo, DatabaseCall, SentRequest, TuningActor, default_fingerprint
from tuner.errors import ArgumentError, NotReached, TunerError, TuningError
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey
from tuner.text import printable
from tuner.tuning.options import Options
from tuner.tuning.result import Summary
from tuner.tuning.task import Request
from tuner.workers.transport import dumps

_CONNECT_SECONDS = 10
_GATHER_SECONDS = 20  # how long the first actor waits for the others, so that the work is divided among all
_MOST_LOSSES = 3  # give up after this many failed starts in a row, or this many actors lost on one problem


def tune_on_ray(
    address: str, requests: Sequence[Request], imports: Sequence[str], patch: bool, database: Database, options: Options
) -> list[Summary]:
    """Tune on a Ray cluster, and return each request's outcome, in order, for each GPU model and toolchain."""
    started = time.monotonic()
    with redirect_stdout(sys.stderr), _connected(address):  # Ray prints its notices to standard output
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        cpus = int(sum(node.get("CPU", 0) for node in nodes if node.get("GPU") or not gpus))
        if not gpus and not cpus:
            raise ArgumentError(f"--ray: the cluster at {address} has neither a GPU nor a CPU to offer")
        count = gpus or min(cpus, len(requests))
        cores = settings.workers() if os.environ.get("TUNER_WORKERS") else max(cpus // count, 1)
        files = {name: Path(name).absolute() for name in imports if name.endswith(".py")}
        values = {case.values_file for request in requests for case in (request.case, *request.others)}
        config = ActorConfig(
            [(files[name].name, files[name].read_bytes()) if name in files else (name, None) for name in imports],
            [os.getcwd(), *(str(path.parent) for path in files.values())],
            patch,
            dumps(list(map(_sent_request, requests))),
            {path.name: path.read_bytes() for path in values if path},
            database.name,
            cores,
        )
        _say(f"waiting for Ray to start the actors: {count}, each on {'a GPU' if gpus else 'the interpreter'}")
        actors = ray.remote(num_gpus=int(gpus > 0), num_cpus=int(cpus >= count))(TuningActor)
        return _Driver(actors, config, requests, database, options, started).run(count)


def _sent_request(request: Request) -> SentRequest:
    first, cases = request.case, (request.case, *request.others)
    saved = [(case.saved_call, getattr(case.values_file, "name", None)) for case in cases if case.saved_call]
    return SentRequest(
        request.target.name, None if saved else first.problem, saved, request.calls, first.follows_author
    )


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connect to a Ray cluster, and disconnect on exit, which ends the actors."""
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            place = urlsplit(f"//{address.removeprefix('ray://')}")
            if not (place.hostname and place.port):
                raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError, RayError) as error:
        raise ArgumentError(f"--ray: cannot connect to {address}: {' '.join(str(error).split())}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class _Group:
    """The actors with one GPU model and toolchain, and their work. Requests are known by their positions."""

    keys: Sequence[ProblemKey]
    waiting: list[int]
    outcomes: dict[int, Summary] = field(default_factory=dict)
    losses: Counter[int] = field(default_factory=Counter)
    actors: list["_Actor"] = field(default_factory=list)


@dataclass(eq=False)
class _Actor:
    handle: Any
    failed_starts: int
    name: str = "an actor"
    gpu: str | None = None
    group: _Group | None = None
    share: Sequence[int] = ()


class _Driver:
    def __init__(
        self,
        actors: Any,
        config: ActorConfig,
        requests: Sequence[Request],
        database: Database,
        options: Options,
        started: float,
    ) -> None:
        self._started = started
        self._actors, self._config, self._requests = actors, config, requests
        self._database, self._options = database, options
        self._groups: dict[tuple[str, str], _Group] = {}
        self._pending: dict[Any, _Actor] = {}  # the actor of each remote call in flight
        self._start_by = math.inf
        self._new_trials: Counter[ProblemKey] = Counter()

    def run(self, count: int) -> list[Summary]:
        for _ in range(count):
            self._start_actor()
        while not self._groups or any(len(group.outcomes) < len(self._requests) for group in self._groups.values()):
            if not self._pending:  # a lost actor's successor has another model of GPU
                self._start_actor()
            for call in ray.wait(list(self._pending), timeout=1)[0]:
                self._receive(call, self._pending.pop(call))
            if not self._pending or time.monotonic() > self._start_by:
                self._start_by = -math.inf
                for group in self._groups.values():
                    self._assign(group)
        for group in self._groups.values():
            reached = (at for at, outcome in group.outcomes.items() if not isinstance(outcome, NotReached))
            self._database.finish([group.keys[at] for at in reached])
        return [group.outcomes[at] for _, group in sorted(self._groups.items()) for at in range(len(self._requests))]

    def _start_actor(self, failed_starts: int = 0) -> None:
        handle = self._actors.remote()
        self._pending[handle.join.remote(self._config)] = _Actor(handle, failed_starts)

    def _receive(self, call: Any, actor: _Actor) -> None:
        try:
            message = ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, TunerError):
                raise type(error.cause)(f"on the cluster: {error.cause}") from None
            raise
        except RayError as error:
            return self._replace(actor, error)
        if actor.group is None:
            self._register(actor, message)
        elif isinstance(message, DatabaseCall):
            self._pending[actor.handle.answer.remote(self._answer(message))] = actor
        else:
            for at, outcome in zip(actor.share, message, strict=True):
                if isinstance(outcome, dict):  # include the trials of any actor that was lost
                    outcome["new_trials"] = self._new_trials[actor.group.keys[at]]
                actor.group.outcomes[at] = outcome
            actor.share = ()

    def _answer(self, database_call: DatabaseCall) -> Any:
        if database_call.method == "add_trial":
            key, trial, _ = database_call.args
            self._new_trials[key] += trial.stage == "search"
        return operator.attrgetter(database_call.method)(self._database)(*database_call.args, **database_call.kwargs)

    def _register(self, actor: _Actor, info: ActorInfo) -> None:
        for request, fingerprint in zip(self._requests, info.fingerprints, strict=True):
            if fingerprint != default_fingerprint(request, info.device):
                raise ArgumentError(f"--ray: {info.name} has other source for {request.target.name} than this machine")
        if info.gpu and any(info.gpu == other.gpu for group in self._groups.values() for other in group.actors):
            raise ArgumentError(f"--ray: {info.name} is on GPU {info.gpu}, which another actor has too")
        key = info.keys[0].device, info.keys[0].toolchain
        if key not in self._groups:
            self._database.begin(info.keys if self._options.force else [], force=self._options.force)
            self._groups[key] = _Group(info.keys, list(range(len(self._requests))))
        actor.name, actor.gpu, actor.group = info.name, info.gpu, self._groups[key]
        actor.group.actors.append(actor)
        self._start_by = min(self._start_by, time.monotonic() + _GATHER_SECONDS)

    def _assign(self, group: _Group) -> None:
        """Give each idle actor of a group a share of the waiting requests.

        Neighbours in a file tend to share binaries, so they go together, in shares that shrink towards the end.

        With a time budget all are assigned at once, and each actor divides its time by the possible savings.
        """
        idle = [actor for actor in group.actors if not actor.share]
        while idle and group.waiting:
            options = replace(self._options, force=False).with_seconds_left(self._started)
            if group.losses[group.waiting[0]] > 1:  # assign it alone, since it may be what kills the actors
                part = slice(1)
            elif options.seconds:
                part = slice(None, None, len(idle))
            else:
                part = slice(math.ceil(len(group.waiting) / (2 * len(group.actors))))
            actor = idle.pop()
            actor.share = group.waiting[part]
            del group.waiting[part]
            self._pending[actor.handle.start.remote(actor.share, options)] = actor
            for at in actor.share:
                _say(f"[{at + 1}/{len(self._requests)}] {group.keys[at].label}: {actor.name}")

    def _replace(self, actor: _Actor, error: RayError) -> None:
        ray.kill(actor.handle)  # the actor may be unreachable but still running
        if (group := actor.group) is None:
            if actor.failed_starts + 1 == _MOST_LOSSES:
                raise ArgumentError(f"--ray: an actor cannot start: {str(error).strip().splitlines()[-1]}")
            return self._start_actor(actor.failed_starts + 1)
        _say(f"lost {actor.name}; its trials are stored, and its problems go to the next actor that is free")
        group.actors.remove(actor)
        group.losses.update(actor.share)
        for at in reversed(actor.share):
            if group.losses[at] < _MOST_LOSSES:
                group.waiting.insert(0, at)
            else:
                group.outcomes[at] = TuningError(f"{group.keys[at].label}: {_MOST_LOSSES} actors were lost with it")
        self._start_actor()


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
