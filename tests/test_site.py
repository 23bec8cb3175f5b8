"""The manual as a site, opened from its folder in headless Chromium."""

import importlib.util
import inspect
import os
import re
import shutil

import pytest
from conftest import ROOT

import relrecall as rr
from relrecall.cli.running import COMMANDS

pytest.importorskip("myst_parser")
sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(Sphinx API|removed in Sphinx)"),
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH"),
]
ENTRIES = """() => Object.fromEntries(
  [...document.querySelectorAll("dt.sig[id]")].map(entry => [entry.id, entry.parentNode.textContent])
)"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    spec = importlib.util.spec_from_file_location("build_site", ROOT / "docs/site/build.py")
    builder = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(builder)
    folder = tmp_path_factory.mktemp("site")
    assert builder.build(folder) == 0
    return folder


@pytest.fixture(scope="module")
def page():
    """A tab that blocks every request that is not for a file, and fails if there was one."""
    with sync_playwright() as playwright:
        page, blocked = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.route(re.compile("^(?!file:)"), lambda route: (blocked.append(route.request.url), route.abort()))
        yield page
    assert not blocked


def words(text):
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def test_the_reference_holds_all_that_help_does(site, page):
    entries = {}
    for path in (site / "api").glob("*.html"):
        page.goto(path.as_uri())
        entries |= page.evaluate(ENTRIES)
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (rr, rr.blocks)
        for name in module.__all__
    }
    public["relrecall.Result.export"] = rr.Result.export
    for name, value in public.items():
        assert words(inspect.getdoc(value)) - {"args", "attributes"} <= words(entries[name]), name
    assert re.search(r"samples=10, .*\) → Dissection", entries["relrecall.dissect"])
    assert "By group and layer: that change" in entries["relrecall.Knockout.layers"]

    page.goto((site / "commands.html").as_uri())
    assert set(re.findall(r"usage: relrecall (\S+)", page.inner_text("article"))) == set(COMMANDS)


@pytest.mark.parametrize(
    ("query", "found"),
    [("score_edit", "api/comparing.html#relrecall.score_edit"), ("Fieller", "recall-methods.html")],
)
def test_search_needs_no_server(site, page, query, found):
    page.goto((site / "index.html").as_uri())
    page.fill("input[name=q]", query)
    page.press("input[name=q]", "Enter")
    page.wait_for_selector(f"#search-results a[href^='{found}']")
