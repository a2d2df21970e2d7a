"""Tuned Triton configs, written by `tuner export`. This module needs only the standard library.

    @triton.autotune(configs, key=["N"], prune_configs_by={"early_config_prune": prune("mylib.kernel")})

Triton 3.6 still times the one config that is left. Give it `do_bench=lambda *args, **kwargs: [0.0] * 3` to skip that.
"""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def config(name: str, /, **key: Any) -> dict[str, Any]:
    """Return the winner of this key, or of the nearest key.

    To choose by dtype, pass a tensor or a dtype under its argument's name.
    """
    return {parameter: _with_tuples(value) for parameter, value in _nearest(name, key)[0][3].items()}


def prune(name: str, key: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> Callable[..., list[Any]]:
    """Return an `early_config_prune` that leaves only the winner. Give `key` if tuning used a key function.

    It leaves all configs on a GPU model that has no winner, and if no winner is among them.
    """
    _rows(name)

    def early_config_prune(configs: list[Any], named_args: Mapping[str, Any], **kwargs: Any) -> list[Any]:
        arguments, gpu = {**named_args, **kwargs}, _gpu()
        for device, _, _, winner in _nearest(name, arguments | key(arguments) if key else arguments):
            for candidate in configs if gpu in (None, device) else ():
                if _is_config(candidate, winner):
                    return [candidate]
        return configs

    return early_config_prune


@functools.cache
def _rows(name: str) -> list[Any]:
    """Return one row for each of a kernel's winners: its GPU model, key, tensor dtypes and config."""
    if name not in _WINNERS:
        raise KeyError(f"no kernel {name!r} was exported, only {', '.join(_WINNERS)}")
    return list(map(json.loads, _WINNERS[name]))


def _nearest(name: str, given: Mapping[str, Any]) -> list[Any]:
    gpu = _gpu()

    def distance(row: list[Any]) -> tuple[bool, int, float]:
        device, key, dtypes, _ = row
        gaps = [_gap(given[name], value) for name, value in key.items() if name in given]
        named = ((given[name], dtype) for name, dtype in dtypes.items() if name in given)
        gaps += [
            _gap(getattr(value, "dtype", value), dtype)
            for value, dtype in named
            if not isinstance(value, (tuple, list))
        ]
        return gpu not in (None, device), gaps.count(math.inf), sum(gap for gap in gaps if gap < math.inf)

    return sorted(_rows(name), key=distance)


def _gap(value: Any, stored: Any) -> float:
    """Return the log distance between two lengths or shapes. For other values, return 0 if equal and else infinity."""
    value = getattr(value, "shape", value)
    if isinstance(stored, list) and isinstance(value, (tuple, list)) and len(value) == len(stored):
        return sum(map(_gap, value, stored))
    if type(value) is int and type(stored) is int and value > 0 and stored > 0:
        return abs(math.log(value / stored))
    return 0.0 if _is_value(value, stored) else math.inf


def _is_config(candidate: Any, winner: Mapping[str, Any]) -> bool:
    values = {"num_ctas": 1, **candidate.all_kwargs(), "pre_hook": candidate.pre_hook}
    stored = {"num_ctas": 1, **winner}
    return all(_is_value(values.get(name), stored.get(name)) for name in {*values, *stored})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _is_value(value: Any, stored: Any) -> bool:
    """Compare a value with a stored one. What JSON cannot hold is stored as its name or its words, with a digest."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if not isinstance(stored, str):
        return bool(value == _with_tuples(stored))
    text = getattr(value, "__name__", None) or str(value)
    if described := re.fullmatch(r"(.*)@[0-9a-f]{8}", stored):
        return text == stored or described[1] in (text, "_".join(re.findall(r"[A-Za-z0-9.-]+", text))[:40])
    return stored in (text, _DTYPES.get(text.removeprefix("torch."), text.removeprefix("torch.")))


def _gpu() -> "str | None":
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None


_WINNERS: dict[str, list[str]] = {}
