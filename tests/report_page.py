"""Fixtures and helpers for the tests of the report's page."""

import shutil

import pytest
from browser import offline_chromium
from made_up import CEILING, grid, store
from support import ROOT, eventually

from tuner.cli.main import main

IMPORTED = "was imported from a table, which holds its winner but not its search."


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with offline_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


def emulate(browser, width=1280, scheme="light"):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width < 600})
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@pytest.fixture
def opened(browser, tmp_path, tmp_path_factory):
    shown = tmp_path_factory.getbasetemp() / "shown.html"  # at one address, Chromium compiles Plotly only once

    def write_and_open(*flags, path=None, width=1280):
        if path is None:
            path = tmp_path / "report.html"
            assert main(["report", "--out", str(path), *map(str, flags)]) == 0
        emulate(browser, width)
        browser.get("about:blank")
        browser.get(shutil.copyfile(path, shown).as_uri())
        return browser

    yield write_and_open
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def committed(opened):
    """Real results, with the page's present code."""
    tables = ROOT / "instances/shipped/h100"
    for name in ("conv2d_bwd_weight", "transfer"):
        assert main(["import", str(tables / f"{name}.json")]) == 0
    return lambda **options: opened("--bench", ROOT / "results/h100.csv", **options)


@pytest.fixture
def made_up(db):
    store(db, "kernel", "slow", [(name, 100 * time) for name, time in grid()], winner={"default_us": 400})
    store(db, "kernel", "fast", grid(("tile", "stages", "order"))[:12], winner={"default_us": 40}, min_bytes=10**6)
    store(db, "reduce", "middle", time_us=20)
    store(db, "reduce", "other GPU", time_us=1000.5, device="small GPU", winner={"default_us": 2001})
    store(db, "z", "deep", time_us=9, flops=4e8, winner={"ceiling_bytes_per_s": CEILING / 4})


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def each(browser, selector, expression):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector
    )


def texts(browser, selector):
    return each(browser, selector, "e.textContent")


def boxes(browser, selector):
    return [box for box in each(browser, selector, "e.getBoundingClientRect().toJSON()") if box["width"]]


def gains(browser):
    return texts(browser, "#gains-table tbody tr:not([hidden]) th span")


def filter_by(browser, words):
    """The page draws again shortly after the last key."""
    browser.execute_script("document.querySelector('#problem option')?.setAttribute('class', 'old')")
    [box] = find(browser, "#filter")
    box.send_keys("\ue009a\ue000", words)  # Ctrl-A first
    eventually(lambda: not find(browser, "option.old") and browser.execute_script("return state.filter") == words, 10)
    browser.execute_script("render()")
