"""The lines of a recorded workload: a version, an operation, its calls, and the problem as its key has it."""

import json
from collections.abc import Mapping
from typing import Any

from tuner.errors import ArgumentError

VERSION = 1
COMMENT = ("#", "//")  # at the start of a line

_FIELDS = ("version", "operation", "calls", "problem")


def record_line(operation: str, key: str, calls: int) -> str:
    return f'{{"version":{VERSION},"operation":{json.dumps(operation)},"calls":{calls},"problem":{key}}}'


def is_record(row: Mapping[str, Any]) -> bool:
    """As against a row of flags, none of which holds an object."""
    return isinstance(row.get("problem"), dict)


def parse_record(row: Mapping[str, Any]) -> tuple[str, str, int]:
    """The arguments of `record_line`."""
    version, operation, calls = row.get("version"), row.get("operation"), row.get("calls", 1)
    if type(version) is not int or version != VERSION:
        newer = ", so it needs a newer release" if type(version) is int and version > VERSION else ""
        raise ArgumentError(f"version: expected {VERSION}, got {version!r:.60}{newer}")
    if unknown := [name for name in row if name not in _FIELDS]:
        raise ArgumentError(f"{unknown[0]:.60}: a recorded line has no such field, only {', '.join(_FIELDS)}")
    if not isinstance(operation, str):
        raise ArgumentError(f"operation: expected a name, got {operation!r:.60}")
    if type(calls) is not int or not 0 < calls < 10**18:
        raise ArgumentError(f"calls: expected a whole number from 1 up, got {calls!r:.60}")
    return operation, json.dumps(row["problem"], sort_keys=True, separators=(",", ":")), calls
