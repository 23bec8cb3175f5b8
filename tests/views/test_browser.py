"""Real reports in headless Chromium, with the network blocked."""

import io
import itertools
import os
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from every_result import HOSTILE, LABEL, SUBJECT
from PIL import ImageColor

import relrecall as rr
from relrecall.results.reports import write_report
from relrecall.views.blocks import Lead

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
def show(browser, results, tmp_path, request):
    page, problems = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: problems.append(what))
    page.on(
        "request",
        lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or problems.append(sent.url),
    )

    def opened(kind, with_pictures=False):
        if not with_pictures:
            request.getfixturevalue("without_pictures")
        page.goto(results[kind].report(tmp_path / kind).as_uri())
        return page

    yield opened
    page.close()
    assert not problems


def downloaded(link):
    with link.page.expect_download() as download:
        link.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def downloaded_picture(item):
    """Its name, its words, and each box's blue less its red."""
    name, svg = downloaded(item.get_by_text("SVG", exact=True))
    picture = ElementTree.fromstring(svg)
    tokens = (picture.find(f".//*[@id='box-0-{place}']/{{*}}path") for place in itertools.count())
    boxes = list(itertools.takewhile(lambda box: box is not None, tokens)) or picture.findall("{*}path")
    fills = [re.search(r"#\w{6}|rgb\(.+?\)", box.get("fill") or box.get("style"))[0] for box in boxes]
    colours = np.array([ImageColor.getrgb(fill) for fill in fills], dtype=float)
    words = " ".join(part.text or "" for part in picture.iterfind(".//{*}text"))
    return name, " ".join(words.split()), colours[:, 2] - colours[:, 0]


def assert_coloured_by(blueness, values, limit):
    shares = np.clip(np.ravel(values) / float(limit), -1, 1)
    assert blueness[: len(shares)] == pytest.approx(
        shares * np.where(shares > 0, 0xAC - 0x21, 0xB2 - 0x2B), abs=2
    )


def choose(page, **labels):
    for name, label in labels.items():
        page.get_by_label(name, exact=True).select_option(label=label)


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
    page = show("RelationScores", with_pictures=True)
    page.locator(".js-plotly-plot").first.hover()
    for selector, ending, opening in (
        ("a.rr-download:text('SVG')", "svg", b"<?xml"),
        (".modebar-btn[data-title^=Download]", "svg", b"<svg"),
    ):
        name, content = downloaded(page.locator(selector).first)
        assert name == f"relation_scores_llamaforcausallm-confusion.{ending}" and content.startswith(opening)
    names = page.eval_on_selector_all(
        ".rr-download", "all => all.map(each => each.download ?? each.dataset.name)"
    )
    assert len(set(names)) == len(names)
    name, content = downloaded(page.locator("button:text('queries.csv')"))
    table = pd.read_csv(io.BytesIO(content))
    assert name == "relation_scores_llamaforcausallm-queries.csv"
    assert list(table["margin"]) == pytest.approx(list(results["RelationScores"].queries["margin"]))


def test_a_choice_leaves_the_pictures_layout_and_font_as_they_were(show, results, tmp_path):
    def layout(svg):
        parts = ElementTree.fromstring(svg).iter()
        return [(part.get("d"), part.get("x"), part.get("y"), font_of(part)) for part in parts]

    def font_of(part):
        return re.findall("DejaVu Sans(?: Mono)?", part.get("style", "") + part.get("font-family", ""))

    page, why = show("Explanation", with_pictures=True), results["Explanation"]
    links = page.locator("a.rr-download").all()
    before = [downloaded(link)[1] for link in links]
    choose(page, Class=next(name for name in ("mother", "author") if name != why.prediction))
    after = [downloaded(link)[1] for link in links]
    assert before[0] == why.export(tmp_path / "a.svg").read_bytes() and len(links) == 2
    assert all(
        one != other and layout(one) == layout(other) for one, other in zip(before, after, strict=True)
    )


def test_a_token_views_downloads_are_what_is_on_screen(show, results):
    page, why = show("Explanation", with_pictures=True), results["Explanation"]
    choose(page, Layer="layer 1", Class="mother", Rival=LABEL)
    page.check("input")
    chosen = why.contrasting("mother", LABEL)
    name, words, blueness = downloaded_picture(page.locator(".rr-item:has(.rr-tokens)"))
    assert name.endswith("-tokenscore_mother_against_b_amp_script_layer_1.svg")
    assert f"'mother' against {LABEL!r} TokenScore, layer 1 full" in words and "helpful" in words
    firsts = [place for place, token in enumerate(why.tokens) if token]
    scores = np.add.reduceat(chosen.token_scores[1].numpy(), firsts)
    assert_coloured_by(blueness, scores, abs(scores[1:]).max())
    name, words, blueness = downloaded_picture(page.locator(".rr-item:has(.rr-figure)"))
    assert "headscore_mother_against" in name and f"HeadScore: 'mother' against {LABEL!r}" in words
    assert_coloured_by(blueness, chosen.head_scores.T, chosen.head_scores.abs().max())


def test_an_explanations_text_tables_and_head_map_follow_the_class(show, results, monkeypatch):

    def shown(page):
        page.wait_for_function(ARE_DRAWN, arg=1)
        texts = page.locator(
            ".rr-item > .rr-note:first-child, .rr-scroll + p, td, .gtitle"
        ).all_text_contents()
        words = re.split(r"\s+", re.sub(r"(?<=\d)\.(?=\s)", "", " ".join(texts)))
        heads = page.evaluate(
            "document.querySelector('.js-plotly-plot').calcdata[0][0].z.flatMap(row => [...row])"
        )
        return [float(word) if re.fullmatch(r"-?\d\.\d+(e-\d+)?", word) else word for word in words] + heads

    page, why = show("Explanation"), results["Explanation"]
    before, other = shown(page), next(name for name in why.probabilities if name != why.prediction)
    choose(page, Rival=other, Class=other)  # no class is its own rival
    page.set_viewport_size({"width": 800, "height": 900})  # which draws the map anew
    after = shown(page)
    assert "whole tables are still of" in page.locator(".rr-tokens .rr-warning").inner_text()
    monkeypatch.setitem(results, "Explanation", why.contrasting(other))
    assert before != after == pytest.approx(shown(show("Explanation")), abs=1.1e-3)


def test_printing_keeps_the_tokens_colours(show):
    page = show("Scan")
    page.emulate_media(media="print")
    assert page.locator(TOKENS).first.evaluate("token => getComputedStyle(token).printColorAdjust") == "exact"


@pytest.mark.parametrize("kind", ["Ablation", "Faithfulness"])
def test_no_error_bar_hides_another(show, kind):
    page = show(kind)
    page.wait_for_function(ARE_DRAWN, arg=1)
    places = page.eval_on_selector_all(".yerror", "all => all.map(bar => bar.getBoundingClientRect().x)")
    assert len(places) > 4 and np.diff(sorted(places)).min() > 3


def test_a_long_page_opens_on_its_findings_and_has_working_contents(show, results, tmp_path):
    page = show("Check")
    assert page.locator("nav").count() == 0
    parts = {kind: results[kind] for kind in ("Explanation", "Scan")}
    page.goto(write_report(tmp_path / "long", parts, title="Tour", opening=[Lead("Found.")]).as_uri())
    text = page.locator(".rr").inner_text()
    assert text.split()[2:4] == ["Found.", "Contents"] and text[text.index("[_]") :].startswith(
        "[_] is a blank"
    )
    assert page.locator("nav a").all_text_contents() == page.locator("h2, h3").all_text_contents()
    page.locator("nav").get_by_text("Scan").click()
    assert 0 <= page.locator("h2").last.bounding_box()["y"] < 100


def test_after_back_the_numbers_are_those_of_the_controls(show, results):
    page, why = show("Explanation"), results["Explanation"]
    first, second = list(why.probabilities)[1:]
    choose(page, Layer="layer 1", Class=first, Rival=second)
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
    page, pictures = show("Head", with_pictures=True), []
    for prompt in results["Head"].facts["prompt"]:
        page.get_by_label("Prompt").select_option(label=prompt)
        pictures.append(page.wait_for_function(BLUE_CANVAS).json_value())
    assert pictures[0] != pictures[1]
    name, words, blueness = downloaded_picture(page.locator(".rr-item:has(.rr-pattern)"))
    assert name.endswith("oslo_is_in.svg") and "Oslo is in" in words
    assert_coloured_by(blueness, results["Head"].patterns[1], 1)
