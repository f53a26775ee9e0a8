"""The pages in Chromium, on a laptop and on a phone."""

import pytest
from selenium.webdriver.common.by import By

from lightning_bounds.dashboard.report.comparison import render_comparison
from lightning_bounds.dashboard.report.page import render_page
from lightning_bounds.reporting.files import save_page
from tests.helpers.browser import CHROMIUM, DRIVER, Browser
from tests.helpers.reports import MARKUP, results

pytestmark = [
    pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver"),
    pytest.mark.xdist_group("report in a browser"),
]
# Text that is tiny, or that reaches beyond the screen outside a table that scrolls.
_UNREADABLE = """return [...document.querySelectorAll("body *")].filter((element) => {
    const box = element.getBoundingClientRect();
    const isOutside = box.right > document.documentElement.clientWidth + 1 && !element.closest(".scroll");
    return box.width && (isOutside || parseFloat(getComputedStyle(element).fontSize) < 10.5);
}).map((element) => element.outerHTML.slice(0, 100))"""
_COLUMN = """return [...document.querySelector("#classes tbody").rows].filter((row) => row.offsetHeight)
    .map((row) => row.cells[arguments[0]].firstChild.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with Browser() as opened:
        yield opened


def show(browser, page, width=1280):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(save_page(page, "page.html").absolute().as_uri())


@pytest.mark.parametrize(
    ("runs", "classes", "width"),
    [
        (1, 2, 360),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((1, 1000, 360), (1, 2, 1280), (1, 1000, 1280), (6, 20, 360))
        ),
    ],
)
def test_the_page_fits_the_screen_and_needs_nothing_else(browser, runs, classes, width):
    text = MARKUP + "unbroken" * 12
    found = [results(classes, text, f"{text}{seed}", seed, 0.1 * (seed + 1), lr=str(seed)) for seed in range(runs)]
    show(browser, render_page(found[0]) if runs == 1 else render_comparison(found), width)
    browser.execute_script("for (const part of document.querySelectorAll('details')) part.open = true")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script(_UNREADABLE) == []
    assert len(browser.execute_script(_COLUMN, 0)) == classes
    assert browser.find_element(By.ID, "classes").size["height"] < 1500
    assert set(browser.execute_script("return [...document.images].map((image) => image.naturalWidth)")) == {8}
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    assert not browser.find_elements(By.ID, "planted")
    assert MARKUP in browser.find_element(By.TAG_NAME, "header").text


def test_the_classes_can_be_sorted_and_searched(browser):
    show(browser, render_page(results(30)))
    name, _, gap, bound = browser.find_elements(By.CSS_SELECTOR, "#classes thead button")[:4]
    for is_descending in (True, False):
        gap.click()
        gaps = [float(text.strip("%")) for text in browser.execute_script(_COLUMN, 2)]
        assert gaps == sorted(gaps, reverse=is_descending)
        assert min(gaps) < 0 < 10 < max(gaps)
    name.click()
    assert browser.execute_script(_COLUMN, 0) == [f"cat{label}" for label in range(30)]
    for _ in range(2):
        bound.click()
        assert browser.execute_script(_COLUMN, 0)[0] == "cat0"  # The only class with a value there.
    browser.find_element(By.CSS_SELECTOR, "#classes input").send_keys("CAT2")
    assert sorted(browser.execute_script(_COLUMN, 0)) == ["cat2", *(f"cat2{digit}" for digit in range(10))]
