"""The database keeps what it is given, and leaves alone what is not its own."""

import json
import sqlite3
from dataclasses import replace

import pytest
from support import ROOT, output_of, python

from tuner import DatabaseError
from tuner.storage.database import Database
from tuner.storage.schema import Subject, Trial, Winner

SUBJECT = Subject(operation="op", problem="{}", device="gpu", toolchain="t", label="'; DROP--", flops=1, min_bytes=8)
TRIAL = Trial(stage="search", instance="f:a=1", fingerprint="code", status="ok", time_us=2.0)
WINNER = Winner(
    fingerprint="code",
    instance="f:a=1",
    time_us=2.0,
    spread_us=0.1,
    default_us=3.0,
    torch_us=None,
    ceiling_bytes_per_s=None,
)


def filled(target):
    database = Database(str(target))
    database.begin([SUBJECT])
    database.add_trial(SUBJECT, TRIAL)
    assert database.settle(SUBJECT, WINNER, ["code"], replacing=None)
    return database


@pytest.mark.parametrize("form", ["{}/new folder/a?b#c.db", "sqlite:///{}/url.db"])
def test_records_come_back_as_they_went_in(tmp_path, form):
    filled(form.format(tmp_path))
    database = Database(form.format(tmp_path))
    assert database.winners() == [(SUBJECT, WINNER)]
    assert database.history(SUBJECT, ["code"]).trials == [TRIAL]
    assert database.history(SUBJECT, ["other code"]).trials == []
    assert database.winners(replace(SUBJECT, device="another")) == []


def tables(path):
    query = "select sql from sqlite_master where sql is not null"
    return {" ".join(sql.split()) for (sql,) in sqlite3.connect(path).execute(query)}


@pytest.mark.parametrize("version", [1, 2])
def test_a_database_of_each_schema_is_read_as_it_is_and_migrated_whole_by_a_writer(db, tmp_path, version):
    sqlite3.connect(db).executescript((ROOT / f"tests/data/schema_{version}.sql").read_text())
    database, before = Database(str(db)), db.read_bytes()
    for migrated in (False, True):
        assert database.winners() == database.find(SUBJECT).winners == [(SUBJECT, WINNER)]
        assert database.find(replace(SUBJECT, problem="[]")).winners == []
        assert database.history(SUBJECT, ["code"]).trials == [TRIAL]
        assert [each.features for each in database.evidence.witnesses("op", 1)] == ["{}"] * (version - 1)
        assert (database.evidence.predictor("op", "gpu") is None) == (version == 1)
        assert migrated or db.read_bytes() == before
        database.begin([SUBJECT])
    filled(tmp_path / "new.db")
    assert tables(db) == tables(tmp_path / "new.db")
    assert sqlite3.connect(db).execute("select version from tuner_schema").fetchall() == [(2,)]


def test_a_predictor_gives_way_only_to_one_that_has_seen_as_much(db):
    store = filled(db).evidence
    for features, revision in (("{}", 1), ("{}", 1), ('{"a": 1}', 2)):
        store.add(SUBJECT, 1, features, "[]")
        assert [each.revision for each in store.witnesses("op", 1)] == [revision]
    for revision, arrays, kept in ((2, b"new", b"new"), (1, b"old", b"new"), (2, b"again", b"again")):
        store.set_predictor("op", "gpu", 1, revision, arrays)
        assert store.predictor("op", "gpu").arrays == kept


def test_reading_creates_nothing(tmp_path):
    assert Database(str(tmp_path / "absent/tuner.db")).winners() == []
    assert Database(str(tmp_path / "tuner.db")).find(SUBJECT).winners == []
    assert list(tmp_path.iterdir()) == []


def test_a_winner_is_replaced_only_by_a_run_that_saw_it(db):
    database, rival = filled(db), replace(WINNER, instance="f:a=2")
    assert not database.settle(SUBJECT, rival, ["code"], replacing=None)
    assert database.settle(SUBJECT, rival, ["code"], replacing=WINNER.instance)
    edited = replace(WINNER, fingerprint="edited")
    assert database.settle(SUBJECT, edited, ["edited"], replacing=None)
    assert {winner for _, winner in database.winners()} == {rival, edited}


def test_a_winner_found_wrong_is_withdrawn_at_once(db):
    database = filled(db)
    database.add_trial(SUBJECT, replace(TRIAL, status="wrong", time_us=None, reason="a race"))
    assert database.winners() == []


def test_an_interrupted_forced_workload_does_not_start_again(db):
    database, second = filled(db), replace(SUBJECT, problem="[]")
    database.begin([SUBJECT, second], force=True)
    assert database.history(SUBJECT, ["code"]).trials == []
    database.add_trial(SUBJECT, TRIAL)
    database.settle(SUBJECT, WINNER, ["code"], replacing=WINNER.instance)
    database.begin([SUBJECT, second], force=True)
    assert database.history(SUBJECT, ["code"]).trials == [TRIAL]
    database.settle(second, WINNER, ["code"], replacing=None)
    database.begin([SUBJECT, second], force=True)
    assert database.history(SUBJECT, ["code"]).trials == []


def altered(statement):
    def alter(path):
        filled(path)
        sqlite3.connect(path).executescript(statement)

    return alter


def overwritten(path):
    filled(path)
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (altered("update tuner_schema set version = 3"), "schema version 3, newer"),
        (altered("drop table winners"), "damaged"),
        (altered("drop table predictors"), "damaged"),
        (overwritten, "damaged"),
        (lambda path: (filled(path), path.write_bytes(path.read_bytes()[:6000])), "damaged"),
        (lambda path: path.write_text("operation,shape\n" * 50), "not a database"),
        (lambda path: sqlite3.connect(path).executescript("create table photos (id)"), "another program"),
    ],
)
def test_a_file_that_is_not_ours_to_use_is_named_and_left_untouched(db, spoil, words):
    spoil(db)
    before = db.read_bytes()
    for use in (Database.winners, lambda database: database.find(SUBJECT), lambda database: database.begin([SUBJECT])):
        with pytest.raises(DatabaseError, match=words) as error:
            use(Database(str(db)))
        assert str(db) in str(error.value)
    assert db.read_bytes() == before
    assert list(db.parent.iterdir()) == [db]


def test_a_folder_or_an_unknown_url_is_an_error_without_its_password(tmp_path):
    for target in (str(tmp_path), "nosuch://user:secret@/db", "sqlite://"):
        with pytest.raises(DatabaseError) as error:
            Database(target).begin([SUBJECT])
        assert "secret" not in str(error.value)


def test_a_reader_gets_past_a_writer_that_was_killed(db):
    filled(db)
    script = f"""
import os, sqlite3
connection = sqlite3.connect({str(db)!r})
connection.execute("pragma cache_size = 1")
connection.execute("delete from winners")
connection.execute("update trials set reason = zeroblob(1000000)")
os._exit(0)
"""
    output_of(python("-c", script))
    assert db.with_name("tuner.db-journal").exists()
    assert Database(str(db)).winners() == [(SUBJECT, WINNER)]


STAMPEDE = """
import json, multiprocessing, sys
from dataclasses import replace
from tuner.storage.database import Database
from tuner.storage.schema import Subject, Trial, Winner

subject, trial, winner = (kind(**fields) for kind, fields in zip((Subject, Trial, Winner), json.loads(sys.argv[2])))

def work(number):
    own = replace(subject, problem=str(number))
    for turn in range(30):
        barrier.wait(200)
        database = Database(f"{sys.argv[1]}/{turn}/tuner.db")
        database.winners(own)
        database.begin([subject, own])
        database.add_trial(subject, replace(trial, instance=str(number)))
        assert database.settle(own, winner, ["code"], replacing=None)

context = multiprocessing.get_context("fork")
barrier = context.Barrier(16)
processes = [context.Process(target=work, args=(number,)) for number in range(16)]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
"""


def test_16_processes_on_a_new_database_lose_nothing_30_times_over(tmp_path):
    output_of(python("-c", STAMPEDE, tmp_path, json.dumps([vars(SUBJECT), vars(TRIAL), vars(WINNER)])))
    for turn in range(30):
        database = Database(f"{tmp_path}/{turn}/tuner.db")
        assert sorted(int(trial.instance) for trial in database.history(SUBJECT, ["code"]).trials) == list(range(16))
        assert sorted(int(subject.problem) for subject, _ in database.winners()) == list(range(16))
