"""The names under which configs are stored, and the forms in which people read and paste them."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tuner.core.code import code_digest
from tuner.core.fingerprint import named_files

LISTED = "config"  # the family of a decorated kernel's or function's candidates
AUTHORS = f"{LISTED}:"  # the name of a hard-coded launch's candidate that changes nothing
UNCHANGED = "as its author wrote it"  # what is shown for that candidate
_OF_CONFIG = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")  # `triton.Config`'s keywords
_NAMED = re.compile(r"((?:tl|torch)\.\w+)|([A-Za-z_]\w*)@[0-9a-f]{8}", re.ASCII)
_RESERVED = ("none", "None", "True", "False")  # texts that stand for other values in a name


def family_of(name: str) -> str:
    return name.partition(":")[0]


def listed_name(family: str, settings: Mapping[str, Any]) -> str:
    """Name a listed config. Parameters that it lacks are left out, so its name stays when the list gains some."""
    return f"{family}:{','.join(sorted([f'{key}={value}' for key, value in settings.items() if value is not None]))}"


def json_value(value: Any, otherwise: Any) -> Any:
    """Return a config's value if JSON can hold it, with a list for a tuple, and `otherwise` if it cannot."""
    value = _without_constexpr(value)
    if value is None or type(value) in (int, bool, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is tuple and ... not in (items := [json_value(item, ...) for item in value]):
        return items
    return otherwise


class NamedConfig(NamedTuple):
    name: str
    settings: dict[str, Any]  # the values as they appear in the name
    values: dict[str, Any]  # the values as they are stored


class Namer:
    """Gives a `triton.Config`, or a value in a key, a name that is the same in every process."""

    def __init__(self, digest: Callable[..., str] = code_digest, *, files: bool = True) -> None:
        """Hash functions and objects with `digest`. With `files`, also hash the files that a config names."""
        self._digest, self._files = digest, files
        self._configs: dict[Any, NamedConfig] = {}
        self._functions: dict[int, tuple[Any, str]] = {}

    def named(self, config: Any) -> NamedConfig:
        """Name a config. The result is cached by the config's values, since pruning may change it in place."""
        given = config.all_kwargs()
        key = *given.items(), *map(type, given.values()), config.pre_hook
        with suppress(KeyError, TypeError):
            return self._configs[key]
        is_numeric = all(type(value) in (int, bool, float) for value in given.values())
        if config.pre_hook is not None:
            given["pre_hook"] = config.pre_hook
        given = {name: given[name] for name in sorted(given) if name != "num_ctas" or given[name] != 1}
        settings = {name: self.plain(value) for name, value in given.items()}
        values = {name: json_value(given[name], _dtype_source(given[name]) or text) for name, text in settings.items()}
        settings |= {name: f"file@{digest}" for name, digest in named_files(given).items()} if self._files else {}
        named = NamedConfig(listed_name(LISTED, settings), settings, values)
        if is_numeric:
            self._configs[key] = named
        return named

    def plain(self, value: Any) -> Any:
        """Return a number as it is, and anything else as text that fits into a name."""
        value = _without_constexpr(value)
        if type(value) in (int, bool) or (type(value) is float and math.isfinite(value)):
            return value
        if callable(value) and hasattr(value, "__name__"):
            if id(value) not in self._functions:
                self._functions[id(value)] = value, f"{value.__name__}@{self._digest(value)[:8]}"
            return self._functions[id(value)][1]
        text = "none" if value is None else str(value)
        if " at 0x" in text:
            return f"{type(value).__name__}@{self._digest(value, getattr(value, '__dict__', None))[:8]}"
        if re.fullmatch(r"[A-Za-z_][\w.]*", text) and not (type(value) is str and text in _RESERVED):
            return text
        return f"{'_'.join(re.findall(r'[A-Za-z0-9.-]+', text))[:40]}@{zlib.crc32(repr(value).encode()):08x}"


def _without_constexpr(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def _dtype_source(value: Any) -> str | None:
    """Return a Triton dtype as Python spells it, such as tl.float16."""
    name = getattr(_without_constexpr(value), "codegen_name", None)
    return f"tl.{name()}" if callable(name) and type(value).__module__.startswith("triton.") else None


def short_name(name: str, values: Mapping[str, Any]) -> str:
    """Describe a config by all its values, as tables and messages show it."""
    heading = "" if family_of(name) == LISTED else f"{family_of(name)}: "
    return heading + ", ".join(f"{key}={value}" for key, value in values.items()) if values else name


def as_source(name: str, values: Mapping[str, Any], default: str | None = None) -> str:
    """Write a whole config as Python that can be pasted.

    That is a `triton.Config`, the keywords to add to a hard-coded launch, or an operation's `instance=`. `default` is
    the name of the problem's default, which tells a hard-coded launch.
    """
    if family_of(name) != LISTED:
        return f"instance={json.dumps(name)}"
    if default == AUTHORS:
        return ", ".join(f"{key}={_source(value)}" for key, value in values.items()) or UNCHANGED
    kwargs = ", ".join(f"{json.dumps(key)}: {_source(value)}" for key, value in values.items() if key not in _OF_CONFIG)
    options = (f", {key}={_source(values[key])}" for key in _OF_CONFIG if key in values)
    return f"triton.Config({{{kwargs}}}{''.join(options)})"


def _source(value: Any) -> str:
    """Write a stored value as Python. A dtype, a function or a hook is stored as a text, and becomes its name."""
    if type(value) is list:
        return f"({', '.join(map(_source, value))}{',' * (len(value) == 1)})"
    if type(value) is str:
        named = _NAMED.fullmatch(value)
        return named[1] or named[2] if named else json.dumps(value)
    return repr(value)
