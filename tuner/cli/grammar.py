"""The commands and their options. An operation's own flags are added later, since they need torch."""

import argparse
from typing import Any, NoReturn

from tuner.errors import ArgumentError
from tuner.tuning.options import GPU_TRIALS, INTERPRETER_TRIALS, SAMPLERS, TIMEOUT_SECONDS

PROGRAM_COMMANDS = {
    "profile": "Run a program, and list its Triton kernels by their share of the GPU's time.",
    "optimize": "Run a program, then find and store faster options for its Triton kernels, and print the gains.",
    "run": "Run a program with the stored options, and with tuner.autotune in place of triton.autotune.",
}
_DESCRIPTIONS = {
    "list": "List the built-in operations, or the parameters and rules of one.",
    "tune": "Find and store the fastest correct config for each call in a workload file, or for one shape.",
    "explain": "Say which config runs and why: for each key of your kernel, or for one shape of an operation.",
    "show": "Print the winners (the fastest correct configs), all or those of one name.",
    "shortlist": "Print the few configs that best cover all tuned keys of a kernel, and what they lose.",
    "forget": "Delete the stored results of an operation or a kernel.",
    "report": "Write what tuning gained, how near the limit it is, what mattered and what failed.",
    "bench": "Tune the built-in operations, and time them beside eager torch, torch.compile and the GPU's ceilings.",
    "export": "Write the winners to a JSON file or a Python module, to ship them.",
    "import": "Merge an exported JSON file into the database.",
    "check": "Verify and time the winners whose code or toolchain has changed; fail if one is wrong or slower.",
    "moe": "Tune the MoE kernel of the installed vLLM or SGLang for a model, and write the files that it loads.",
    "replay": "Run the search over recorded timings, with no GPU.",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message)


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and each command's parser by name."""
    parser = _Parser(prog="tuner", description="Tune Triton kernels, and store the fastest correct configs.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {}
    for name, description in PROGRAM_COMMANDS.items():
        commands[name] = subparsers.add_parser(name, help=description, description=description)
        _add_program(name, commands[name])
    for name, description in _DESCRIPTIONS.items():
        # --help is handled later, once the operation is known, since an operation adds its own flags.
        commands[name] = subparsers.add_parser(name, help=description, description=description, add_help=False)
        _add_common(name, commands[name])
    _add_tune(commands["tune"])
    _add_report(commands["report"])
    _add_bench(commands["bench"])
    _add_check(commands["check"])
    _add_replay(commands["replay"])
    _add_moe(commands["moe"])
    commands["export"].add_argument(
        "table", nargs="?", metavar="FILE", help="a JSON file (.json) or a Python module (.py)"
    )
    commands["import"].add_argument("table", nargs="?", metavar="FILE.json", help="a file from `tuner export`")
    for name in ("show", "forget", "shortlist"):
        commands[name].add_argument("name", nargs="?", metavar="NAME", help="an operation or a decorated kernel")
    commands["forget"].add_argument("--key", metavar="TEXT", help="only the keys whose label has these whole words")
    commands["shortlist"].add_argument(
        "-n", dest="count", type=int, default=4, metavar="N", help="the most configs (default: %(default)s)"
    )
    commands["shortlist"].add_argument("--workload", metavar="FILE", help="a recording, whose calls weigh the keys")
    return parser, commands


def _add_common(name: str, command: argparse.ArgumentParser) -> None:
    takes_flags = name in ("tune", "explain")
    if takes_flags or name == "list":
        command.add_argument(
            "operation",
            nargs="?",
            metavar="OP",
            help="an operation from `tuner list`" + ", or a decorated kernel" * (name == "explain"),
        )
    command.add_argument(
        "-h", "--help", action="store_true", help="show this help" + "; after OP, with its flags" * takes_flags
    )
    database = (
        "keep the tuning there (default: nowhere)"
        if name == "bench"
        else "the database or exported JSON file (default: TUNER_DB)"
    )
    command.add_argument("--db", metavar="PATH_OR_URL", help=database)
    command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
    if name not in ("replay", "moe"):
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE_OR_FILE",
            help="a module or file whose operations and decorated kernels to add; repeatable",
        )
        command.add_argument(
            "--patch", action="store_true", help="with --import, also add kernels under triton.autotune"
        )


def _add_program(name: str, command: argparse.ArgumentParser) -> None:
    command.add_argument("--db", metavar="PATH_OR_URL", help="the database (default: TUNER_DB)")
    if name != "run":
        command.add_argument(
            "--for", dest="duration", type=float, metavar="SECONDS", help="end the program then, as Ctrl-C does"
        )
        command.add_argument("--out", metavar="FILE", help="also write the result, to a .html, .md, .csv or .json file")
    if name == "optimize":
        command.add_argument(
            "--seconds", type=float, default=300, metavar="S", help="how long to tune (default: %(default)g)"
        )
        command.add_argument("--exact", action="store_true", help="allow only changes that keep the very same bits")
        command.add_argument(
            "--vary",
            action="append",
            default=[],
            metavar="KERNEL.NAME=V,V,...",
            help="also try these values of a kernel's constexpr; repeatable",
        )
    command.add_argument(
        "-m", dest="is_module", action="store_true", help="PROGRAM is a module's name, as for python -m"
    )
    command.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="a script or any command, and its arguments"
    )


def _add_tune(tune: argparse.ArgumentParser) -> None:
    tune.add_argument(
        "--workload", metavar="FILE", help="a recording (TUNER_RECORD) or a CSV of shapes, in place of OP"
    )
    _add_trials(tune)
    tune.add_argument(
        "--seconds", type=float, metavar="S", help="start no problem and no trial once the command has run so long"
    )
    _add_sampling(tune)
    tune.add_argument("--save-space", metavar="FILE", help="write what an exhaustive search measured, for replay")
    tune.add_argument("--force", action="store_true", help="search afresh, although trials are stored")
    tune.add_argument("--ray", metavar="ADDRESS", help="tune a workload on this Ray cluster: HOST:PORT, or auto")
    _add_timeout(tune)


def _add_report(report: argparse.ArgumentParser) -> None:
    report.add_argument(
        "--out", metavar="FILE", help="ending in .html, .md, .csv or .json (default: report.html; with --json, no file)"
    )
    report.add_argument("--only", metavar="TEXT", help="the problems whose operation, label or device has this text")
    report.add_argument("--against", metavar="OTHER", help="a database or exported JSON file to compare with")
    _add_max_slowdown(report, "how much longer than in OTHER a winner may take")
    report.add_argument("--bench", metavar="FILE.csv", help="add the figures that `tuner bench --out` wrote")
    report.add_argument(
        "--optuna", metavar="PATH_OR_URL", help="also write the searches to this Optuna storage, for optuna-dashboard"
    )


def _add_bench(bench: argparse.ArgumentParser) -> None:
    bench.add_argument("operations", nargs="*", metavar="OP", help="the operations to measure (default: all)")
    bench.add_argument("--out", metavar="FILE.csv", help="write the figures there, one a row")
    bench.add_argument("--workload", metavar="FILE", help="your own problems, in place of the benchmark's")
    _add_trials(bench)
    bench.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes seconds a problem"
    )


def _add_check(check: argparse.ArgumentParser) -> None:
    check.add_argument(
        "--strict", action="store_true", help="also fail on an entry that may be stale and could not be checked"
    )
    check.add_argument("--workload", metavar="FILE", help="a recording with the saved inputs of decorated kernels")
    check.add_argument("--update", action="store_true", help="store the outcome")
    _add_max_slowdown(check, "how much longer than its stored time a winner may take")
    _add_timeout(check)


def _add_moe(moe: argparse.ArgumentParser) -> None:
    moe.add_argument("config", nargs="?", metavar="CONFIG.json", help="the model's Hugging Face config, or its folder")
    moe.add_argument("--for", dest="engine", type=str.lower, choices=("vllm", "sglang"), help="the engine")
    moe.add_argument("--out", metavar="DIR", help="the folder that the engine is to read")
    moe.add_argument("--file", metavar="NAME", help="the file that the engine's warning says it did not find")
    moe.add_argument("--tp", type=int, metavar="N", help="the tensor-parallel size (default: 1)")
    moe.add_argument("--ep", type=int, metavar="N", help="the expert-parallel size (default: 1)")
    moe.add_argument("--dtype", type=str.lower, choices=("bf16", "fp16", "fp8_w8a8"), help="(default: the config's)")
    moe.add_argument("--block-shape", nargs="+", metavar="N", help="of fp8 scales, as 128,128 (default: the config's)")
    moe.add_argument("--tokens", nargs="+", metavar="N", help="the token counts (default: 18 from 1 to 4096)")
    moe.add_argument("--routing", metavar="FILE", help="recorded experts of each token, in place of uniform ones")
    moe.add_argument(
        "--trials", type=int, metavar="N", help=f"configs to time for each count (default: up to {GPU_TRIALS})"
    )


def _add_replay(replay: argparse.ArgumentParser) -> None:
    replay.add_argument("space", nargs="?", metavar="SPACE.csv", help="a column for each parameter, then time_ms")
    replay.add_argument("--trials", type=int, metavar="N", help=f"configs to try (default: up to {GPU_TRIALS})")
    replay.add_argument(
        "--run-time", action="append", default=[], metavar="NAME", help="a parameter that needs no compile; repeatable"
    )
    _add_sampling(replay)


def _add_trials(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help=f"configs to try for each problem, counting those stored (default: up to {GPU_TRIALS}; "
        f"{INTERPRETER_TRIALS} on the interpreter)",
    )


def _add_sampling(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=int, help="seed the sampler")
    command.add_argument("--sampler", choices=SAMPLERS, default=SAMPLERS[0], help="(default: %(default)s)")


def _add_timeout(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--timeout", type=float, default=TIMEOUT_SECONDS, metavar="S", help="for one config (default: %(default)g)"
    )


def _add_max_slowdown(command: argparse.ArgumentParser, meaning: str) -> None:
    command.add_argument(
        "--max-slowdown", type=float, default=10, metavar="PERCENT", help=f"{meaning} (default: %(default)g)"
    )
