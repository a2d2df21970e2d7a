"""Exported tables: writing, serving from and merging them, whoever made them."""

import json
import shutil
from dataclasses import replace

import pytest
import simulated
from commanding import Terminal, alter, column_sum
from simulated import GPU, OTHER_GPU
from support import REDUCE, ROOT

import tuner
from tuner import registry
from tuner.dispatch import selection
from tuner.history import shipped
from tuner.history.history import problem_key
from tuner.history.tables import export_table, import_table
from tuner.storage import table as table_file
from tuner.storage.database import Database
from tuner.storage.records import Trial
from tuner.storage.table import read_table, write_table
from tuner.workloads.reading import read_workload

TUNED = [column_sum(shape) for shape in ("4096x512", "32768x1024", "8192x4096")]
UNSEEN = column_sum("12288x1024")
SAMPLE = ROOT / "tests/data/table_1.json"
KERNEL = "models.attention.softmax_kernel"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    simulator = simulated.Simulator(folder / "tuner.db")
    simulator.tune(REDUCE, *TUNED, trials=24, sampler="random")
    export_table(simulator.database, folder / "table.json", registry.inspector(simulator))
    return folder


@pytest.fixture
def run(simulator, capsys):
    return Terminal(capsys)


@pytest.fixture
def table(made, tmp_path):
    return shutil.copy(made / "table.json", tmp_path / "table.json")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_entry(path, **fields):
    """That of 32768x1024, which is the first."""
    edit(path, lambda document: document["entries"][0].update(fields))


def select(source, problem, device=GPU):
    return selection.select(REDUCE, problem, device, Database(str(source)))


def test_a_table_serves_what_its_database_does_and_is_never_written(made, table, run):
    before = table.read_bytes()
    for each in (*TUNED, UNSEEN):
        served, original = select(table, each), select(made / "tuner.db", each)
        assert (served.instance, served.source) == (original.instance, "predicted" if each == UNSEEN else "tuned")
    assert run.json(f"show --db {table}") == run.json(f"show --db {made}/tuner.db")
    assert run.json(f"explain reduce --shape 12288x1024 --dims 0 --dtype bf16 --db {table}")["evidence"]["ranking"]
    for line in ("tune reduce --shape 4x4", "check --update", f"import {table}"):
        assert "read-only" in run.refuses(f"{line} --db {table}")
    assert Database(str(table)).read_only and not Database(str(made / "tuner.db")).read_only
    assert table.read_bytes() == before


def test_a_process_follows_a_table_that_is_replaced_and_keeps_one_that_is_removed(table):
    database = Database(str(table))
    assert len(database.winners()) == 3
    edit(table, lambda document: document["entries"].pop())
    assert len(database.winners()) == 2
    table.unlink()
    assert len(database.winners()) == 2
    with pytest.raises(tuner.DatabaseError, match="No such file"):
        Database(str(table)).winners()


def test_of_a_large_table_a_call_reads_only_the_entries_that_it_needs(table, run):
    entries = read_table(table)
    others = [replace(entries[0], key=replace(entries[0].key, operation=f"other {at}")) for at in range(400)]
    write_table([*entries, *others], table)
    good, answers = table.read_text(), [select(table, each) for each in (*TUNED, UNSEEN)]
    assert len(good) > 2**20 and [each.source for each in answers] == ["tuned"] * 3 + ["predicted"]
    table.write_text(good.replace('"spread_us": ', '"spread_us": nothing', 1), newline="\r\n")
    assert [select(table, each) for each in (*TUNED, UNSEEN)] == answers
    assert "entry 1 is not JSON" in run.refuses(f"show --db {table}")
    table.write_text(good[:-3])
    with pytest.raises(tuner.DatabaseError, match="it is not JSON"):
        select(table, TUNED[0])


def test_the_same_results_give_the_same_bytes_in_whatever_order_and_form_they_came(made, table, run, tmp_path, db):
    document = json.loads(table.read_text(), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x)
    labels = [entry["label"] for entry in document["entries"]]
    assert labels == sorted(labels) and all(entry["finalists"] and entry["evidence"] for entry in document["entries"])
    run(f"export {tmp_path}/copy.json --db {table}")
    assert (tmp_path / "copy.json").read_bytes() == table.read_bytes()

    edit(table, lambda document: document["entries"].reverse())
    assert run.json(f"import {table}") == {"entries": 3, "taken": 3, "unknown_operations": []}
    assert run.json(f"import {table}")["taken"] == 0
    run(f"export {tmp_path}/copy.json")
    assert (tmp_path / "copy.json").read_bytes() == (made / "table.json").read_bytes()

    for encoding in ("utf-8-sig", "utf-16"):  # as Windows saves it, after a formatter has written 1.0 as 1
        table.write_text(json.dumps(document, indent=4, sort_keys=True), encoding, newline="\r\n")
        assert set(Database(str(table)).winners()) == set(Database(str(db)).winners())
        assert select(table, UNSEEN).instance == select(db, UNSEEN).instance


@pytest.mark.parametrize(
    ("factor", "year", "taken"), [(0.5, 2099, 1), (2, 2099, 0), (0.5, 2001, 0)], ids=["wins", "slower", "older"]
)
def test_an_import_keeps_a_better_or_newer_local_result(made, table, run, db, factor, year, taken):
    shutil.copy(made / "tuner.db", db)
    local, time = select(db, TUNED[1]).instance.name, json.loads(table.read_text())["entries"][0]["time_us"]
    other = {"instance": "torch", "fingerprint": str(REDUCE.fingerprint(TUNED[1], REDUCE.resolve("torch"), GPU))}
    edit_entry(table, **other, time_us=factor * time, created=f"{year}-01-01T00:00:00Z")
    assert [run.json(f"import {table}")["taken"] for _ in range(2)] == [taken, 0]
    assert select(db, TUNED[1]).instance.name == ("torch" if taken else local)
    assert len(run.json("show")) == 3


def test_an_import_does_not_bring_back_what_was_wrong_here_and_its_evidence_joins_the_local(table, run, simulator, db):
    simulator.tune(REDUCE, column_sum("2048x2048"), trials=4)
    entry = read_table(table)[0]
    simulator.database.begin([entry.key])
    fault = {"instance": entry.winner.instance, "fingerprint": entry.winner.fingerprint, "reason": "a race"}
    simulator.database.add_trial(entry.key, Trial(stage="final", status="wrong", **fault), {})
    assert run.json(f"import {table}")["taken"] == 2
    assert len(selection.Lookup(REDUCE, UNSEEN, GPU, simulator.database).ranking.neighbours) == 3
    assert simulator.tune(REDUCE, TUNED[0], trials=2)[0].instance == select(table, TUNED[0]).instance


@pytest.mark.parametrize("device", [GPU.name, "a GPU that is not here"])
@pytest.mark.parametrize(
    ("config", "words"), [({"split": 7777}, "split must be one of"), ({"width": 16}, "vector width 16")]
)
def test_an_entry_outside_the_space_or_the_rules_is_named_and_never_run(
    table, run, db, tmp_path, device, config, words
):
    good = select(table, TUNED[1]).instance
    bad = replace(good, config={**good.config, **config}).name
    edit_entry(table, instance=bad, device=device)
    refusal = run.refuses(f"import {table}")
    assert f"reduce of sum 32768x1024 bf16 dims 0 on {device} is invalid" in refusal and words in refusal
    assert not db.exists()
    assert words in run(f"show --db {table}").out and words in run(f"check --db {table}", code=1).out
    assert words in run(f"export {tmp_path}/clean.json --db {table}").err
    assert len(read_table(tmp_path / "clean.json")) == 2
    with pytest.warns(UserWarning, match="32768x1024.*no longer a valid instance"):
        assert select(table, TUNED[1], replace(GPU, name=device)).instance.name != bad


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "it is not JSON"),
        (lambda path: path.write_text("[" * 100_000), "recursion"),
        (lambda path: path.write_text('{"name": "left-pad"}'), "not written by `tuner export`"),
        (lambda path: edit(path, lambda d: d.update(version=2)), "version 2, newer"),
        (lambda path: edit(path, lambda d: d["entries"].append(7)), "entry 4: expected an object"),
        (lambda path: edit(path, lambda d: d["entries"].append(d["entries"][0] | {"time_us": 1})), "another result"),
        (lambda path: edit_entry(path, time_us=float("nan")), "32768x1024 bf16 dims 0 on simulated: time_us"),
        (lambda path: edit_entry(path, time_us=0), "time_us: expected a number above 0"),
        (lambda path: edit_entry(path, min_bytes=2**70), "entry 1: min_bytes"),
        (lambda path: edit_entry(path, label="\ud800"), "label: expected text"),
        (lambda path: edit_entry(path, created="yesterday"), "created: expected a time"),
        (lambda path: edit_entry(path, finalists=[{}]), "finalists: instance: expected text"),
        (lambda path: path.write_bytes(path.read_bytes() + b" " * 2**20), "at most 1 MiB"),
    ],
)
def test_a_malformed_table_is_refused_with_its_cause(table, run, db, monkeypatch, spoil, words):
    monkeypatch.setattr(table_file, "MOST_BYTES", 2**20)
    spoil(table)
    assert words in run.refuses(f"import {table}") and words in run.refuses(f"show --db {table}")
    assert not db.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["entries"][0]["evidence"]["trials"]["outcomes"].append(["torch", 0, 0, 0]),
        lambda d: d["entries"][0]["evidence"]["features"].update(flops="many"),
    ],
)
def test_what_would_break_a_prediction_is_not_imported(table, run, db, change):
    edit(table, change)
    assert "damaged" in run.refuses(f"import {table}") and not db.exists()
    assert [select(table, each).source for each in (TUNED[1], UNSEEN)] == ["tuned", "predicted"]


def test_a_tables_predictors_are_ignored_whatever_they_hold(table, run):
    guess = select(table, UNSEEN)
    edit(table, lambda document: document.update(predictors=[{"arrays": "cos\nsystem\n."}, 7]))
    assert select(table, UNSEEN) == guess and run.json(f"import {table}")["taken"] == 3


def test_an_export_that_fails_or_would_destroy_something_leaves_the_file(table, run, tmp_path, monkeypatch):
    other, before = tmp_path / "package.json", table.read_bytes()
    other.write_text("{}")
    assert "is not a table" in run.refuses(f"export {other} --db {table}") and other.read_text() == "{}"
    assert "no winners" in run.refuses(f"export {table}")
    assert "ends in .json" in run.refuses(f"export {tmp_path}/tuner.db --db {table}")
    assert "No such file" in run.refuses(f"export {tmp_path}/absent/t.json --db {table}")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    assert "No space" in run.refuses(f"export {table} --db {SAMPLE}")
    assert table.read_bytes() == before and sorted(tmp_path.iterdir()) == [other, table]


def test_version_1_is_read_and_entries_of_unknown_operations_survive(run, db, tmp_path):
    assert run.json(f"import {SAMPLE}") == {"entries": 2, "taken": 2, "unknown_operations": [KERNEL]}
    run(f"export {tmp_path}/again.json")
    write_table(read_table(SAMPLE), tmp_path / "copy.json")
    original = json.loads(SAMPLE.read_text())["entries"]
    for written in (json.loads(path.read_text()) for path in tmp_path.glob("*.json")):
        assert "predictors" not in written
        assert all(new | old == new for old, new in zip(original, written["entries"], strict=True))
    for source in (SAMPLE, db):
        database = Database(str(source))
        [(key, winner)] = [row for row in database.winners() if row[0].operation == KERNEL]
        assert (winner.instance, winner.time_us) == ("config:BLOCK=64,num_warps=4", 12.5)
        assert database.find(key)[0].winners == [winner]
        assert database.faults(KERNEL, key.device) == [("config:BLOCK=8,num_warps=4", winner.fingerprint)]
        assert select(source, UNSEEN, OTHER_GPU).source == "predicted"
        assert [each["verdict"] for each in run.json(f"check --db {source}")] == ["unchecked"] * 2


def test_winners_of_two_families_of_an_unknown_operation_are_both_kept_and_can_be_replaced(run, db, tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / "table.json")
    run(f"import {path}")
    edit_entry(path, instance="torch", fingerprint="eager", time_us=1, created="2030-01-01T00:00:00Z")
    assert [run.json(f"import {path}")["taken"] for _ in range(2)] == [1, 0]
    database, entry = Database(str(db)), read_table(SAMPLE)[0]
    stored = [winner for _, winner in database.winners(entry.key)]
    assert [winner.instance for winner in stored] == ["torch", entry.winner.instance]
    assert database.store_winner(entry.key, entry.winner, seen=stored, beaten=stored[:1])


# The shipped tables

PCIE = replace(GPU, name="NVIDIA H100 PCIe", processors=114)


@pytest.fixture
def shipping(made, tmp_path, monkeypatch):
    (tmp_path / "shipped/h100").mkdir(parents=True)
    monkeypatch.setenv(shipped.SWITCH, str(tmp_path / "shipped"))
    return shutil.copy(made / "table.json", tmp_path / "shipped/h100/reduce.json")


def test_a_miss_goes_to_the_shipped_table_then_to_its_evidence_on_every_product_of_that_model(
    shipping, db, monkeypatch
):
    hit, guess = select(db, TUNED[0], PCIE), select(db, UNSEEN, PCIE)
    assert (hit.source, hit.stale, hit.instance) == ("shipped", False, select(shipping, TUNED[0]).instance)
    assert guess.source == "predicted" and "shipped problems" in guess.reason
    for name in ("NVIDIA GH100X", "NVIDIA H200", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"):
        assert select(db, TUNED[0], replace(GPU, name=name)).source == "default"
    assert not db.exists()
    monkeypatch.setenv(shipped.SWITCH, "")
    assert select(db, TUNED[0], PCIE).source == "default"


def test_a_shipped_winner_is_stale_under_another_toolchain_and_a_hint_after_a_change_of_source(shipping, db):
    edit(shipping, lambda d: (d["entries"][0].update(toolchain="old"), d["entries"][1].update(fingerprint="old")))
    assert [(each.source, each.stale) for each in (select(db, TUNED[at], PCIE) for at in (1, 0))] == [
        ("shipped", True),
        ("predicted", False),
    ]


def test_the_users_results_come_first_and_do_not_hide_the_shipped_ones(shipping, simulator, db):
    small, theirs = column_sum("512x128"), select(db, TUNED[1], PCIE).instance
    simulator.tune(REDUCE, small, trials=4, devices=[PCIE])
    assert "tuned problems" in select(db, column_sum("640x128"), PCIE).reason
    assert "shipped problems" in select(db, UNSEEN, PCIE).reason

    key = problem_key(REDUCE, TUNED[1], PCIE)
    simulator.database.begin([key])
    fault = {
        "instance": theirs.name,
        "fingerprint": str(REDUCE.fingerprint(TUNED[1], theirs, PCIE)),
        "reason": "planted",
    }
    simulator.database.add_trial(key, Trial(stage="search", status="wrong", **fault), {})
    assert select(db, TUNED[1], PCIE).instance != theirs
    simulator.tune(REDUCE, TUNED[1], trials=2, devices=[PCIE])
    assert select(db, TUNED[1], PCIE).source == "tuned"


@pytest.mark.parametrize(
    ("status", "then", "is_barred"),
    [
        ("timeout", "", False),
        ("resources", "", False),
        ("killed", "", False),
        ("crash", "", True),
        ("crash", "update problems set search = 2", False),
        ("wrong", "update problems set search = 2", True),
        ("wrong", "update problems set toolchain = 'old'", False),
        ("wrong", "update trials set fingerprint = 'old'", False),
    ],
)
def test_only_a_fault_that_still_holds_bars_a_shipped_winner(shipping, db, status, then, is_barred):
    theirs, key, database = select(db, TUNED[1], PCIE).instance, problem_key(REDUCE, TUNED[1], PCIE), Database(str(db))
    database.begin([key])
    failure = {"fingerprint": str(REDUCE.fingerprint(TUNED[1], theirs, PCIE)), "status": status, "reason": "planted"}
    database.add_trial(key, Trial(stage="search", instance=theirs.name, **failure), {})
    alter(db, then)
    selected = select(db, TUNED[1], PCIE)
    assert (selected.instance != theirs, selected.source) == (is_barred, "shipped")


def test_a_search_starts_from_the_shipped_results(shipping, tmp_path):
    winner = select(shipping, TUNED[1]).instance
    assert winner != REDUCE.default(TUNED[1], PCIE)
    for at, each in enumerate((TUNED[1], column_sum("32000x1024"))):
        [tuned] = simulated.Simulator(tmp_path / f"{at}.db").tune(REDUCE, each, trials=3, devices=[PCIE])
        starts = [{**REDUCE.resolve(trial.instance).config, "split": 0} for trial in tuned.trials]
        assert {**winner.config, "split": 0} in starts


def test_the_held_out_shapes_are_not_shipped_and_the_packages_tables_are_valid_and_of_todays_source(db):
    tuned, held_out = (read_workload(ROOT / f"results/workloads/{name}.csv") for name in ("shipped", "held_out"))
    assert not {each.case for each in tuned} & {each.case for each in held_out}
    inspector, lacking = (
        registry.inspector(simulated.Simulator(db)),
        {each.target.key(each.case.problem) for each in tuned},
    )
    for path in shipped.FOLDER.glob("*/*.json"):
        table, _ = import_table(path, Database(str(db)), inspector)
        assert {entry.key.operation for entry in table} == {path.stem}
        assert not any(inspector.staleness(entry.key, entry.winner) for entry in table)
        lacking -= {entry.key.problem for entry in table}
    assert not lacking
