"""`tuner moe`: read and write the engine's config files, and print the results. `tuner.recipes.moe` tunes."""

import json
import os
import re
import shlex
import statistics
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from tuner import settings
from tuner.cli.moe_layer import engine_of, numbers
from tuner.cli.routing import read_routing, uniform_routing
from tuner.cli.shared import output_file, print_json, say
from tuner.errors import ArgumentError, TuningError
from tuner.files import read_json, write_text
from tuner.recipes.moe.engine import Engine, Table, nearest
from tuner.recipes.moe.tuning import NAMES, Choice, MoeTuner
from tuner.runtime.triton_api.kernels import interpreting
from tuner.tuning.display import INTERPRETER_NOTE, compact_table, console, optional

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_MOST_BYTES = 16 * 2**20  # the size limit for an engine's config file


def run_moe(arguments: Namespace) -> None:
    if not (arguments.config and arguments.engine and arguments.out):
        raise ArgumentError("moe takes a model's config.json, --for and --out")
    if grouped := [text for text in arguments.tokens or () if re.fullmatch(r"\d{1,2},\d{3}", text)]:
        raise ArgumentError(
            f"--tokens: {grouped[0]} may be one count or two, so write it with no comma or with a space"
        )
    tokens = sorted(set(numbers("--tokens", arguments.tokens) or TOKENS))
    engine, folder = engine_of(arguments), Path(arguments.out).expanduser().absolute()
    routing = read_routing(Path(arguments.routing).expanduser(), engine.model) if arguments.routing else None
    if arguments.db:
        settings.configure(db=arguments.db)
    files, advice = _writable_files(engine.files(folder), arguments.config), engine.backend_advice()
    existing = _existing_tables(engine, files)
    _introduce(engine, files[0].name, advice)
    tables = [dict(table) for table in next(iter(existing.values()), [{} for _ in files])]
    rows = []
    try:
        moe = MoeTuner(engine, arguments.trials)
        for number, count in enumerate(tokens, 1):
            start = time.monotonic()
            say(f"[{number}/{len(tokens)}] {count:,} tokens", stderr=True)
            baselines = {name: tuple(nearest(table, count) for table in found) for name, found in existing.items()}
            baselines["default"] = (engine.default(count),) * len(files)
            expert_ids = (
                uniform_routing(engine.model, count) if routing is None else routing[torch.arange(count) % len(routing)]
            )
            result = moe.tune(expert_ids, baselines, len(files))
            for table, config in zip(tables, result.choice, strict=True):
                table[count] = config
            rows.append(_row(count, result.winner, result.choice, result.times_us))
            say(f"  {rows[-1]['time_us']:,.1f} us, after {time.monotonic() - start:.1f} s", stderr=True)
    except torch.OutOfMemoryError:
        raise TuningError("the layer does not fit this GPU, so give a larger --tp or fewer --tokens") from None
    for path, table in zip(files, tables, strict=True):
        write_text(path, json.dumps({str(count): config for count, config in sorted(table.items())}, indent=4) + "\n")
    setting = f"{engine.variable}={shlex.quote(str(folder))}"
    if arguments.json:
        return print_json({"files": list(map(str, files)), "setting": setting, "advice": advice, "tokens": rows})
    _print(rows)
    say("".join(f"wrote {path}\n" for path in files) + f"{engine.name} reads that with: export {setting}")
    if advice:
        say(advice)
    if not tables[0].keys() >= set(TOKENS):
        say(f"{engine.name} takes the nearest count in a file, so tune the others before you serve other batch sizes.")


def _introduce(engine: Engine, name: str, advice: str) -> None:
    """Say which file is being tuned, so that the user can stop if the engine asks for another."""
    model = engine.model
    shared = f" and {model.shared} shared expert that {engine.name} fuses" if model.shared else ""
    layer = f"{model.experts} experts{shared}, {model.top_k} for each token, {model.hidden} x {model.intermediate}"
    say(f"tuning {name}\n  {layer}{'' if model.has_gate else ', with no gate'}", stderr=True)
    say(f"  if {engine.name} warns that it does not find another file, give that name with --file", stderr=True)
    if advice:
        say(f"  {advice}", stderr=True)


def _writable_files(files: list[Path], config: str) -> list[Path]:
    try:
        files[0].parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--out: {files[0].parent} cannot be made: {error.strerror}") from None
    return [output_file("--out", str(path), {"the model's config": config}) for path in files]


def _existing_tables(engine: Engine, files: list[Path]) -> dict[str, list[Table]]:
    """Return the tables that exist already, in the output folder and in the installed engine.

    If the second matrix product has no file of its own, it uses the table of the first.
    """
    in_folder = [read_json(path, "a config file", _MOST_BYTES) if os.path.exists(path) else None for path in files]
    found = {}
    for name, tables, origin in (
        ("folder", in_folder, files[0].parent),
        ("installed", engine.installed(), engine.name),
    ):
        if tables[0]:
            found[name] = [_checked_table(table or tables[0], str(origin)) for table in tables]
    return found


def _checked_table(table: Any, origin: str) -> Table:
    rows = (
        {count: config for count, config in table.items() if count != "triton_version"}
        if isinstance(table, dict)
        else {}
    )
    if not rows or not all(str(count).isdecimal() and _is_settings(config) for count, config in rows.items()):
        raise ArgumentError(f"a config file of {origin} does not give {', '.join(NAMES[:4])} for each token count")
    return {int(count): config for count, config in rows.items()}


def _is_settings(value: Any) -> bool:
    if not isinstance(value, dict) or not all(type(setting) in (int, bool, str) for setting in value.values()):
        return False
    sizes = ((dict.fromkeys(NAMES[4:], 1) | value).get(name) for name in NAMES)
    return all(type(size) is int and 0 < size <= 1024 for size in sizes)


def _row(count: int, winner: str, choice: Choice, times: dict[str, float | None]) -> dict[str, Any]:
    """Return the output row for a token count. The gain is over the first of `times`, the config in use today."""
    time_us, before = times[winner], next(iter(times.values()))
    row = {"tokens": count, "winner": winner, "time_us": time_us, "gain": before and time_us and before / time_us}
    return row | {f"{name}_us": times.get(name) for name in ("default", "installed", "folder")} | {"configs": choice}


def _print(rows: list[dict[str, Any]]) -> None:
    sides = {
        "default_us": "its default",
        "installed_us": "its file",
        "folder_us": "the folder's file",
        "time_us": "now",
    }
    shown = [name for name in sides if any(row[name] for row in rows)]
    table = compact_table()
    for heading in ("tokens", *(f"{sides[name]}, us" for name in shown), "gain"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(
            f"{row['tokens']:,}", *(optional("{:,.1f}", row[name]) for name in shown), optional("{:.2f}x", row["gain"])
        )
    if gains := [row["gain"] for row in rows if row["gain"]]:
        table.add_row("geometric mean", *[""] * len(shown), f"{statistics.geometric_mean(gains):.2f}x")
    console().print(table, soft_wrap=False)
    if interpreting():
        say(INTERPRETER_NOTE)
