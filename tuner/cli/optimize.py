"""`tuner optimize`: record a program, tune its Triton kernels after it has ended, and print the gains."""

import math
import re
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner import settings
from tuner.cli.profile import recorded, show
from tuner.cli.shared import database_of, say
from tuner.dispatch.recording import checked_records
from tuner.errors import ArgumentError
from tuner.program.messages import AUTOTUNED, HARD_CODED, Orders, Varied
from tuner.program.optimizing import optimize
from tuner.program.planning import RecordedKey, add_requests, keep_recording, locations, recorded_keys
from tuner.program.summary import summarise
from tuner.targets.hard_coded.changes import MOST_VARIED
from tuner.tuning.options import Options
from tuner.workers.executor import default_executor


def run_optimize(arguments: Namespace) -> None:
    options, varied, database = Options(seconds=arguments.seconds), _varied(arguments.vary), database_of(arguments)
    settings.workers()
    database.begin([])  # a database that cannot be written is refused before the program runs
    if workload := settings.record():
        checked_records(workload)
    with recorded(arguments, Orders(takes_samples=True, varied=varied)) as recording:
        started, executor = time.monotonic(), default_executor()
        keys = list(recorded_keys(recording.profile, recording.collector).values())
        if workload:
            _keep(keys, workload)
        add_requests(keys, recording.collector, executor, arguments.exact or settings.is_exact())
        if count := sum(bool(key.request) for key in keys):
            say(f"tuner: tuning {count:,} of {len(keys):,} keys, for up to {options.seconds:g} s", stderr=True)
        places = locations(recording.collector, executor)
        outcomes = optimize(keys, executor, places, database, options.with_seconds_left(started))
        show(summarise(recording.profile, outcomes), recording)
    for vary in varied:
        if cause := _why_unused(vary, keys):
            raise ArgumentError(f"--vary {vary.kernel}.{vary.name}: {cause}")


def _varied(texts: Sequence[str]) -> list[Varied]:
    found: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for text in texts:
        if not (parts := re.fullmatch(r"\s*([\w.]+)\.(\w+)\s*=\s*([^,\s]+(?:\s*,\s*[^,\s]+)*)\s*", text)):
            raise ArgumentError(f"--vary: expected KERNEL.NAME=VALUE,VALUE,..., got {text!r:.100}")
        values = found[parts[1]].setdefault(parts[2], [])
        values[:] = dict.fromkeys([*values, *(_value(word.strip()) for word in parts[3].split(","))])
        if math.prod(map(len, found[parts[1]].values())) > MOST_VARIED:
            raise ArgumentError(f"--vary: the values for {parts[1]} have over {MOST_VARIED} combinations")
    return [Varied(kernel, name, values) for kernel, names in found.items() for name, values in names.items()]


def _value(word: str) -> Any:
    """Read a number, True or False. Anything else is a text."""
    for kind in (int, float):
        with suppress(ValueError):
            if math.isfinite(number := kind(word)):
                return number
    return {"true": True, "false": False}.get(word.lower(), word)


def _why_unused(vary: Varied, keys: Sequence[RecordedKey]) -> str | None:
    """Return why a `--vary` names nothing, or None if it names a constexpr of a hard-coded kernel."""
    kernels = [key.kernel for key in keys if vary.names(key.kernel.name)]
    if hard_coded := [kernel for kernel in kernels if kernel.kind == HARD_CODED]:
        is_used = any(vary.name in kernel.constants for kernel in hard_coded)
        return None if is_used else f"{vary.kernel} has no tl.constexpr parameter {vary.name}"
    if kernels:
        return f"{vary.kernel} is autotuned, and stays within its author's list"
    names = ", ".join(list(dict.fromkeys(key.kernel.name.rpartition(".")[2] for key in keys))[:8])
    return f"the program launched no kernel of that name, only {names}"


def _keep(keys: Sequence[RecordedKey], workload: Path) -> None:
    try:
        keep_recording(keys, workload)
    except OSError as error:
        return say(f"tuner: the recording is not kept in {workload}: {error.strerror}", stderr=True)
    kernels = [key.kernel for key in keys if key.samples]
    modules = dict.fromkeys(kernel.module for kernel in kernels)
    imports = "".join(f" --import {'SCRIPT.py' if module == '__main__' else module}" for module in modules)
    patch = " --patch" * any(kernel.kind == AUTOTUNED for kernel in kernels)
    say(f"tuner: kept the recording, for: tuner tune --workload {workload}{imports}{patch}", stderr=True)
