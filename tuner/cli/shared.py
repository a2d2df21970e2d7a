"""What several commands need."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner import settings
from tuner.errors import ArgumentError
from tuner.storage.database import Database
from tuner.storage.table import FORMAT

_SQLITE = b"SQLite format 3\0"


def database_of(arguments: Namespace) -> Database:
    return Database(arguments.db or settings.database())


def most_slowdown(arguments: Namespace) -> float:
    """`--max-slowdown`, as a share."""
    if not 0 <= (percent := arguments.max_slowdown) <= math.inf:
        raise ArgumentError(f"--max-slowdown: expected a percentage from 0 up, got {percent:g}")
    return percent / 100


def output_file(option: str, name: str, inputs: Mapping[str, str | None]) -> Path:
    """A file that can be written, and that is none of the command's inputs, nor any database or table."""
    path = Path(name).expanduser()
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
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


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
