"""The command line, as a user meets it."""

import json
import re
import sqlite3

import pytest
from commanding import Terminal
from forked_python import forked_python
from support import ON_GPU, output_of, python

NORM = "norm_bwd_gamma_beta"


@pytest.fixture
def tuner(capsys):
    return Terminal(capsys)


def test_tune_show_explain_and_dispatch_in_a_new_process(tuner, tmp_path):
    db, workload = tmp_path / "chosen.db", tmp_path / "work.csv"
    workload.write_text(f"operation,shape,dtype\n{NORM},24x32,fp32\n{NORM},8x9,bf16\n")
    assert "no winners" in tuner(f"show --db {db}").out
    assert json.loads(tuner(f"explain {NORM} --shape 24x32 --db {db} --json").out)["source"] == "default"

    first, second = json.loads(tuner(f"tune --workload {workload} --trials 2 --seed 1 --db {db} --json").out)
    assert (first["problem"], first["trials"], first["interpreted"]) == ("24x32 fp32", 2, not ON_GPU)
    assert (first["speedup_over_torch"] is not None) == (first["share_of_ceiling"] is not None) == ON_GPU
    assert first["gb_per_s"] == pytest.approx((2 * 24 * 32 + 2 * 24 + 2 * 32) * 4 / first["time_us"] / 1e3)

    table = tuner(f"tune --db {db} {NORM} --shape 24x32 --dims -2 --trials 2").out
    assert 'instance="' in table and "no trial left" in table
    assert max(len(line) for line in table.splitlines() if "instance=" not in line) <= 100
    assert ("interpreter timings" in table) != ON_GPU
    shown = json.loads(tuner(f"show --db {db} --json").out)
    assert {each["instance"] for each in shown} == {first["instance"], second["instance"]}
    assert [each["stale"] for each in shown] == [None, None]
    assert "source: tuned" in tuner(f"explain {NORM} --shape 24x32 --db {db}").out

    script = """
import support
from tuner import ops
arguments = support.layer_norm_arguments(24, 32)
support.assert_norm(ops.norm_bwd_gamma_beta(*arguments), *arguments)
print(ops.norm_bwd_gamma_beta.select(*arguments).instance)
"""
    assert forked_python("-c", script, TUNER_DB=str(db), TUNER_ON_MISS="error")[0].strip() == first["instance"]

    sqlite3.connect(db).executescript(
        "update problems set toolchain = 'old', label = '[red]x[/]' where id = 1;"
        "update winners set fingerprint = 'old' where problem_id = 2"
    )
    table = tuner(f"show --db {db}").out
    assert re.search(r"\[red]x\[/] on .*\(old\) \(stale: toolchain\)", table)
    assert re.search(r"8x9 bf16 on .*\(earlier version.*\(stale: source\)", table)
    findings = tuner.json(f"check --update --max-slowdown inf --db {db}")
    assert [(each["stale"], each["verdict"]) for each in findings] == [("source", "ok"), ("toolchain", "ok")]
    assert "2 current" in tuner(f"check --db {db}").out


def test_explain_accounts_for_every_combination(tuner):
    [tiled, _] = json.loads(tuner(f"explain {NORM} --shape 8x511 --dtype BF16 --json").out)["families"]
    assert tiled["valid"] + sum(each["count"] for each in tiled["refused"]) == tiled["combinations"]
    assert 0 < tiled["preferred"] < tiled["valid"]
    assert "divisible by 8 along dim 1, got 511" in tuner(f"explain {NORM} --shape 8x511 --dtype bf16").out


def test_list_and_help(tuner):
    assert NORM in tuner("list").out
    assert "strategy: divmod magic no_carry" in tuner(f"list {NORM}").out
    [listing] = json.loads(tuner(f"list {NORM} --json").out)
    assert [family["family"] for family in listing["families"]] == ["tiled", "torch"]
    assert "--stats-shape" in tuner(f"tune {NORM} --help").out


def test_help_does_not_load_torch():
    script = "import sys; from tuner.cli.main import main; main(['tune', '--help']); print('torch' in sys.modules)"
    assert output_of(python("-c", script)).endswith("False\n")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "expected a command"),
        ("polish", "invalid choice"),
        ("tune", "either an operation"),
        ("explain", "takes an operation"),
        ("tune softmax --shape 4x4", "softmax"),
        (f"tune {NORM}", "shape:"),
        (f"tune --shape 4x4 {NORM}", "flags follow OP"),
        (f"tune {NORM} --shape 4xfour", "shape:"),
        (f"tune {NORM} --shape 4", "shape:"),
        (f"tune {NORM} --shape 4x-4", "shape:"),
        (f"tune {NORM} --shape 4x4 --dims 2", "dims:"),
        (f"tune {NORM} --shape 4x4 --dtype int8", "dtype:"),
        (f"tune {NORM} --shape 4x4 --dtype load", "dtype:"),
        (f"tune {NORM} --shape 4x4 --stats-shape 3x1", "stats_shape:"),
        (f"tune {NORM} --shape 4x4 --trials 0", "trials:"),
        (f"tune {NORM} --shape 4x4 --colour red", "--colour"),
        (f"tune {NORM} --shape 4x4 --workload w.csv", "either an operation"),
        (f"tune {NORM} --shape 1000000x1000000", "limited to"),
        ("tune --workload absent.csv", "absent.csv: No such file"),
        (f"show --db {__file__}", "not a database"),
        (f"tune {NORM} --shape 4x4 --ray auto", "--ray needs --workload"),
        ("export", "ends in .json"),
        ("import absent.json", "absent.json cannot be read: No such file"),
        ("check --timeout 0", "timeout:"),
        ("--db postgresql://me:secret@/db show", "postgresql://me:***@/db"),
        ("check --database postgresql:///db?password=secret", "password=***"),
    ],
)
def test_bad_usage_exits_2_with_one_line_and_stores_nothing(tuner, db, line, words):
    assert words in tuner.refuses(line)
    assert not db.exists()


def test_a_bad_worker_count_is_named(tuner, monkeypatch):
    monkeypatch.setenv("TUNER_WORKERS", "many")
    assert "TUNER_WORKERS" in tuner(f"tune {NORM} --shape 4x4", code=2).err


@pytest.mark.parametrize(
    ("flags", "label"),
    [
        ("reduce --shape 6x40 --dims -1 --kind max --return-index --dtype bf16", "argmax 6x40 bf16 dims 1"),
        ("transfer --shape 2x8x3 --permute 0,2,1 --out-dtype fp16", "2x8x3 fp32 permute 0,2,1 to 2x3x8 fp16"),
    ],
)
def test_each_operation_has_its_command(tuner, flags, label):
    [tuned] = json.loads(tuner(f"tune {flags} --trials 2 --json").out)
    assert (tuned["problem"], tuned["trials"], tuned["failures"]) == (label, 2, [])
    assert json.loads(tuner(f"explain {flags} --json").out)["instance"] == tuned["instance"]
