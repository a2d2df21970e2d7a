"""What the commands print and write: whole files, no escape codes, and the truth after Ctrl-C."""

import os
import stat

import pytest
import triton
import triton.language as tl
from commanding import Terminal
from made_up import store
from support import ROOT
from user_kernels import blocks, keys, tuned, vector

from tuner.cli import main as cli
from tuner.core.names import as_source
from tuner.files import write_text

CODES = "\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def tuner(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Terminal(capsys)


def test_stored_text_reaches_the_terminal_without_its_escape_codes(tuner, db, tmp_path):
    failure = (f"config:A={CODES}", "error", CODES)
    store(
        db,
        f"kernel{CODES}",
        f"\u884c\u5217{CODES}",
        [(f"config:B={CODES}", 1.0), failure],
        device=CODES,
        toolchain=CODES,
    )
    lines = "show", "check", "export t.json", "import t.json --db other.db", "show --db t.json", "report --out r.md"
    printed = ["".join(tuner(line)) for line in lines]
    assert not set("".join([*printed, (tmp_path / "r.md").read_text()])) & set("\x1b\x07\x9b\r\u202e")
    assert "\u884c\u5217" in printed[0] and "\u884c\u5217" in printed[1]


def test_a_key_in_japanese_is_readable_in_its_label(db):
    @triton.jit
    def copy(x, y, MODE: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(y + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)))

    tuned(blocks(8, 16), copy, ["MODE"])[(1,)](vector(), vector(), "\u884c\u5217 \x1b")
    assert keys(db) == ["MODE=\u884c\u5217   fp32"]


@pytest.mark.parametrize("line", ["report --out out.html", "report --out out.csv", "export out.json"])
def test_a_file_is_replaced_in_one_step_and_keeps_its_link_and_mode(tuner, db, tmp_path, monkeypatch, line):
    store(db, time_us=2.0)
    link = tmp_path / line.split()[-1]
    link.symlink_to(target := tmp_path / "target")
    tuner(line)
    target.chmod(0o640)
    store(db, label="n=9", time_us=3.0)
    with target.open() as reader:
        tuner(line)
        assert "n=9" not in reader.read() and "n=9" in target.read_text()
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in tuner(line, code=2).err
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "text")
    assert os.read(reader, 9) == b"text" and pipe.is_fifo()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tune reduce --shape 4", "; finished trials are stored"),
        ("bench --db kept.db", "; finished trials are stored"),
        ("bench", "; no trial is kept without --db\n"),
        ("check", "; nothing was stored"),
        ("check --update", "; the outcomes so far are stored"),
        ("import t.json", "; the database has all of the table or none"),
        ("export t.json", "; its file is either whole or as it was"),
        ("show", "\n"),
        ("run train.py --epochs 3", "\n"),
    ],
)
def test_ctrl_c_says_what_is_true_of_the_command(tuner, monkeypatch, line, words):
    def interrupted(argv):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli, "_run", interrupted)
    assert tuner(line, code=130).err.startswith(f"tuner: interrupted{words}")


@pytest.mark.parametrize(
    ("name", "values", "default", "expected"),
    [
        (
            "config:x",
            {"A": [2], "B": "it's", "num_warps": 8},
            None,
            'triton.Config({"A": (2,), "B": "it\'s"}, num_warps=8)',
        ),
        (
            "config:x",
            {"T": "tl.float16", "pre_hook": "clear@0123abcd"},
            None,
            'triton.Config({"T": tl.float16}, pre_hook=clear)',
        ),
        ("config:x", {"BLOCK": 8, "num_stages": 5}, "config:", "BLOCK=8, num_stages=5"),
        ("config:", {}, "config:", "as its author wrote it"),
        ("split:a=1,b=2", {"a": 1, "b": 2}, "rows:a=1", 'instance="split:a=1,b=2"'),
    ],
)
def test_a_config_is_written_as_it_would_stand_in_the_code(name, values, default, expected):
    assert as_source(name, values, default) == expected


def test_show_is_one_table_with_a_row_a_key_and_no_empty_column(tuner, db):
    for at in range(12):
        noisy = {"spread_us": 3.0} if at == 7 else {}
        store(
            db,
            f"fla.ops.kernel_{at % 11}",
            f"T={at}",
            time_us=2.0,
            flops=0,
            winner={"ceiling_bytes_per_s": None} | noisy,
        )
    title, heading, *lines = tuner("show").out.splitlines()
    assert title == "GPU (triton 1)" and heading.split() == ["time", "GB/s", "name,", "problem", "and", "config"]
    assert len(lines) == 2 * 12 and {line.split()[3].rstrip("0123456789") for line in lines[::2]} == {"kernel_"}
    assert [line.split(None, 4)[-1] for line in lines if "noisy" in line] == ["T=7 (noisy: the spread is 3.0 us)"]


def test_problems_that_differ_have_labels_that_differ(tuner):
    for name in ("layer_norm", "norm_bwd"):
        table = f"--db {ROOT}/instances/shipped/h100/{name}.json"
        for rows in (tuner.json(f"show {table}"), tuner.json(f"report {table}")["gains"]):
            labels = [row["problem"] for row in rows]
            assert len(set(labels)) == len(labels) and sum("128x7x7x768 bf16, " in label for label in labels) == 2
