"""Building a problem from command-line flags or workload cells, using the signature of its `from_flags`."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any

import torch

from tuner.core.problem import Problem
from tuner.core.tensors import dtype_name, dtype_named
from tuner.csv_files import THOUSANDS
from tuner.errors import ArgumentError
from tuner.targets.operation.target import OperationTarget

_SEPARATOR = re.compile(r"\s*[x,;\u00d7]\s*|\s+")
_DIGIT_GROUP = re.compile(r"(?<=\d[,\s])(?<!\d{4}.)\d{3}(?!\d)")


def _integer(text: str) -> int:
    return int(text.removesuffix(".0"))  # as pandas writes a column that has gaps


def _integers(text: str) -> tuple[int, ...]:
    """Parse a list of integers, such as 64x1000 or 8,192 (which is two numbers).

    A comma or space that may group thousands is refused: in a list with mixed separators (4x8,192), or in 1,024.
    """
    text = text.lower().removeprefix("torch.size").strip("()[] ,")
    separators = _SEPARATOR.findall(text)
    if (groups := _DIGIT_GROUP.findall(text)) and (
        len(set(separators)) > 1 or any(group[0] == "0" for group in groups)
    ):
        raise ValueError(text)
    return tuple(map(_integer, _SEPARATOR.split(text)))


def _number(text: str) -> float:
    """Parse a float. A decimal comma is accepted, unless it could be a thousands separator."""
    return float(text if THOUSANDS.fullmatch(text) else text.replace(",", "."))


def _dtype(text: str) -> torch.dtype:
    if (dtype := dtype_named(text.lower())) is None:
        raise ValueError(text)
    return dtype


def _boolean(text: str) -> bool:
    return bool(("false", "true", "no", "yes", "0", "1").index(text.lower()) % 2)


_PARSERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    tuple[int, ...]: (_integers, "whole numbers joined by x or commas, with no thousands separator"),
    torch.dtype: (_dtype, "a dtype such as fp16, bf16 or fp32"),
    bool: (_boolean, "true or false"),
    int: (_integer, "a whole number"),
    float: (_number, "a number"),
    str: (str.lower, "a name"),
}


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    help: str
    required: bool

    @property
    def option(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def parse(self, text: str) -> Any:
        parser, expected = _PARSERS[self.kind]
        try:
            return parser(text.strip())
        except ValueError:
            raise ArgumentError(f"{self.name}: expected {expected}, got {text[:60]!r}") from None


@functools.cache
def flags_of(target: OperationTarget) -> list[Flag]:
    """Return a flag for each parameter of `from_flags`, which is annotated with a type or `Annotated[type, "help"]`."""
    from_flags = getattr(target.operation.problem, "from_flags", None)
    if from_flags is None:
        return []
    hints = typing.get_type_hints(from_flags, include_extras=True)
    flags = []
    for name, parameter in inspect.signature(from_flags).parameters.items():
        hint = hints.get(name)
        kind, text, *_ = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint, None)
        if typing.get_origin(kind) in (UnionType, typing.Union):
            kind, *others = (member for member in typing.get_args(kind) if member is not NoneType)
            kind = None if others else kind
        if kind not in _PARSERS:
            kinds = "tuple[int, ...], torch.dtype, bool, int, float or str"
            raise ArgumentError(f"{name}: {target.name}'s from_flags must annotate it as {kinds}")
        text = text or _PARSERS[kind][1]
        default = parameter.default
        if kind is not bool and default not in (None, parameter.empty):
            text += f" (default: {dtype_name(default) if isinstance(default, torch.dtype) else default})"
        flags.append(Flag(name, kind, text, required=default is parameter.empty))
    return flags


def problem_from_texts(target: OperationTarget, texts: Mapping[str, str]) -> Problem:
    if not hasattr(target.operation.problem, "from_flags"):
        raise ArgumentError(f"operation: {target.name} has no from_flags, and so takes no flags")
    flags = {flag.name: flag for flag in flags_of(target)}
    if unknown := [name for name in texts if name not in flags]:
        raise ArgumentError(f"{unknown[0]}: {target.name} has no such field, only {', '.join(flags)}")
    if missing := [name for name, flag in flags.items() if flag.required and name not in texts]:
        raise ArgumentError(f"{missing[0]}: {target.name} needs it ({flags[missing[0]].help})")
    return target.operation.problem.from_flags(**{name: flags[name].parse(text) for name, text in texts.items()})
