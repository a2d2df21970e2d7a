"""The package as a user gets it: built, installed elsewhere, and used from a script."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ON_GPU, ROOT, output_of, python

from tuner import ops
from tuner.cli.workload import read_workload


def test_a_wheel_holds_tuner_alone_and_tunes_from_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("tuner", "kernels", "instances"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"tuner", "instance_tuner"}
        wheel.extractall(site)

    script = f"""
import sys
sys.path = [{str(site)!r}, *(entry for entry in sys.path if entry not in ("", {str(ROOT)!r}))]
from tuner.cli.main import main
from tuner.kernels import reduce
assert reduce.__file__.startswith({str(site)!r})
sys.exit(main("tune reduce --shape 4x32 --dims 1 --trials 1 --json".split()))
"""
    assert json.loads(output_of(python("-c", script)))[0]["instance"]


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/dispatch.md", "docs/transfer.md", "docs/pairwise_distance.md", "docs/conv2d_bwd_weight.md"],
)
def test_the_python_examples_in_the_docs_run(page):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    if not ON_GPU:  # the interpreter would take minutes over the README's full search
        example = example.replace("64, 1000", "4, 16").replace("True)  # search", "True, trials=1)  # search")
    names = {}
    exec(example, names)
    assert names["ops"] is ops


def test_the_decorators_example_runs(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/autotune.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    assert runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")["double"].best_config


def test_the_workloads_in_the_docs_are_read(tmp_path):
    blocks = re.findall(r"```(?:csv|json)\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    for block, count in zip(blocks, (3, 1), strict=True):
        (tmp_path / "workload").write_text(block)
        assert len(read_workload(tmp_path / "workload")) == count
