"""Loads an operation's problem from a stored key. A function in a key is found by its name, and never imported."""

import inspect
import re
import sys
import typing
from dataclasses import fields, is_dataclass, replace
from types import FunctionType, UnionType
from typing import Any

import torch

from tuner.compat import release_0_1
from tuner.core.problem import Problem, function_key, key_text, problem_from_key, type_hints
from tuner.core.target import Target
from tuner.core.tensors import TensorSpec
from tuner.errors import ArgumentError
from tuner.runtime.triton_api.kernels import is_kernel

_MOST_DIMS = 64
_KEY = re.compile(r"(.+)@[0-9a-f]{16}")

_keys: dict[int, str] = {}  # by id, since hashing a kernel parses it
_functions: dict[str, Any] = {}
_kept: list[Any] = []  # so that no id is used twice


def key_of(function: Any) -> str:
    """Return a function's key, and register it so that `function_of` finds it in this process."""
    if id(function) not in _keys:
        _kept.append(function)
        _functions.setdefault(key := function_key(function), function)
        _keys[id(function)] = key
    return _keys[id(function)]


def function_of(name: str, value: Any) -> Any:
    """Return the function whose key is `value`, or `value` if it is no such key. `name` is the field, for errors."""
    if not isinstance(value, str) or not (match := _KEY.fullmatch(value)):
        return value
    if value not in _functions:
        for module in list(sys.modules.values()):
            found = getattr(module, "__dict__", {}).get(match[1])
            if (isinstance(found, FunctionType) or is_kernel(found)) and key_of(found) != value:
                _functions.setdefault(release_0_1.function_key(found), found)
    if value not in _functions:
        raise ArgumentError(
            f"{name}: no imported module defines the function {match[1][:60]} with the source that was recorded, "
            "so import its module first (--import on the command line)"
        )
    return _functions[value]


def stored_problem(target: Target, kind: type[Problem], key: str) -> Problem | None:
    """Return the problem that has this key, today or in release 0.1. It may raise anything for a bad key."""
    problem = _with_functions(problem_from_key(kind, key))
    return problem if key == target.key(problem) or ("@" in key and key == release_0_1.key(target, problem)) else None


def _with_functions(problem: Problem) -> Problem:
    values = {field.name: getattr(problem, field.name) for field in fields(problem)}
    return replace(problem, **{name: function_of(name, value) for name, value in values.items()})


def checked_problem_of(kind: type[Problem], key: str) -> Problem:
    """Return the problem with this key, after validating it, since the key may come from anywhere."""
    try:
        problem = problem_from_key(kind, key)
        _check_value("problem", kind, problem)
        problem = _with_functions(problem)
        # A user's `from_call` may need real tensors, or take other arguments than its fields.
        if kind.__module__.startswith("tuner.instances."):
            _check_call(problem)
        hash((problem, problem.label, problem.flops, problem.min_bytes))
    except ArgumentError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ArgumentError(f"problem: its fields are not those of a {kind.__name__} ({cause:.200})") from None
    return problem


def _check_value(name: str, hint: Any, value: Any) -> None:
    if not _fits(hint, value):
        raise ArgumentError(f"{name}: expected {getattr(hint, '__name__', hint)}, got {value!r:.60}")
    if is_dataclass(value):
        hints = type_hints(type(value))
        for field in fields(value):
            _check_value(field.name, hints[field.name], getattr(value, field.name))
    if isinstance(value, TensorSpec):
        if len(value.shape) > _MOST_DIMS or not all(0 <= n < 2**63 for n in (*value.shape, *value.strides)):
            raise ArgumentError(f"{name}: expected up to {_MOST_DIMS} lengths and strides from 0 to 2^63 - 1")
        if value.alignment not in (1, 2, 4, 8, 16):
            raise ArgumentError(f"{name}: expected an alignment of 1, 2, 4, 8 or 16, got {value.alignment}")


def _fits(hint: Any, value: Any) -> bool:
    """Return whether a value matches a type hint. A hint that JSON cannot express, such as a function's, passes."""
    origin, kinds = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return any(_fits(kind, value) for kind in kinds)
    if origin is tuple and isinstance(value, tuple):
        kinds = kinds[:1] * len(value) if kinds[-1:] == (...,) else kinds
        return len(kinds) == len(value) and all(map(_fits, kinds, value))
    if hint in (bool, int, str, type(None), torch.dtype) or is_dataclass(hint):
        return type(value) is hint
    return type(value) in (int, float) if hint is float else origin is not tuple


def _check_call(problem: Problem) -> None:
    """Check that `from_call`, given meta tensors, reproduces the problem's fields."""
    names = [name for name in inspect.signature(problem.from_call).parameters if hasattr(problem, name)]
    values = {name: getattr(problem, name) for name in names}
    specs = {name: spec for name, spec in values.items() if isinstance(spec, TensorSpec)}
    meta_tensors = {
        name: torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
        for name, spec in specs.items()
    }
    called = problem.from_call(**(values | meta_tensors))
    for name, value in values.items():
        wanted = replace(getattr(called, name), alignment=value.alignment) if name in specs else getattr(called, name)
        if key_text(replace(problem, **{name: wanted})) != key_text(problem):
            raise ArgumentError(f"{name}: no call gives {value!r:.120} here, and the nearest gives {wanted!r:.120}")
