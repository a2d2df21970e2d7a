"""An exported table, and its file. That may be anyone's, so each field's type and range is checked as it is read."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import DatabaseError
from tuner.files import replace_file
from tuner.storage.schema import FAULTS, KEY, CaseKey, Trial, Winner
from tuner.text import one_line

FORMAT = "instance-tuner table"
VERSION = 1
MOST_BYTES = 64 * 2**20

_MOST_CHARACTERS = 2**16  # of a text
_TIME = "%Y-%m-%dT%H:%M:%SZ"


class StoredEvidence(NamedTuple):
    format: int
    features: str
    trials: str


@dataclass(frozen=True)
class TableEntry:
    key: CaseKey
    winner: Winner
    created: datetime  # in UTC
    trials: Sequence[Trial]  # its finalists, and the instances that were faulty on its problem
    evidence: StoredEvidence | None

    @property
    def identity(self) -> tuple[str, ...]:
        return *(getattr(self.key, name) for name in KEY), self.winner.fingerprint


def is_table(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def title(key: CaseKey) -> str:
    return one_line(f"{key.operation} of {key.label} on {key.device}")


# Writing


def write_table(entries: Sequence[TableEntry], path: Path) -> None:
    """Replace the file in one step, and only if it is a table. What is written can be read again."""
    entries = sorted(entries, key=lambda each: (each.key.operation, each.key.device, each.key.label, each.identity))
    try:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "entries": list(map(_entry_fields, entries)),
            "predictors": [],  # release 0.1 requires the field, and what it put there is ignored
        }
        data = f"{_layout(document)}\n".encode()
        _parse(data)
    except (ValueError, TypeError) as error:
        raise DatabaseError(f"table {path} cannot be made of this database: {error}") from None
    try:
        with suppress(FileNotFoundError), path.open("rb") as old:
            if (start := old.read(MOST_BYTES)).strip() and FORMAT.encode() not in start:
                raise DatabaseError(f"{path} exists and is not a table, so it is left as it is")
        replace_file(path, data)
    except OSError as error:
        raise DatabaseError(f"table {path} cannot be written: {error.strerror}") from None


def _entry_fields(entry: TableEntry) -> dict[str, Any]:
    trials = [asdict(each) for each in sorted(entry.trials, key=lambda each: (each.instance, each.fingerprint))]
    evidence = entry.evidence and {
        "format": entry.evidence.format,
        "features": json.loads(entry.evidence.features),
        "trials": json.loads(entry.evidence.trials),
    }
    return {
        **asdict(entry.key),
        "flops": float(entry.key.flops),
        **asdict(entry.winner),
        "created": entry.created.strftime(_TIME),
        "finalists": [{name: each[name] for name in _FINALIST} for each in trials if each["status"] not in FAULTS],
        "faults": [{name: each[name] for name in _FAULT} for each in trials if each["status"] in FAULTS],
        "evidence": evidence,
    }


def _layout(value: Any, depth: int = 0) -> str:
    """JSON with a line for each field of an entry, and for each of its finalists."""
    if depth > 3 or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        ends, items = "{}", [f"{json.dumps(name)}: {_layout(each, depth + 1)}" for name, each in value.items()]
    else:
        ends, items = "[]", [_layout(each, depth + 1) for each in value]
    margin = "\n" + "  " * depth
    return ends[0] + ",".join(f"{margin}  {item}" for item in items) + margin + ends[1]


# Reading


class _Kind(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def _is_text(value: Any) -> bool:
    """What every database can store: no NUL, and no half of a surrogate pair."""
    fits = type(value) is str and len(value) <= _MOST_CHARACTERS and "\0" not in value
    return fits and value.encode(errors="replace").decode() == value


def _is_time(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(value).strftime(_TIME) == value
    return False


def _optional(kind: _Kind) -> _Kind:
    return _Kind(f"{kind.expected}, or null", lambda value: value is None or kind.holds(value))


_TEXT = _Kind(f"text of up to {_MOST_CHARACTERS:,} characters", _is_text)
_AMOUNT = _Kind("a number from 0 up", lambda value: type(value) in (int, float) and 0 <= value < 1e30)
_POSITIVE = _Kind("a number above 0", lambda value: _AMOUNT.holds(value) and value > 1e-30)
_BYTES = _Kind("a whole number from 0 up", lambda value: type(value) is int and 0 <= value < 2**63)
_NUMBERING = _Kind("a whole number from 1 up", lambda value: type(value) is int and 0 < value < 2**31)
_LIST = _Kind("a list", lambda value: type(value) is list)
_OBJECT = _Kind("an object", lambda value: type(value) is dict)

_SUBJECT = dict.fromkeys((*KEY, "label"), _TEXT) | {"flops": _AMOUNT, "min_bytes": _BYTES}
_FINALIST = {"instance": _TEXT, "fingerprint": _TEXT, "time_us": _POSITIVE}
_WINNER = _FINALIST | {"spread_us": _AMOUNT}
_WINNER |= dict.fromkeys(("default_us", "torch_us", "ceiling_bytes_per_s"), _optional(_POSITIVE))
_FAULT = {"instance": _TEXT, "fingerprint": _TEXT, "status": _Kind(" or ".join(FAULTS), FAULTS.__contains__)}
_FAULT |= {"reason": _TEXT}
_ENTRY = {"created": _Kind("a time such as 2026-01-31T12:00:00Z", _is_time), "finalists": _LIST, "faults": _LIST}
_ENTRY |= {"evidence": _optional(_OBJECT)}
_EVIDENCE = {"format": _NUMBERING, "features": _OBJECT, "trials": _Kind("a value", lambda value: value is not None)}


def read_table(path: Path) -> list[TableEntry]:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MOST_BYTES + 1))
    except OSError as error:
        raise DatabaseError(f"table {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DatabaseError(f"table {path} cannot be used: {error}") from None


def _parse(data: bytes) -> list[TableEntry]:
    if len(data) > MOST_BYTES:
        raise ValueError(f"a table may have at most {MOST_BYTES >> 20} MiB")
    with _in_part("it is not JSON"):
        document = json.loads(data)
    if type(document) is not dict or document.get("format") != FORMAT:
        raise ValueError("it was not written by `tuner export`")
    if (version := _take(document, {"version": _NUMBERING})["version"]) > VERSION:
        raise ValueError(f"it has version {version}, newer than this release's {VERSION}: upgrade instance-tuner")
    entries: dict[tuple[str, ...], TableEntry] = {}
    for number, fields in enumerate(_take(document, {"entries": _LIST})["entries"], 1):
        with _in_part(f"entry {number}"):
            key = CaseKey(**_take(fields, _SUBJECT))
        with _in_part(f"entry {number}, {title(key)}"):
            entry = _entry(key, fields)
            if entries.setdefault(entry.identity, entry) != entry:
                raise ValueError("an earlier entry has another result for the same problem, toolchain and source")
    return list(entries.values())


def _entry(key: CaseKey, fields: Any) -> TableEntry:
    winner, (created, finalists, faults, evidence) = Winner(**_take(fields, _WINNER)), _take(fields, _ENTRY).values()
    with _in_part("finalists"):
        trials = [Trial(stage="final", status="ok", **_take(each, _FINALIST)) for each in finalists]
    with _in_part("faults"):
        trials += [Trial(stage="final", **_take(each, _FAULT)) for each in faults]
    if evidence is not None:
        with _in_part("evidence"):
            format, *parts = _take(evidence, _EVIDENCE).values()
            evidence = StoredEvidence(format, *map(json.dumps, parts))
    return TableEntry(key, winner, datetime.fromisoformat(created).replace(tzinfo=None), trials, evidence)


def _take(fields: Any, kinds: Mapping[str, _Kind]) -> dict[str, Any]:
    if type(fields) is not dict:
        raise ValueError(f"expected an object, got {reprlib.repr(fields)}")
    for name, kind in kinds.items():
        if not kind.holds(fields.get(name)):
            got = reprlib.repr(fields[name]) if name in fields else "nothing"
            raise ValueError(f"{name}: expected {kind.expected}, got {got}")
    return {name: fields.get(name) for name in kinds}


@contextmanager
def _in_part(part: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{part}: {error}") from None
