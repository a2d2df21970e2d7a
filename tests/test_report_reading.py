"""What a kernel author does with the report in a browser, and with `tuner show`: copy, filter, sort and read."""

import re

import pytest
import torch
import triton
import triton.language as tl
from both_targets import AsFunction, AsOperation, block_of
from commanding import Terminal
from each_target import with_largest_block_fastest
from made_up import grid, store
from report_page import IMPORTED, boxes, each, filter_by, find, gains, texts
from support import ROOT
from user_kernels import blocks, launch, over, tuned, vector

import tuner
from tuner.cli.main import main
from tuner.workers.worker import Failure


@triton.jit
def grouped(x, y, n, BLOCK: tl.constexpr, GROUP: tl.constexpr, TYPE: tl.constexpr, SHAPE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n).to(TYPE) + GROUP // SHAPE[0], at < n)


@pytest.fixture
def simulator(simulator):
    return with_largest_block_fastest(simulator)


def pasted(browser, button):
    """Click a copy button, and return what Ctrl-V then gives."""
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
    button.click()
    field = browser.execute_script("return document.body.appendChild(document.createElement('textarea'))")
    field.send_keys("\ue009v\ue000")
    return browser.execute_script("arguments[0].remove(); return arguments[0].value", field)


@pytest.mark.filterwarnings("ignore:.*configs were refused")
def test_every_config_that_the_page_or_show_gives_launches_when_pasted(opened, simulator, capsys):
    def time(problem, plan, device):
        if block_of(plan) == 16:
            raise Failure("timeout", "planted")
        return abs(block_of(plan) - problem.inputs["x"].span) + 1

    simulator.time = time
    kernel = tuned(
        tuner.configs(BLOCK=[32, 16, 64, 128], GROUP=[8], TYPE=[tl.float32], SHAPE=[(8, 2)]), grouped, name="kernel"
    )
    for n in (30, 60, 120):
        launch(kernel, vector(n))
    function, operation = AsFunction([32, 128], name="function"), AsOperation([32, 128], name="operation")
    function.tune(), operation.tune()
    browser = opened()
    on_page = [
        (row.text, pasted(browser, button)) for row in find(browser, "tbody tr") for button in find(row, "button")
    ]
    lines = Terminal(capsys)("show").out.splitlines()
    in_terminal = [(lines[at - 1], line) for at, line in enumerate(lines) if re.match(r" +(triton|instance)", line)]
    assert (len(on_page), len(in_terminal)) == (5 + 3, 5)
    for row, source in (*on_page, *in_terminal):
        x, scope = vector(), {"triton": triton, "tl": tl, "run": operation.function, "x": vector()}
        if "operation" in row:
            y = eval(f"run(x, {source})", scope)
        elif "function" in row:
            y = function.run.fn(x, **eval(source, scope).kwargs)
        else:
            triton.autotune([eval(source, scope)], [])(grouped)[over(100)](x, y := torch.empty_like(x), 100)
        assert torch.equal(y, x + 1)


def test_after_ten_edits_and_a_revert_the_current_version_is_marked(opened, simulator, capsys, tmp_path, monkeypatch):
    def version(number):
        (path := tmp_path / f"edit_{number}.py").write_text(SOURCE.format(number))
        exec(compile(path.read_text(), path, "exec"), scope := {"triton": triton, "tl": tl, "__name__": "edits"})
        return tuned(blocks(32, 64, 128)[: 3 if number else 2], scope["edited"], name="edited")

    for number in range(10):
        launch(version(number))
    launch(version(9), vector(50))
    launch(version(0))
    assert simulator.runs == 11
    monkeypatch.setattr("tuner.targets.decorated.base.all_decorated", {})  # as in a command that imports nothing
    shown = Terminal(capsys).json("show")
    assert [(row["problem"], row["config"]["BLOCK"]) for row in shown] == [("n=50 fp32", 128), ("n=100 fp32", 64)]
    assert re.fullmatch(r"earlier version, of 20\d\d-\d\d-\d\d \d\d:\d\d", shown[0]["version"])
    assert shown[1]["version"] == "current version of 10" and "(current version of 10)" in Terminal(capsys)("show").out
    earlier, current = texts(opened(), "#gains-table tbody tr")
    assert "earlier version, of 20" in earlier and "current version of 10" in current and '"BLOCK": 64' in current


SOURCE = """
@triton.jit
def edited(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + 1, at < n + 0 * {})
"""


def test_a_problem_with_no_chart_says_why(committed, db):
    store(db, "a_few", trials=grid()[:3])
    store(db, "a_flat", trials=[(name, 1) for name, _ in grid()])
    store(db, "a_whole", trials=grid())
    browser = committed()
    for words, reason in (("conv2d_bwd_weight", IMPORTED), ("a_few", "importances take 4."), ("a_flat", "its times.")):
        filter_by(browser, words)
        assert texts(browser, "#parameters figcaption")[0].endswith(reason)
        assert texts(browser, "#searches figcaption")[0].endswith(IMPORTED) == (reason == IMPORTED)


def test_the_filter_matches_whole_words_and_a_click_on_a_name_filters(opened, db):
    for name in ("layer_norm", "norm_bwd", "norm_bwd_gamma_beta"):
        assert main(["import", str(ROOT / f"instances/shipped/h100/{name}.json")]) == 0
    for label in ("M=128 N=1", "M=1280 N=2", "M=64 N=3"):
        store(db, "matmul", label, [("config:BLOCK_M=128", 1)])
    browser = opened()

    def names():
        return set(texts(browser, "#gains-table tbody tr:not([hidden]) b"))

    filter_by(browser, "M=128")
    assert gains(browser) == ["M=128 N=1"]
    filter_by(browser, "block_m=128")
    assert len(gains(browser)) == 3
    filter_by(browser, "7x7")
    assert gains(browser) and all("x7x7" in label for label in gains(browser))
    filter_by(browser, "128x7x7x768")
    assert len(set(texts(browser, "#gains-table tbody tr:not([hidden]) th div"))) == len(gains(browser)) >= 4
    for words, expected in (
        ("norm_bwd", "norm_bwd"),
        ("NORM_BWD bf16", "norm_bwd"),
        ("norm_bwd_ga", "norm_bwd_gamma_beta"),
    ):
        filter_by(browser, words)
        assert names() == {expected}
    filter_by(browser, "registers")
    refusals = [row.text for row in find(browser, "#refusals-table tbody tr:not([hidden])")]
    assert refusals and all("registers" in row for row in refusals)
    filter_by(browser, " ")
    find(browser, "#names-table tbody b")[2].click()
    assert names() == {"norm_bwd"} and each(browser, "#filter", "e.value") == ["norm_bwd"]


def test_sorting_and_filtering_go_back_to_the_top_of_a_list(committed):
    browser = committed()
    for act in (find(browser, '#gains-table [data-name="time_us"]')[0].click, lambda: filter_by(browser, "bf16")):
        assert each(browser, "#gains-table .scroll", "(e.scrollTop = 300, e.scrollTop)") == [300]
        act()
        assert each(browser, "#gains-table .scroll", "[e.scrollTop, e.scrollHeight > 900]") == [[0, True]]


def test_a_capped_search_and_a_noisy_time_say_so(opened, simulator, db):
    simulator.time = lambda *_: 5
    launch(tuned(tuner.configs(BLOCK=[128], num_stages=range(1, 201)), name="capped", trials=10))
    store(db, "noisy", time_us=2.0, winner={"spread_us": 2.5})
    browser = opened()
    [answer] = texts(browser, "#searches > p")
    assert "after 10 of 200 configs" in answer and "unlikely" not in answer
    assert texts(browser, "#searches-table td")[:3] == ["cut short", "10", "200"]
    assert "1 problem spread too widely" in texts(browser, "#gains > p")[0]
    at = texts(browser, "#gains-table thead th").index("noisy")
    assert each(browser, "#gains-table tbody tr", f"e.cells[{at}].textContent") == ["", "yes"]


def test_an_opened_row_and_a_config_on_a_phone_keep_their_words_whole(opened, db):
    long = "config:BLOCK=2048,BLOCK_SIZE_M=128,GROUP_SIZE_M=16,num_stages=3,num_warps=16"
    store(db, "reduce", "sum 64x1000 bf16", [(long, 1)], winner={"default_us": 2})
    browser = opened(width=390)
    each(browser, "#gains-table tbody tr", "e.click()")
    [name], [label] = (
        each(browser, f"#gains-table tbody {tag}", "e.getClientRects()[0].toJSON()") for tag in ("b", "span")
    )
    assert label["left"] > name["right"] + 1 or label["top"] >= name["bottom"]
    for left in (10_000, 200):
        each(browser, "#gains-table .scroll", f"e.scrollLeft = {left}")
        [heading], cells = boxes(browser, "#gains-table tbody th"), boxes(browser, "#gains-table td.config i")
        if left > 200:
            assert all(heading["right"] <= box["left"] and box["right"] <= 390 for box in cells)
        assert len(cells) >= 5 and len({round(box["height"]) for box in cells}) == 1


def test_the_filter_finds_a_wrong_result_of_the_benchmark(opened, made_up, tmp_path):
    lines = (ROOT / "results/h100.csv").read_text().splitlines()
    timed = next(line for line in lines if line.startswith("reduce,") and ",tuner,time_us," in line)
    (tmp_path / "bench.csv").write_text("\n".join([*lines, timed.replace(",time_us,", ",wrong,")]))
    browser = opened("--bench", tmp_path / "bench.csv")
    filter_by(browser, "wrong")
    assert texts(browser, "#benchmark-table tbody tr:not([hidden]) th span") == [timed.split(",")[1]]
