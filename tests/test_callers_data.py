"""Tuning leaves the program's memory as it was, and stores none of its data."""

import random
import stat
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks, over, trials, vector

import tuner
from tuner.cli.main import main
from tuner.measure.snapshot import large_bytes
from tuner.runtime.devices import running_device

pytestmark = pytest.mark.filterwarnings("ignore:.*configs were refused", "ignore:.*in this process")


@triton.jit
def add_into(total, new, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at) + tl.load(new + at))


@triton.jit
def add_through(table, new, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for number in range(2):
        total = tl.load(table + number).to(tl.pointer_type(tl.float32))
        tl.store(total + at, tl.load(total + at) + tl.load(new + at) * (1 + (BLOCK == 64)))


def test_a_function_that_is_tuned_in_this_process_changes_the_programs_tensors_once(db):
    lock, totals, launched, table, filled = threading.Lock(), vector(8), vector(8), vector(8), []

    @tuner.autotune(blocks(2, 4), [])
    def note(x, *, BLOCK):
        with lock:
            if not filled:
                filled.append(table.fill_(3))
            totals.add_(x * random.random() * np.random.rand() * 0 + x)
            add_into[(8 // BLOCK,)](launched, x, BLOCK)
        return totals * table

    states = random.getstate(), np.random.get_state()[1].tolist()
    note.tune(vector(8))
    assert states == (random.getstate(), np.random.get_state()[1].tolist())
    assert torch.equal(note(vector(8)), 6 * vector(8)) and torch.equal(launched, 2 * vector(8))
    assert not any(trial.reason for trial in trials(db))


def test_the_memory_behind_a_table_of_addresses_is_compared_and_changes_once(db):
    totals = [vector(64), vector(64)]
    table = torch.tensor([total.data_ptr() for total in totals], device=LOCATION)
    tuner.autotune(blocks(64, 16, 32), [])(add_through)[over(64)](table, vector(64), 64)
    assert all(torch.equal(total, 2 * vector(64)) for total in totals)
    assert [trial.instance[:15] for trial in trials(db) if trial.reason] == ["config:BLOCK=64"]


@pytest.mark.parametrize("way", ["hits", "addresses"])
def test_a_functions_launches_do_not_write_the_callers_large_tensors(way):
    inner = tuner.autotune(blocks(16), [])(add_into)

    @tuner.autotune(tuner.configs(UNUSED=[1, 2]), [])
    def step(keys, values, new, UNUSED):
        if way == "hits":
            inner[(4,)](keys, new)
            inner[(4,)](values, new)
        else:
            add_through[(4,)](torch.tensor([keys.data_ptr(), values.data_ptr()], device=new.device), new, 64, 16)

    keys, values = (torch.zeros(large_bytes(running_device(LOCATION)) // 4 + 1024, device=LOCATION) for _ in range(2))
    step.tune(keys, values, vector(64))
    assert not keys.any() and not values.any()


def test_texts_and_values_stay_out_of_the_database_and_the_table(db, tmp_path):
    @tuner.autotune(blocks(1, 2, 3, 4, 5), ["kind"])
    def score(x, salary, kind, mode, prompt=None, *, BLOCK):
        if BLOCK == 5:
            raise ValueError(f"cannot score {prompt}")
        return salary * (1 + (BLOCK == 4)) + (mode == "exact"), prompt and prompt[: 9 if BLOCK == 3 else None]

    salary = torch.tensor(73500.0, device=LOCATION)
    with pytest.warns(UserWarning, match=r"(?s)a private.*73501"):
        score(vector(8), salary, "with text", "exact", "a private prompt")
    score(vector(8), salary, "without", "exact")
    table = tmp_path / "t.json"
    assert main(["export", str(table)]) == 0
    for stored in (table.read_bytes(), db.read_bytes()):
        assert b"a private" not in stored and b"7350" not in stored and b"147001" not in stored
    assert table.read_text().count('"call":') == 1 and '"exact"' in table.read_text()


def test_only_their_owner_can_read_a_new_database_and_a_recording(db, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_RECORD", str(workload := tmp_path / "calls.jsonl"))
    tuner.autotune(blocks(16, 32), [])(add_into)[over(64)](vector(64, torch.int32), vector(64, torch.int32))
    tuner.configure()
    files = [db, workload, *tmp_path.glob("calls.jsonl.tensors"), *tmp_path.glob("calls.jsonl.tensors/*")]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600, 0o700, 0o600]
