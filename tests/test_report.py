"""What `tuner report` says, in the formats that are text."""

import csv
import json
import math

import optuna
import pytest
from commanding import Terminal, alter, column_sum
from made_up import CEILING, grid, store
from optuna.storages.journal import JournalFileBackend, JournalStorage
from support import REDUCE, ROOT

from tuner.csv_files import from_text
from tuner.report import failures, parameters


@pytest.fixture
def tuner(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Terminal(capsys)


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_the_report_of_a_real_run_agrees_with_the_run(tuner, simulator, db):
    small, large = simulator.tune(REDUCE, column_sum("512x256"), column_sum("8192x4096"), trials=20)
    report, explained = tuner.json("report"), tuner.json("explain reduce --shape 512x256 --dims 0 --dtype bf16")
    for tuned, gain, search in zip((small, large), report["gains"], report["searches"], strict=True):
        summary = tuned.summary()
        summary |= {"winner": tuned.instance.name, "winner_source": summary["source"]}
        summary |= {"id": gain["id"], "tflop_per_s": summary["gflop_per_s"] / 1000}
        assert gain == {name: summary.get(name) for name in gain}
        times = [each.time_us for each in tuned.trials if each.stage == "search"]
        assert (search["trials"], search["first_us"], search["best_us"]) == (20, times[0], min(times))
    assert {row["bound"] for row in report["roofline"]} == {"memory"}
    assert {row["parameter"] for row in report["importances"]} <= large.instance.config.keys()
    rules = [(each["family"], *rule.values()) for each in explained["families"] for rule in each["refused"]]
    own = pick([row for row in report["refusals"] if row["id"] == 1], "family", "rule", "refused", "reason")
    assert own == [each for each in rules if each[2] and each[0] != "torch"] != []

    alter(
        db,
        "update problems set toolchain = 'old' where id = 1;"
        "update winners set fingerprint = 'old' where problem_id = 2",
    )
    assert pick(tuner.json("report")["gains"], "stale") == [("toolchain",), ("source",)]


def test_rules_are_asked_without_the_gpu_and_for_a_bounded_number_of_problems(tuner, monkeypatch):
    monkeypatch.setattr(failures, "MOST_EXPLAINED", 2)
    report = tuner.json(f"report --db {ROOT}/instances/shipped/h100/pairwise_distance.json")
    assert len({row["id"] for row in report["refusals"]}) == 2 < len(report["gains"])
    assert all(0 < row["refused"] <= row["out_of"] and row["reason"] for row in report["refusals"])
    assert report["searches"] == report["failures"] == [] and "No search is stored" in report["answers"]["searches"]


def test_gains_are_over_the_default_torch_and_the_ceiling(tuner, db):
    store(db, label="a", time_us=2, winner={"default_us": 8, "torch_us": 3, "instance": "rows:a=1"})
    store(db, label="b", time_us=4, winner={"default_us": 4})
    store(db, label="c", time_us=1, winner={"default_us": 1000, "ceiling_bytes_per_s": None}, device="interpreter")
    report = tuner.json("report")
    names = "problem", "speedup_over_default", "speedup_over_torch", "share_of_ceiling", "interpreted"
    assert pick(report["gains"], *names) == [
        ("a", 4, 1.5, 0.5, False),
        ("b", 1, None, 0.25, False),
        ("c", 1000, None, None, True),
    ]
    assert "2.00x as fast as the default and 1.50x as fast as eager torch" in report["answers"]["gains"]
    assert "kernel at a is 1.50x as fast as eager torch" in report["headline"]
    assert pick(tuner.json("report --only INTERP")["gains"], "id", "problem") == [(1, "c")]


def test_a_ceiling_far_under_the_memorys_is_one_of_arithmetic(tuner, db):
    store(db, "conv2d_bwd_weight", "wide", time_us=2, flops=4e7)
    store(db, "conv2d_bwd_weight", "deep", time_us=8, flops=4e8, winner={"ceiling_bytes_per_s": CEILING / 4})
    assert pick(tuner.json("report")["roofline"], "problem", "bound") == [("deep", "arithmetic"), ("wide", None)]
    store(db, "transfer", "copy", time_us=2, flops=0)
    rows = tuner.json("report")["roofline"]
    assert pick(rows, "bound", "flop_per_byte", "gflop_per_s") == [
        ("arithmetic", 200, 5e4),
        ("memory", 20, 2e4),
        ("memory", 0, 0),
    ]


def test_a_search_is_judged_by_when_it_last_gained(tuner, db):
    times = {"early": [9, 4.02, *[5] * 31, 4], "late": [9, 8, 8, 8, 8, 8, 8, 4], "limit": [9, 8, 8, 1.01]}
    for label, own in (times | {"stopped": [9, 4.02, 7, 8, 6, 5, 5, 4]}).items():
        store(db, label=label, trials=[(f"rows:n={at}", time) for at, time in enumerate(own)])
    store(db, label="none", trials=[("config:n=1", "timeout", "it hung")])
    alter(db, "update trials set elapsed_s = elapsed_s - 3 where problem_id = 2 and elapsed_s > 3")  # a second run
    assert pick(tuner.json("report")["searches"], "problem", "verdict", "found_at_trial", "found_at_s", "seconds") == [
        ("early", "levelled off", 2, 1, 17),
        ("late", "gained late", 8, 4, 4),
        ("limit", "at the ceiling", 4, 2, 2),
        ("none", "all failed", None, None, 0.5),
        ("stopped", "cut short", 2, 1, 4),
    ]


def test_trials_of_other_searches_sources_and_stages_are_left_out(tuner, db):
    trials = [
        ("config:n=1", "wrong", "c differs"),
        ("config:n=2", 1),
        ("config:n=3", 2),
        ("0a1b2c3d", 3),
        ("config:n=5", 9),
    ]
    store(db, trials=trials)
    alter(
        db,
        "update problems set search = 2; update trials set search = 2 where id > 2;"
        "update trials set fingerprint = 'old' where id = 3;"
        "update trials set stage = 'configs', time_us = null where id = 4",
    )
    report = tuner.json("report")
    assert pick(report["searches"], "trials", "best_us") == [(1, 9)]
    assert pick(report["failures"], "status", "instance") == [("wrong", "config:n=1")]  # it stays barred


def test_importances_follow_the_effects_and_are_of_a_bounded_sample(tuner, db, monkeypatch):
    monkeypatch.setattr(parameters, "MOST_STUDIES", 3)
    for label in "abc":
        store(db, "one", label, grid())
    store(db, "two", trials=grid(("tile", "stages", "order"), modes=("(1, 2)", "(2, 1)")))
    report = tuner.json("report")
    rows = pick(report["importances"], "operation", "parameter", "problems")
    assert rows == [("one", name, 2) for name in ("BLOCK", "warps", "idle")] + [
        ("two", name, 1) for name in ("tile", "stages", "order")
    ]
    shares = [row["importance"] for row in report["importances"][:3]]
    assert math.isclose(sum(shares), 1) and shares[0] > 0.6 and shares[2] < 0.05
    assert "3 searches, a sample of 4" in report["answers"]["parameters"]


def test_failures_are_grouped_by_their_reasons_with_the_faults_first(tuner, db):
    full = [(f"config:n={size}", "resources", f"needs {size} bytes") for size in (300, 4000)]
    store(db, label="a", trials=[*full, ("config:n=1", "resources", "too many registers"), ("config:n=2", 5)])
    store(db, label="b", trials=[("config:n=3", "wrong", "y differs")])
    report = tuner.json("report")
    assert pick(report["failures"], "problem", "status", "trials", "reason", "instance") == [
        ("b", "wrong", 1, "y differs", "config:n=3"),
        ("a", "resources", 2, "needs 300 bytes", "config:n=300"),
        ("a", "resources", 1, "too many registers", "config:n=1"),
    ]
    assert pick(report["gains"], "problem") == [("a",)] and "no winner" in report["answers"]["failures"]


@pytest.mark.parametrize("there", [{"toolchain": "triton 0"}, {"device": "another GPU"}])
def test_against_lists_the_regressions(tuner, db, tmp_path, there):
    other = tmp_path / "other.db"
    pairs = {"slower": (15, 10), "worse": (30, 10), "faster": (5, 10), "close": (10.7, 10), "noisy": (13, 10)}
    for label, (ours, theirs) in pairs.items():
        store(db, label=label, time_us=ours, winner={"spread_us": 4 if label == "noisy" else 0.01})
        store(other, label=label, time_us=theirs, **there)
    store(db, label="here", time_us=1)
    store(other, label="gone", time_us=1, **there)
    tuner(f"export other.json --db {other}")
    for against in (other, "other.json"):
        assert pick(tuner.json(f"report --against {against}")["comparison"], "problem", "verdict", "slowdown") == [
            ("worse", "slower", 3),
            ("slower", "slower", 1.5),
            ("gone", "missing", None),
            ("faster", "faster", 0.5),
            ("noisy", "same", 1.3),
            ("close", "same", pytest.approx(1.07)),
            ("here", "new", None),
        ]
    listed = [
        line.split()[0]
        for line in tuner(f"report --against {other} --max-slowdown 5").out.splitlines()
        if line[0] == " "
    ]
    assert listed == ["3.00x", "1.50x", "1.07x"]


def test_against_pairs_a_gpu_with_itself_and_takes_the_newest_toolchain(tuner, db, tmp_path):
    store(db, time_us=50, toolchain="triton 0")
    store(db, time_us=10)
    store(db, time_us=90, device="small GPU")
    store(tmp_path / "other.db", time_us=10)
    rows = tuner.json("report --against other.db")["comparison"]
    assert pick(rows, "device", "time_us", "verdict") == [("GPU", 10, "same"), ("small GPU", 90, "new")]


def test_every_format_has_the_same_tables_and_keeps_text_as_text(tuner, db, tmp_path):
    names = ["=1+1", "<script>", "@a|b\n*c*;=2", "-x_y_", 'a; "+1\n=3']
    for name in names:
        store(db, name, trials=[*grid()[:6], ("config:n=1", "error", f" {name}")])
    for ending in ("json", "CSV", "md"):
        assert f"wrote r.{ending}" in tuner(f"report --out r.{ending} --against {db}").out
    report = json.loads((tmp_path / "r.json").read_text())
    assert report == tuner.json(f"report --against {db}") and not (tmp_path / "report.html").exists()
    tables = {name: rows for name, rows in report.items() if isinstance(rows, list) and rows}
    assert list(tables) == ["gains", "roofline", "searches", "importances", "failures", "comparison"]

    with (tmp_path / "r.CSV").open(newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [{"table": name} | row for name, own in tables.items() for row in own]
    for row, wanted in zip(rows, expected, strict=True):
        assert {k: from_text(v) for k, v in row.items() if v} == {k: str(v) for k, v in wanted.items() if v is not None}
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in row.values())
    for delimiter in ";\t":  # as a spreadsheet of another country splits it
        split = csv.reader((tmp_path / "r.CSV").read_text().splitlines(), delimiter=delimiter, quoting=csv.QUOTE_NONE)
        assert not any(cell.lstrip(' "').startswith(("=", "+", "-", "@")) for row in split for cell in row)

    page = (tmp_path / "r.md").read_text()
    assert sum(line.startswith("| ") for line in page.splitlines()) == len(expected) + 2 * len(tables)
    assert "<" not in page and "| &lt;script&gt; |" in page and r"| @a\|b \*c\*;=2 |" in page and r"| -x_y\_ |" in page


@pytest.mark.parametrize("ending", ["html", "md", "csv", "json"])
def test_an_empty_database_says_what_to_do(tuner, db, tmp_path, ending):
    assert "has no results yet" in (said := tuner(f"report --out r.{ending}").out) and "tuner tune" in said
    assert ("tuner tune" in (tmp_path / f"r.{ending}").read_text()) == (ending != "csv") and not db.exists()
    assert (tmp_path / f"r.{ending}").stat().st_size < 20_000


def test_databases_of_every_release_give_a_report(tuner, db):
    for name in ("schema_1.sql", "schema_2.sql"):
        alter(name + ".db", (ROOT / "tests/data" / name).read_text())
        assert tuner.json(f"report --db {name}.db")["gains"]
    assert tuner.json(f"report --db {ROOT}/tests/data/table_1.json")["gains"]
    assert "no problem with 'xyz'" in tuner.json(f"report --db {name}.db --only xyz")["notice"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--out r.pdf", "ends in one of .html, .md, .csv, .json"),
        ("--out nowhere/r.html", "cannot be written"),
        ("--out table.json", "is a database or a table"),
        ("--out table.json --db table.json", "is the database"),
        ("--out b.csv --bench b.csv", "is that of --bench"),
        ("--against absent.db", "--against: absent.db has no winner"),
        ("--against table.json --max-slowdown -1", "--max-slowdown"),
        ("--bench absent.csv", "absent.csv: No such file"),
        ("--json --optuna tuner.db", "Optuna needs one of its own"),
        ("--json --optuna table.json", "--optuna: table.json cannot be used"),
        ("--json --optuna nosuch://u:secret@h/x", "--optuna: nosuch://u:***@h/x cannot be used"),
    ],
)
def test_bad_usage_is_refused_and_changes_nothing(tuner, db, tmp_path, flags, words):
    store(db, time_us=1)
    tuner("export table.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert words in tuner.refuses(f"report {flags}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_searches_go_into_an_optuna_storage_once(tuner, db):
    trials = [*grid()[:5], ("config:BLOCK=16,warps=8", "resources", "too large")]
    store(db, trials=[*trials, ("torch", 9)])
    assert "1 search with 6 new trials for: optuna-dashboard sqlite:///" in tuner("report --json --optuna o.db").err
    assert "0 new trials" in tuner("report --json --optuna sqlite:///o.db").err
    [name] = optuna.get_all_study_names("sqlite:///o.db")
    study = optuna.load_study(study_name=name, storage="sqlite:///o.db")
    assert [each.value for each in study.trials] == [time for _, time in trials[:5]] + [None]
    assert study.best_params == {"BLOCK": 256, "warps": 1, "idle": "a"} and name.startswith(
        "kernel n=8, config, on GPU"
    )
    assert (study.trials[-1].params["idle"], study.trials[-1].user_attrs["reason"]) == (None, "too large")

    assert "6 new trials" in tuner("report --json --optuna o.log").err
    store(db, trials=[("config:BLOCK=512,warps=1,idle=a", 1)])
    assert "7 new trials" in tuner("report --json --optuna o.log").err
    assert len(optuna.get_all_study_names(JournalStorage(JournalFileBackend("o.log")))) == 2
