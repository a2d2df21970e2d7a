"""Measure the search and the predictions on a GPU.

    python results/search.py FOLDER [--parts space cold exhaustive predict misses] [--only OPERATION ...]

It appends to FOLDER/search.csv as it goes, and keeps its databases beside that. `exhaustive` needs the database that
`cold` left there, and `misses` that of `predict`. docs/benchmarks.md gives the method.
"""

import argparse
import csv
import json
import math
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from finals import DEVICE, LOCATION, final_times, tune_here

from tuner import Rule
from tuner.core.space import Space
from tuner.csv_files import csv_rows
from tuner.dispatch.selection import select
from tuner.errors import TuningError
from tuner.history.evidence import FORMAT
from tuner.history.shipped import SWITCH
from tuner.history.similarity import describe_problem
from tuner.runtime.devices import toolchain
from tuner.search.pool import Pool
from tuner.search.rounds import Search
from tuner.storage.database import Database
from tuner.targets.operation.target import OperationTarget
from tuner.tuning.result import Tuned
from tuner.tuning.task import Request
from tuner.workers.executor import local_executor
from tuner.workloads.flags import problem_from_texts
from tuner.workloads.reading import read_workload

HERE = Path(__file__).parent
COLUMNS = ("part", "operation", "problem", "measure", "value", "instance", "device", "toolchain")
SHAPES = 3  # of each operation, for cold and exhaustive

Row = tuple[str, str, float] | tuple[str, str, float, str]  # a problem's label, a measure, its value, an instance


def requests_of(path: Path, name: str) -> list[Request]:
    return [request for request in read_workload(path) if request.target.name == name]


def new_database(arguments: argparse.Namespace, name: str, kind: str, copy_of: str | None = None) -> Path:
    path = arguments.folder / f"{name}.{kind}.db"
    path.unlink(missing_ok=True)
    if copy_of:
        shutil.copy(path.with_name(f"{name}.{copy_of}.db"), path)
    return path


def tuned(requests: Sequence[Request], database: Path, **options: object) -> list[Tuned]:
    outcomes = tune_here(requests, Database(str(database)), **options)
    if errors := [each for each in outcomes if isinstance(each, TuningError)]:
        raise errors[0]
    return outcomes


def space(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    """From a family to a search that can ask: the operation's own, and a million that one rule must see one by one."""
    request = requests_of(arguments.shapes, name)[0]
    parameters = {letter: tuple(2**n for n in range(10)) for letter in "abcdef"}
    rule = Rule(name="all", check=lambda problem, config, device: None if sum(config.values()) % 7 else "a: refused")
    worst = replace(request.target.operation.families[0], parameters=parameters, rules=[rule], preferences=())
    cases = {request.case.problem.label: request.target}
    if name == "reduce":  # any one operation will do to hold it
        cases["one rule over a million"] = OperationTarget(replace(request.target.operation, families=[worst]))
    for label, target in cases.items():
        start, pools, combinations = time.perf_counter(), [], 0
        for family in target.operation.families:
            valid = Space(target, family.name, request.case.problem, DEVICE)
            valid.narrow()
            combinations += valid.combinations
            if valid.size:
                pools.append(Pool(family.name, family.parameters, valid.points(np.arange(valid.size))))
        Search(pools, "gp", 0, trials=1, patience=None, cores=1)
        yield label, "ready_s", time.perf_counter() - start
        yield label, "combinations", combinations


def cold(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    """One command tunes the shapes with default settings. All but the further shapes' seconds count for the first."""
    shutil.rmtree(os.environ["TRITON_CACHE_DIR"], ignore_errors=True)
    header, rows = csv_rows(arguments.shapes.read_text(), "operation")
    with tempfile.NamedTemporaryFile("w") as workload:
        csv.writer(workload).writerows([header, *[row for _, row in rows if name in row][:SHAPES]])
        workload.flush()
        flags = "--workload", workload.name, "--db", new_database(arguments, name, "cold"), "--seed", "0", "--json"
        start = time.perf_counter()
        output = subprocess.run([sys.executable, "-m", "tuner", "tune", *flags], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - start
    first, *further = json.loads(output.stdout)
    yield first["problem"], "first_s", seconds - sum(each["seconds"] for each in further)
    yield from ((each["problem"], "further_s", each["seconds"]) for each in further)
    yield from ((each["problem"], "trials", each["trials"], each["instance"]) for each in (first, *further))


def exhaustive(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    """It goes on from the trials of `cold`, so only the rest are run. The two winners then meet in a final."""
    requests = requests_of(arguments.shapes, name)[:SHAPES]
    database = Database(str(arguments.folder / f"{name}.cold.db"))
    ours = [select(each.target, each.case.problem, DEVICE, database) for each in requests]
    if any(each.source != "tuned" for each in ours):
        raise SystemExit(f"{name}: run the part `cold` first")
    best = tuned(requests, new_database(arguments, name, "exhaustive", "cold"), sampler="exhaustive")
    entries = []
    for request, own, each in zip(requests, ours, best, strict=True):
        # Not its stored winner, which would stay ours unless another led by more than the noise.
        final = {trial.instance: trial.time_us or math.inf for trial in each.trials if trial.stage == "final"}
        entries.append((request, (own.instance.name, min(final, key=final.__getitem__))))
    for (found, optimum), (request, (_, fastest)), each in zip(final_times(entries), entries, best, strict=True):
        yield request.case.problem.label, "trials", each.summary()["trials"], fastest
        yield request.case.problem.label, "share", optimum / found


def predict(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    """Two shapes of three are tuned. The others are predicted, then tuned in a copy of the database."""
    requests = requests_of(arguments.prediction_shapes, name)
    held_out, path = requests[2::3], new_database(arguments, name, "trained")
    training = [each for each in requests if each not in held_out]
    for request, each in zip(training, tuned(training, path), strict=True):
        yield request.case.problem.label, "tune_s", each.seconds, each.instance.name
    target = requests[0].target
    guesses = [select(target, each.case.problem, DEVICE, Database(str(path))) for each in held_out]
    winners = tuned(held_out, new_database(arguments, name, "held_out", "trained"))
    entries = [
        (request, (winner.instance.name, guess.instance.name, target.default(request.case.problem, DEVICE).name))
        for request, winner, guess in zip(held_out, winners, guesses, strict=True)
    ]
    for (best, predicted, default), request, guess in zip(final_times(entries), held_out, guesses, strict=True):
        yield request.case.problem.label, "predicted", guess.source == "predicted"
        yield request.case.problem.label, "share", best / predicted, guess.instance.name
        yield request.case.problem.label, "default_share", best / default


def misses(name: str, arguments: argparse.Namespace) -> Iterator[Row]:
    """A new process for each width calls the operation with random row counts."""
    path = new_database(arguments, name, "padded", "trained")
    pad(path, requests_of(arguments.prediction_shapes, name), arguments.stored)
    before = path.stat().st_mtime_ns
    for columns in arguments.columns:
        command = sys.executable, HERE / "misses.py", name, str(columns), str(arguments.rows), str(arguments.calls)
        output = subprocess.run(command, env={**os.environ, "TUNER_DB": str(path)}, stdout=subprocess.PIPE, check=True)
        yield from ((f"{columns} columns", *each) for each in json.loads(output.stdout).items())
    yield "", "database_written", path.stat().st_mtime_ns != before
    path.unlink()  # it is large, and holds nothing that was measured


def pad(path: Path, requests: Sequence[Request], count: int) -> None:
    """Store `count` problems in all: the tuned ones again, with up to twice the rows, and their finals as trials."""
    target, choose = requests[0].target, random.Random(0)
    by_key = {target.key(each.case.problem): each.case.problem for each in requests}
    families = {key: target.default(problem, DEVICE).family for key, problem in by_key.items()}
    with closing(sqlite3.connect(path)) as connection, connection:
        originals = connection.execute("select id, problem from problems").fetchall()
        keys = {key for _, key in originals}
        while len(keys) < count:
            source, like = choose.choice(originals)
            (rows, columns), dims = by_key[like].x.shape, str(by_key[like].dims[0])
            shape = f"{choose.randint(rows // 2 + 1, 2 * rows)}x{columns}"
            problem = problem_from_texts(target, {"shape": shape, "dims": dims, "dtype": "bf16"})
            if (key := target.key(problem)) not in keys:
                keys.add(key)
                row = copy_rows(connection, "problems", f"id = {source}", id=None, problem=key, label=problem.label)
                features = json.dumps(describe_problem(target, problem, families[like]))
                own = f"problem_id = {source}"
                copy_rows(connection, "winners", own, problem_id=row)
                copy_rows(connection, "trials", f"{own} and stage = 'final'", id=None, problem_id=row)
                copy_rows(connection, "evidence", own, problem_id=row, revision=row, features=features, format=FORMAT)


def copy_rows(connection: sqlite3.Connection, table: str, where: str, **changes: object) -> int | None:
    names = [row[1] for row in connection.execute(f"pragma table_info({table})")]
    values = ", ".join(f":{name}" if name in changes else name for name in names)
    return connection.execute(f"insert into {table} select {values} from {table} where {where}", changes).lastrowid


PARTS: dict[str, Callable[[str, argparse.Namespace], Iterator[Row]]] = {
    part.__name__: part for part in (space, cold, exhaustive, predict, misses)
}


def print_summary(title: str, rows: Sequence[Row]) -> None:
    print(title)
    for measure in dict.fromkeys(row[1] for row in rows):
        values = [float(row[2]) for row in rows if row[1] == measure]
        mean = (statistics.geometric_mean if "share" in measure else statistics.mean)(values)
        print(f"  {measure:17} mean {mean:8.3f}  least {min(values):8.3f}  most {max(values):8.3f}", flush=True)


def main() -> None:
    os.environ[SWITCH] = ""  # the shipped tables would give these searches a head start
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the CSV and the databases")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", metavar="OPERATION", help="default: all that a part has shapes for")
    parser.add_argument("--shapes", type=Path, default=HERE / "workloads/search.csv", help="for the first three parts")
    parser.add_argument("--prediction-shapes", type=Path, default=HERE / "workloads/prediction.csv")
    parser.add_argument("--stored", type=int, default=10_000, help="problems in the database, for misses")
    parser.add_argument("--calls", type=int, default=1000, help="for misses")
    parser.add_argument("--rows", type=int, default=32768, help="the most, for misses")
    parser.add_argument("--columns", type=int, nargs="+", default=[1024], help="for misses")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.parts != ["cold"]:
        local_executor.start(LOCATION)
    with (arguments.folder / "search.csv").open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(COLUMNS)
        for part in (part for part in PARTS if part in arguments.parts):
            shapes = arguments.shapes if part in ("space", "cold", "exhaustive") else arguments.prediction_shapes
            for name in dict.fromkeys(request.target.name for request in read_workload(shapes)):
                if name in (arguments.only or [name]):
                    # An operation's parts share a compile cache, which `cold` empties.
                    os.environ["TRITON_CACHE_DIR"] = f"{tempfile.gettempdir()}/tuner-search-{os.getuid()}/{name}"
                    rows, start = [], time.perf_counter()
                    for row in PARTS[part](name, arguments):
                        label, measure, value, instance, *_ = *row, ""
                        where = DEVICE.name, toolchain(DEVICE)
                        writer.writerow([part, name, label, measure, round(value, 4), instance, *where])
                        rows.append(row)
                    print_summary(f"{part}, {name}: {time.perf_counter() - start:.0f} s", rows)


if __name__ == "__main__":
    main()
