"""Helpers that several commands share."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner import settings
from tuner.errors import ArgumentError
from tuner.storage.database import Database
from tuner.storage.table import FORMAT
from tuner.text import printable

_REPORT_ENDINGS = (".html", ".md", ".csv", ".json")
_SQLITE = b"SQLite format 3\0"


def database_of(arguments: Namespace) -> Database:
    return Database(arguments.db or settings.database())


def most_slowdown(arguments: Namespace) -> float:
    """Return `--max-slowdown` as a fraction: 0.1 for 10 percent."""
    if not 0 <= (percent := arguments.max_slowdown) <= math.inf:
        raise ArgumentError(f"--max-slowdown: expected a percentage from 0 up, got {percent:g}")
    return percent / 100


def output_file(option: str, name: str, inputs: Mapping[str, str | None]) -> Path:
    """Return an output file's path. Refuse one that is unwritable, is among `inputs`, or is a database or table."""
    path = Path(name).expanduser()
    exists, is_pipe = os.path.exists(path), os.path.exists(path) and not os.path.isfile(path)
    needed = [path] * exists + [path.resolve().parent] * (not is_pipe)  # the new file is written in the folder
    if os.path.isdir(path) or not all(os.access(place, os.W_OK) for place in needed):
        raise ArgumentError(f"{option}: {path} cannot be written")
    for what, other in inputs.items():
        if other and path.resolve() == Path(other).expanduser().resolve():
            raise ArgumentError(f"{option}: {path} is {what}")
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(256)
        if start.startswith(_SQLITE) or f'"{FORMAT}"'.encode() in start:
            raise ArgumentError(f"{option}: {path} is a database or a table, so it is left as it is")
    return path


def report_file(name: str, inputs: Mapping[str, str | None]) -> Path:
    """Return the path of a report's `--out`, whose ending chooses its format."""
    if Path(name).suffix.lower() not in _REPORT_ENDINGS:
        raise ArgumentError(f"--out: expected a name that ends in one of {', '.join(_REPORT_ENDINGS)}, got {name!r}")
    return output_file("--out", name, inputs)


def say(text: str, *, stderr: bool = False) -> None:
    """Print text without control characters. Commands must use this or `console`, as they may quote stored text."""
    print(printable(text), file=sys.stderr if stderr else sys.stdout, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
