"""Tuned Triton configs, written by `tuner export`. This module needs only the standard library.

    @triton.autotune(configs, key=["N"], prune_configs_by={"early_config_prune": prune("mylib.kernel")})

Triton 3.6 still times the one config that is left. Give it `do_bench=lambda *args, **kwargs: [0.0] * 3` to skip that.
"""

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_KINDS = ("values", "dtypes", "lengths", "layouts")  # of what a row says about the arguments of its call
_OTHER = "@"  # stands for a value that no row has


def config(name: str, /, **key: Any) -> dict[str, Any]:
    """Return the winner of this key, or of the nearest key.

    To choose by dtype, pass a tensor or a dtype under its argument's name.
    """
    return dict(_ranked(name, _facts(name, {**dict(_defaults(name)), **key}), False)[0])


def prune(name: str, key: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> Callable[..., list[Any]]:
    """Return an `early_config_prune` that leaves only the winner. Give `key` if tuning used a key function.

    It leaves all configs unless a winner among them is of this GPU model, these dtypes and these constexprs.
    """
    _rows(name)

    def early_config_prune(configs: list[Any], named_args: Mapping[str, Any], **kwargs: Any) -> list[Any]:
        arguments = {**dict(_defaults(name)), **named_args, **kwargs}
        for winner in _ranked(name, _facts(name, {**arguments, **key(arguments)} if key else arguments), True):
            for candidate in configs:
                if _is_config(candidate, dict(winner)):
                    return [candidate]
        return configs

    return early_config_prune


def _constant(function: Any) -> Any:
    """Have `torch.compile` call a function of constants while it traces, and not look inside."""
    function._dynamo_marked_constant = True
    return function


@functools.cache
def _rows(name: str) -> list[dict[str, Any]]:
    """Return one row for each of a kernel's winners."""
    if name not in _WINNERS:
        raise KeyError(f"no kernel {name!r} was exported, only {', '.join(_WINNERS)}")
    return [
        json.loads(text, object_hook=lambda part: {key: _with_tuples(item) for key, item in part.items()})
        for text in _WINNERS[name]
    ]


@functools.cache
def _fields(name: str) -> dict[tuple[str, str], tuple[Any, ...]]:
    """Return the stored values of each kind and name of argument that the rows have."""
    found: dict[tuple[str, str], dict[Any, None]] = {}
    for row in _rows(name):
        for kind in _KINDS:
            for argument, value in row[kind].items():
                values = value if kind == "lengths" and isinstance(value, tuple) else [value]
                found.setdefault((kind, argument), {}).update(dict.fromkeys(values))
    return {field: tuple(sorted(values) if field[0] == "lengths" else values) for field, values in found.items()}


@_constant
def _compared(name: str) -> tuple[Any, ...]:
    """Return the fields with what a call is compared with: their values, or the midpoints between their lengths."""

    def midpoints(lengths: Any) -> tuple[int, ...]:
        return tuple(math.isqrt(low * high) if low > 0 else low for low, high in itertools.pairwise(lengths))

    return tuple((*field, midpoints(own) if field[0] == "lengths" else own) for field, own in _fields(name).items())


@_constant
def _defaults(name: str) -> tuple[Any, ...]:
    return tuple({item: None for row in _rows(name) for item in row["defaults"].items()})


def _facts(name: str, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """Describe a call by positions among the stored values. That takes only comparisons, so lengths stay dynamic."""
    facts = []
    for kind, argument, stored in _compared(name):
        if argument in given:
            value = given[argument]
            if kind == "lengths":
                fact = _nearest_lengths(_part(value, "shape"), stored)
            elif kind == "layouts":
                fact = _layout(value.stride()) if _has(value, "stride") else ""
            else:
                fact = _equal(_part(value, "dtype" if kind == "dtypes" else "shape"), stored)
            facts.append((kind, argument, fact))
    return tuple(facts)


def _has(value: Any, name: str) -> bool:
    """Dynamo cannot look into a dynamic number, nor into the result of a constant function."""
    return value is not None and not isinstance(value, (int, float, str, tuple)) and hasattr(value, name)


def _part(value: Any, name: str) -> Any:
    return getattr(value, name) if _has(value, name) else value


def _equal(value: Any, stored: Any) -> "int | None":
    for at in range(len(stored)):
        if _is_value(value, stored[at]):
            return at
    return None


def _nearest_lengths(value: Any, midpoints: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([_nearest_lengths(item, midpoints) for item in value])
    if not isinstance(value, int):
        return None
    for at in range(len(midpoints)):
        if value <= midpoints[at]:
            return at
    return len(midpoints)


def _stored_value(fact: Any, stored: Any) -> Any:
    if isinstance(fact, tuple):
        return tuple(_stored_value(item, stored) for item in fact)
    return _OTHER if fact is None else stored[fact] if isinstance(fact, int) else fact


def _layout(strides: Any) -> str:
    """Describe the order of a tensor's dims in memory, and whether the innermost has gaps."""
    dims = [dim for dim in range(len(strides)) if strides[dim] != 0]
    order: list[int] = []
    for dim in dims:
        order.insert(len([other for other in order if strides[other] >= strides[dim]]), dim)
    words = ["order", ",".join([str(dim) for dim in order])] if order != dims else []
    return " ".join([*words, "strided"] if order and strides[order[-1]] > 1 else words)


@_constant
def _ranked(name: str, facts: Any, only_alike: bool) -> tuple[Any, ...]:
    """Return the winners, as pairs of parameter and value, with that of the nearest call first."""
    stored, gpu = _fields(name), _gpu()
    known = {(kind, argument): _stored_value(fact, stored[kind, argument]) for kind, argument, fact in facts}

    def distance(row: dict[str, Any]) -> tuple[bool, int, int, float, bool]:
        gaps = {
            kind: [
                _gap(known.get((kind, argument)), value, kind == "lengths")
                for argument, value in row[kind].items()
                # A value of the key that a call leaves out, with no known default, may be any.
                if (kind, argument) in known or (only_alike and kind in ("values", "lengths"))
            ]
            for kind in _KINDS
        }
        others = sum(gaps[kind].count(math.inf) for kind in _KINDS[:3])
        length = sum(gap for gap in gaps["lengths"] if gap < math.inf)
        return gpu not in (None, row["gpu"]), others, gaps["layouts"].count(math.inf), length, row["unaligned"]

    rows = [row for row in sorted(_rows(name), key=distance) if not (only_alike and any(distance(row)[:2]))]
    return tuple(dict.fromkeys(tuple(row["config"].items()) for row in rows))


def _gap(value: Any, stored: Any, is_length: bool) -> float:
    """Return the log distance between two lengths or shapes. For other values, return 0 if equal and else infinity."""
    if is_length and isinstance(stored, tuple) and isinstance(value, tuple) and len(value) == len(stored):
        return sum(_gap(*pair, True) for pair in zip(value, stored, strict=True))
    if is_length and type(value) is int and type(stored) is int and value > 0 and stored > 0:
        return abs(math.log(value / stored))
    return 0.0 if value == stored else math.inf


def _is_config(candidate: Any, winner: Mapping[str, Any]) -> bool:
    values = {"num_ctas": 1, **candidate.all_kwargs(), "pre_hook": candidate.pre_hook}
    stored = {"num_ctas": 1, **winner}
    return all(_is_value(values.get(name), stored.get(name)) for name in {**values, **stored})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _is_value(value: Any, stored: Any) -> bool:
    """Compare a value with a stored one. What JSON cannot hold is stored as its name or its words, with a digest."""
    if _has(value, "value") and type(value).__name__ == "constexpr":
        value = value.value
    if not isinstance(stored, str):
        return bool(value == stored)
    return _is_text(str(_part(value, "__name__")), stored)


@_constant
def _is_text(text: str, stored: str) -> bool:
    if described := re.fullmatch(r"(.*)@[0-9a-f]{8}", stored):
        return text == stored or described[1] in (text, "_".join(re.findall(r"[A-Za-z0-9.-]+", text))[:40])
    return stored in (text, _DTYPES.get(text.removeprefix("torch."), text.removeprefix("torch.")))


def _gpu() -> "str | None":
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None


_WINNERS: dict[str, list[str]] = {}
