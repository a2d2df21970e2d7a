"""The README and docs/: their examples run, their links lead somewhere, and their figures are those of results/."""

import re
import runpy
import shlex
import sys

import pytest
import simulated
from support import ON_GPU, ROOT

from tuner import registry
from tuner.cli.grammar import make_parsers
from tuner.cli.main import main
from tuner.cli.spaces import read_space
from tuner.workloads.reading import read_workload

PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in FENCED.findall((ROOT / page).read_text()) if language in languages]


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["tuner"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "mine.csv").symlink_to(ROOT / "results/h100.csv")
    (tmp_path / "calls.jsonl").write_text("".join(blocks("docs/formats.md", "json")[1:]))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, folder):
    example = "\n".join(blocks(page, "python"))
    # The interpreter would take a minute over the README's tensor.
    (folder / "example.py").write_text(example if ON_GPU else example.replace("8192, 4096", "16, 32"))
    assert runpy.run_path(str(folder / "example.py"), run_name="__main__").keys() & {"ops", "tuner"}


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, folder, simulator, monkeypatch):
    """On a made-up GPU. Those that need a real one, a cluster, an engine or a script are only parsed."""
    simulator.time = lambda problem, plan, device: 10 + simulated.jitter(repr(plan))
    known = registry.dispatchers().copy()  # --import adds to it
    monkeypatch.setattr(registry, "dispatchers", lambda: known)
    monkeypatch.setattr("sys.path", list(sys.path))
    for words in commands(page):
        if words[0] in ("bench", "run", "moe") or "--ray" in words:
            assert make_parsers()[0].parse_args(words).command == words[0]
        else:
            assert main(words + ["--trials", "2"] * (words[0] == "tune")) == 0, words


def test_the_files_in_the_examples_are_read(folder):
    *workloads, space = blocks("docs/formats.md", "csv", "json")
    for block, calls in zip(workloads, ([29, 1, 1], [1], [12]), strict=True):
        (folder / "workload").write_text(block)
        assert [each.calls for each in read_workload(folder / "workload")] == calls
    (folder / "space.csv").write_text(space)
    assert list(map(len, read_space(folder / "space.csv"))) == [3]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", FENCED.sub("", (ROOT / page).read_text())):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                name,
                anchor,
            )


def test_every_command_and_option_is_in_the_manual():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    for name, parser in make_parsers()[1].items():
        options = set(re.findall(r"--[a-z-]+", parser.format_usage()))
        assert [each for each in (f"`tuner {name}", *options) if each not in manual] == []


def test_the_figures_are_those_of_the_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results")
    for path, text in runpy.run_path(str(ROOT / "results/publish.py"))["published"]().items():
        assert path.read_text() == text, "run `python results/publish.py`"
