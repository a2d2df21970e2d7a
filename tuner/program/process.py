"""Starts a program so that each of its Python processes runs `sitecustomize.py`, and waits for it to end."""

import importlib.util
import math
import os
import re
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from tuner.errors import ArgumentError
from tuner.processes import stat_fields
from tuner.startup.sitecustomize import RUN, VARIABLE, reaching

_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # a terminal sends these to all of a job's processes
_PASSED_ON = (*_FROM_TERMINAL, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)  # the program must not inherit that
_PATIENCE_SECONDS = 30  # after the signal that --for sends, until the next and stronger one


class Ending(NamedTuple):
    status: int  # as a shell gives it: 128 + N for signal N
    was_asked_for: bool  # by Ctrl-C, a signal to the command, or --for


def command_line(name: str, words: Sequence[str], is_module: bool) -> list[str]:
    """Return the command that runs a module, a script or any other program. `name` is the tuner's command."""
    if not (words := words[list(words[:1]) == ["--"] :]):
        raise ArgumentError(f"{name} takes a script or a command, and its arguments")
    first, path = words[0], Path(words[0])
    if is_module:
        package = first.partition(".")[0]
        if not (
            package and (importlib.util.find_spec(package) or os.path.isdir(package) or Path(f"{package}.py").exists())
        ):
            raise ArgumentError(f"{name}: there is no module {first!r}")
        return [sys.executable, "-m", *words]
    found = None if path.suffix == ".py" and path.exists() else shutil.which(first)
    if found is None and not (os.path.isfile(path) or os.path.isfile(path / "__main__.py") or path.is_fifo()):
        raise ArgumentError(f"{name}: {first} does not exist, as a script or as a command")
    if found and (flag := _isolating_flag(found, words[1:])):
        raise ArgumentError(f"{name}: with {flag} Python loads nothing at its start, so leave that option out")
    return list(words) if found else [sys.executable, *words]


def _isolating_flag(program: str, arguments: Sequence[str]) -> str | None:
    """Return the option with which a Python would ignore `PYTHONPATH` or `sitecustomize`, if a command has one."""
    for word in arguments if os.path.basename(program).startswith("python") else ():
        if re.fullmatch(r"-[bBdiOPqRsuvx]*[EIS]\w*", word):
            return word
        if not re.fullmatch(r"-[bBdiOPqRsuvx]+|-[WX].+", word):
            break
    return None


def _environment(mode: str, database: str | None) -> dict[str, str]:
    environment = reaching({**os.environ, VARIABLE: mode}, mode)
    if database:
        environment["TUNER_DB"] = database if "://" in database else os.path.abspath(os.path.expanduser(database))
    return environment


def become(command: Sequence[str], database: str | None) -> NoReturn:
    """Replace this process by the program, which so keeps its process id, its signals and its exit code."""
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), _environment(RUN, database))
    except OSError as error:
        raise ArgumentError(f"run: {command[0]} cannot be started: {error.strerror}") from None


def run_to_end(command: Sequence[str], folder: Path, database: str | None, seconds: float | None) -> Ending:
    """Run a program that records into `folder`. Meanwhile, the signals that this process gets are the program's."""
    # In a terminal's foreground the program must share this job, to read the keys. Elsewhere it gets a group of its
    # own, so that a signal to all of this process's group reaches it only once.
    shares_job, was_asked_for = _is_in_foreground(), False
    group: dict[str, Any] = {} if shares_job else {"setpgroup": 0}
    with _Signals() as signals:
        try:
            environment, options = _environment(str(folder), database), {"setsigdef": _IGNORED_BY_PYTHON, **group}
            pid = os.posix_spawnp(command[0], list(command), environment, setsigmask=signals.usual_mask, **options)
        except OSError as error:
            raise ArgumentError(f"{command[0]} cannot be started: {error.strerror}") from None
        end, endings = time.monotonic() + (seconds or math.inf), [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            for number, is_from_terminal in signals.received(0.02):
                if not (shares_job and is_from_terminal):
                    _send(number, _job_of(pid) if number in _FROM_TERMINAL else [pid])
            if time.monotonic() > end and endings:
                was_asked_for, end = True, end + _PATIENCE_SECONDS
                _send(endings.pop(0), _job_of(pid))
    code = os.waitstatus_to_exitcode(ended[1])
    return Ending(128 - code if code < 0 else code, was_asked_for or signals.has_asked_to_end)


class _Signals:
    """Catches the signals that a program is to get. They are blocked and waited for, since that tells their sender."""

    def __enter__(self) -> Self:
        self.has_asked_to_end, self._in_other_threads = False, list[int]()
        self.usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        caught = (number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN)
        self._handlers = {number: signal.signal(number, self._note) for number in caught}
        return self

    def __exit__(self, *_: object) -> None:
        while self.received(0):  # one that has ended the program before it was seen here
            pass
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.usual_mask)

    def received(self, seconds: float) -> list[tuple[int, bool]]:
        """Wait for signals, and return each one's number and whether a terminal has sent it to the whole job."""
        found = [(info.si_signo, not info.si_pid)] if (info := signal.sigtimedwait(_PASSED_ON, seconds)) else []
        while self._in_other_threads:
            found.append((number := self._in_other_threads.pop(0), number in _FROM_TERMINAL))
        self.has_asked_to_end |= any(number in (signal.SIGINT, signal.SIGTERM) for number, _ in found)
        return found

    def _note(self, number: int, frame: object) -> None:
        self._in_other_threads.append(number)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _job_of(pid: int) -> list[int]:
    """Return a process and those of its descendants that Ctrl-C would reach, which are in its process group."""
    children, groups = defaultdict(list), {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            _, parent, group, *_ = stat_fields(file)
            children[int(parent)].append(number := int(file.parent.name))
            groups[number] = int(group)
    family = [pid]
    for member in family:
        family += children[member]
    is_own_group = groups.get(pid) == pid
    return [other for other in (groups if is_own_group else family) if groups.get(other) == groups.get(pid)]


def _send(number: int, processes: Sequence[int]) -> None:
    for pid in processes:
        with suppress(OSError):
            os.kill(pid, number)
