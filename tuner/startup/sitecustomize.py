"""Runs at the start of each Python process of a program under `tuner run`, `profile` or `optimize`.

It waits for the import of Triton, and until then loads nothing of the tuner. The program may start any Python 3, with
or without the tuner, so this file stands alone.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "_TUNER_PROGRAM"  # `RUN`, or the folder of a recording. It is empty in the tuner's own workers
RUN = "run"


def after_import(name: str, change: Callable[[Any], object]) -> None:
    """Call `change` with a module as soon as it has been imported, or now if it has been."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, change))


class _AfterImport:
    def __init__(self, name: str, change: Callable[[Any], object]) -> None:
        self._name, self._change, self._asking = name, change, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._asking:
            return None
        from importlib.util import find_spec

        self._asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._asking = False
        if spec is None or spec.origin is None:  # it is not installed, or is only a folder of that name
            return spec
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            execute(module)
            self._change(module)

        spec.loader.exec_module = execute_and_change
        return spec


def reaching(environment: Any, mode: str) -> dict[str, str]:
    """Return a copy of an environment, in which a new Python runs this file. `VARIABLE` keeps any value."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    path = variables.get("PYTHONPATH", "")
    if variables.setdefault(VARIABLE, mode) and path.split(os.pathsep)[0] != FOLDER:
        variables["PYTHONPATH"] = FOLDER + os.pathsep + path if path else FOLDER
    return variables


def _reach_children(mode: str) -> None:
    """Reach the processes that this one starts with another environment, or after it has changed `PYTHONPATH`."""
    import _posixsubprocess

    def passing_on(start: Callable[..., Any]) -> Callable[..., Any]:
        def start_process(path: Any, argv: Any, env: Any, *rest: Any, **options: Any) -> Any:
            return start(path, argv, reaching(os.environ if env is None else env, mode), *rest, **options)

        return start_process

    def fork_exec(*arguments: Any) -> Any:
        given = os.environ if arguments[5] is None else dict(entry.split(b"=", 1) for entry in arguments[5])
        variables = reaching(given, mode)
        if arguments[5] is None and variables == dict(given):
            return plain_fork_exec(*arguments)
        entries = [os.fsencode(f"{name}={value}") for name, value in variables.items()]
        return plain_fork_exec(*arguments[:5], entries, *arguments[6:])

    plain_fork_exec: Any = _posixsubprocess.fork_exec
    _posixsubprocess.fork_exec = fork_exec
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):  # a .pth file has imported it
        sys.modules["subprocess"]._fork_exec = fork_exec  # type: ignore[attr-defined]
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            setattr(os, name, passing_on(getattr(os, name)))


def _enter(mode: str) -> None:
    try:
        entry = __import__("tuner.program.entry", fromlist=["enter"])
    except ImportError as error:
        print(f"tuner: the kernels of {sys.executable} are left as they are: {error}", file=sys.stderr)
    else:
        entry.enter(mode)


def _run_the_users_own() -> None:
    """Import the `sitecustomize` that this file hides, if there is one."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    if os.environ.get(VARIABLE):
        _mode = os.environ[VARIABLE]
        _reach_children(_mode)
        after_import("triton", lambda _: _enter(_mode))
    _run_the_users_own()
