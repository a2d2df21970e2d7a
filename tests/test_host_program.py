"""Tuning leaves the program around it alone: its modes, random numbers, children, GPUs and home."""

import fcntl
import os
import sqlite3
import threading
import time

import pytest
import torch
from both_targets import AsKernel, block_of
from support import DEVICE, ON_GPU
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from user_kernels import vector

import tuner
from tuner.dispatch import call
from tuner.measure import host_lock
from tuner.storage import backends
from tuner.storage.database import Database
from tuner.workers.executor import local_executor

# An output is fresh from torch.empty, and may hold anything.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*y holds an address")


class Operators(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen += (function,)
        return function(*args, **kwargs or {})


class Computations(TorchFunctionMode):
    """A miss reads more of a tensor's layout than a hit does."""

    seen = ()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += (function.__name__,) * isinstance(result, torch.Tensor)
        return result


@pytest.mark.parametrize("mode", [Operators, Computations])
def test_a_mode_sees_the_same_of_the_call_that_tunes_as_of_a_hit(target, db, mode):
    own, x, seen = target([64, 128]), vector(dtype=torch.int64), []
    for _ in range(2):
        with mode() as watching:
            own.run(x)
        seen.append(watching.seen)
    assert seen[0] == seen[1] and Database(str(db)).winners()


def test_tuning_in_process_keeps_the_random_state_and_cudnns_setting(target):
    lock = threading.Lock()

    def expected(x):
        with lock:
            return x + 1 + 0 * torch.rand_like(x) * torch.rand(())

    def state():
        generators = torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if ON_GPU else ())
        return [each.tolist() for each in generators], torch.backends.cudnn.benchmark

    before = state()
    with pytest.warns(UserWarning, match="in this process"):
        target([64, 128], expected=expected).call()
    assert state() == before


@pytest.mark.skipif(ON_GPU, reason="a child cannot use its parent's CUDA")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("length", [100, 50], ids=["the same key", "another"])
def test_a_child_that_is_forked_while_a_thread_tunes_does_not_hang(target, simulator, length):
    started, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def set_up(case):
        started.set()
        assert os.getpid() != parent or forked.wait(30)

    simulator.devices, simulator.time, simulator.set_up = [DEVICE], lambda *_: 1.0, set_up
    own = target([64, 128])
    (thread := threading.Thread(target=own.call)).start()
    started.wait(30)
    if not (child := os.fork()):
        threading.Timer(20, os._exit, [2]).start()
        try:
            own.call(length)
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_waits_for_another_threads_transaction(db):
    database, inside = Database(str(db)), threading.Event()
    database.begin([])

    def write():
        with database._connector.writing():
            inside.set()
            time.sleep(0.3)

    (thread := threading.Thread(target=write)).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            sqlite3.connect(db, timeout=2).execute("begin immediate")
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


FILLING = "update trials set reason = hex(zeroblob(1e6)); end"  # it makes a trial need more pages


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("TUNER_DB")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_with_a_home_that_cannot_be_written_winners_stay_in_memory_after_one_warning(target, simulator, home):
    home.write_text("a file, under which even root can make nothing")
    simulator.devices, simulator.time = [DEVICE], lambda problem, plan, device: 1 / block_of(plan)
    with pytest.warns(UserWarning, match="tuner.db cannot be written, so new winners are kept in memory"):
        target([64, 128]).call()
    target([64, 128]).call(50)
    tuner.configure(on_miss="error")
    assert target([64, 128]).select() == (128, "tuned", False) and simulator.runs == 2
    tuner.configure(db=home / "named.db", on_miss="tune")
    with pytest.raises(tuner.DatabaseError, match=r"named.db"):
        target([64, 128]).tune()


@pytest.mark.parametrize("cause", ["readonly", "full"])
def test_a_miss_goes_on_in_memory_when_a_named_database_cannot_be_written(target, simulator, db, monkeypatch, cause):
    def time(problem, plan, device):
        pragmas[:] = [{"readonly": "query_only = 1", "full": "max_page_count = 1"}[cause]] * is_refusing
        return 1 / block_of(plan)

    def connect(file):
        connection = open_file(file)
        if pragmas:
            connection.execute(f"pragma {pragmas[0]}")
        if pragmas and cause == "full":
            connection.execute("create temp trigger filling after insert on trials begin " + FILLING)
        return connection

    pragmas, is_refusing, open_file = [], False, backends._SqliteFile._open
    monkeypatch.setattr(backends._SqliteFile, "_open", connect)
    simulator.devices, simulator.time = [DEVICE], time
    target([64, 128]).call()
    is_refusing = True  # from the middle of the next tuning
    with pytest.warns(UserWarning, match=f"cannot be written, so new winners are kept in memory.*{cause}"):
        target([64, 128]).call(50)
    assert [target([64, 128]).select(n) for n in (100, 50)] == [(128, "tuned", False)] * 2
    assert len(Database(str(db)).winners()) == 1


def test_the_hosts_lock_moves_to_tmpdir_if_the_usual_folder_refuses_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("_SHARED_FOLDER", "_MEMORY_FOLDER"):
        monkeypatch.setattr(host_lock, name, str(tmp_path / "file"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with host_lock.host_lock("a"), open(tmp_path / "instance-tuner-a.lock") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    monkeypatch.delenv("TMPDIR")
    with host_lock.host_lock("b"):
        assert len(list(tmp_path.glob("*.lock"))) == 1


@pytest.mark.gpu
def test_the_gpu_has_finished_the_callers_work_before_the_hosts_lock_is_taken(monkeypatch):
    idle, lock = [], call.host_lock
    monkeypatch.setattr(call, "host_lock", lambda name: idle.append(torch.cuda.current_stream().query()) or lock(name))
    own, x = AsKernel([64, 128]), vector()
    torch.cuda._sleep(2 * 10**9)  # as a receive from a stage that has yet to tune
    own.run(x)
    assert idle == [True]


@pytest.mark.gpu
def test_where_a_worker_cannot_open_the_gpu_it_is_tuned_in_process(target, db, monkeypatch):
    own, x = target([64, 128]), vector()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for new processes only
    with pytest.warns(UserWarning, match="in this process.*a worker cannot open the GPU.*sees no GPU"):
        assert torch.equal(own.run(x), x + 1)
    [(key, _)] = Database(str(db)).winners()
    assert key.device == DEVICE.name
    local_executor.close()
