"""The settings, taken from `configure` first, then from the environment, then from the defaults."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_data_path

from tuner.errors import ArgumentError

MISS_POLICIES = ("predict", "tune", "reuse", "background", "default", "error")

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

_overrides: dict[str, str] = {}
_listeners: list[Callable[[], None]] = []


def configure(
    *,
    db: str | os.PathLike[str] | None = None,
    on_miss: str | None = None,
    record: str | os.PathLike[str] | None = None,
    exact: bool | str | None = None,
) -> None:
    """Override `TUNER_DB`, `TUNER_ON_MISS`, `TUNER_RECORD` and `TUNER_EXACT`, and forget the choices made so far.

    A setting that is not given stays as it is; an empty string hands it back to the environment.
    The calls that were recorded so far are written to their file.
    """
    if on_miss is not None:
        _overrides["TUNER_ON_MISS"] = on_miss and _miss_policy("on_miss", on_miss)
    if exact is not None:
        _overrides["TUNER_EXACT"] = "" if exact == "" else str(_switch("exact", str(exact)))
    if db is not None:
        _overrides["TUNER_DB"] = os.fspath(db)
    if record is not None:
        _overrides["TUNER_RECORD"] = os.fspath(record) and os.path.abspath(os.path.expanduser(record))
    for listener in _listeners:
        listener()


def forget_overrides() -> None:
    """Drop what `configure` set, so that a forked child does not act on its parent's settings."""
    _overrides.clear()


def on_configure(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def named_database() -> str:
    return _setting("TUNER_DB")


def database() -> str:
    return named_database() or str(user_data_path("instance-tuner") / "tuner.db")


def on_miss(default: str) -> str:
    return _miss_policy("TUNER_ON_MISS", _setting("TUNER_ON_MISS") or default)


def may_tune() -> bool:
    """Return whether a miss may start tuning, which it may unless the settings name a policy that never tunes."""
    return _setting("TUNER_ON_MISS").lower() not in ("predict", "default", "error") and not is_disabled()


def is_background() -> bool:
    """Return whether configs compile while the program runs, so that the compile workers must give way to it."""
    return on_miss("tune") == "background"


def is_disabled() -> bool:
    return _switch("TUNER_DISABLE", _setting("TUNER_DISABLE"))


def is_exact() -> bool:
    """Return whether only configs with the first valid one's bits may run, by our setting or by torch's."""
    is_deterministic = getattr(sys.modules.get("torch"), "are_deterministic_algorithms_enabled", bool)
    return _switch("TUNER_EXACT", _setting("TUNER_EXACT")) or is_deterministic()


def record() -> Path | None:
    text = _setting("TUNER_RECORD")
    return _absolute(text) if text else None


def workers() -> int:
    text = _setting("TUNER_WORKERS")
    if not text:
        cores = len(os.sched_getaffinity(0))
        # A low priority does not keep a worker from slowing a program that has the other thread of its core.
        return max(cores // 2, 1) if is_background() else cores
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"TUNER_WORKERS: expected a whole number from 1 up, got {text!r}")
    return int(text)


def _setting(name: str) -> str:
    return _overrides.get(name) or os.environ.get(name, "").strip()


@functools.cache
def _absolute(text: str) -> Path:
    """Resolve a path once, so that a process keeps using the same file after it changes its directory."""
    return Path(text).expanduser().resolve()


def _miss_policy(name: str, text: str) -> str:
    if str(text).lower() not in MISS_POLICIES:
        raise ArgumentError(f"{name}: expected one of {', '.join(MISS_POLICIES)}, got {text!r}")
    return text.lower()


def _switch(name: str, text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ArgumentError(f"{name}: expected 1 or 0, got {text!r:.60}")
    return text.lower() in _ON
