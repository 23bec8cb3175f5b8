"""Real reports in headless Chromium, with the network blocked."""

import os
import shutil

import pytest
from every_result import HOSTILE, LABEL, SUBJECT

sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH"),
]
TOKENS = ".rr-panels > div:first-child .colored-tokens > span > span"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, results, tmp_path):
    page, problems = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: problems.append(what))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request.url),
    )

    def opened(kind):
        page.goto(results[kind].report(tmp_path / kind).as_uri())
        return page

    yield opened
    page.close()
    assert not problems


def test_every_report_draws_its_figures(show, results):
    for kind, result in results.items():
        page, figures = show(kind), len(result.figures())
        page.wait_for_function(f"document.querySelectorAll('.js-plotly-plot .gtitle').length === {figures}")
        assert page.locator("img").count() == 0


def test_tokens_show_as_typed_and_the_controls_work(show, results):
    page, why = show("Explanation"), results["Explanation"]

    def shown():
        page.wait_for_selector(".rr-panels > div:last-child .colored-tokens .rr-recall")
        return "".join(page.locator(TOKENS).all_text_contents()).replace("\xa0", " ")

    def hovered_value():
        shown()
        page.locator(TOKENS).last.hover()
        return float(page.locator(".colored-tokens > div").inner_text())

    assert f"{SUBJECT} wrote {HOSTILE} to" in shown() and "helpful" not in shown()
    assert "".join(page.locator(f"{TOKENS}.rr-subject").all_text_contents()).endswith(SUBJECT)
    assert page.locator(".colored-tokens").count() == 3 and page.locator(".colored-tokens b").count() == 0
    assert hovered_value() == pytest.approx(float(why.token_scores[:, -1].sum()), rel=1e-3)
    page.select_option("select", "layer 1")
    assert hovered_value() == pytest.approx(float(why.token_scores[1, -1]), rel=1e-3)
    page.check("input")
    assert shown() == "".join(why.tokens).replace("\n", " ")
    scale = page.locator(".rr-panels small").last.inner_text()
    assert float(scale.split()[-1]) == pytest.approx(float(why.attention[1, 1:].max()), rel=0.06)


@pytest.mark.parametrize(
    ("kind", "typed"), [("RelationScores", LABEL), ("Comparison", f"{SUBJECT} </script>"), ("Trace", LABEL)]
)
def test_plotly_shows_text_as_typed(show, kind, typed):
    page = show(kind)
    page.wait_for_selector(".js-plotly-plot .gtitle")
    assert any(typed in text for text in page.locator(".js-plotly-plot text").all_text_contents())
