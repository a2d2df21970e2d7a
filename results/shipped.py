"""Make the package's tables on a GPU, and measure what they give on shapes that they lack.

    python results/shipped.py tune FOLDER [WORKLOAD ...]
    python results/shipped.py measure FOLDER [--out FILE.csv]

`tune` writes FOLDER/OPERATION.json as it goes, and goes on from the tables that are there. Name FOLDER after the GPU
model, as in instances/shipped/h100. docs/benchmarks.md gives the method.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from finals import DEVICE, LOCATION, final_times, tune_here

from tuner.dispatch.selection import select
from tuner.errors import TuningError
from tuner.history.history import History
from tuner.history.shipped import SWITCH, serves
from tuner.history.tables import export_table
from tuner.registry import inspector
from tuner.runtime.devices import toolchain
from tuner.storage.database import Database
from tuner.storage.table import read_table
from tuner.tuning.task import Request
from tuner.workers.executor import local_executor
from tuner.workloads.reading import read_workload

WORKLOADS = Path(__file__).parent / "workloads"
COLUMNS = (
    *("operation", "problem", "source", "share", "default_share", "picked_us", "tuned_us", "default_us", "select_ms"),
    *("picked", "tuned", "device", "toolchain"),
)
EXPORT_EVERY = 60  # seconds
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s  {text}", flush=True)


def by_operation(arguments: argparse.Namespace) -> dict[str, list[Request]]:
    """The workloads that were named come first, so that the time does not run out on them."""
    own = arguments.shapes or WORKLOADS / ("shipped.csv" if arguments.job == "tune" else "held_out.csv")
    requests: dict[str, dict[object, Request]] = {}
    for path in (*arguments.workloads, own):
        for each in read_workload(path):
            requests.setdefault(each.target.name, {}).setdefault(each.case.problem, each)
    return {name: list(own.values()) for name, own in requests.items()}


def database_in(scratch: Path, name: str) -> Database:
    return Database(str(scratch / f"{name}.db"))


def winner_of(request: Request, database: Database) -> str | None:
    """The name of its winner under the present source and toolchain."""
    winners = History(request.target, request.case.problem, DEVICE, database).winners
    return next((each.instance.name for each in winners if not each.stale), None)


def tune_one(arguments: argparse.Namespace) -> None:
    """One operation's problems, in a process that `tune_each` has started."""
    local_executor.start(LOCATION)
    name, scratch = arguments.child
    database = database_in(Path(scratch), name)
    requests = by_operation(arguments)[name]
    while requests := [each for each in requests if not winner_of(each, database)]:
        try:
            outcomes = tune_here(requests, database, trials=arguments.trials)
        except Exception:  # a problem that breaks the run must not cost those after it
            traceback.print_exc()
            requests = [each for each in requests if not winner_of(each, database)][1:]
            continue
        for outcome in outcomes:
            if isinstance(outcome, TuningError):
                say(f"{name}: {outcome}")
        return


def tune_each(names: Sequence[str], scratch: Path, seconds: float, save: Callable[[str], None]) -> None:
    """A process for each operation, so that one has the GPU while others compile or search. Its lock orders them.

    `save` is called from time to time, and when a process has ended or been stopped.
    """
    cores, running = len(os.sched_getaffinity(0)), {}
    for name in names:
        workers = cores if name == "conv2d_bwd_weight" else max(cores // 3, 1)  # its compiles outweigh all the others'
        command = sys.executable, __file__, *sys.argv[1:], "--child", name, scratch
        running[name] = subprocess.Popen(command, env={**os.environ, "TUNER_WORKERS": str(workers)})
    saved = dict.fromkeys(names, time.monotonic())
    try:
        while running and time.monotonic() < STARTED + seconds:
            time.sleep(0.2)
            if name := next((name for name, process in running.items() if process.poll() is not None), None):
                say(f"{name} has ended with exit code {running.pop(name).returncode}")
                save(name)
            elif time.monotonic() > saved[name := min(running, key=saved.__getitem__)] + EXPORT_EVERY:
                save(name)
                saved[name] = time.monotonic()
    finally:
        for process in running.values():
            process.kill()
    for name, process in running.items():
        process.wait()
        say(f"{name} was stopped, since the time is up")
        save(name)


def make_tables(arguments: argparse.Namespace, scratch: Path) -> None:
    os.environ[SWITCH] = ""
    requests, known = by_operation(arguments), inspector(local_executor)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in requests:
        if (path := arguments.folder / f"{name}.json").exists():
            current = [each for each in read_table(path) if not known.staleness(each.key, each.winner)]
            database_in(scratch, name).merge(current)

    def save(name: str) -> None:
        database, path = database_in(scratch, name), arguments.folder / f"{name}.json"
        try:
            count, left_out = export_table(database, path, known)
        except Exception as error:  # the other operations go on
            return say(f"{name} is not saved: {error!r}")
        say(f"{name}: {count} of {len(requests[name])} problems, {path.stat().st_size >> 10:,} KiB")
        for sentence in left_out:
            say(sentence)

    tune_each(list(requests), scratch, arguments.seconds or 250, save)


def measure(arguments: argparse.Namespace, scratch: Path) -> None:
    """What dispatch picks with an empty database meets the tuned winner and the default in one final."""
    os.environ[SWITCH] = str(arguments.folder.absolute().parent)
    requests, picks = by_operation(arguments), {}
    for own in requests.values():
        empty = database_in(scratch, "empty")
        for request in own:
            start = time.perf_counter()
            pick = select(request.target, request.case.problem, DEVICE, empty)
            picks[request] = pick, 1e3 * (time.perf_counter() - start)
    if all(pick.source == "default" for pick, _ in picks.values()):
        raise SystemExit(f"the tables in {arguments.folder} predict nothing")
    local_executor.start(LOCATION)
    tune_each(list(requests), scratch, arguments.seconds or 95, lambda name: None)
    entries = []
    for request, (pick, _) in picks.items():
        winner = winner_of(request, database_in(scratch, request.target.name))
        if pick.source == "shipped" or not winner:
            say(f"{request.case.problem.label} is left out: it {'is in the table' if winner else 'was not tuned'}")
        else:
            entries.append(
                (request, (pick.instance.name, winner, request.target.default(request.case.problem, DEVICE).name))
            )
    shares: dict[str, list[float]] = {}
    with arguments.out.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for (picked, tuned, default), (request, names) in zip(final_times(entries), entries, strict=True):
            (pick, select_ms), name, label = picks[request], request.target.name, request.case.problem.label
            if not (picked and tuned and default):
                say(f"{label} is left out: one of {names} has failed")
                continue
            figures = (round(each, 4) for each in (tuned / picked, tuned / default, picked, tuned, default, select_ms))
            writer.writerow([name, label, pick.source, *figures, *names[:2], DEVICE.name, toolchain(DEVICE)])
            shares.setdefault(name, []).append(tuned / picked)
    means = {name: statistics.geometric_mean(own) for name, own in shares.items()}
    for name, own in shares.items():
        count = f"{len(own)} of {len(requests[name])} shapes"
        say(f"{name}: {means[name]:.3f} of the tuned speed, at least {min(own):.3f}, on {count}")
    with suppress(statistics.StatisticsError):
        say(f"geometric mean over {len(means)} operations: {statistics.geometric_mean(means.values()):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=("tune", "measure"))
    parser.add_argument("folder", type=Path, help="of the tables")
    parser.add_argument("workloads", type=Path, nargs="*", help="further problems, which are tuned first")
    parser.add_argument("--shapes", type=Path, help="in place of workloads/shipped.csv, or of workloads/held_out.csv")
    parser.add_argument("--seconds", type=float, help="when tuning is stopped (default: 250, and 95 for measure)")
    parser.add_argument("--trials", type=int, help="for each problem (default: until its search stops)")
    parser.add_argument("--out", type=Path, default=WORKLOADS.with_name("held_out.csv"), help="for measure")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not serves(arguments.folder.name, DEVICE.name):
        parser.error(f"the folder's name must be a word of {DEVICE.name!r}, in lower case")
    if arguments.child:
        return tune_one(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        (make_tables if arguments.job == "tune" else measure)(arguments, Path(scratch))


if __name__ == "__main__":
    main()
