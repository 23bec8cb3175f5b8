"""What a page's parts are called: in its table of contents, in their files' names, and by `export`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import plotly.graph_objects as go

from relrecall.views.blocks import AttentionView, Heading, HeatMaps, Table, TokenView
from relrecall.views.charts import is_figure

LONGEST_NAME = 60
LONG_PAGE = 6  # figures and tables


@dataclass(frozen=True)
class Section:
    """Opens one result's part of a report."""

    title: str


class Entry(NamedTuple):
    place: int
    text: str
    is_inner: bool


def is_drawn(block: Any) -> bool:
    return is_figure(block) or isinstance(block, TokenView | AttentionView)


def title_of(block: Any) -> str:
    """Of a block that is drawn."""
    if isinstance(block, go.Figure):
        return str(block.layout.title.text or "figure")
    return block.title or (next(iter(block.scores)) if isinstance(block, TokenView) else "figure")


def slug(text: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", text.lower()))


def file_names(title: str, blocks: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """For each block, what its file's name begins with, and the rest. No two figures or tables share a name."""
    prefix, heading, taken = title, "", set()
    for block in blocks:
        words = ""
        if isinstance(block, Section):
            prefix, heading = f"{block.title} {title.partition(': ')[2]}", ""
        elif isinstance(block, Heading):
            heading = block.text
        elif isinstance(block, Table):
            words = block.folded_under or heading or " ".join(map(str, block.frame.columns[:4])) or "table"
        elif is_drawn(block):
            words = title_of(block)
            if isinstance(block, AttentionView) or (isinstance(block, HeatMaps) and len(block.maps) == 1):
                words += f" {(block.maps if isinstance(block, HeatMaps) else block.patterns)[0].title}"
        start = f"{_cut(prefix)}-" if slug(prefix) else ""
        name, number = _cut(words), 1
        while words and (start, name) in taken:
            name = f"{_cut(words)}_{(number := number + 1)}"
        taken.add((start, name))
        yield start, name


def contents(blocks: Sequence[Any]) -> list[Entry]:
    """Nothing for a short page. Where a page has few headings, its figures are listed too."""
    shown = [
        block for block in blocks if is_drawn(block) or (isinstance(block, Table) and not block.folded_under)
    ]
    if len(shown) < LONG_PAGE:
        return []
    has_sections = any(isinstance(block, Section) for block in blocks)
    lists_figures = not has_sections and sum(isinstance(block, Heading) for block in blocks) < 3
    entries = []
    for place, block in enumerate(blocks):
        if isinstance(block, Section):
            entries.append(Entry(place, block.title, is_inner=False))
        elif isinstance(block, Heading):
            entries.append(Entry(place, block.text, is_inner=has_sections))
        elif lists_figures and is_drawn(block):
            entries.append(Entry(place, title_of(block), is_inner=False))
    return entries


def _cut(words: str) -> str:
    """At a word's end, and by bytes, which is how file systems count."""
    whole = slug(words)
    start = whole.encode()[:LONGEST_NAME].decode(errors="ignore")
    return whole if start == whole else start.rpartition("_")[0] or start
