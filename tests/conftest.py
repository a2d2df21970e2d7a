"""With a GPU the tests run on it. Without one they run on Triton's interpreter."""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
os.environ["_TUNER_SHIPPED"] = ""  # tests that want the shipped tables ask for them
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

pytest_plugins = ["each_target", "report_page"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Or each full collection of garbage would visit them all. Some commands unfreeze them, so this is repeated."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports leaks if they stay frozen


@pytest.fixture(scope="session", autouse=True)
def preloaded_workers():
    """The tests fork some hundreds of interpreting workers, and each would import these for itself."""
    from tuner.workers import helper

    if not torch.cuda.is_available():
        modules = "triton.experimental.gluon, tuner.registry, tuner.targets.decorator, pytest, hypothesis"
        imports = f"'timing' in sys.argv[3] and exec('import {modules}')"
        helper._START = helper._START.replace("from tuner", f"{imports}; from tuner")


@pytest.fixture
def simulator(db):
    """A made-up GPU, on which commands and calls tune."""
    from simulated import Simulator

    from tuner.workers.executor import using_executor

    with using_executor(executor := Simulator(db)):
        yield executor


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Each test has a database of its own, which does not exist yet."""
    import tuner

    path = tmp_path / "tuner.db"
    monkeypatch.setenv("TUNER_DB", str(path))
    for setting in ("TUNER_ON_MISS", "TUNER_EXACT", "TUNER_DISABLE"):
        monkeypatch.delenv(setting, raising=False)
    tuner.configure(db="", on_miss="", exact="")
    torch.manual_seed(0)
    return path
