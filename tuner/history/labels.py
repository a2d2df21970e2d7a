"""Gives problems labels that differ wherever their keys do. A stored label may leave out a part of its key."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from tuner.storage.records import ProblemKey

_MOST_FIELDS = 4  # that are added to a label


def distinct_labels(keys: Iterable[ProblemKey]) -> dict[ProblemKey, str]:
    """Return each key's label, with the fewest fields of the key added that tell it from others with that label."""
    groups: dict[tuple[str, str], list[ProblemKey]] = defaultdict(list)
    for key in keys:
        groups[key.operation, key.label].append(key)
    labels: dict[ProblemKey, str] = {}
    for group in groups.values():
        problems = {key.problem for key in group}
        endings = _endings(problems) if len(problems) > 1 else {}
        labels |= {key: key.label + endings.get(key.problem, "") for key in group}
    return labels


def _endings(problems: set[str]) -> dict[str, str]:
    fields: dict[str, dict[str, str]] = {problem: {} for problem in problems}
    for problem in problems:
        with suppress(ValueError, RecursionError):  # a table's key may be any text
            fields[problem] = dict(_leaves(json.loads(problem)))
    paths = sorted({path for named in fields.values() for path in named}, key=lambda path: (path.count("."), path))

    def count(chosen: list[str]) -> int:
        return len({tuple(named.get(path) for path in chosen) for named in fields.values()})

    chosen: list[str] = []
    while paths and len(chosen) < _MOST_FIELDS and count(chosen) < len(problems):
        best = max(paths, key=lambda path: count([*chosen, path]))
        if count([*chosen, best]) == count(chosen):
            break
        chosen.append(best)
    return {
        problem: "".join(f", {_shown(path, named.get(path))}" for path in chosen) for problem, named in fields.items()
    }


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{path}.{name}".lstrip("."))
    elif isinstance(value, list) and value and all(isinstance(item, str) and " " in item for item in value):
        yield from (item.partition(" ")[::2] for item in value)  # a kernel's tensors, each with its name first
    else:
        yield path, "x".join(map(str, value)) if isinstance(value, list) else str(value)


def _shown(path: str, value: str | None) -> str:
    return f"{path.replace('.', ' ')} {'as usual' if value is None else value}"
