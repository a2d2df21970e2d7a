"""Time the commands at a server's size, with no GPU: `TRITON_INTERPRET=1 python results/scale.py OUT.csv`.

One key of examples/attention.py is recorded and tuned. Its rows are then copied to 300 names with 200 keys each, and
its recorded line to 100,000 lengths. Each command runs in a new process, on those and on the single key.
"""

import csv
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/attention.py"
KERNELS, KEYS, LINES = 300, 200, 100_000
CALL = """
import time, torch, attention
q = torch.zeros(2, 20, 16, dtype=torch.float16)
start = time.perf_counter()
attention.attention(q.normal_(), q, q)
print(time.perf_counter() - start)
"""


def run(*arguments, **settings):
    """Its seconds, its peak memory in MiB, and its output."""
    start, environment = time.perf_counter(), os.environ | settings | {"PYTHONPATH": str(EXAMPLE.parent)}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def multiply(path):
    with sqlite3.connect(path) as db:
        db.execute("create temporary table copies (id, name, n)")
        pairs = [(kernel, n) for kernel in range(KERNELS) for n in range(32, 32 + KEYS)][1:]
        rows = [(at, "examples.attention" + f"{kernel}" * bool(kernel), n) for at, (kernel, n) in enumerate(pairs, 2)]
        db.executemany("insert into copies values (?, ?, ?)", rows)
        changed = {"problem_id": "copies.id", "operation": "name", "revision": "copies.id"}
        changed |= {"problem": "replace(problem, ':32', ':' || n)", "label": "replace(label, '=32', '=' || n)"}
        changed |= {"features": "json_set(features, '$.key_N', n / 10.0)"}
        for table in ("problems", "trials", "winners", "evidence", "saved_calls", "searched_lists"):
            own = changed | {"id": "copies.id" if table == "problems" else "null"}
            values = [own.get(name, f"{table}.{name}") for _, name, *_ in db.execute(f"pragma table_info({table})")]
            db.execute(f"insert into {table} select {', '.join(values)} from copies cross join {table}")


def measure(folder, size):
    db, table, calls = (folder / name for name in ("tuner.db", f"{size}.json", "calls.jsonl"))
    commands = {
        "export": ["export", table, "--db", db],
        "import": ["import", table, "--db", folder / f"{size}.db"],
        "show": ["show", "--db", db],
        "report": ["report", "--db", db, "--out", folder / f"{size}.html"],
        "show of the table": ["show", "--db", table],
        "tune --seconds 5": [
            "tune",
            "--workload",
            calls,
            "--import",
            EXAMPLE,
            "--seconds",
            5,
            "--db",
            folder / "new.db",
        ],
    }
    figures = {name: run("-m", "tuner", *each)[:2] for name, each in commands.items()}
    _, memory, said = run("-c", CALL, TUNER_DB=str(table), TUNER_ON_MISS="error")
    return figures | {"first call from the table": (float(said), memory)}


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calls = folder / "calls.jsonl"
        run("-c", CALL, TUNER_DB=f"{folder}/tuner.db", TUNER_RECORD=str(calls))
        small, line = measure(folder, "small"), calls.read_text()
        multiply(folder / "tuner.db")
        lines = [line.replace(", 20, 16]", f", {n}, 16]", 1) for n in range(20, 20 + LINES)]
        calls.write_text("".join(lines))
        large = measure(folder, "large")
        reading = (
            "import sys, attention, pathlib, tuner.workloads.reading as r; r.read_workload(pathlib.Path(sys.argv[1]))"
        )
        large["reading a recording"] = run("-c", reading, calls)[:2]
        calls.write_text(line)
        small["reading a recording"] = run("-c", reading, calls)[:2]
        print(f"the table has {(folder / 'large.json').stat().st_size >> 20} MiB")
    with open(sys.argv[1], "w", newline="") as file:
        rows = [(each, *(f"{value:.2f}" for value in (*small[each], *large[each]))) for each in large]
        heading = "command", "small_s", "small_mib", "large_s", "large_mib"
        csv.writer(file, lineterminator="\n").writerows([heading, *rows])
    print(Path(sys.argv[1]).read_text())


if __name__ == "__main__":
    main()
