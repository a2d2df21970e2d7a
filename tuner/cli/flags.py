"""From the text of flags or workload cells to a problem, by the signature of its `from_flags`."""

import argparse
import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any

import torch

from tuner.directory import catalogue_named
from tuner.errors import ArgumentError
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.registry.tensors import dtype_name, dtype_named
from tuner.sheets import THOUSANDS


def _integer(text: str) -> int:
    return int(text.removesuffix(".0"))  # as pandas writes a column that has gaps


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(_integer, re.split(r"\s*[x,;\u00d7]\s*|\s+", text.strip("()[] ,").lower())))


def _number(text: str) -> float:
    """With a decimal comma too, unless that could separate thousands."""
    return float(text if THOUSANDS.fullmatch(text) else text.replace(",", "."))


def _dtype(text: str) -> torch.dtype:
    if (dtype := dtype_named(text.lower())) is None:
        raise ValueError(text)
    return dtype


def _truth(text: str) -> bool:
    return bool(("false", "true", "no", "yes", "0", "1").index(text.lower()) % 2)


_PARSERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    tuple[int, ...]: (_integers, "whole numbers joined by x or commas"),
    torch.dtype: (_dtype, "a dtype such as fp16, bf16 or fp32"),
    bool: (_truth, "true or false"),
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
def flags_of(catalogue: Catalogue) -> list[Flag]:
    """One for each parameter, which is annotated with its type or as `Annotated[type, "help"]`."""
    from_flags = getattr(catalogue.operation.problem, "from_flags", None)
    if from_flags is None:
        return []
    hints = typing.get_type_hints(from_flags, include_extras=True)
    flags = []
    for name, parameter in inspect.signature(from_flags).parameters.items():
        hint = hints.get(name)
        kind, text, *_ = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint, None)
        if typing.get_origin(kind) in (UnionType, typing.Union):
            kind, *others = (each for each in typing.get_args(kind) if each is not NoneType)
            kind = None if others else kind
        if kind not in _PARSERS:
            kinds = "tuple[int, ...], torch.dtype, bool, int, float or str"
            raise ArgumentError(f"{name}: {catalogue.operation.name}'s from_flags must annotate it as {kinds}")
        text = text or _PARSERS[kind][1]
        default = parameter.default
        if kind is not bool and default not in (None, parameter.empty):
            text += f" (default: {dtype_name(default) if isinstance(default, torch.dtype) else default})"
        flags.append(Flag(name, kind, text, required=default is parameter.empty))
    return flags


def add_flags(parser: argparse.ArgumentParser, operation: str) -> list[str]:
    """Add an operation's flags to a command, and return their option strings."""
    catalogue = catalogue_named(operation)
    group = parser.add_argument_group(catalogue.operation.name)
    for flag in flags_of(catalogue):
        value: dict[str, Any] = {"action": "store_const", "const": "true"} if flag.kind is bool else {}
        value |= {"dest": f"flag_{flag.name}", "metavar": flag.name.upper(), "help": flag.help.replace("%", "%%")}
        try:
            group.add_argument(flag.option, **value)
        except argparse.ArgumentError:
            raise ArgumentError(f"{flag.option}: the command has this option too, so rename the field") from None
    return [flag.option for flag in flags_of(catalogue)]


def problem_from_arguments(catalogue: Catalogue, arguments: argparse.Namespace) -> Problem:
    texts = {flag.name: getattr(arguments, f"flag_{flag.name}") for flag in flags_of(catalogue)}
    return problem_from_texts(catalogue, {name: text for name, text in texts.items() if text is not None})


def problem_from_texts(catalogue: Catalogue, texts: Mapping[str, str]) -> Problem:
    if not hasattr(catalogue.operation.problem, "from_flags"):
        raise ArgumentError(f"operation: {catalogue.operation.name} has no from_flags, and so takes no flags")
    flags = {flag.name: flag for flag in flags_of(catalogue)}
    if unknown := [name for name in texts if name not in flags]:
        raise ArgumentError(f"{unknown[0]}: {catalogue.operation.name} has no such field, only {', '.join(flags)}")
    if missing := [name for name, flag in flags.items() if flag.required and name not in texts]:
        raise ArgumentError(f"{missing[0]}: {catalogue.operation.name} needs it ({flags[missing[0]].help})")
    return catalogue.operation.problem.from_flags(**{name: flags[name].parse(text) for name, text in texts.items()})
