"""The pieces a page is made of. A plain `str` is markup; users' text enters only through these."""

import html
import json
from importlib.resources import files
from typing import Any

import pandas as pd

SHOWN_ROWS = 20


def text(value: object) -> str:
    return html.escape(str(value))


def script_json(value: Any) -> str:
    """JSON that cannot close the script element it stands in."""
    return json.dumps(value).replace("<", "\\u003c")


def heading(title: str) -> str:
    return f"<h3>{text(title)}</h3>"


def note(words: str, *, warning: bool = False) -> str:
    return f'<p class="{"rr-warning" if warning else "rr-note"}">{text(words)}</p>'


def headline(figures: dict[str, object]) -> str:
    tiles = "".join(
        f"<div><span>{text(name)}</span><b>{text(value)}</b></div>" for name, value in figures.items()
    )
    return f'<div class="rr-headline">{tiles}</div>'


def table(frame: pd.DataFrame, *, rows: int = SHOWN_ROWS, index: bool = False) -> str:
    if frame.empty:
        return note("None.")
    shown = frame.head(rows).reset_index() if index else frame.head(rows)
    sides = [' class="rr-number"' * pd.api.types.is_numeric_dtype(kind) for kind in shown.dtypes]
    header = "".join(f"<th{side}>{text(name)}</th>" for name, side in zip(shown.columns, sides, strict=True))
    body = "".join(
        "<tr>"
        + "".join(f"<td{side}>{_cell(value)}</td>" for value, side in zip(row, sides, strict=True))
        + "</tr>"
        for row in shown.itertuples(index=False)
    )
    more = note(f"The first {rows} of {len(frame):,} rows.") if len(frame) > rows else ""
    return f'<div class="rr-scroll"><table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>{more}'


def folded(title: str, inner: str) -> str:
    return f"<details><summary>{text(title)}</summary>{inner}</details>"


def styled(inner: str) -> str:
    """Markup with its own style sheet, which MathJax is told to leave alone."""
    return f'<style>{asset("style.css")}</style><div class="rr tex2jax_ignore mathjax_ignore">{inner}</div>'


def preview(title: str, frame: pd.DataFrame) -> str:
    return styled(note(title) + table(frame, rows=5))


def asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _cell(value: Any) -> str:
    if pd.isna(value):
        return "\N{EN DASH}"
    if isinstance(value, float):
        return (
            f"{value:,.0f}"
            if value.is_integer() and abs(value) > 1
            else f"{value:.1e}"
            if 0 < abs(value) < 5e-4
            else f"{value:.3f}"
        )
    return text(value)
