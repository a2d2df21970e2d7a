"""`tuner check`, after the toolchain or the source has changed."""

import shutil
from dataclasses import replace

import pytest
import simulated
from commanding import Terminal, alter, column_sum
from simulated import GPU
from support import REDUCE, TRANSFER, problem

from tuner.history.evidence import FORMAT, Evidence
from tuner.history.history import problem_key
from tuner.storage.records import Winner
from tuner.workers.worker import Failure

FIRST, SECOND = column_sum("4096x512"), column_sum("32768x1024")
UPGRADE = "update problems set toolchain = 'triton 2.0' where id = 1"
EDIT = "update winners set fingerprint = 'old' where problem_id = 2"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "tuner.db"
    simulated.Simulator(path).tune(REDUCE, FIRST, SECOND, trials=24, sampler="random")
    return path


@pytest.fixture
def simulator(tuned, simulator, db):
    shutil.copy(tuned, db)
    return simulator


@pytest.fixture
def run(simulator, capsys):
    return Terminal(capsys)


def verdicts(findings):
    return sorted((each["verdict"], each["stale"]) for each in findings)


def change_time(simulator, instance, effect):
    """Change what one instance of the first problem does."""
    chosen = REDUCE.plan(FIRST, instance, GPU)
    simulator.time = lambda problem, plan, device: (effect if plan == chosen else float)(simulated.cost(problem, plan))


def test_it_says_what_is_stale_and_why_and_writes_only_when_told_to(run, simulator, db, tmp_path):
    assert verdicts(run.json("check")) == [("current", None)] * 2 and not simulator.binaries
    winners = [simulator.select(REDUCE, each).instance for each in (FIRST, SECOND)]
    alter(db, f"{UPGRADE}; {EDIT}")
    before = db.read_bytes()
    text = run("check").out
    assert "tuned under triton 2.0, and this is triton 3" in text and "source of its kernel has changed" in text
    run(f"export {tmp_path}/table.json")
    findings = run.json(f"check --db {tmp_path}/table.json")
    assert findings == run.json("check") and verdicts(findings) == [("ok", "source"), ("ok", "toolchain")]
    assert all(each["time_us"] == each["stored_us"] and each["best"] == each["instance"] for each in findings)
    assert db.read_bytes() == before

    run("check --update")
    assert verdicts(run.json("check")) == [("current", None)] * 2
    selections = [simulator.select(REDUCE, each) for each in (FIRST, SECOND)]
    assert [(each.instance, each.source, each.stale) for each in selections] == [(w, "tuned", False) for w in winners]
    store = simulator.database.evidence
    assert [
        len(Evidence.parse(each).outcomes) >= 24 for each in store.trials(store.tuned_problems("reduce", FORMAT))
    ] == [True] * 2


def test_a_slowdown_past_the_threshold_fails_and_an_old_finalist_takes_over(run, simulator, db):
    winner = simulator.select(REDUCE, FIRST).instance
    alter(db, UPGRADE)
    change_time(simulator, winner, lambda time: 1.5 * time)
    run("check --max-slowdown 60")
    out, err = run("check --update", code=1)
    assert "slower: reduce of sum 4096x512" in out and "50.0% longer" in out and "1 of 2 entries" in err
    now = simulator.select(REDUCE, FIRST)
    assert now.instance not in (winner, REDUCE.default(FIRST, GPU)) and not now.stale
    run("check")


@pytest.mark.parametrize(("status", "verdict"), [("wrong", "wrong"), ("resources", "failed")])
def test_a_winner_that_no_longer_works_fails_and_is_replaced(run, simulator, db, status, verdict):
    def fail(time):
        raise Failure(status, "planted")

    winner = simulator.select(REDUCE, FIRST).instance
    alter(db, UPGRADE)
    change_time(simulator, winner, fail)
    [_, finding] = run.json("check --update", code=1)
    assert (finding["verdict"], finding["time_us"]) == (verdict, None) and "planted" in finding["reason"]
    assert simulator.select(REDUCE, FIRST).instance.name == finding["best"] != winner.name


def test_a_stale_winner_that_is_wrong_is_not_dispatched_even_if_nothing_replaces_it(run, simulator, db):
    def all_wrong(problem, plan, device):
        raise Failure("wrong", "planted")

    alter(db, UPGRADE)
    simulator.time = all_wrong
    for _ in range(2):
        assert ("wrong", "toolchain") in verdicts(run.json("check --update", code=1))
        assert simulator.select(REDUCE, FIRST).source != "tuned"


def test_a_winner_that_the_new_source_lacks_is_judged_by_its_successor(run, simulator, db):
    alter(db, f"{EDIT}; update winners set instance = 'retired:a=1' where problem_id = 2")
    [_, finding] = run.json("check --update")
    assert (finding["verdict"], finding["time_us"]) == ("ok", finding["stored_us"])
    assert simulator.select(REDUCE, SECOND).source == "tuned"


def test_what_cannot_be_checked_here_is_reported_and_does_not_fail(run, simulator, db):
    copy = problem(TRANSFER, shape="64x64", fn="relu")
    key, default = problem_key(TRANSFER, copy, GPU), TRANSFER.default(copy, GPU)
    key = replace(key, toolchain="old", problem=key.problem.replace("relu", "mine@0123456789abcdef"))
    _, model = simulator.database.winners()[0]
    winner = Winner(
        **vars(model) | {"instance": default.name, "fingerprint": str(TRANSFER.fingerprint(copy, default, GPU))}
    )
    simulator.database.store_winner(key, winner)
    alter(db, "update problems set device = 'A100' where id = 1; update problems set operation = 'mine' where id = 2")
    text = run("check --update").out
    assert text.count("not checkable here") == 3 and not simulator.binaries
    assert all(words in text for words in ("operation or kernel is not known", "GPU model is not here", "from its key"))
    assert "--max-slowdown" in run.refuses("check --max-slowdown nan")
