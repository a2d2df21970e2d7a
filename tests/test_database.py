"""The database keeps what it is given, and leaves alone what is not its own.

The tests that take `source` are its contract. They run on SQLite, and on the server that TUNER_TEST_POSTGRES names.
"""

import gc
import itertools
import multiprocessing
import os
import re
import secrets
import socket
import sqlite3
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from both_targets import AsKernel, block_of
from commanding import Terminal
from made_up import grid, store
from sqlalchemy import Double, Float, MetaData, NullPool, create_engine, event, make_url
from support import DEVICE, ROOT, output_of, python

import tuner
from tuner import DatabaseError
from tuner.storage.backends import with_driver
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, Trial, Winner
from tuner.storage.table import read_table

KEY = ProblemKey(operation="op", problem="{}", device="gpu", toolchain="t", label="'; DROP--", flops=1, min_bytes=8)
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
BEATS = {"seen": [WINNER], "beaten": [WINNER]}


def on_server(url, statement):
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture
def server():
    """Makes URLs of empty schemas, whose sessions have defaults that a careless client would trip over."""
    pytest.importorskip("psycopg")
    if not (url := os.environ.get("TUNER_TEST_POSTGRES")):
        pytest.skip("needs a PostgreSQL server: see .ci/with-servers")
    schemas = []

    def new():
        schemas.append(f"test_{secrets.token_hex(8)}")
        on_server(url, f"create schema {schemas[-1]}")
        options = f"-csearch_path={schemas[-1]} -ctimezone=Asia/Tokyo -cdefault_transaction_isolation=serializable"
        return make_url(url).update_query_dict({"options": options}).render_as_string(hide_password=False)

    yield new
    on_server(url, f"drop schema {', '.join(schemas)} cascade")


@pytest.fixture(params=["sqlite", "postgresql"])
def new_source(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("server")
    return lambda: f"{tmp_path}/{secrets.token_hex(8)}/tuner.db"


@pytest.fixture
def source(new_source):
    return new_source()


def filled(source):
    database = Database(str(source))
    database.begin([KEY])
    database.add_trial(KEY, TRIAL, {})
    assert database.store_winner(KEY, WINNER)
    return database


@pytest.mark.parametrize("form", ["{}/new folder/a?b#c@d@e.db", "sqlite:///{}/url.db"])
def test_a_file_may_have_any_name_or_be_a_url(tmp_path, form):
    filled(form.format(tmp_path))
    assert Database(form.format(tmp_path)).winners() == [(KEY, WINNER)]


def test_records_come_back_as_they_went_in(source):
    assert Database(source).winners() == Database(source).find(KEY) == []
    filled(source)
    database = Database(source)
    [stored] = database.find(KEY)
    assert (stored.key, stored.settled, stored.trials, stored.winners) == (KEY, True, [TRIAL], [WINNER])
    assert database.winners() == [(KEY, WINNER)]
    assert database.winners(replace(KEY, device="another")) == []


def test_a_long_key_and_a_reason_of_any_bytes_are_stored(source):
    database, key = filled(source), replace(KEY, problem=secrets.token_hex(10_000), min_bytes=2**40)
    database.begin([key, key])
    database.add_trial(key, replace(TRIAL, status="crash", time_us=None, reason="100%\0\u2603"), {})
    assert database.find(key)[0].trials[0].reason == "100% \u2603"
    assert database.faults("op", "gpu") == [(TRIAL.instance, "code")]


def test_a_table_goes_in_and_out_unchanged_and_times_are_in_utc(source):
    database, table = filled(source), read_table(ROOT / "tests/data/table_1.json")
    [own] = database.entries()
    assert abs(own.created.replace(tzinfo=UTC) - datetime.now(UTC)) < timedelta(hours=1)
    assert [database.merge(table) for _ in range(2)] == [2, 0]
    stored = [replace(entry, configs={}) for entry in database.entries()]
    assert all(replace(entry, evidence=None) in stored for entry in table)


def test_a_merge_that_fails_changes_nothing(source):
    database, table = filled(source), read_table(ROOT / "tests/data/table_1.json")
    before = database.entries()
    with pytest.raises(DatabaseError):
        database.merge([*table, table[0]])
    assert database.entries() == before


def test_of_threads_that_store_a_winner_at_once_one_wins(source):
    database = filled(source)

    def store(number):
        return database.store_winner(KEY, replace(WINNER, instance=str(number), fingerprint=str(number)), **BEATS)

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(store, range(8)))
    assert sum(outcomes) == 1 and [winner.instance for _, winner in database.winners()] == [str(outcomes.index(True))]


def tables(path):
    query = "select sql from sqlite_master where sql is not null and name != 'predictors'"  # which stays, unread
    return {" ".join(sql.split()) for (sql,) in sqlite3.connect(path).execute(query)}


@pytest.mark.parametrize("version", [1, 2])
def test_a_database_of_each_schema_is_read_as_it_is_and_migrated_whole_by_a_writer(db, tmp_path, version):
    sqlite3.connect(db).executescript((ROOT / f"tests/data/schema_{version}.sql").read_text())
    database, before = Database(str(db)), db.read_bytes()
    for migrated in (False, True):
        assert database.winners() == [(KEY, WINNER)] and database.find(KEY)[0].winners == [WINNER]
        assert database.find(replace(KEY, problem="[]")) == []
        assert database.find(KEY)[0].trials == [TRIAL]
        assert [each.features for each in database.evidence.tuned_problems("op", 1)] == ["{}"] * (version - 1)
        assert migrated or db.read_bytes() == before
        database.begin([KEY])
    filled(tmp_path / "new.db")
    assert tables(db) == tables(tmp_path / "new.db")
    assert sqlite3.connect(db).execute("select version from tuner_schema").fetchall() == [(4,)]


def loaded(source, dump):
    """A database with what a dump of an earlier release's SQLite file has."""
    if "://" not in source:
        Path(source).parent.mkdir()
        sqlite3.connect(source).executescript(dump)
        return
    original, tables = create_engine("sqlite://"), MetaData()
    with original.connect() as old, create_engine(with_driver(make_url(source)), poolclass=NullPool).begin() as new:
        old.connection.executescript(dump)
        tables.reflect(old)
        for column in (column for table in tables.tables.values() for column in table.columns):
            column.type = Double() if isinstance(column.type, Float) else column.type.as_generic()
        tables.create_all(new)
        for table in tables.sorted_tables:
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), rows)


def test_schema_3_gives_its_defaults_values_lists_and_calls_as_data_before_and_after_its_migration(source):
    loaded(source, (ROOT / "tests/data/release_0_2/database.sql").read_text())
    database, seen = Database(source), []
    for _ in range(2):
        [function] = database.find(database.keys_of("release.column_sums")[0])
        [winner], configs = function.winners, database.overview.configs()
        values = [configs[function.key.operation, name] for name in (winner.instance, winner.default_instance)]
        assert [(each["WAY"], each["BLOCK"]) for each in values] == [("torch.sum", None), ("kernel", 2)]
        assert [each.size for each in function.lists] == [3] and {t.stage for t in function.trials} == {
            "search",
            "final",
        }
        assert '"shape": [6, 16]' in database.saved_call(function.key, "")
        seen.append((database.entries(), [vars(each) for each in database.overview.problems()]))
        database.begin([])
    assert seen[0] == seen[1] and len(seen[0][0]) == 4
    assert len(database.overview.configs()) == len(
        {(key.operation, t.instance) for key, _ in database.winners() for t in database.find(key)[0].trials}
    )


def test_the_revisions_change_with_the_evidence_and_with_the_trials(source):
    database, seen = filled(source), []
    for features in ("{}", "{}", '{"a": 1}'):
        database.evidence.add(KEY, 1, features, "[]")
        seen.append(database.revisions())
    database.add_trial(KEY, TRIAL, {})
    assert seen[0] == seen[1] and seen[1][0] != seen[2][0] == database.revisions()[0]
    assert seen[1][1] == seen[2][1] != database.revisions()[1]


def test_reading_creates_nothing(tmp_path):
    assert Database(str(tmp_path / "absent/tuner.db")).winners() == []
    assert Database(str(tmp_path / "tuner.db")).find(KEY) == []
    assert list(tmp_path.iterdir()) == []


def test_a_winner_is_replaced_only_by_a_run_that_saw_and_beat_it(source):
    database, faster = filled(source), replace(WINNER, instance="f:a=2", fingerprint="second")
    assert not database.store_winner(KEY, faster)
    assert database.store_winner(KEY, faster, **BEATS)
    edited = replace(WINNER, fingerprint="edited")
    assert database.store_winner(KEY, edited, seen=[faster])
    assert {winner for _, winner in database.winners()} == {faster, edited}


def test_a_winner_found_wrong_is_withdrawn_at_once(source):
    database = filled(source)
    database.add_trial(KEY, replace(TRIAL, status="wrong", time_us=None, reason="a race"), {})
    assert database.winners() == []


def test_an_interrupted_forced_workload_does_not_start_again(source):
    database, second = filled(source), replace(KEY, problem="[]")
    database.begin([KEY, second], force=True)
    assert database.find(KEY)[0].trials == []
    database.add_trial(KEY, TRIAL, {})
    database.store_winner(KEY, WINNER, **BEATS)
    database.begin([KEY, second], force=True)
    assert database.find(KEY)[0].trials == [TRIAL]
    database.store_winner(second, WINNER)
    database.begin([KEY, second], force=True)
    assert database.find(KEY)[0].trials == []


def interrupt_at(step):
    """A profile function that raises where Python would run a signal handler: as a call starts or returns."""
    steps = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and "sqlalchemy" in frame.f_code.co_filename and next(steps) == step:
            raise KeyboardInterrupt

    return profile


def test_ctrl_c_anywhere_in_a_transaction_is_raised_and_not_logged(db, caplog, request):
    gc.disable()  # Python drops an exception in the finalizer of some earlier test's object
    request.addfinalizer(gc.enable)
    database = filled(db)
    assert database.operations() == ["op"]
    for step in itertools.count():
        sys.setprofile(interrupt_at(step))
        try:
            database.operations()
        except KeyboardInterrupt:
            continue
        finally:
            reached_the_end = sys.getprofile()  # Python removes one that has raised
            sys.setprofile(None)
        break
    assert step > 100 and reached_the_end and caplog.text == ""
    assert database.find(KEY)[0].trials == [TRIAL]


def test_an_error_after_ctrl_c_keeps_its_cause(db):
    db.write_text("not a database" * 10)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(DatabaseError, match="is not a database"):
            Database(str(db)).operations()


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
        (altered("update tuner_schema set version = 5"), "schema version 5, newer"),
        (altered("drop table winners"), "damaged"),
        (altered("drop table config_lists"), "damaged"),
        (overwritten, "damaged"),
        (lambda path: (filled(path), path.write_bytes(path.read_bytes()[:6000])), "damaged"),
        (lambda path: path.write_text("operation,shape\n" * 50), "not a database"),
        (lambda path: sqlite3.connect(path).executescript("create table photos (id)"), "another program"),
    ],
)
def test_a_file_that_is_not_ours_to_use_is_named_and_left_untouched(db, spoil, words):
    spoil(db)
    before = db.read_bytes()
    for use in (Database.winners, lambda database: database.find(KEY), lambda database: database.begin([KEY])):
        with pytest.raises(DatabaseError, match=words) as error:
            use(Database(str(db)))
        assert str(db) in str(error.value)
    assert db.read_bytes() == before
    assert list(db.parent.iterdir()) == [db]


def test_a_server_may_hold_other_tables_but_none_with_our_names_and_no_newer_schema(server):
    shared, taken = server(), server()
    on_server(shared, "create table photos (id int)")
    on_server(taken, "create table trials (id int)")
    assert filled(shared).winners() == [(KEY, WINNER)]
    on_server(shared, "update tuner_schema set version = 5")
    wrong = make_url(shared).set(password="secret").render_as_string(hide_password=False)
    for url, words in ((shared, "version 5, newer"), (taken, "another program"), (wrong, "authentication failed")):
        with pytest.raises(DatabaseError, match=words) as error:
            Database(url).begin([KEY])
        assert make_url(url).password not in str(error.value)


@pytest.mark.parametrize(
    "form",
    [
        ".",
        "sqlite://",
        "nosuch://user:secret@/db",
        "postgresql://user:secret@{}/db",
        "postgres://user@{}/db?password=secret&sslpassword=secret",
        "postgresql://user:top@secret@{}/db",
        "postgresql://{}/db?password=top@secret",
        "postgresql://{}/db&password=secret",
        "postgresql://user:secret/db",
        "postgresql:/user:secret@{}/db",
        "host=localhost password=secret",
    ],
)
def test_a_folder_or_a_bad_url_is_an_error_without_its_password(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed, pytest.raises(DatabaseError) as error:
        closed.bind(("127.0.0.1", 0))
        Database(form.format(f"127.0.0.1:{closed.getsockname()[1]}")).begin([KEY])
    assert "secret" not in "".join(traceback.format_exception(error.value)) and not list(tmp_path.iterdir())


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
    assert Database(str(db)).winners() == [(KEY, WINNER)]


def work_at_once(number, databases, barrier):
    own = replace(KEY, problem=str(number))
    for database in databases:
        barrier.wait(200)
        database.winners(own)
        database.begin([KEY, own])
        database.add_trial(KEY, replace(TRIAL, instance=str(number)), {})
        database.evidence.add(own, 1, "{}", "{}")
        assert database.store_winner(own, WINNER)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_16_forked_processes_on_a_new_database_lose_nothing_time_after_time(new_source):
    first = new_source()
    databases = [Database(first), *(Database(new_source()) for _ in range(1 if "://" in first else 7))]
    assert databases[0].winners() == []  # the children get one that has been used
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(16)
    processes = [context.Process(target=work_at_once, args=(number, databases, barrier)) for number in range(16)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    for database in databases:
        assert sorted(int(trial.instance) for trial in database.find(KEY)[0].trials) == list(range(16))
        assert sorted(int(key.problem) for key, _ in database.winners()) == list(range(16))
        assert [each.revision for each in database.evidence.tuned_problems("op", 1)] == list(range(16, 0, -1))


@pytest.mark.parametrize("form", ["file:{}?mode=ro&uri=true", "file:{}?uri=true&immutable=1&mode=ro", "{}?mode=ro"])
def test_a_sqlite_urls_query_is_obeyed(db, form):
    filled(str(db))
    before, database = db.read_bytes(), Database(f"sqlite:///{form.format(db)}")
    assert database.winners() == [(KEY, WINNER)]
    with pytest.raises(DatabaseError, match="readonly"):
        database.begin([KEY])
    with pytest.raises(DatabaseError, match="No such file"):
        Database(f"sqlite:///{form.format(db.with_name('absent.db'))}").winners()
    assert db.read_bytes() == before and list(db.parent.iterdir()) == [db]


@pytest.mark.parametrize(
    ("query", "words"), [("mode=memory&uri=true", "in memory"), ("mdoe=ro", "'mdoe'"), ("timeout=long", "seconds")]
)
def test_a_query_that_cannot_be_obeyed_is_refused(db, query, words):
    with pytest.raises(DatabaseError, match=words):
        Database(f"sqlite:///file:{db}?{query}")


def test_a_locked_file_is_waited_for_once(db):
    filled(str(db))
    database, statements = Database(f"sqlite:///{db}?timeout=0.05"), []
    event.listen(database._connector._engine, "handle_error", lambda context: statements.append(context.statement))
    with sqlite3.connect(db, isolation_level=None) as holder, pytest.raises(DatabaseError, match="locked"):
        holder.execute("begin exclusive")
        database.find(KEY)
    assert len(statements) == 1


def as_another_user(work):
    """Root may read and write anything."""
    if not (child := os.fork()):
        try:
            if not os.geteuid():
                os.setuid(65534)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def folder():
    """One that every user can reach. A first use imports what the other user could not read."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        filled(f"{name}/tuner.db").find(KEY)
        yield Path(name)
        os.chmod(name, 0o755)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("closed", ["tuner.db", ""], ids=["the file", "its folder"])
def test_a_database_that_may_not_be_read_is_an_error_and_not_empty(folder, closed):
    def read():
        database = Database(f"{folder}/tuner.db")
        for question in (database.winners, lambda: database.find(KEY)):
            with pytest.raises(DatabaseError, match="cannot be used"):
                question()

    (folder / closed).chmod(0)
    as_another_user(read)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_default_file_that_cannot_be_written_goes_on_in_memory_with_its_winners(folder):
    def write():
        database, other = Database(f"{folder}/tuner.db", is_default=True), replace(KEY, problem="other")
        with pytest.warns(UserWarning, match="kept in memory"):
            database.or_in_memory(lambda: database.begin([other]))
        database.store_winner(other, WINNER)
        assert {key for key, _ in database.winners()} == {KEY, other}

    (folder / "tuner.db").chmod(0o444)
    as_another_user(write)
    assert Database(f"{folder}/tuner.db").winners() == [(KEY, WINNER)]


def test_another_programs_table_further_on_the_search_path_is_left_alone(server):
    ours, theirs = server(), server()
    on_server(theirs, "create table trials (theirs int); create table evidence (theirs int)")
    own, other = (re.search(r"test_\w{16}", each)[0] for each in (ours, theirs))
    both = ours.replace(own, f"{own},{other}")
    assert Database(both).winners() == []
    filled(both)
    assert Database(ours).find(KEY)[0].trials == [TRIAL]


def test_a_read_only_server_keeps_serving_its_winners_beside_new_ones_in_memory(server, simulator):
    simulator.devices, simulator.time = [DEVICE], lambda problem, plan, device: 1 / block_of(plan)
    tuner.configure(db=(url := server()))
    AsKernel([64, 128]).call()
    tuner.configure(db=url.replace("serializable", "serializable+-cdefault_transaction_read_only%3Don"))
    with pytest.warns(UserWarning, match="kept in memory.*read-only"):
        AsKernel([64, 128]).call(50)
    assert [AsKernel([64, 128]).select(n) for n in (100, 50)] == [(128, "tuned", False)] * 2


def test_optuna_studies_go_to_postgresql_through_the_driver_of_our_extra(server, db, capsys):
    store(db, trials=grid()[:3])
    said = Terminal(capsys)(f"report --json --optuna {server()}").err
    assert "3 new trials for: optuna-dashboard postgresql+psycopg://tuner:***@" in said
