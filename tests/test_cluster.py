"""`tuner tune --ray`, on the Ray instance that TUNER_TEST_RAY names. It needs two CPUs, and to be on this machine."""

import json
import os
import re
import signal
import socket
import sys

import pytest
from commanding import Terminal
from forked_python import forked_python

from tuner import ArgumentError, registry
from tuner.cli.main import main
from tuner.storage.database import Database

pytest.importorskip("ray")

ADDRESS = os.environ.get("TUNER_TEST_RAY")
OWN = """
import dataclasses, tuner
own_reduce = tuner.Dispatcher(dataclasses.replace(tuner.ops.reduce.operation, name="own_reduce"))
"""


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "work.csv"
    path.write_text("operation,shape,dims\nreduce,2x16,1\n")
    return path


@pytest.mark.skipif(not ADDRESS, reason="needs a Ray instance: see .ci/with-servers")
def test_killing_an_actor_loses_no_stored_trial_and_the_run_finishes(db, workload, tmp_path, monkeypatch, capsys):
    (tmp_path / "own_operations.py").write_text(OWN)
    monkeypatch.setattr("sys.path", list(sys.path))
    known = registry.dispatchers().copy()
    monkeypatch.setattr(registry, "dispatchers", lambda: known)
    workload.write_text(workload.read_text() + "own_reduce,4x8,1\n")
    add_trial, stored, said = Database.add_trial, [], []

    def store_and_kill(database, key, trial, config):
        add_trial(database, key, trial, config)
        stored.append((key, trial))
        if sum(each == key for each, _ in stored) == 2 and not said:
            said.append(capsys.readouterr().err)
            os.kill(int(re.search(rf"{key.label}: process (\d+)", said[0])[1]), signal.SIGKILL)

    monkeypatch.setattr(Database, "add_trial", store_and_kill)
    flags = f"--workload {workload} --import {tmp_path}/own_operations.py --trials 3 --seed 0 --ray {ADDRESS} --json"
    assert main(["tune", *flags.split()]) == 0
    out, err = capsys.readouterr()
    assert len(set(re.findall(r"process (\d+)", said[0] + err))) >= 2 and err.count("lost process") == 1
    summaries = [(each["operation"], each["trials"], each["new_trials"]) for each in json.loads(out)]
    assert summaries == [("reduce", 3, 3), ("own_reduce", 3, 3)]
    database = Database(str(db))
    assert len(database.winners()) == 2
    for key, _ in database.winners():
        trials = database.find(key)[0].trials
        assert [trial for trial in trials if trial.stage == "search"] == [
            trial for each, trial in stored if each == key
        ]
        assert len({trial.instance for trial in trials if trial.stage == "search"}) == 3


KERNEL = """
import torch, triton, triton.language as tl, tuner

@tuner.autotune(tuner.configs(BLOCK=[16, 32]), ["n"], reference=lambda args: {"y": torch.arange(20) % 3})
@triton.jit
def remote_copy(index, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(index + at, at < n), at < n)

if __name__ == "__main__":
    remote_copy[lambda meta: (triton.cdiv(20, meta["BLOCK"]),)](torch.arange(20) % 3, torch.zeros(20), 20)
"""


@pytest.mark.skipif(not ADDRESS, reason="needs a Ray instance: see .ci/with-servers")
def test_a_recorded_kernel_is_tuned_on_its_saved_integers(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "remote_kernels.py").write_text(KERNEL)
    monkeypatch.setattr("sys.path", list(sys.path))
    forked_python(script, TUNER_RECORD=f"{tmp_path}/calls.jsonl", TUNER_ON_MISS="default")
    [summary] = Terminal(capsys).json(f"tune --workload {tmp_path}/calls.jsonl --import {script} --ray {ADDRESS}")
    assert (summary["operation"], summary["trials"], summary["failures"]) == ("__main__.remote_copy", 2, [])


def test_an_address_that_is_malformed_or_closed_is_refused(workload, capsys, db):
    run = Terminal(capsys)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "refused" in run.refuses(f"tune --workload {workload} --ray 127.0.0.1:{closed.getsockname()[1]}")
    assert "expected HOST:PORT" in run.refuses(f"tune --workload {workload} --ray local")
    assert not db.exists()


def test_an_actor_that_was_given_a_gpu_never_falls_back_to_the_interpreter(monkeypatch):
    from tuner.cluster.actor import assigned_location

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ArgumentError, match="was given GPU 1, but"):
        assigned_location([1])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
