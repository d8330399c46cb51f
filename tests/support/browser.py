"""Open a report in headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

PHONE_VIEWPORT = {"width": 390, "height": 844}
_LIST_CLIPPED_SCRIPT = """async () => {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
  await new Promise((resolve) => setTimeout(() => requestAnimationFrame(resolve)));
  const isClipped = (element) => {
    const container = element.parentElement.closest(".scrollable, .card, main").getBoundingClientRect();
    const limit = Math.min(container.right, innerWidth) + 1;
    return element.checkVisibility() && element.getBoundingClientRect().right > limit;
  };
  const elements = document.querySelectorAll("main :is(th, td, p, dd, h3, h4, figure, .badge, .tile, .thumbnail)");
  return [...elements].filter(isClipped).map((element) => element.outerHTML.slice(0, 120));
}"""


def list_clipped_elements(page):
    """Expand every section of `page`, and return the HTML of the elements that overflow their card or the viewport."""
    return page.evaluate(_LIST_CLIPPED_SCRIPT)


@contextlib.contextmanager
def open_report(report, anchor="", **context_options):
    """Yield the page of `report` with its charts rendered. A console error or any other request fails the test."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs Chromium")
    errors, report_url = [], report.absolute().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-background-networking"])
        page = browser.new_context(offline=True, **context_options).new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on(
            "request", lambda request: request.url.partition("#")[0] != report_url and errors.append(request.url[:200])
        )
        page.goto(report_url + anchor)
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.wait_for_function("() => [...document.querySelectorAll('.chart')].every((c) => c.querySelector('svg'))")
        yield page
        browser.close()
    assert errors == []
