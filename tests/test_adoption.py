"""Users' own kernels and operations, from where users keep them: scripts, notebooks, packages and entry points."""

import json
import runpy
import sys

import pytest
import torch
import triton
from forked_python import forked_python
from support import ON_GPU, ROOT, python
from user_kernels import blocks, launch, trials, vector

from tuner import registry
from tuner.cli.main import main
from tuner.targets import patching

# No main guard, and nothing in it knows of the tuner. Its second config makes an illegal access.
SCRIPT = """
import os, sys
assert "torch" not in sys.modules and "triton" not in sys.modules
os.environ["TRITON_INTERPRET"] = sys.argv[1]
import torch, triton, triton.language as tl

STEP = tl.constexpr(1)

@triton.jit
def stepped(values, BY: tl.constexpr = STEP):
    return values + BY

@triton.autotune([triton.Config({"BLOCK": 64, "AWAY": away}) for away in (0, 2**44, 64)], ["n"])
@triton.jit
def count(x, n, BLOCK: tl.constexpr, AWAY: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, stepped(tl.load(x + at + AWAY // 128 * 128, at < n)), at < n)

print("started", flush=True)
children = []
for _ in range(8):
    if not (child := os.fork()):
        x = torch.zeros(50, device="cpu" if sys.argv[1] == "1" else "cuda")
        count[(1,)](x, 50)
        os.write(1, f"{x.sum().item()} {count.best_config}\\n".encode())
        os._exit(0)
    children.append(child)
sys.exit(max(os.waitpid(child, 0)[1] for child in children))
"""


def test_8_processes_of_an_unedited_script_tune_once_and_survive_an_illegal_access(db, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "tuner", "run", "--db", db, tmp_path / "train.py", int(not ON_GPU)
    process = python(*command, TUNER_DB=str(tmp_path / "other.db"), TRITON_INTERPRET="0", TUNER_WORKERS="3")
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    started, *lines = out.splitlines()
    assert started == "started" and len(lines) == 8 and len(set(lines)) == 1 and lines[0].startswith("50.0 BLOCK")
    assert err.count("configs were refused") == 1 and "in this process" not in err
    statuses = [trial.status for trial in trials(db)]
    assert len(statuses) == 3 and statuses[0] == ("illegal_access" if ON_GPU else "crash")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_notebooks_kernel_is_isolated_and_an_edited_cell_is_tuned_again(db, monkeypatch):
    import linecache

    cell = """
import triton, triton.language as tl, tuner

@triton.jit
def step(values):
    return values + {}

@tuner.autotune([triton.Config(dict(BLOCK=size)) for size in {}], ["n"], reference=lambda a: dict(y=a["x"] + {}))
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, step(tl.load(x + at, at < n)), at < n)
"""
    names = {"__name__": "__main__"}
    for amount, sizes in ((2, (64, 128)), (1, (64,)), (1, (64, 128))):  # a longer list is no edit of the code
        text, file = cell.format(amount, sizes, amount), f"<cell {amount} {len(sizes)}>"
        monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(True), file))
        exec(compile(text, file, "exec"), names)
        y = vector()
        names["kernel"][(2,)](vector(), y, 100)
        assert torch.equal(y, vector() + amount)
    assert [trial.reason for trial in trials(db)] == [None] * 4
    assert len({trial.fingerprint.split(":")[0] for trial in trials(db)}) == 2


def test_patch_leaves_to_triton_what_it_cannot_tune(monkeypatch):
    from user_kernels import add_one

    monkeypatch.setattr(triton, "autotune", triton.autotune)
    for name in ("__init__", "run", "_bench"):
        monkeypatch.setattr(triton.runtime.Autotuner, name, getattr(triton.runtime.Autotuner, name))
    patching._replace_autotune(triton)
    inner = triton.autotune(configs=blocks(32), key=["n"])(add_one)
    assert repr(inner) == "<Autotuned user_kernels.add_one>"
    launch(inner)
    with pytest.warns(UserWarning, match="add_one is left to Triton's autotuner.*got a Autotuned"):
        assert isinstance(triton.autotune([], [])(inner), triton.runtime.Autotuner)


def test_the_matmul_example_runs(db, capsys, monkeypatch):
    if not ON_GPU:  # the interpreter would take minutes over the full search
        monkeypatch.setattr("tuner.tuning.consensus._SAMPLE", 5)
        monkeypatch.setattr("tuner.tuning.options.INTERPRETER_TRIALS", 6)
    names = runpy.run_path(str(ROOT / "examples/matmul.py"), run_name="__main__")
    assert len(names["CONFIGS"]) > 1000 and "BLOCK_M" in capsys.readouterr().out
    assert 6 <= len(trials(db)) < 200 and "wrong" not in [trial.status for trial in trials(db)]


@pytest.fixture
def own_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    registry.dispatchers.cache_clear()
    yield
    registry.dispatchers.cache_clear()


def test_an_imported_operation_gets_the_commands_and_dispatch(own_directory, capsys):
    def command(*words):
        assert main([*words, "--import", str(ROOT / "examples/squared_norm.py")]) == 0
        return capsys.readouterr().out

    assert len((ROOT / "examples/squared_norm.py").read_text().splitlines()) < 80
    assert "the vector's length" in command("tune", "squared-norm", "--help")
    [tuned] = json.loads(command("tune", "squared_norm", "--length", "5000", "--dtype", "fp16", "--json"))
    assert tuned["trials"] == 4 and not tuned["failures"]
    assert 'instance="' in command("show") and tuned["instance"] in command("show", "--json")
    assert "--length --dtype" in command("list", "squared_norm")
    operation, x = sys.modules["squared_norm"].squared_norm, vector(5000).sin().half()
    assert operation.select(x).instance.name == tuned["instance"]
    torch.testing.assert_close(operation(x), x.float().square().sum())


def test_an_entry_point_adds_operations_and_a_broken_one_is_only_named(own_directory, tmp_path, capsys):
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    entries = "[instance_tuner.operations]\nbroken = absent_module\nown = squared_norm\n"
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text(entries)
    sys.path += [str(tmp_path), str(ROOT / "examples")]
    with pytest.warns(UserWarning, match="absent_module are left out"):
        assert main(["explain", "squared_norm", "--length", "9"]) == 0
    assert "picks split:block=2048,parts=1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("own_empty", "", "defines no tuner.Dispatcher"),
        ("own_broken", "1 / 0", "raised ZeroDivisionError"),
        ("json", "", "the name of another module"),
        (
            "own_taken",
            "import tuner, dataclasses as d\nx = tuner.Dispatcher(d.replace(tuner.ops.reduce.operation))",
            "taken",
        ),
        ("own_absent", None, "does not exist"),
    ],
)
def test_a_bad_import_is_named(own_directory, tmp_path, capsys, name, source, cause):
    if source is not None:
        (tmp_path / f"{name}.py").write_text(source)
    assert main(["list", "--import", str(tmp_path / f"{name}.py")]) == 2 and cause in capsys.readouterr().err


def test_an_operation_in_a_script_with_no_main_guard_is_tuned_without_the_interpreter_switched_on(tmp_path):
    use = "print(squared_norm.tune(torch.ones(9, device=DEVICE), trials=2).summary()['failures'])"
    source = (ROOT / "examples/squared_norm.py").read_text() + use.replace("DEVICE", repr("cuda" if ON_GPU else "cpu"))
    (tmp_path / "script.py").write_text(source)
    assert forked_python(tmp_path / "script.py", TRITON_INTERPRET="0")[0] == "[]\n"
