"""A worker verifies the code that the program runs: with the values that it has set, and as it was imported."""

import importlib
import os
import sqlite3
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl
from user_kernels import LOCATION, blocks, over, trials

import tuner
from tuner.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write a module and import it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def refused(db):
    return [trial.instance[:16] for trial in trials(db) if trial.reason]


def test_a_kernel_is_verified_with_a_value_that_the_program_has_set_in_a_module(db, module):
    global model_config
    model_config = module("model_config", "import triton.language as tl\nGROUP = tl.constexpr(128)")
    model_config.GROUP = tl.constexpr(32)

    @tuner.autotune(blocks(16, 32, 128), [])
    @triton.jit
    def group_numbers(y, n, BLOCK: tl.constexpr):
        start = tl.program_id(0) * BLOCK
        tl.store(y + start + tl.arange(0, BLOCK), start // model_config.GROUP)

    group_numbers[over(128)](y := torch.rand(128, device=LOCATION), 128)
    assert y.tolist() == [at // 32 for at in range(128)] and refused(db) == ["config:BLOCK=128"]


HELPERS = """
    import threading, torch, types
    GUARDED = types.SimpleNamespace(lock=threading.Lock(), limit=128)
    LIMIT, TABLE, OPTIONS, UNSET = 128, torch.tensor(128), {"limit": 128}, object()
    class Settings:
        limit = 128
    def limit(unset=UNSET):
        assert unset is UNSET
        return min(LIMIT, int(TABLE), OPTIONS["limit"], Settings.limit, GUARDED.limit)
"""
SETTINGS = {
    "a global": lambda helpers: setattr(helpers, "LIMIT", 32),
    "a tensor": lambda helpers: helpers.TABLE.fill_(32),
    "an item": lambda helpers: helpers.OPTIONS.update(limit=32),
    "a class attribute": lambda helpers: setattr(helpers.Settings, "limit", 32),
    "beside a lock": lambda helpers: setattr(helpers.GUARDED, "limit", 32),
    "a function": lambda helpers: setattr(helpers, "limit", lambda: 32),
}


def limited(helpers):
    return tuner.autotune(blocks(16, 32, 128), [])(lambda x, BLOCK: x * (helpers.limit() >= BLOCK))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_function_is_verified_with_what_the_program_has_set_for_its_helpers(db, module, setting):
    SETTINGS[setting](helpers := module("limits", HELPERS))
    limited(helpers)(torch.rand(4, device=LOCATION))
    assert refused(db) == ["config:BLOCK=128"]


def test_after_an_edit_the_imported_code_is_verified_and_its_winner_is_not_the_new_codes(db, module, tmp_path):
    helpers, x = module("edited", "def limit():\n    return 32\n"), torch.rand(4, device=LOCATION)
    (tmp_path / "edited.py").write_text(source := "def limit():\n    return 128\n")
    with pytest.warns(UserWarning, match=r"in this process.*edited\.py has changed since it was imported"):
        limited(helpers)(x)
    assert refused(db) == ["config:BLOCK=128"]
    assert limited(module("edited", source)).select(x).source != "tuned"


BUILDER = """
    import pathlib, tuner
    @tuner.autotune(tuner.configs(UNROLL=[1, 4]), [], name="built")
    def built(x, *, UNROLL):
        return x * len(({path}).name)
"""


@pytest.mark.parametrize("path", ['pathlib.Path(__file__).parent / "csrc" / "k.cu"', 'pathlib.Path(f"k{UNROLL}.cu")'])
@pytest.mark.parametrize("edited", ["k.cu", "common.h"])
def test_a_winner_is_of_the_source_files_that_its_function_builds(module, tmp_path, capsys, path, edited):
    (folder := tmp_path / "csrc").mkdir()
    (folder / "k.cu").write_text('#include "common.h"\n')
    (folder / "common.h").write_text("#define FACTOR 2\n")
    source, x = BUILDER.format(path=path), torch.rand(4, device=LOCATION)
    module("builder", source).built(x)
    os.utime(folder / edited)
    assert module("builder", source).built.select(x).source == "tuned"
    (folder / edited).write_text("// changed\n")
    assert module("builder", source).built.select(x).source != "tuned"
    main(["check", "--strict"])
    assert "stale: source" in capsys.readouterr().out


def test_a_winner_from_before_source_files_counted_stays_a_hit_and_is_checked_after_an_edit(db, module, tmp_path):
    source, x = BUILDER.format(path='pathlib.Path("k.cu")'), torch.rand(4, device=LOCATION)
    module("builder", source).built(x)  # with no file, its fingerprint is that of release 0.2
    counts = []
    for text in ("// first", "// first", "// second"):
        (tmp_path / "k.cu").write_text(text)
        (built := module("builder", source).built)(x)
        assert built.select(x).source == "tuned" and len(trials(db)) == 2
        counts += sqlite3.connect(db).execute("select count(*) from checks").fetchone()
    assert counts == [2, 2, 3]
