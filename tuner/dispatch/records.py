"""The format of a recorded workload.

Each line has a version, a target, a call count and a key. A kernel's or a function's line also has one saved call.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import ArgumentError
from tuner.files import replace_file

COMMENT = ("#", "//")  # at the start of a line
VALUES_FOLDER = ".tensors"  # appended to the workload's file name

_OPERATION_FIELDS = ("version", "operation", "calls", "problem")
_CALL_FIELDS = (*_OPERATION_FIELDS, "variant", "values", "call")
_FIELDS = {1: _OPERATION_FIELDS, 2: _CALL_FIELDS, 3: _CALL_FIELDS}  # by version
_VALUES = re.compile(rf"[^/\0]+{re.escape(VALUES_FOLDER)}/[0-9a-f]{{32}}\.safetensors")


class Record(NamedTuple):
    operation: str
    key: str
    variant: str = ""  # tells a kernel's calls of one key apart if they need other binaries
    call: str | None = None  # as JSON
    values: str | None = None  # the file with that call's integer tensors, relative to the workload's folder
    is_hard_coded: bool = False  # it is a launch of a kernel that has no list of configs

    @property
    def identity(self) -> tuple[str, str, str]:
        return self[:3]

    def line(self, calls: int) -> str:
        version = 3 if self.is_hard_coded else 2 if self.call else 1
        text = f'"version":{version},"operation":{json.dumps(self.operation)},"calls":{calls},"problem":{self.key}'
        if self.call:
            text += f',"variant":{json.dumps(self.variant)},"values":{json.dumps(self.values)},"call":{self.call}'
        return f"{{{text}}}"


def is_record(row: Mapping[str, Any]) -> bool:
    """Return whether a row is a recorded line. The other kind, a row of flags, never holds a JSON object."""
    return isinstance(row.get("problem"), dict)


def parse_record(row: Mapping[str, Any]) -> tuple[Record, int]:
    """Validate a recorded line, and return its record and its call count."""
    version, operation, calls = row.get("version"), row.get("operation"), row.get("calls", 1)
    if type(version) is not int or version not in _FIELDS:
        newer = ", so it needs a newer release" if type(version) is int and version > max(_FIELDS) else ""
        raise ArgumentError(f"version: expected {min(_FIELDS)} to {max(_FIELDS)}, got {version!r:.60}{newer}")
    if unknown := [name for name in row if name not in _FIELDS[version]]:
        raise ArgumentError(f"{unknown[0]:.60}: a recorded line has no such field, only {', '.join(_FIELDS[version])}")
    if not isinstance(operation, str):
        raise ArgumentError(f"operation: expected a name, got {operation!r:.60}")
    if type(calls) is not int or not 0 < calls < 10**18:
        raise ArgumentError(f"calls: expected a whole number from 1 up, got {calls!r:.60}")
    key = json.dumps(row["problem"], sort_keys=True, separators=(",", ":"))
    if version == 1:
        return Record(operation, key), calls
    call, values = row.get("call"), row.get("values")
    if type(call) is not dict:
        raise ArgumentError(f"call: expected an object, got {call!r:.60}")
    if values is not None and not (isinstance(values, str) and _VALUES.fullmatch(values)):
        raise ArgumentError(f"values: expected null or a file in a folder beside the workload, got {values!r:.60}")
    return Record(operation, key, str(row.get("variant", "")), json.dumps(call), values, version == 3), calls


def write_values(data: bytes, workload: Path) -> str:
    """Write a call's saved tensors beside a workload, named by their digest, and return the relative path."""
    name = f"{workload.name}{VALUES_FOLDER}/{hashlib.sha256(data).hexdigest()[:32]}.safetensors"
    (workload.parent / name).parent.mkdir(0o700, exist_ok=True)
    replace_file(workload.parent / name, [data], private=True)
    return name
