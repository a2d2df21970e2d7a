"""The contract for pin, TUNER_DISABLE and exact mode. Each test runs on an operation, a kernel and a function."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from both_targets import AsFunction, AsKernel, AsOperation, block_of
from commanding import alter
from each_target import with_largest_block_fastest
from forked_python import forked_python
from support import ROOT
from user_kernels import REFUSES

import tuner
from tuner.cli.main import main
from tuner.runtime.triton_api.launching import watching_launches

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:add.* (configs were refused|a stale winner)")


@pytest.fixture
def simulator(simulator):
    """Blocks from 128 up have other bits than smaller ones."""
    simulator.bits = lambda problem, plan: block_of(plan) >= 128
    return with_largest_block_fastest(simulator)


def block_run(own, n=100):
    """Make a call twice, and return the block that it launches. A GPU does not launch an operation through Triton."""
    seen = []
    for _ in range(2):
        launched = []
        with watching_launches(lambda _, args, kwargs, to=launched: to.append(kwargs.get("BLOCK") or args[3])):
            own.call(n)
        seen += launched[-1:]
    assert len({*seen, own.select(n)[0]}) == 1
    return own.select(n)[0]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_pinned_config_runs_on_every_thread_and_nothing_is_stored(target, simulator, db, tmp_path):
    tuner.configure(record=tmp_path / "calls.jsonl")
    own = target([32, 16, 128])
    with own.pin(16), ThreadPoolExecutor(1) as thread:
        assert block_run(own) == thread.submit(block_run, own).result() == 16 and own.select()[1] == "pinned"
        with pytest.raises(tuner.ArgumentError, match="is pinned"):
            own.tune()
    tuner.configure(record="")
    assert list(tmp_path.iterdir()) == []
    assert block_run(own) == 128
    before, other = db.read_bytes(), 32 if target is AsOperation else 4  # only a user's list may be left
    with pytest.raises(KeyError), own.pin(16):
        with own.pin(other):
            assert block_run(own) == other
        assert block_run(own) == 16
        raise KeyError
    assert block_run(own) == 128 and db.read_bytes() == before


def test_disabled_runs_the_first_config_that_fits_whatever_the_database_is(target, simulator, db, monkeypatch):
    target([32, 128]).call()
    db.write_text("no database")
    monkeypatch.setenv("TUNER_DISABLE", "1")
    tuner.configure(on_miss="error")
    own = target([32, 128])
    assert block_run(own) == 32 and own.select()[1] == "default"
    with pytest.raises(tuner.ArgumentError, match="TUNER_DISABLE is set"):
        own.tune()
    monkeypatch.setenv("TUNER_DISABLE", "maybe")
    with pytest.raises(tuner.ArgumentError, match="TUNER_DISABLE: expected 1 or 0"):
        target([32, 128]).call()


@pytest.mark.gpu
@pytest.mark.parametrize("target", [AsKernel, AsFunction])
def test_disabled_passes_over_a_config_that_does_not_compile(target, monkeypatch):
    monkeypatch.setenv("TUNER_DISABLE", "1")
    target([32, 64], {32: REFUSES}).call()


NO_PROCESS = """
sys.addaudithook(lambda event, args: event in ("os.fork", "os.posix_spawn", "sqlite3.connect") and print(event))
from both_targets import AsFunction, AsKernel, AsOperation
for target in (AsOperation, AsKernel, AsFunction):
    target([32, 128]).call()
print("tuner.workers.pool" in sys.modules)
"""


def test_disabled_starts_no_process_and_opens_no_database():
    source = f"import sys; sys.path.append('{ROOT}/tests')\n{NO_PROCESS}"
    assert forked_python("-c", source, TUNER_DISABLE="1", TUNER_ON_MISS="tune")[0] == "False\n"


def test_exact_runs_the_fastest_config_with_the_first_ones_bits_and_leaves_the_winner(target, simulator):
    own = target([16, 64, 128, 32])
    assert block_run(own) == 128
    with deterministic():
        assert block_run(own) == 64
    assert block_run(own) == 128
    runs = simulator.runs
    for policy in ("tune", "predict", "error"):
        tuner.configure(on_miss=policy, exact=True)
        assert block_run(target([16, 64, 128, 32])) == 64
    assert simulator.runs == runs


def test_exact_takes_no_winner_whose_bits_were_not_compared(target, simulator, db, tmp_path, monkeypatch):
    target([16, 64]).call()
    assert main(["export", str(tmp_path / "table.json")]) == 0
    monkeypatch.setenv("TUNER_EXACT", "1")
    for policy in ("predict", "default", "error"):
        tuner.configure(on_miss=policy)
        assert block_run(target([16, 64])) == 16
    tuner.configure(on_miss="predict")
    own = target([16, 64])
    assert block_run(own, 90) == 16
    own.tune()
    assert block_run(own) == 64
    assert block_run(target([8, 16, 64])) == 8  # its first config has changed
    assert main(["export", str(tmp_path / "compared.json")]) == 0
    for table, block in (("table.json", 16), ("compared.json", 64)):
        tuner.configure(db=tmp_path / table)
        assert block_run(target([16, 64])) == block
    alter(db, "update problems set toolchain = 'triton 2'")
    tuner.configure(db=db)
    assert block_run(target([16, 64])) == 16


def test_exact_compares_again_for_calls_that_the_tiles_cut_otherwise(target, simulator):
    simulator.bits = lambda problem, plan: problem.inputs["x"].span > 70 and block_of(plan)
    tuner.configure(exact=True)
    own = target([16, 64], prunes=True)
    assert [block_run(own, n) for n in (64, 100, 64)] == [64, 16, 64]


@pytest.mark.parametrize("status", ["wrong", "compile_error"])
def test_exact_keeps_the_bits_of_the_first_config_that_is_valid(target, simulator, status):
    simulator.failures = {16: status}
    tuner.configure(exact=True)
    assert block_run(target([16, 128, 64, 256])) == 256
