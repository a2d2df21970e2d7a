"""An operation's flags on the command line."""

import argparse
from typing import Any

from tuner.core.problem import Problem
from tuner.errors import ArgumentError
from tuner.registry import target_named
from tuner.targets.operation.target import OperationTarget
from tuner.workloads.flags import flags_of, problem_from_texts


def add_flags(parser: argparse.ArgumentParser, operation: str) -> list[str]:
    """Add an operation's flags to a command, and return their option strings."""
    target = target_named(operation)
    group = parser.add_argument_group(target.name)
    for flag in flags_of(target):
        value: dict[str, Any] = {"action": "store_const", "const": "true"} if flag.kind is bool else {}
        value |= {"dest": f"flag_{flag.name}", "metavar": flag.name.upper(), "help": flag.help.replace("%", "%%")}
        try:
            group.add_argument(flag.option, **value)
        except argparse.ArgumentError:
            raise ArgumentError(f"{flag.option}: the command has this option too, so rename the field") from None
    return [flag.option for flag in flags_of(target)]


def problem_from_arguments(target: OperationTarget, arguments: argparse.Namespace) -> Problem:
    texts = {flag.name: getattr(arguments, f"flag_{flag.name}") for flag in flags_of(target)}
    return problem_from_texts(target, {name: text for name, text in texts.items() if text is not None})
