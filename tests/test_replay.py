"""`tuner replay`, and recorded spaces as we write them and as people save them."""

import json

import numpy as np
import pytest
import simulated
from support import REDUCE, output_of, problem, python

from tuner.cli import spaces
from tuner.cli.main import main
from tuner.workers.worker import Failure

ROWS = [(block, 0.5 * unroll, order) for block in (16, 32, 64, 128) for unroll in (1, 2, 3) for order in ("mk", "km")]
TIMES = {row: "" if row[0] == 128 else f"{abs(row[0] - 32) + row[1] + (row[2] == 'mk') + 0.25}" for row in ROWS}
CLEAN = "BM,unroll,order,time_ms\n" + "".join(f"{a},{b},{c},{time}\n" for (a, b, c), time in TIMES.items())
BEST = {"BM": 32, "unroll": 0.5, "order": "km"}


@pytest.fixture
def replay(tmp_path, capsys):
    def run(content, flags="--trials 12 --seed 1 --json", code=0):
        (tmp_path / "space.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        assert main(["replay", str(tmp_path / "space.csv"), *flags.split()]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in flags else out

    return run


def test_it_prints_what_was_tried_and_the_best_of_that(replay, db):
    result = replay(CLEAN)
    tried = [tuple(config.values()) for config in result["tried"]]
    assert result.keys() == {"tried", "best"} and len(set(tried) & set(ROWS)) == 12
    assert tuple(result["best"].values()) == min(tried, key=lambda row: float(TIMES[row] or "inf"))
    assert replay(CLEAN, "--trials 999 --json")["best"] == BEST
    report = replay(CLEAN, "--sampler exhaustive --run-time unroll --run-time ORDER")
    assert "24 of 24 configs, with 4 compiles and 6 failures" in report and "100.0% of the optimum" in report
    assert not db.exists()


def test_it_loads_no_torch(tmp_path):
    (tmp_path / "space.csv").write_text(CLEAN)
    script = "import sys; from tuner.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    assert output_of(python("-c", script, "replay", tmp_path / "space.csv")).endswith("optimum\nFalse\n")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("time_ms", "Time MS"),
        "Our kernel, on Monday\n\n# time_ms, the median\n" + CLEAN.replace("\n64", "\n,,,\n\n64"),
        CLEAN.replace(",\n", "\n").replace(",", "\t"),
        CLEAN.replace(",\n", ",NaN\n").replace("\n", ",,\n").replace("\n16,", "\n 16.0 ,"),
        "\ufeff" + CLEAN + "\ufeff" + CLEAN,
        "".join(f"{at or ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    ],
    ids=["bom", "semicolons", "title", "trimmed", "padded", "joined", "index"],
)
def test_every_form_replays_like_the_clean_one(replay, content):
    assert replay(content) == replay(CLEAN)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("", "", "found no config"),
        (CLEAN.replace("time_ms", "time"), "", "`time_ms`"),
        (CLEAN.replace("unroll", "BM"), "", "a heading of its own"),
        (CLEAN.replace("time_ms", "time_ms,Remarks"), "", "'Remarks' follows it"),
        (CLEAN + "8,1,mk,fast\n", "", "line 26: time_ms:"),
        (CLEAN + "8,1,mk,-1\n", "", "line 26: time_ms:"),
        (CLEAN + "8,1,mk,1,5\n", "", "line 26: the cell '5' has no heading"),
        (CLEAN + '"1,024",1,mk,1\n', "", "line 26: BM: write '1,024' with no thousands separator"),
        (CLEAN.replace(",", ";").replace(".", ",") + "8;1;mk;1.250\n", "", "line 26: time_ms: write '1.250'"),
        (CLEAN + '"1,048,576",1,mk,1\n', "", "line 26: BM: write '1,048,576'"),
        (CLEAN + "1 024,1,mk,1\n", "", "line 26: BM: write '1 024'"),
        ('BM,time_ms\n512,3\n"1,024",2\n', "", "line 3: BM: write '1,024'"),
        (CLEAN + "8,,mk,1\n", "", "line 26: unroll:"),
        (CLEAN + "16,0.5,mk,99\n", "", "line 26: this config has another time on line 2"),
        (CLEAN.encode("utf-16"), "", "UTF-8"),
        (CLEAN + "\n" * 2**20, "", "at most 1 MiB"),
        (CLEAN, "--run-time split", "no column 'split'"),
        (CLEAN, "--trials 0", "trials:"),
    ],
    ids=lambda value: repr(value[-16:]),
)
def test_bad_input_is_named_in_one_line(replay, monkeypatch, content, flags, words):
    monkeypatch.setattr(spaces, "MOST_BYTES", 2**20)
    error = replay(content, flags, code=2)
    assert words in error and error.count("\n") == 1


def test_a_space_of_failures_has_no_best(replay):
    assert "recorded as failures" in replay("a,time_ms\n1,\n2,\n", "", code=1)


def test_values_come_back_as_they_were_and_text_is_no_formula(tmp_path):
    values = ["=1+1", "-x", "#1", "16", "", "'", "true", 'a "b";c', -3, 0.25, True, None]
    spaces.write_space(tmp_path / "space.csv", [("f", {"v": value}, 1500.0) for value in values])
    assert "\n=" not in (tmp_path / "space.csv").read_text()
    [(pool, times)] = spaces.read_space(tmp_path / "space.csv").items()
    assert [repr(pool.config(row)["v"]) for row in range(len(pool))] == list(map(repr, values))
    assert set(times) == {1.5}


def test_an_exhaustive_tune_writes_a_space_whose_optimum_is_its_winner(simulator, tmp_path, capsys, replay):
    def time(problem, plan, device):
        if getattr(plan, "launches", None) and plan.launches[0].options["num_warps"] == 8:
            raise Failure("resources", "planted")
        return simulated.cost(problem, plan)

    simulator.time = time
    command = f"tune reduce --shape 2048x64 --dims 0 --sampler exhaustive --json --save-space {tmp_path}/saved.csv"
    assert main(command.split()) == 0
    [tuned] = json.loads(capsys.readouterr().out)
    recording = spaces.read_space(tmp_path / "saved.csv")
    times = np.concatenate(list(recording.values()))
    assert {pool.family for pool in recording} == {"rows", "columns"}
    assert len(times) == tuned["trials"] and np.isnan(times).sum() == len(tuned["failures"]) > 0
    assert np.nanmin(times) == pytest.approx(tuned["time_us"] / 1000, rel=1e-5)
    best = replay((tmp_path / "saved.csv").read_text(), "--sampler exhaustive --json")["best"]
    instance, own = REDUCE.families[best.pop("family")].instance(best), problem(REDUCE, shape="2048x64", dims="0")
    assert simulated.cost(own, REDUCE.plan(own, instance, simulated.GPU)) == pytest.approx(tuned["time_us"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--save-space {}/s.csv", "needs --sampler exhaustive"),
        ("--sampler exhaustive --trials 3 --save-space {}/s.csv", "neither --trials"),
        ("--sampler exhaustive --save-space {}/absent/s.csv", "cannot be written"),
        ("--sampler exhaustive --save-space {}/tuner.db", "is the database"),
    ],
)
def test_a_space_that_cannot_be_saved_is_refused_before_tuning(tmp_path, capsys, flags, words):
    assert main(f"tune reduce --shape 4x4 {flags.format(tmp_path)}".split()) == 2
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())
