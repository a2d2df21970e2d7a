"""What a release has stored stays a hit, and a program that was written against it keeps working."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from forked_python import forked_python
from support import ROOT

ON_THE_INTERPRETER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(params=["release_0_1", "release_0_2"])
def release(request):
    return ROOT / "tests/data" / request.param


@pytest.fixture
def database(release, db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((release / "database.sql").read_text())
    return db


def run(release, script, **settings):
    """The lines that a script prints, which can use `program`, `tuner` and `command`."""
    start = f"import sys; sys.path.append({str(release)!r}); import program, tuner"
    command = "from tuner.cli.main import main as command"
    return forked_python("-c", f"{start}; {command}\n{script}", **ON_THE_INTERPRETER | settings)[0].splitlines()


def test_the_database_the_table_and_the_recorded_workload_give_the_same_winners(release, database, tmp_path):
    table = shutil.copy(release / "table.json", tmp_path)
    migrated = shutil.copy(database, tmp_path / "migrated.db")
    imported, exported = tmp_path / "imported.db", tmp_path / "exported.json"
    sources = list(map(str, (database, table, imported, exported, migrated)))
    script = f"""
assert command(["import", {str(table)!r}, "--db", {str(imported)!r}]) == 0
assert command(["import", {str(table)!r}, "--db", {str(migrated)!r}]) == 0
assert command(["export", {str(exported)!r}, "--db", {str(database)!r}]) == 0
for stored in {sources}:
    assert command(["check", "--strict", "--import", "program", "--db", stored]) == 0
for stored in {sources}:
    tuner.configure(db=stored)
    program.main({str(release / "workload.jsonl")!r})
"""
    before = database.read_bytes()
    lines = run(release, script, TUNER_ON_MISS="error")
    assert list(map(json.loads, lines[-5:])) == [json.loads((release / "ran.json").read_text())] * 5
    assert database.read_bytes() == before


def test_the_default_policy_tunes_nothing_again(release, database):
    before = database.read_bytes()
    assert json.loads(run(release, "program.main()")[-1]) == json.loads((release / "ran.json").read_text())
    assert database.read_bytes() == before


def test_a_fresh_database_runs_none_of_the_hashes_of_release_0_1(release):
    script = """
from tuner.compat import fingerprint
fingerprint._Describer = None
program.main()
tuner.configure()
program.main()
"""
    assert len(run(release, script)) == 2


def test_tuning_a_recording_again_tries_nothing_again_and_a_longer_list_only_what_is_new(db):
    release = ROOT / "tests/data/release_0_2"
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((release / "database.sql").read_text())
    script = f"""
import json, torch, triton
assert command(["tune", "--workload", {str(release / "workload.jsonl")!r}, "--import", "program"]) == 0
program.column_sums.configs = [*program.column_sums.configs, triton.Config(dict(WAY="kernel", BLOCK=8))]
print(program.column_sums.tune(torch.arange(96.0).view(6, 16)).new_trials)
"""
    *said, new_trials = run(release, script)
    assert "4 of 4 had no trial left to run" in said[-1] and new_trials == "1"
