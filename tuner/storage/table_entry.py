"""Converts an exported table's entry to and from JSON. A table is not trusted, so all types and ranges are checked."""

import functools
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from tuner.storage.records import FAULTS, KEY, Check, ProblemKey, SearchedList, Trial, Values, Winner
from tuner.text import one_line

_MOST_CHARACTERS = 2**16  # in one text field


class StoredEvidence(NamedTuple):
    format: int
    features: str
    trials: str


@dataclass(frozen=True, kw_only=True)
class TableEntry:
    """One winner, with all that another machine needs to run it, to check it and to predict from it."""

    key: ProblemKey
    winner: Winner
    created: datetime  # in UTC
    trials: Sequence[Trial]  # the finalists of its call, and the candidates that were faulty on its problem
    configs: Mapping[str, Values] = field(default_factory=dict)  # the values of those candidates, by name
    lists: Mapping[str, int] = field(default_factory=dict)  # the size of each list that was searched, by its digest
    checks: Sequence[Check] = ()  # what the winner has been verified for
    call: str | None = None  # as JSON, if the problem cannot be restored from the key alone
    evidence: StoredEvidence | None = None

    @property
    def identity(self) -> tuple[str, ...]:
        key = self.key
        return key.operation, key.problem, key.device, key.toolchain, self.winner.fingerprint, self.winner.call_id

    @property
    def searched_lists(self) -> list[SearchedList]:
        call_id, fingerprint = self.winner.call_id, self.winner.fingerprint
        return [
            SearchedList(call_id=call_id, fingerprint=fingerprint, digest=digest, size=size)
            for digest, size in self.lists.items()
        ]


def title(key: ProblemKey) -> str:
    return one_line(f"{key.operation} of {key.label} on {key.device}")


class Kind(NamedTuple):
    expected: str
    holds: Callable[[Any], Any]


def _is_text(value: Any) -> bool:
    """Return whether a value is text that every database can store: not too long, with no NUL or lone surrogate."""
    fits = type(value) is str and len(value) <= _MOST_CHARACTERS and "\0" not in value
    return fits and (value.isascii() or value.encode(errors="replace").decode() == value)


@functools.lru_cache(maxsize=4096)
def _known_text(text: str) -> str | None:
    """Return the text if it is valid, else None. The cache checks a repeated text once, and shares its memory."""
    return text if _is_text(text) else None


def _is_time(value: Any) -> Any:
    try:
        return re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", value) and datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return False


def _optional(kind: Kind) -> Kind:
    return Kind(f"{kind.expected}, or null", lambda value: value is None or kind.holds(value))


NUMBERING = Kind("a whole number from 1 up", lambda value: type(value) is int and 0 < value < 2**31)
LIST = Kind("a list", lambda value: type(value) is list)
_TEXT = Kind(f"text of up to {_MOST_CHARACTERS:,} characters", _is_text)
_AMOUNT = Kind("a number from 0 up", lambda value: type(value) in (int, float) and 0 <= value < 1e30)
_POSITIVE = Kind("a number above 0", lambda value: type(value) in (int, float) and 1e-30 < value < 1e30)
_BYTES = Kind("a whole number from 0 up", lambda value: type(value) is int and 0 <= value < 2**63)
_OBJECT = Kind("an object", lambda value: type(value) is dict)

_CONFIGS = Kind(
    "an object with each config's values by its name",
    lambda value: (
        type(value) is dict and all(_known_text(name) and type(values) is dict for name, values in value.items())
    ),
)
_LISTS = Kind(
    "an object with each list's size by its digest",
    lambda value: (
        type(value) is dict
        and all(_known_text(name) is not None and NUMBERING.holds(size) for name, size in value.items())
    ),
)

_NUMBERS = Kind(
    "an object with a whole number for each name",
    lambda value: type(value) is dict and all(type(number) is int for number in value.values()),
)
_FLAG = Kind("true or false", lambda value: type(value) is bool)
_CHECK = {"passed": _FLAG, "constants": _TEXT, "lengths": _NUMBERS}
_CHECK |= {"dummies": _NUMBERS, "blank": _TEXT, "same_bits": _optional(_FLAG), "exact_for": _optional(_TEXT)}
_KEY = dict.fromkeys((*KEY, "label"), _TEXT) | {"flops": _AMOUNT, "min_bytes": _BYTES}
_FINALIST = {"instance": _TEXT, "fingerprint": _TEXT, "time_us": _POSITIVE}
_WINNER = _FINALIST | {"spread_us": _AMOUNT}
_WINNER |= dict.fromkeys(("default_us", "torch_us", "ceiling_bytes_per_s"), _optional(_POSITIVE))
_WINNER |= dict.fromkeys(("default_instance", "call_id"), _optional(_TEXT))
_FAULT = {"instance": _TEXT, "fingerprint": _TEXT, "status": Kind(" or ".join(FAULTS), FAULTS.__contains__)}
_FAULT |= {"reason": _TEXT}
_REST = {"created": Kind("a time such as 2026-01-31T12:00:00Z", _is_time), "finalists": LIST, "faults": LIST}
_REST |= {"configs": _optional(_CONFIGS), "lists": _optional(_LISTS), "checks": _optional(LIST)}
_REST |= {"call": _optional(_OBJECT), "evidence": _optional(_OBJECT)}
_EVIDENCE = {"format": NUMBERING, "features": _OBJECT, "trials": Kind("a value", lambda value: value is not None)}


def check_fields(check: Check) -> dict[str, Any]:
    """Return what a table and the database store of a check, beside its winner's name and fingerprint."""
    return take(vars(check), _CHECK)


def entry_text(entry: TableEntry) -> str:
    """Write an entry as JSON, with a line for each part. Raises `ValueError` unless it can be read again."""
    first = take({**vars(entry.key), "flops": float(entry.key.flops)}, _KEY) | take(vars(entry.winner), _WINNER)
    first["created"] = f"{entry.created.isoformat(timespec='seconds')}Z"
    trials = sorted(entry.trials, key=lambda trial: (trial.instance, trial.fingerprint))
    tried = {
        "finalists": [take(vars(trial), _FINALIST) for trial in trials if trial.status not in FAULTS],
        "faults": [take(vars(trial), _FAULT) for trial in trials if trial.status in FAULTS],
    }
    configs = {"configs": entry.configs, "lists": entry.lists}
    lines = [json.dumps(first)[:-1], json.dumps(tried)[1:-1], json.dumps(configs)[1:-1]]
    if entry.checks:
        lines.append(f'"checks": {json.dumps(list(map(check_fields, entry.checks)))}')
    if entry.call:
        take({"call": json.loads(entry.call)}, {"call": _OBJECT})
        lines.append(f'"call": {" ".join(entry.call.splitlines())}')
    evidence = entry.evidence and {
        "format": entry.evidence.format,
        "features": json.loads(entry.evidence.features),
        "trials": json.loads(entry.evidence.trials),
    }
    return ",\n  ".join([*lines, f'"evidence": {json.dumps(evidence and take(evidence, _EVIDENCE))}}}'])


def parse_entry(fields: Any, number: int) -> TableEntry:
    """Check and read an entry. A `ValueError` names it by its `number`."""
    key, part = None, ""
    try:
        key = ProblemKey(**take(fields, _KEY))
        won = take(fields, _WINNER)
        created, finalists, faults, configs, lists, checks, call, evidence = take(fields, _REST).values()
        call_id = won["call_id"] = won["call_id"] or ""
        part = "finalists: "
        trials = [Trial(stage="final", status="ok", call_id=call_id, **take(row, _FINALIST)) for row in finalists]
        if "default_instance" not in fields:  # earlier releases wrote only the default's time
            same_time = (trial.instance for trial in trials if trial.time_us == won["default_us"])
            won["default_instance"] = next(same_time, None)
        part = "faults: "
        trials += [Trial(stage="final", call_id=call_id, **take(row, _FAULT)) for row in faults]
        part, of_winner = "checks: ", {name: won[name] for name in ("instance", "fingerprint")}
        checks = tuple(Check(**of_winner, **take(row, _CHECK)) for row in checks or ())
        part = "evidence: "
        if evidence is not None:
            format, *parts = take(evidence, _EVIDENCE).values()
            evidence = StoredEvidence(format, *map(json.dumps, parts))
    except ValueError as error:
        raise ValueError(f"entry {number}{f', {title(key)}' if key else ''}: {part}{error}") from None
    return TableEntry(
        key=key,
        winner=Winner(**won),
        created=datetime.fromisoformat(created[:-1]),
        trials=trials,
        configs=configs or {},
        lists=lists or {},
        checks=checks,
        call=json.dumps(call) if call else None,
        evidence=evidence,
    )


def take(fields: Any, kinds: Mapping[str, Kind]) -> dict[str, Any]:
    """Return the named fields of a JSON object. Raises `ValueError` if one is not of its kind."""
    if type(fields) is not dict:
        raise ValueError(f"expected an object, got {reprlib.repr(fields)}")
    taken: dict[str, Any] = {}
    for name, kind in kinds.items():
        if type(value := fields.get(name)) is str and kind is _TEXT and (known := _known_text(value)):
            taken[name] = known
        elif kind.holds(value):
            taken[name] = value
        else:
            got = reprlib.repr(value) if name in fields else "nothing"
            raise ValueError(f"{name}: expected {kind.expected}, got {got}")
    return taken
