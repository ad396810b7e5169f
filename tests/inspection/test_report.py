"""The HTML report, in a real browser."""

import os
import shutil
from html import unescape

import pytest
import torch
from oracle import DEVICE

import jitcore

EVIL = "</pre><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> $name &amp;"


def block(x, w, options):
    hidden = (x * 2).sin() @ w  # </pre><script>document.title = "ran"</script>
    return hidden.softmax(-1) * options[EVIL], EVIL


@pytest.fixture(scope="module")
def report():
    f = jitcore.jit(block, executors=["triton"], strict=True)
    f._cache.name = EVIL
    for scale in (1, 2):
        x, w = (torch.randn(rows, 4, device=DEVICE, requires_grad=True) for rows in (17, 4))
        f(x, w, {EVIL: scale})[0].sum().backward()
    return jitcore.report(f)


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if not os.environ.get("JITCORE_REQUIRE_BROWSER"):
        pytest.importorskip("selenium")
        if not driver:
            pytest.skip("chromedriver is not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (*flags.split(), "disable-sync", "window-size=1300,800", *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def visible(browser, selector):
    return [element for element in browser.find_elements("css selector", selector) if element.is_displayed()]


def explore(browser):
    assert "hidden = (x * 2).sin() @ w  # </pre><script>" in visible(browser, "#source")[0].text
    assert EVIL in visible(browser, "summary")[0].text and not browser.find_elements("tag name", "img")
    first, second = visible(browser, "#trace [data-kernel]")
    assert (
        len({row.value_of_css_property("background-color") for row in (first, second, *visible(browser, "body"))}) == 3
    )
    assert not visible(browser, "#kernels")
    second.click()
    assert "@triton.jit" in (text := visible(browser, "#kernels")[0].text) and "libdevice.exp" in text
    assert "hidden.softmax" in visible(browser, "#source [data-lit]")[0].text
    tabs = visible(browser, "nav button")
    assert {"record", "lower", "decompose", "fuse", "runs", "prologue", "epilogue", "launches"} <= {
        tab.text for tab in tabs
    }
    for tab in tabs:
        tab.click()
        (panel,) = visible(browser, "#trace pre")
        assert ("modelled time" if tab.text == "launches" else "def ") in panel.text
    tabs[0].click()
    assert "torch.Tensor.sin" in visible(browser, "#trace [data-kernel]")[1].text
    assert browser.execute_script("return document.title").startswith("jitcore: ")


def test_the_page(browser, report, tmp_path):
    report.save(file := tmp_path / "report.html")
    browser.get(file.as_uri())
    explore(browser)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_the_page_in_a_notebooks_frame(browser, report, tmp_path):
    (file := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8><p>a cell</p>{report._repr_html_()}")
    browser.get(file.as_uri())
    browser.switch_to.frame(0)
    explore(browser)


def test_a_report_without_a_trace_says_why(tmp_path):
    f = jitcore.jit(torch.Tensor.numpy)
    with pytest.warns(jitcore.FallbackWarning):
        f(torch.ones(1))
    assert "ran in eager: it calls numpy" in unescape(str(jitcore.report(f, tmp_path / "report.html")))
    assert (tmp_path / "report.html").read_text().startswith("<!doctype html>")
