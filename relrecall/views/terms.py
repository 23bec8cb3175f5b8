"""Explaining a page's terms where they first appear, from `glossary.md`."""

import functools
import re
from importlib.resources import files
from typing import Any

from relrecall.views.blocks import Bars, Curves, Headline, HeatMaps, Histograms, Scatters, Table, TokenView


@functools.cache
def glossary() -> dict[str, tuple[re.Pattern[str], str]]:
    """Each term of the first table, with the pattern that finds it and its meaning."""
    first_table = (files(__package__) / "glossary.md").read_text("utf-8").split("\n## ")[1]
    terms = {}
    for names, meaning in re.findall(r"^\| (.+?) \| (.+) \|$", first_table, re.MULTILINE)[1:]:
        pattern = "|".join(map(_pattern, names.split(", ")))
        terms[names.replace("`", "")] = (
            re.compile(rf"(?<![\w-])(?:{pattern})(?![\w-]| paper)"),  # "the consistency paper" is a name
            meaning.replace("`", ""),
        )
    return terms


def new_terms(block: Any, explained: set[str]) -> dict[str, str]:
    """Those that the block or their own meanings use, and that are not yet in `explained`, which gets them."""
    found: dict[str, str] = {}
    words = _words(block)
    while used := _used_in(" | ".join(map(str, words)), explained):
        found |= used
        explained.update(used)
        words = list(used.values())
    return found


def _used_in(words: str, explained: set[str]) -> dict[str, str]:
    return {
        term: meaning
        for term, (pattern, meaning) in glossary().items()
        if term not in explained and pattern.search(words)
    }


def _pattern(name: str) -> str:
    """A name in code is exact. Others also match in any case, in the plural, and as a column's name."""
    if name.startswith("`"):
        return re.escape(name.strip("`"))
    parts = re.split(r" |(?<=[a-z])(?=[A-Z][a-z])", name)
    return f"(?i:{'[ _]?'.join(map(re.escape, parts))}s?)"


def _words(block: Any) -> list[Any]:
    """The page's own words, not its data."""
    words = [getattr(block, name, "") for name in ("text", "title", "x_title", "y_title", "unit", "caption")]
    if isinstance(block, Headline):
        words += block.figures
    elif isinstance(block, Table) and not block.folded_under:
        words += [*block.frame.columns, *block.frame.get("step", ()), *block.frame.get("measure", ())]
    elif isinstance(block, TokenView | Bars):
        words += block.scores if isinstance(block, TokenView) else [*block.groups, *block.names]
    elif isinstance(block, Curves):
        words += [name for by in (block.by, block.dash_by) if by for name in block.frame[by].unique()]
    elif isinstance(block, HeatMaps):
        words += [panel.title for panel in block.maps]
    elif isinstance(block, Histograms):
        words += [name for title, groups in block.panels.items() for name in (title, *groups)]
    elif isinstance(block, Scatters):
        words += [cloud.x_title for cloud in block.clouds]
    return words
