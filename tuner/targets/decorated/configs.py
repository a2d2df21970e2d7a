"""Making a long list of Triton's configs, and describing each by plain values."""

import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import triton

from tuner.core.code import code_digest
from tuner.core.fingerprint import named_files
from tuner.core.listed import listed_name
from tuner.errors import ArgumentError
from tuner.runtime.launches import OPTIONS

MOST_CONFIGS = 100_000
_MOST_COMBINATIONS = 2_000_000
_TAKEN = ("none", "None", "True", "False")  # texts that stand for other values


def configs(
    *,
    where: Callable[[dict[str, Any]], bool] | None = None,
    pre_hook: Callable[[dict[str, Any]], None] | None = None,
    **values: Iterable[Any],
) -> list[triton.Config]:
    """A `triton.Config` for each combination of the values, if `where`, given them by name, accepts it.

    `num_warps`, `num_stages`, `num_ctas` and `maxnreg` are Triton's options, and the rest are the kernel's arguments.
    """
    choices = {}
    for name, given in values.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ArgumentError(f"{name}: expected its values in a list or a range, got {given!r}")
        choices[name] = list(itertools.islice(given, _MOST_COMBINATIONS + 1))
        if not choices[name]:
            raise ArgumentError(f"{name}: expected at least one value")
    if math.prod(map(len, choices.values())) > _MOST_COMBINATIONS:
        raise ArgumentError(f"configs: the values have over {_MOST_COMBINATIONS:,} combinations")
    combinations = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
    accepted = list(itertools.islice(filter(where, combinations) if where else combinations, MOST_CONFIGS + 1))
    if not accepted:
        raise ArgumentError("where: it accepts no combination of the values")
    refuse_too_many(accepted)
    options = [{name: each.pop(name) for name in OPTIONS if name in each} for each in accepted]
    return [triton.Config(each, pre_hook=pre_hook, **own) for each, own in zip(accepted, options, strict=True)]


def refuse_too_many(listed: Sequence[Any]) -> None:
    if len(listed) > MOST_CONFIGS:
        raise ArgumentError(f"configs: expected at most {MOST_CONFIGS:,}")


class Namer:
    """Gives the values that stand for a config in the database. They are the same in every process."""

    def __init__(self, digest: Callable[..., str] = code_digest, *, files: bool = True) -> None:
        self._digest, self._files = digest, files
        self._names: dict[Any, tuple[str, dict[str, Any]]] = {}
        self._known: dict[int, tuple[Any, str]] = {}

    def named(self, family: str, config: triton.Config) -> tuple[str, dict[str, Any]]:
        """Its name and settings. They are kept by its values, since pruning may change a config in place."""
        given = config.all_kwargs()
        key = *given.items(), *map(type, given.values()), config.pre_hook
        with suppress(KeyError, TypeError):
            return self._names[key]
        found = listed_name(family, settings := self.settings(config)), settings
        if all(type(each) in (int, bool, float) for each in given.values()):
            self._names[key] = found
        return found

    def settings(self, config: triton.Config) -> dict[str, Any]:
        given = config.all_kwargs()
        if config.pre_hook is not None:
            given["pre_hook"] = config.pre_hook
        settings = {name: self.plain(value) for name, value in given.items() if name != "num_ctas" or value != 1}
        files = named_files(given) if self._files else {}  # they count by their contents, wherever they are
        return settings | {name: f"file@{contents}" for name, contents in files.items()}

    def plain(self, value: Any) -> Any:
        """A number as it is, and anything else as text that fits into an instance's name."""
        if isinstance(value, triton.language.constexpr):
            value = value.value
        if type(value) in (int, bool) or (type(value) is float and math.isfinite(value)):
            return value
        if callable(value) and hasattr(value, "__name__"):
            if id(value) not in self._known:
                self._known[id(value)] = value, f"{value.__name__}@{self._digest(value)[:8]}"
            return self._known[id(value)][1]
        text = "none" if value is None else str(value)
        if " at 0x" in text:
            return f"{type(value).__name__}@{self._digest(value, getattr(value, '__dict__', None))[:8]}"
        if re.fullmatch(r"[A-Za-z_][\w.]*", text) and not (type(value) is str and text in _TAKEN):
            return text
        return f"{'_'.join(re.findall(r'[A-Za-z0-9.-]+', text))[:40]}@{zlib.crc32(repr(value).encode()):08x}"
