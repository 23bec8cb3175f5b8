"""The guides print what they show. `python tests/test_tutorial.py` rewrites their outputs and pictures."""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parent.parent / "docs"
GUIDES = ("tutorial", "extending")
STEP = re.compile(r"```python\n(?P<code>.*?)```\n(?:\n```output\n(?P<output>.*?)```\n)?", re.DOTALL)
PICTURE = re.compile(r"\(images/[a-z]+-(.+?)\)")
DECIMAL = re.compile(r"(-?\d+\.\d+)")


def with_fresh_outputs(page, folder):
    """Run the page's code in a folder, and return the page with what that printed."""
    shutil.copy(DOCS / "capitals.csv", folder)
    names = {}

    def run(step):
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(step["code"], names)
        output = re.sub(r" +\n", "\n", printed.getvalue())
        return f"```python\n{step['code']}```\n" + (f"\n```output\n{output}```\n" if output else "")

    return STEP.sub(run, page)


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_prints_what_it_shows(guide, tmp_path, cache):
    page = (DOCS / f"{guide}.md").read_text("utf-8")
    fresh = with_fresh_outputs(page, tmp_path)
    assert DECIMAL.sub("#", fresh).split() == DECIMAL.sub("#", page).split()
    for printed, shown in zip(DECIMAL.findall(fresh), DECIMAL.findall(page), strict=True):
        digits = max(len(number.split(".")[1]) for number in (printed, shown))
        assert float(printed) == pytest.approx(float(shown), abs=1.01 * 10**-digits)  # it may round otherwise
    for name in PICTURE.findall(page):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_readmes_example_finds_what_it_says(tmp_path, cache):
    (step,), names = STEP.finditer((DOCS.parent / "README.md").read_text("utf-8")), {}
    (tmp_path / "docs").symlink_to(DOCS)
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(step["code"], names)
    assert re.search("subject costs most around [^.]*layer 10", printed.getvalue())
    on_top = names["scores"].means.pivot(index="layer", columns="answer", values="on_top")
    assert list(on_top["donor's"] > 0.5) == [True] * 9 + [False] * 3


def test_each_recipe_is_short_and_in_public_names():
    recipes = [step["code"] for step in STEP.finditer((DOCS / "extending.md").read_text("utf-8"))]
    assert len(recipes) > 5
    for code in recipes:
        assert len(code.splitlines()) <= 15 and not re.search(r"\._|from relrecall|relrecall\.", code)


if __name__ == "__main__":
    for guide in sys.argv[1:] or GUIDES:
        with tempfile.TemporaryDirectory() as scratch:
            page = DOCS / f"{guide}.md"
            page.write_text(text := with_fresh_outputs(page.read_text("utf-8"), scratch), "utf-8")
            for name in PICTURE.findall(text):
                shutil.copy(Path(scratch, name), DOCS / f"images/{guide}-{name}")
