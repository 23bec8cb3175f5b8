"""Blocks as one offline page, as a notebook's output, and tables as CSV."""

import itertools
import re
import uuid
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from relrecall.runs.files import replacing
from relrecall.runs.results import FILE_NAME, Result
from relrecall.views.blocks import folded, styled, table, text
from relrecall.views.pages import Block, blocks_of
from relrecall.views.tokens import TokenView

POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"


def write_report(folder: Path, results: Mapping[str, Result]) -> Path:
    """Write `report.html`, and each result's zip and tables. A result's key is its title and file prefix."""
    folder, blocks = folder.expanduser(), list[Block]()
    for number, (name, result) in enumerate(results.items()):
        prefix = f"{name.lower().replace(' ', '_')}_" * bool(number)
        with replacing(folder / f"{prefix}{FILE_NAME}") as scratch:
            result.save(scratch)
        for table_name, frame in result.tables().items():
            write_csv(folder / f"{prefix}{table_name}.csv", frame)
        title = name or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(result).__name__).capitalize()
        blocks += [f"<h2>{text(title)}</h2>", *blocks_of(result), _provenance(result)]
    model = text(next(iter(results.values())).settings.get("model", ""))
    with replacing(folder / "report.html") as scratch:
        scratch.write_text(
            f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>relrecall: {model}</title>'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">'
            '<meta name="viewport" content="width=device-width"></head>'
            '<body style="max-width:1180px;margin:24px auto;padding:0 20px;color:#1c2330;background:white">'
            f"{_markup([f'<h1>relrecall: {model}</h1>', *blocks])}</body></html>",
            encoding="utf-8",
        )
    return folder / "report.html"


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value

    frame = frame.reset_index(allow_duplicates=True) if frame.index.name else frame.copy()
    for place, kind in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(kind):
            frame.isetitem(place, frame.iloc[:, place].astype(object).map(inert))
    with replacing(path) as scratch:
        frame.rename(columns=inert).to_csv(scratch, index=False, encoding="utf-8-sig")


def fragment(result: Result) -> str:
    """Self-contained markup."""
    return _markup([*blocks_of(result), _provenance(result)])


def display(result: Result) -> None:
    """In a notebook, figures go to plotly's own renderer, so that no output carries its 5 MB bundle."""
    from IPython import get_ipython
    from IPython.display import display as show

    if not hasattr(get_ipython(), "kernel"):  # IPython in a terminal
        show({"text/plain": repr(result)}, raw=True)
        return
    plain = repr(result)
    for is_figure, run in itertools.groupby(
        [*blocks_of(result), _provenance(result)], lambda b: isinstance(b, go.Figure)
    ):
        if is_figure:
            show(*run)
        else:
            show({"text/html": _markup(list(run)), "text/plain": plain}, raw=True)
            plain = ""


def _provenance(result: Result) -> str:
    facts = [
        (name, str(value)) for name, value in (result.settings | result.versions).items() if value is not None
    ]
    return folded(
        "Settings and versions", table(pd.DataFrame(facts, columns=["setting", "value"]), rows=len(facts))
    )


def _markup(blocks: Sequence[Block]) -> str:
    bundles = []
    if any(isinstance(block, TokenView) for block in blocks):
        # Found by path: importing circuitsvis is slow, and its own renderer uses the network.
        path = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
        bundles.append(
            ("CircuitsVis", f"{path.read_text(encoding='utf-8')}\nwindow.CircuitsVis = CircuitsVis;")
        )
    if any(isinstance(block, go.Figure) for block in blocks):
        bundles.append(("Plotly", get_plotlyjs()))
    scripts = "".join(
        # Hiding `define` keeps a notebook's module loader from capturing the bundle.
        f'<script data-bundle="{name}">if (!window.{name}) (function (define) {{{_inline(code)}\n}})();</script>'
        for name, code in bundles
    )
    return scripts + styled("".join(map(_block, blocks)))


def _inline(code: str) -> str:
    return code.replace("</script", "<\\/script")


def _block(block: Block) -> str:
    if isinstance(block, TokenView):
        return block.markup()
    if isinstance(block, str):
        return block
    name, spec = f"rr-{uuid.uuid4().hex}", block.to_json().replace("<", "\\u003c")
    draw = f'Plotly.newPlot("{name}", {{...{spec}, config: {{displaylogo: false, responsive: true}}}});'
    return f'<div id="{name}" style="height:{block.layout.height}px"></div><script>{draw}</script>'
