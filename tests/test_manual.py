"""The README and docs/: their examples run, their links lead somewhere, and their figures are those of results/."""

import importlib.util
import itertools
import json
import os
import re
import runpy
import shlex
import sys

import pytest
import simulated
from forked_python import forked_python
from support import ROOT

from tuner import registry
from tuner.cli.grammar import PROGRAM_COMMANDS, make_parsers
from tuner.cli.main import main
from tuner.cli.spaces import read_space
from tuner.workloads.reading import read_workload

PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
GUIDES = [
    f"docs/{name}.md"
    for name in ("programs", "autotune", "repeating", "shapes", "functions", "shipping", "moe", "operations")
]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in FENCED.findall((ROOT / page).read_text()) if language in languages]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "Qwen3-30B-A3B").mkdir()
    model = {"num_experts": 2, "num_experts_per_tok": 1, "hidden_size": 64, "moe_intermediate_size": 64}
    (tmp_path / "Qwen3-30B-A3B/config.json").write_text(json.dumps(model))
    known = registry.dispatchers().copy()  # --import adds to it
    monkeypatch.setattr(registry, "dispatchers", lambda: known)
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path), os.environ.get("TUNER_TEST_ENGINES", "") + "/newest"])
    return tmp_path


def run_line(line):
    """A script runs in a process of its own. `make` is run by test_report_page.py and by CI."""
    words = shlex.split(line, comments=True)
    settings = dict(word.split("=", 1) for word in itertools.takewhile(lambda word: "=" in word, words))
    program, *rest = words[len(settings) :]
    if program == "python" or rest[0] in PROGRAM_COMMANDS:
        forked_python(*["-m", "tuner"] * (program == "tuner"), *rest, **settings)
    elif program == "tuner":
        if rest[0] == "moe" and not importlib.util.find_spec("vllm"):
            pytest.skip("needs vLLM's sources")
        fewer = {"tune": ["--trials", "2"], "moe": ["--trials", "1", "--tokens", "1"]}
        assert main(rest + fewer.get(rest[0], [])) == 0, line
    else:
        assert program in ("make", "export"), line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sh")])
def test_the_examples_run_in_their_order(page, folder, request):
    """Commands for shapes that the interpreter refuses run on a made-up GPU."""
    names = {}
    for number, (language, text) in enumerate(FENCED.findall((ROOT / page).read_text())):
        if language == "python":
            (script := folder / f"example_{number}.py").write_text(text)
            names = runpy.run_path(str(script), names, run_name="__main__")
            assert "tuner" in names
        elif language == "sh":
            if re.search("models.csv|--length", text):
                request.getfixturevalue("simulator").time = lambda _, plan, __: 10 + simulated.jitter(repr(plan))
            for line in text.splitlines():
                run_line(line)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_opens_with_an_example(page):
    assert "```" in (ROOT / page).read_text().partition("\n## ")[0]


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/terms.md"])
def test_a_term_is_explained_or_linked_where_a_page_first_uses_it(page):
    """Configs, keys and defaults are Triton's words too."""
    prose = re.sub(
        r"`[^`]*`|^#.*|<!--.*?-->|\]\([^)]*(?<!terms.md)\)", "", FENCED.sub("", (ROOT / page).read_text()), flags=re.M
    )
    terms = set(re.findall(r"\*([a-z ]+)\*", (ROOT / "docs/terms.md").read_text())) - {
        "config",
        "key",
        "default",
        "operation",
    }
    for term in terms:
        if found := re.search(
            rf"(?i)(.?)\b(?:{term}(?:e?s)?|{term[:-1]}ies)(?![\w-]|\.py)(\*|\]\([./]*terms.md\))?", prose
        ):
            assert found[1] in ("*", "[") and found[2], (
                f"{term}: {prose[max(found.start() - 40, 0) : found.end() + 20]!r}"
            )


def test_every_warning_in_the_manual_is_one_that_the_code_gives():
    source = "".join(path.read_text() for folder in ("tuner", "instances") for path in (ROOT / folder).rglob("*.py"))
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/warnings.md").read_text().partition("\n## ")[0], re.M)[2:]
    assert len(rows) > 20 and [each for each in rows if each not in source] == []


def test_the_files_in_the_examples_are_read(folder):
    *workloads, space = blocks("docs/reference/formats.md", "csv", "json")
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
