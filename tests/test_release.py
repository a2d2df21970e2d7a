"""What a release has stored stays a hit, and a program that was written against it keeps working."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from forked_python import forked_python
from support import ROOT

RELEASE = ROOT / "tests/data/release_0_1"
ON_THE_INTERPRETER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def database(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((RELEASE / "database.sql").read_text())
    return db


def run(script, **settings):
    """The lines that a script prints, which can use `program`, `tuner` and `command`."""
    start = f"import sys; sys.path.append({str(RELEASE)!r}); import program, tuner"
    command = "from tuner.cli.main import main as command"
    return forked_python("-c", f"{start}; {command}\n{script}", **ON_THE_INTERPRETER | settings)[0].splitlines()


def test_the_database_the_table_and_the_recorded_workload_give_the_same_winners(database, tmp_path):
    table = shutil.copy(RELEASE / "table.json", tmp_path)
    imported, exported = tmp_path / "imported.db", tmp_path / "exported.json"
    script = f"""
assert command(["import", {table!r}, "--db", {str(imported)!r}]) == 0
assert command(["export", {str(exported)!r}, "--db", {str(database)!r}]) == 0
for stored in {[str(database), table, str(imported), str(exported)]}:
    tuner.configure(db=stored)
    program.main({str(RELEASE / "workload.jsonl")!r})
"""
    before = database.read_bytes()
    lines = run(script, TUNER_ON_MISS="error")
    assert list(map(json.loads, lines[-4:])) == [json.loads((RELEASE / "ran.json").read_text())] * 4
    assert database.read_bytes() == before
