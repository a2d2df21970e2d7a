"""The report's page, in a browser with no network."""

import itertools
import re
import subprocess
import sys

import pytest
from commanding import alter
from made_up import grid, store
from report_page import IMPORTED, boxes, each, emulate, filter_by, find, gains, texts
from support import ROOT, eventually

page = pytest.importorskip("tuner.report.page", reason="needs plotly")

ATTACK = '</script><script>document.title="run"</script><img src=x onerror=alert(1)><a href="x">y</a>'


def test_the_charts_are_drawn_and_the_tables_sort(opened, made_up):
    browser = opened()
    assert len(texts(browser, "section h2")) == 5
    charts = find(browser, "#roofline .js-plotly-plot")
    assert [len(find(each, ".scatterlayer .point")) for each in charts] == [5, 5, 1, 1]  # with a ring around one
    assert {"memory, 2,000 GB/s", "arithmetic, 100 TFLOP/s"} <= set(texts(browser, "#roofline .legendtext"))
    assert len(find(browser, "#searches .scatterlayer .point")) == 2 * 12
    assert texts(browser, "#parameters .xtitle, #parameters .ytitle") == ["importance", "tile", "stages"]

    find(browser, '#gains tr[data-id="2"] td')[0].click()
    assert len(find(browser, "#searches .scatterlayer .point")) == 2 * 24
    assert texts(browser, "#parameters .ytitle") == ["warps"] and "100%" in texts(browser, ".heatmap-label")
    find(browser, 'option[value="3"]')[0].click()
    assert texts(browser, "#searches figcaption") == [f"#3 reduce middle on GPU {IMPORTED}"]

    [time], [gain] = (
        find(browser, f'#gains-table [data-name="{name}"]') for name in ("time_us", "speedup_over_default")
    )
    time.click()
    assert gains(browser) == ["fast", "deep", "middle", "slow", "other GPU"]
    gain.click()
    gain.click()
    assert gains(browser) == ["fast", "other GPU", "slow", "deep", "middle"]  # the empty cells stay last


def test_the_committed_report_has_a_search_of_each_kind_of_target(opened):
    browser = opened(path=ROOT / "results/report.html")
    benchmark, program, own = texts(browser, "#headline p")
    assert "1.49x as fast as the faster of eager torch and torch.compile" in benchmark
    assert "what their authors wrote" in program and "the first config" in own
    assert len(texts(browser, "#searches-table tbody tr")) == len(gains(browser))
    for name in ("liger_kernel.ops.rope._triton_rope", "matmul.matmul_kernel", "split_k.matmul", "conv2d_bwd_weight"):
        filter_by(browser, name)
        assert find(browser, "#searches .scatterlayer .point")


def test_a_long_name_breaks_only_after_a_dot_or_an_underscore(opened, db):
    store(db, "my_package.layers.attention._forward_kernel_stage1", trials=grid())
    browser = opened(width=390)
    lines = """[...e.childNodes].filter(part => part.data).map(part => {
        const range = new Range(); range.selectNode(part); return range.getClientRects().length })"""
    assert each(browser, "#gains-table th b", lines) == [[1] * 8]


def test_at_1280_px_no_column_is_off_the_edge(opened, db, tmp_path):
    long = "config:" + ",".join(f"PARAMETER_{at}={at}" for at in range(14))
    for at, path in enumerate((db, db, tmp_path / "other.db")):
        trials = [*grid(), (long, 1), ("config:n=0", "wrong", "c differs " * 60)]
        store(
            path,
            "my_package.layers.attention_kernel",
            "N=4096 " * 9,
            trials,
            device=f"NVIDIA H100 80GB HBM3 {at % 2}",
            toolchain=f"triton 3.{at}.0, torch 2.11.0+cu130, driver 13.0",
        )
    browser = opened("--against", tmp_path / "other.db")
    each(browser, "details", "e.open = true")
    assert {"verdict", "winner", "reason", "of ceiling"} <= set(texts(browser, "thead th"))
    assert not any(each(browser, ".scroll, html", "e.scrollWidth > e.clientWidth"))


def test_the_roofline_marks_and_names_the_chosen_problem_and_its_roof(committed):
    browser = committed()
    for words, bound in (("64x64x56x56 64x64x3x3 nhwc", "arithmetic"), ("64x96x56x56 96x1x7x7", "memory")):
        filter_by(browser, words)
        [title] = texts(browser, "option:checked")
        number = title.split()[0]
        assert [each.startswith(number) for each in texts(browser, "#roofline .annotation-text")] == [True] * 2
        assert texts(browser, "#roofline .legendtext").count(f"the roof of {number}: {bound}") == 2
        assert len(find(browser, "#roofline .tracechosen .point")) == 2
        assert texts(browser, "#roofline-table tr.chosen td")[0] == bound


def test_after_back_the_lists_and_the_charts_agree(opened, made_up):
    def chosen():
        [title] = texts(browser, "option:checked")
        assert texts(browser, "#searches figcaption")[0].startswith(title)
        assert set(each(browser, "tr.chosen", "e.dataset.id")) == {title.split()[0][1:]}
        assert len(find(browser, "#roofline .js-plotly-plot")[0].find_elements("css selector", ".point")) == 1 + 2
        return each(browser, "#filter", "e.value")[0], gains(browser), title.split()[2]

    browser = opened()
    filter_by(browser, "kernel")
    find(browser, '#gains tr[data-id="2"] td')[0].click()
    assert chosen() == ("kernel", ["fast", "slow"], "slow")
    browser.get("about:blank")
    browser.back()
    assert chosen() == ("kernel", ["fast", "slow"], "slow")
    browser.back()
    eventually(lambda: find(browser, 'tr.chosen[data-id="1"]'), 10)
    assert chosen() == ("kernel", ["fast", "slow"], "fast")


def test_the_filter_finds_a_family_a_number_and_a_mark(committed, db):
    alter(db, "update winners set fingerprint = 'old' where problem_id = 1")
    browser = committed()
    filter_by(browser, "Depthwise")
    found = gains(browser)
    assert len(found) >= 6 and all(re.search(r"weight \d+x1x", each) for each in found)
    assert len(texts(browser, "#roofline-table tbody tr:not([hidden])")) == len(texts(browser, "option")) == len(found)
    filter_by(browser, "#13")
    assert each(browser, "#gains-table tbody tr:not([hidden])", "e.dataset.id") == ["13"]
    filter_by(browser, "12")  # also a length of some, but not 128
    assert texts(browser, "option:checked")[0].startswith("#12 ") and len(gains(browser)) < 6
    filter_by(browser, "stale conv")
    assert len(gains(browser)) == 1 and texts(browser, "#gains-table output")[0].startswith("1 of ")
    filter_by(browser, "nothing")
    assert texts(browser, "#roofline figcaption") == ["No problem matches the filter."]


def test_the_charts_text_follows_light_and_dark(opened, made_up):
    def colours():
        return {
            *each(browser, "body", "getComputedStyle(e).color"),
            *each(browser, ".xtick text, .legendtext", "e.style.fill"),
        }

    browser = opened()
    [light] = colours()
    emulate(browser, scheme="dark")
    eventually(lambda: light not in colours(), 10)
    assert len(colours()) == 1


def test_at_phone_width_labels_are_readable_and_a_swipe_scrolls(committed, db):
    store(db, "a_kernel", trials=grid())
    browser = committed(width=390)
    assert each(browser, "html", "e.scrollWidth") == [390]
    for number in (1, 2):
        browser.execute_script(f"choose('{number}')")
        labels = boxes(browser, ".xtick text, .ytick text, .legendtext, .heatmap-label text")
        assert len(labels) > 20 and all(box["left"] >= 0 and box["right"] <= 390 for box in labels)
        for a, b in itertools.combinations(labels, 2):
            assert (
                min(a["right"], b["right"]) <= max(a["left"], b["left"]) + 1
                or min(a["bottom"], b["bottom"]) <= max(a["top"], b["top"]) + 1
            )

    chart = find(browser, "#roofline .js-plotly-plot")[-1]
    browser.execute_script("arguments[0].scrollIntoView({block: 'end'})", chart)
    for point in (0, 10, 20):
        browser.execute_script(
            "Plotly.Fx.hover(arguments[0], [{curveNumber: 0, pointNumber: arguments[1]}])", chart, point
        )
        eventually(lambda: boxes(browser, ".hovertext"), 10)
        assert all(box["left"] >= 0 and box["right"] <= 390 for box in boxes(browser, ".hovertext"))

    def view():
        return browser.execute_script("return [scrollY, arguments[0].layout.xaxis.range]", chart)

    before = view()
    for kind, y in (("Start", 680), *(("Move", y) for y in range(660, 500, -20)), ("End", None)):
        touch = {"type": f"touch{kind}", "touchPoints": [{"x": 200, "y": y}] if y else []}
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
    eventually(lambda: view()[0] > before[0] + 50, 10)
    assert view()[1] == before[1]

    each(browser, "#gains-table .scroll", "e.scrollLeft = 300")
    assert all(0 <= box["left"] < 20 for box in boxes(browser, "#gains-table tbody th"))


def test_300_kernels_with_200_keys_each_are_summed_up_by_kernel(opened, db, tmp_path):
    store(db, trials=grid()[:4], winner={"default_us": 6.9})
    copies = "with recursive n(i) as (select 2 union all select i + 1 from n where i < 60000)"
    alter(
        db,
        f"{copies} insert into problems select i, 'kernel_' || (i / 200), i, device, toolchain, 'N=' || i, flops, "
        "min_bytes, search, settled, forced_by from n, problems;"
        "update problems set operation = 'kernel_0' where id in (1, 60000);"
        f"{copies} insert into winners select i, fingerprint, instance, time_us, spread_us, default_us, torch_us, "
        "ceiling_bytes_per_s, created, default_instance, call_id from n, winners;"
        f"{copies} insert into trials "
        "(problem_id, search, stage, instance, fingerprint, status, time_us, elapsed_s, created) "
        "select i, search, stage, instance, fingerprint, status, time_us, elapsed_s, created from n, trials;"
        "update trials set status = 'wrong', reason = 'c differs', time_us = null where id = 123456",
    )
    browser = opened()
    assert (tmp_path / "report.html").stat().st_size < 15e6
    rows = each(browser, "#names-table tbody tr", "[...e.cells].slice(2, 5).map(cell => cell.textContent)")
    assert rows == [["200", "200", "2.00x"]] * 300
    assert "60,000" in texts(browser, "#sample")[0] and "c differs" in texts(browser, "#failures-table td")


def test_the_keyboard_reaches_rows_and_controls(opened, made_up):
    from selenium.webdriver import ActionChains, Keys

    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()
        return browser.switch_to.active_element

    browser, stops = opened(), []
    while not (stops and stops[-1].get_attribute("data-id")):
        stops.append(press(Keys.TAB))
        assert len(stops) < 50 and stops[-1].value_of_css_property("outline-style") != "none"
    assert {"a", "input", "select", "summary", "button", "tr"} == {each.tag_name for each in stops}
    assert press(Keys.DOWN, Keys.ENTER).get_attribute("data-id") == "2"
    assert texts(browser, "option:checked") == ["#2 kernel slow on GPU"]


def test_the_demo_refuses_a_config_and_its_report_explains_itself(opened, tmp_path):
    folder, demo = sys.prefix, tmp_path / "demo"
    command = [
        "make",
        "--silent",
        "demo",
        f"VENV={folder}",
        f"DEMO={demo}",
        f"--old-file={folder}/installed-dev",
        "EXTRAS=dev",
    ]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "refused BLOCK=2048" in said and said.splitlines()[-2].startswith("Next: open")
    assert all(len(line) <= 100 for line in said.splitlines() if line.startswith((" ", "refused", "picks")))
    browser = opened(path=demo.with_suffix(".html"))
    each(browser, "details", "e.open = true")
    assert [heading for heading in texts(browser, "thead th") if "µs" in heading] == ["time, µs", "spread, µs"]
    assert not any("µs" in text for text in texts(browser, "svg text, figcaption"))
    assert {"over default", "winner", "verdict", "trials", "importance", "status"} <= set(texts(browser, "dt"))
    assert "row_sums was wrong" in texts(browser, "#next li")[0] and "wrong" in texts(browser, "#failures-table td")
    assert not any(re.search(r": \d+\.( |$)", text) for text in texts(browser, "section > p"))
    assert texts(browser, "#parameters > p")[0].endswith("This comes from 1 search.")


def test_names_stay_text(opened, db, monkeypatch):
    monkeypatch.setattr(page, "MOST_ROWS", 3)
    for name in ("<script>", "=1+1", ATTACK):
        trials = [(f"config:mode={mode},n={n}", n + len(mode)) for mode in ("<b>x</b>", "&amp;") for n in (1, 2, 3)]
        store(db, name, name, [*trials, (name, "wrong", ATTACK), ("x", "error", "`")], device=ATTACK, toolchain=name)
    browser = opened("--against", db)
    assert sorted(texts(browser, "#gains th b")) == sorted(["<script>", "=1+1", ATTACK])
    assert {"<script>", "=1+1", ATTACK[:29] + "…"} <= set(texts(browser, "#roofline .legendtext"))
    assert {"<b>x</b>", "&amp;"} <= set(texts(browser, "#parameters .xtick, #parameters .ytick"))
    assert texts(browser, "#failures td").count(ATTACK) >= 3 and "Another 3 " in texts(browser, "#failures .note")[0]
    assert browser.title == "Tuning report: tuner.db" and not find(browser, "img, section a, section script")


def test_an_empty_database_gives_a_page_that_says_so(opened):
    assert "has no results yet" in texts(opened(), "header p")[0]
