"""The entry point: parse the command line and run a command. torch is not imported until a command needs it."""

import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from tuner.cli.grammar import PROGRAM_COMMANDS, make_parsers
from tuner.errors import ArgumentError, ProgramFailed, TunerError, TuningError
from tuner.gc_pause import without_garbage_collection
from tuner.targets.patching import patch
from tuner.text import printable
from tuner.workers.helper import may_have_gpu, start_helpers

# The module of each command. A command that is not listed has a module of its own name.
_MODULES = {
    "list": "commands",
    "explain": "commands",
    "show": "stored",
    "forget": "stored",
    "export": "shipping",
    "import": "shipping",
}
# These commands keep nearly every object that they create, from the import of torch on, so collecting only costs time.
_RUN_WITHOUT_GC = ("show", "export", "import")
_TUNING = ("tune", "optimize", "bench", "moe")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    The code is 0 on success, 1 if tuning found no winner or a check failed, 2 on bad usage or input, 130 after Ctrl-C,
    and 141 if the output pipe was closed. A recorded program that fails gives its own.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        _run(words)
        sys.stdout.flush()
    except TunerError as error:
        print(f"tuner: {printable(_without_passwords(str(error)))}", file=sys.stderr)
        return error.status if isinstance(error, ProgramFailed) else 1 if isinstance(error, TuningError) else 2
    except KeyboardInterrupt:
        print(f"tuner: interrupted{_after_interruption(words)}", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _after_interruption(words: list[str]) -> str:
    """Return the end of the Ctrl-C message, which says how much of the command's work was kept."""
    arguments = make_parsers()[0].parse_known_args(words)[0]
    goes_on = "; finished trials are stored, and the same command goes on from them"
    match arguments.command:
        case "tune" | "moe" | "optimize" | "shortlist":
            return goes_on
        case "bench":
            figures = "; any figures that were measured are in the file of --out" if arguments.out else ""
            return (goes_on if arguments.db else "; no trial is kept without --db") + figures
        case "check":
            return "; the outcomes so far are stored" if arguments.update else "; nothing was stored"
        case "import":
            return "; the database has all of the table or none of it"
        case "forget":
            return "; all that it names is deleted, or none of it"
        case "export" | "report":
            return "; its file is either whole or as it was"
    return ""


def _without_passwords(message: str) -> str:
    """Mask the passwords in an error message, which may quote a database URL that was given in the wrong place."""
    return re.sub(r"(password=)\S+", r"\1***", re.sub(r"(:/+[^:/\s]*:)\S*@", r"\1***@", message))


def _run(argv: list[str]) -> None:
    started = time.monotonic()
    parser, parsers = make_parsers()
    first, rest = parser.parse_known_args(argv)
    if first.command is None:
        parser.parse_args(argv)
        raise ArgumentError(f"expected a command: {', '.join(parsers)} (see `tuner --help`)")
    command = parsers[first.command]
    if first.command in _TUNING and not getattr(first, "help", False) and getattr(first, "ray", None) is None:
        # A helper needs seconds to import torch, so start it now. A wrong guess of `interpret` only loses that time.
        start_helpers(interpret=not may_have_gpu() or os.environ.get("TRITON_INTERPRET") == "1")
    if first.command in PROGRAM_COMMANDS:
        return getattr(import_module(f"tuner.cli.{first.command}"), f"run_{first.command}")(parser.parse_args(argv))

    if first.command == "tune" and first.workload and first.seconds and os.path.isfile(first.workload):
        print(printable(f"reading {first.workload}"), file=sys.stderr, flush=True)
    if getattr(first, "patch", False):
        if not first.imports:
            raise ArgumentError("--patch needs --import MODULE_OR_FILE")
        patch()
    for name in getattr(first, "imports", ()):
        import_module("tuner.registry").include(name)
    flags = []
    name = getattr(first, "operation", None)
    # With no flags, the name after `explain` may be a decorated kernel that only the database knows.
    is_stored = (
        first.command == "explain" and name and not rest and not import_module("tuner.registry").find_operation(name)
    )
    if name and first.command != "list" and not is_stored:
        from tuner.cli import flags as operation_flags

        if rest and argv.index(rest[0]) < argv.index(first.operation):
            raise ArgumentError(
                f"{rest[0]} is not an option of `tuner {first.command}`; an operation's flags follow OP"
            )
        flags = operation_flags.add_flags(command, first.operation)
    if first.help:
        command.print_help()
        return

    arguments = parser.parse_args(_attach_values(argv, flags))
    arguments.started = started
    if is_stored:
        return import_module("tuner.cli.stored").explain_stored(arguments)
    with without_garbage_collection() if first.command in _RUN_WITHOUT_GC else nullcontext():
        module = import_module(f"tuner.cli.{_MODULES.get(first.command, first.command)}")
        getattr(module, f"run_{first.command}")(arguments)


def _attach_values(argv: list[str], flags: list[str]) -> list[str]:
    """Write `--dims -2,-1` as `--dims=-2,-1`, since argparse would take that value for an option."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1] in flags and word[:1] == "-" and word[1:2].isdigit():
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
