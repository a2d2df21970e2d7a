"""The command line's grammar and its exit codes. torch is not imported until a command needs it."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from tuner.errors import ArgumentError, TunerError, TuningError
from tuner.tuning.options import GPU_TRIALS, INTERPRETER_TRIALS, SAMPLERS, TIMEOUT_SECONDS
from tuner.workers.helper import helper

_MODULES = {"tune": "tune", "export": "shipping", "import": "shipping", "check": "check", "replay": "replay"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="tuner", description="Tune Triton kernels, store the winners, and explain dispatch.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {}
    for name, job in (
        ("list", "List the operations, or one operation's families, parameters and rules."),
        ("tune", "Search for the fastest instance of a problem, or of each in a workload, and store it."),
        ("explain", "Say what dispatch picks for a problem and why, and what each rule refused."),
        ("show", "Print the stored winners."),
        ("export", "Write the stored winners, and what prediction needs, as a table to review and ship."),
        ("import", "Merge a table into the database."),
        ("check", "Verify and time the stale entries again, and fail on a wrong result or a slowdown."),
        ("replay", "Run the search over a recorded space, with no GPU."),
    ):
        # Help waits until the operation is known, since it brings flags of its own.
        command = commands[name] = subparsers.add_parser(name, help=job, description=job, add_help=False)
        if name in ("list", "tune", "explain"):
            command.add_argument("operation", nargs="?", metavar="OP", help="an operation from `tuner list`")
        command.add_argument("-h", "--help", action="store_true", help="show this help; after OP, with its flags")
        command.add_argument("--db", metavar="PATH_OR_URL", help="the database or table (default: TUNER_DB)")
        command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        if name != "replay":
            command.add_argument(
                "--import",
                dest="imports",
                action="append",
                default=[],
                metavar="MODULE_OR_FILE",
                help="a module or file whose operations to add; repeatable",
            )
    job = "Run a script with tuner.autotune in place of triton.autotune."
    run = commands["run"] = subparsers.add_parser("run", help=job, description=job)
    run.add_argument("--db", metavar="PATH_OR_URL", help="the database (default: TUNER_DB)")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")
    tune = commands["tune"]
    tune.add_argument("--workload", metavar="FILE", help="a CSV or JSON Lines file of problems, in place of OP")
    tune.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help=f"instances to try for each problem, counting those stored (default: up to {GPU_TRIALS}; "
        f"{INTERPRETER_TRIALS} on the interpreter)",
    )
    tune.add_argument("--seconds", type=float, metavar="S", help="start no trial after this time, for all problems")
    replay = commands["replay"]
    replay.add_argument("space", nargs="?", metavar="SPACE.csv", help="a column for each parameter, then time_ms")
    replay.add_argument("--trials", type=int, metavar="N", help=f"configs to try (default: up to {GPU_TRIALS})")
    replay.add_argument(
        "--run-time", action="append", default=[], metavar="NAME", help="a parameter that needs no compile; repeatable"
    )
    for search in (tune, replay):
        search.add_argument("--seed", type=int, help="seed the sampler")
        search.add_argument("--sampler", choices=SAMPLERS, default=SAMPLERS[0], help="(default: %(default)s)")
    tune.add_argument("--save-space", metavar="FILE", help="write what an exhaustive search measured, for replay")
    tune.add_argument("--force", action="store_true", help="search afresh, although trials are stored")
    tune.add_argument("--ray", metavar="ADDRESS", help="tune a workload on this Ray cluster: HOST:PORT, or auto")
    for name in ("export", "import"):
        commands[name].add_argument("table", nargs="?", metavar="FILE.json", help="the table")
    check = commands["check"]
    check.add_argument("--update", action="store_true", help="store the outcome")
    check.add_argument(
        "--max-slowdown",
        type=float,
        default=10,
        metavar="PERCENT",
        help="how much longer than its stored time a winner may take (default: %(default)g)",
    )
    for timing in (tune, check):
        timing.add_argument(
            "--timeout", type=float, default=TIMEOUT_SECONDS, metavar="S", help="per candidate (default: %(default)g)"
        )
    return parser, commands


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 on success, 1 if tuning found no winner or a check failed, 2 on bad usage or input, 130 after Ctrl-C."""
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except TunerError as error:
        print(f"tuner: {_without_passwords(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, TuningError) else 2
    except KeyboardInterrupt:
        print("tuner: interrupted; finished trials are stored, and the same command goes on from them", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _without_passwords(message: str) -> str:
    """A URL in the wrong place is quoted like any other word."""
    return re.sub(r"(password=)\S+", r"\1***", re.sub(r"(:/+[^:/\s]*:)\S*@", r"\1***@", message))


def _run(argv: list[str]) -> None:
    parser, parsers = _parsers()
    first, rest = parser.parse_known_args(argv)
    if first.command is None:
        parser.parse_args(argv)
        raise ArgumentError(f"expected a command: {', '.join(parsers)} (see `tuner --help`)")
    if first.command == "run":
        return import_module("tuner.cli.script").run_script(parser.parse_args(argv))
    command = parsers[first.command]
    if first.command == "tune" and not first.help and first.ray is None:
        # Its import of torch takes seconds, so it starts beside ours. A wrong guess only loses that head start.
        has_gpu = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")
        helper(interpret=not has_gpu or os.environ.get("TRITON_INTERPRET") == "1")

    for target in getattr(first, "imports", ()):
        import_module("tuner.directory").include(target)
    flags = []
    if getattr(first, "operation", None) and first.command != "list":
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
    module = import_module(f"tuner.cli.{_MODULES.get(first.command, 'commands')}")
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
