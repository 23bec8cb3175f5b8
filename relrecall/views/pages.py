"""Each kind of result as a list of blocks: markup, plotly figures and token views."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

import plotly.graph_objects as go

from relrecall.runs.results import Result
from relrecall.views.blocks import heading, table
from relrecall.views.tokens import TokenView

Block: TypeAlias = str | go.Figure | TokenView
Page = Iterator[Block]


@functools.singledispatch
def page(result: Result) -> Page:
    for name, frame in result.tables().items():
        yield heading(name.replace("_", " ").capitalize())
        yield table(frame)


def blocks_of(result: Result) -> list[Block]:
    from relrecall.views import probing_pages, tracing_pages  # noqa: F401 (importing registers them)

    return list(page(result))


def figures_of(result: Result) -> list[go.Figure]:
    return [block for block in blocks_of(result) if isinstance(block, go.Figure)]
