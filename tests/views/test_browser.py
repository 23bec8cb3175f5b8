"""Real reports in headless Chromium, with the network blocked."""

import io
import os
import shutil

import pandas as pd
import pytest
from every_result import HOSTILE, LABEL, SUBJECT

import relrecall as rr

sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH"),
]
TOKENS = ".rr-panels > div:first-child .colored-tokens > span > span"
ARE_DRAWN = """count => {
  const plots = [...document.querySelectorAll(".js-plotly-plot")];
  const fits = plot => plot.querySelector(".gtitle") && Math.abs(plot._fullLayout.width - plot.clientWidth) < 2;
  return plots.length === count && plots.every(fits);
}"""
BLUE_CANVAS = """() => {
  const canvas = document.querySelector(".rr-pattern canvas");
  const pixels = canvas?.width && canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  return pixels && pixels.some((red, i) => i % 4 === 0 && pixels[i + 2] > red + 100) && canvas.toDataURL();
}"""
FAULTS = """() => {
  const faults = [];
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    const frame = plot.getBoundingClientRect();
    const labels = [...plot.querySelectorAll("svg text")].filter(text => text.textContent.trim());
    const boxes = labels.map(text => text.getBoundingClientRect());
    boxes.forEach((a, i) => {
      if (!a.width) return;
      const beyond = Math.max(frame.left - a.left, a.right - frame.right, frame.top - a.top, a.bottom - frame.bottom);
      if (beyond > 2) faults.push("cut: " + labels[i].textContent);
      boxes.slice(0, i).forEach((b, j) => {
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (across > 1 && down > 2) faults.push(labels[i].textContent + " over " + labels[j].textContent);
      });
    });
  }
  for (const part of [document.documentElement, ...document.querySelectorAll(".rr-scroll")]) {
    if (part.scrollWidth > part.clientWidth + 1) faults.push("too wide: " + part.textContent.trim().slice(0, 60));
  }
  return faults;
}"""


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


def test_every_report_draws_its_figures_with_nothing_overprinted_cut_or_uploaded(show, results):
    faults = {}
    for kind, result in results.items():
        page, figures = show(kind), len(result.figures())
        for width in (1280, 683):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(ARE_DRAWN, arg=figures)
            if found := page.evaluate(FAULTS):
                faults[kind, width] = found
        buttons = page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)")
        assert bool(buttons) == bool(figures) and not [title for title in buttons if "Share" in title]
        assert page.locator("img").count() == 0
    assert not faults, str(faults)


def test_a_bare_plotly_figure_has_no_upload_button_either(show, results, tmp_path):
    page = show("Check")
    results["Trace"].figure().write_html(tmp_path / "bare.html")
    page.goto((tmp_path / "bare.html").as_uri())
    page.wait_for_selector(".modebar-btn", state="attached")
    assert page.locator(".modebar-btn[data-title^=Share]").count() == 0


def test_downloads_have_their_formats_and_whole_tables(show, results):
    page = show("RelationScores")

    def downloaded(selector):
        with page.expect_download() as download:
            page.locator(selector).first.click()
        return download.value.suggested_filename.rpartition(".")[2], download.value.path().read_bytes()

    page.locator(".js-plotly-plot").first.hover()
    for selector, ending, opening in (
        ("a.rr-download:text('PDF')", "pdf", b"%PDF"),
        ("a.rr-download:text('SVG')", "svg", b"<?xml"),
        (".modebar-btn[data-title^=Download]", "svg", b"<svg"),
    ):
        found, content = downloaded(selector)
        assert found == ending and content.startswith(opening)
    table = pd.read_csv(io.BytesIO(downloaded("button:text('queries.csv')")[1]))
    assert list(table["margin"]) == pytest.approx(list(results["RelationScores"].queries["margin"]))


def test_after_back_the_numbers_are_those_of_the_controls(show, results):
    page, why = show("Explanation"), results["Explanation"]
    first, second = list(why.probabilities)[1:]
    for name, label in (("Layer", "layer 1"), ("Class", first), ("Rival", second)):
        page.get_by_label(name, exact=True).select_option(label=label)
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.querySelector('select').selectedIndex === 2")
    page.wait_for_timeout(300)
    page.locator(TOKENS).last.hover()
    expected = float(why.contrasting(first, second).token_scores[1, -1])
    assert float(page.locator(".colored-tokens > div").inner_text()) == pytest.approx(expected, rel=2e-3)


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
    page.get_by_label("Layer").select_option("layer 1")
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


def test_circuitsvis_draws_the_chosen_prompts_attention(show, results, model, monkeypatch):
    prompts = [f"{SUBJECT} </script> is", "Oslo is in"]
    monkeypatch.setitem(results, "Head", rr.head(model, prompts, (1, 1)))
    monkeypatch.setattr("relrecall.views.markup._pictures", lambda block: {})  # test_saving.py draws those
    page, pictures = show("Head"), []
    for prompt in results["Head"].facts["prompt"]:
        page.get_by_label("Prompt").select_option(label=prompt)
        pictures.append(page.wait_for_function(BLUE_CANVAS).json_value())
    assert pictures[0] != pictures[1]
