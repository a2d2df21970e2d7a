"""The driver of a run on Ray. It hands out problems, and it alone touches the database."""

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
from tuner.cluster.actor import Arrival, Question, TuningActor, WorkerConfig
from tuner.errors import ArgumentError, TunerError, TuningError
from tuner.storage.database import Database
from tuner.storage.schema import CaseKey
from tuner.tuning.options import Options
from tuner.tuning.result import Summary
from tuner.tuning.run import Request
from tuner.workers.transport import dumps

_CONNECT_SECONDS = 10
_GATHER_SECONDS = 20  # that the first actor waits for the others, so that the shares are of the right size
_MOST_LOSSES = 3  # of actors that were starting, and of those that had one problem
_LEAST_SECONDS = 0.001


def tune_on_ray(
    address: str, requests: Sequence[Request], imports: Sequence[str], database: Database, options: Options
) -> list[Summary]:
    """The outcome of each request, in order, for each GPU model and toolchain."""
    with redirect_stdout(sys.stderr), _connected(address):  # Ray prints its notices to standard output
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        cpus = int(sum(node.get("CPU", 0) for node in nodes if node.get("GPU") or not gpus))
        if not gpus and not cpus:
            raise ArgumentError(f"--ray: the cluster at {address} has neither a GPU nor a CPU to offer")
        count = gpus or min(cpus, len(requests))
        cores = settings.workers() if os.environ.get("TUNER_WORKERS") else max(cpus // count, 1)
        files = {name: Path(name).absolute() for name in imports if name.endswith(".py")}
        config = WorkerConfig(
            [(files[name].name, files[name].read_bytes()) if name in files else (name, None) for name in imports],
            [os.getcwd(), *(str(path.parent) for path in files.values())],
            dumps([(each.target.operation.name, each.problem, each.calls) for each in requests]),
            database.name,
            cores,
        )
        _say(f"waiting for Ray to start the actors: {count}, each on {'a GPU' if gpus else 'the interpreter'}")
        actors = ray.remote(num_gpus=int(gpus > 0), num_cpus=int(cpus >= count))(TuningActor)
        return _Driver(actors, config, requests, database, options).run(count)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Leaving ends the actors."""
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
class _Team:
    """The actors with one GPU model and toolchain, and their work. Requests are known by their positions."""

    subjects: Sequence[CaseKey]
    waiting: list[int]
    outcomes: dict[int, Summary] = field(default_factory=dict)
    losses: Counter[int] = field(default_factory=Counter)
    members: list["_Member"] = field(default_factory=list)
    deadline: float | None = None


@dataclass(eq=False)
class _Member:
    actor: Any
    false_starts: int
    name: str = "an actor"
    team: _Team | None = None
    share: Sequence[int] = ()


class _Driver:
    def __init__(
        self, actors: Any, config: WorkerConfig, requests: Sequence[Request], database: Database, options: Options
    ) -> None:
        self._actors, self._config, self._requests = actors, config, requests
        self._database, self._options = database, options
        self._teams: dict[tuple[str, str], _Team] = {}
        self._expected: dict[Any, _Member] = {}  # each call that is under way
        self._start_by = math.inf
        self._new_trials: Counter[CaseKey] = Counter()

    def run(self, count: int) -> list[Summary]:
        for _ in range(count):
            self._hire()
        while not self._teams or any(len(team.outcomes) < len(self._requests) for team in self._teams.values()):
            if not self._expected:  # a lost actor's successor has got another model of GPU
                self._hire()
            for call in ray.wait(list(self._expected), timeout=1)[0]:
                self._hear(call, self._expected.pop(call))
            if not self._expected or time.monotonic() > self._start_by:
                self._start_by = -math.inf
                for team in self._teams.values():
                    self._hand_out(team)
        return [team.outcomes[at] for _, team in sorted(self._teams.items()) for at in range(len(self._requests))]

    def _hire(self, false_starts: int = 0) -> None:
        actor = self._actors.remote()
        self._expected[actor.join.remote(self._config)] = _Member(actor, false_starts)

    def _hear(self, call: Any, member: _Member) -> None:
        try:
            message = ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, TunerError):
                raise type(error.cause)(f"on the cluster: {error.cause}") from None
            raise
        except RayError as error:
            return self._replace(member, error)
        if member.team is None:
            self._admit(member, message)
        elif isinstance(message, Question):
            self._expected[member.actor.answer.remote(self._answer(message))] = member
        else:
            for at, outcome in zip(member.share, message, strict=True):
                if isinstance(outcome, dict):  # counting those of an actor that was lost
                    outcome["new_trials"] = self._new_trials[member.team.subjects[at]]
                member.team.outcomes[at] = outcome
            member.share = ()

    def _answer(self, question: Question) -> Any:
        if question.method == "add_trial":
            subject, trial = question.args
            self._new_trials[subject] += trial.stage == "search"
        return operator.attrgetter(question.method)(self._database)(*question.args, **question.kwargs)

    def _admit(self, member: _Member, arrival: Arrival) -> None:
        for target in dict.fromkeys(each.target for each in self._requests):
            if arrival.fingerprints[name := target.operation.name] != target.fingerprints:
                raise ArgumentError(f"--ray: {arrival.name} has other source for {name} than this machine")
        key = arrival.subjects[0].device, arrival.subjects[0].toolchain
        if key not in self._teams:
            self._database.begin(arrival.subjects, force=self._options.force)
            self._teams[key] = _Team(arrival.subjects, list(range(len(self._requests))))
        member.name, member.team = arrival.name, self._teams[key]
        member.team.members.append(member)
        self._start_by = min(self._start_by, time.monotonic() + _GATHER_SECONDS)

    def _hand_out(self, team: _Team) -> None:
        """Neighbours in a file tend to share binaries, so they go together, in shares that shrink towards the end.

        With a time budget all are dealt at once, and each actor divides its time by what is at stake.
        """
        idle = [member for member in team.members if not member.share]
        while idle and team.waiting:
            options = replace(self._options, force=False)
            if options.seconds:
                team.deadline = team.deadline or time.monotonic() + options.seconds
                options = replace(options, seconds=max(team.deadline - time.monotonic(), _LEAST_SECONDS))
            if team.losses[team.waiting[0]] > 1:  # alone, since one of them may be what kills actors
                part = slice(1)
            elif options.seconds:
                part = slice(None, None, len(idle))
            else:
                part = slice(math.ceil(len(team.waiting) / (2 * len(team.members))))
            member = idle.pop()
            member.share = team.waiting[part]
            del team.waiting[part]
            self._expected[member.actor.start.remote(member.share, options)] = member
            for at in member.share:
                _say(f"[{at + 1}/{len(self._requests)}] {team.subjects[at].label}: {member.name}")

    def _replace(self, member: _Member, error: RayError) -> None:
        ray.kill(member.actor)  # it may be only out of reach
        if (team := member.team) is None:
            if member.false_starts + 1 == _MOST_LOSSES:
                raise ArgumentError(f"--ray: an actor cannot start: {str(error).strip().splitlines()[-1]}")
            return self._hire(member.false_starts + 1)
        _say(f"lost {member.name}; its trials are stored, and its problems go to the next actor that is free")
        team.members.remove(member)
        team.losses.update(member.share)
        for at in reversed(member.share):
            if team.losses[at] < _MOST_LOSSES:
                team.waiting.insert(0, at)
            else:
                team.outcomes[at] = TuningError(f"{team.subjects[at].label}: {_MOST_LOSSES} actors were lost with it")
        self._hire()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
