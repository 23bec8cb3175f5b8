"""A few plotly forms in one style. Every label passes through `label`."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#999933"]
SIGNED = [[0, "#b2182b"], [0.5, "#f7f7f7"], [1, "#2166ac"]]


def label(value: object, width: int = 0) -> str:
    """Text that plotly shows as typed, not as tags, entities or TeX; wrapped at `width` if given."""
    words = str(value).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}")
    lines = textwrap.wrap(words, width, max_lines=3, placeholder=" ...") if width else [words]
    return "<br>".join(
        html.escape(line, quote=False).replace("$", "&#36;").replace("%{", "&#37;{") for line in lines
    )


def finish(figure: go.Figure, title: str, height: int = 380) -> go.Figure:
    top = 70 + 16 * max((each.text.count("<br>") + 1 for each in figure.layout.annotations), default=0)
    figure.update_layout(
        template="plotly_white",
        title={
            "text": label(title),
            "x": 0.01,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 14},
            "font": {"size": 15},
        },
        font={"family": "system-ui, sans-serif", "size": 12},
        height=height + top - 70,
        margin={"l": 60, "r": 30, "t": top - 16, "b": 50},
        colorway=COLOURS,
    )
    figure.update_annotations(font_size=12)
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


@dataclass(frozen=True)
class Map:
    values: Any  # [row, column]
    title: str = ""
    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None


def heat_maps(
    maps: Sequence[Map],
    title: str,
    x: str,
    y: str,
    unit: str,
    *,
    signed: bool = True,
    per_row: int = 3,
    digits: str = "",
) -> go.Figure:
    """Maps on one colour scale. `digits` is a format that writes each cell's value in it."""
    n_columns = min(per_row, len(maps))
    n_rows = math.ceil(len(maps) / n_columns)
    titles = [label(each.title, 130 // n_columns) for each in maps]
    labelled = any(each.rows for each in maps)
    body = min(620, max(120, max(len(each.values) for each in maps) * (26 if labelled else 16)))
    gap = 70 + 16 * max(each.count("<br>") for each in titles)
    figure = make_subplots(
        n_rows,
        n_columns,
        subplot_titles=titles if any(titles) else None,
        horizontal_spacing=0.11 if labelled else 0.04,
        vertical_spacing=gap / (n_rows * (body + gap)),
    )
    for number, each in enumerate(maps):
        values, place = (
            np.asarray(each.values, dtype=float),
            {"row": number // n_columns + 1, "col": number % n_columns + 1},
        )
        rows, columns = (
            [label(name) for name in names or range(size)]
            for names, size in zip((each.rows, each.columns), values.shape, strict=True)
        )
        hover = [[f"{y} {row}<br>{x} {column}" for column in columns] for row in rows]
        template = f"%{{customdata}}<br>{unit} %{{z:.4g}}<extra></extra>"
        cells = {"texttemplate": f"%{{z:{digits}}}"} if digits else {}
        figure.add_heatmap(
            z=values,
            customdata=hover,
            hovertemplate=template,
            coloraxis="coloraxis",
            hoverongaps=False,
            **cells,
            **place,
        )
        figure.update_xaxes(
            title=x * (number >= len(maps) - n_columns), **_ticks(each.columns, values.shape[1]), **place
        )
        figure.update_yaxes(
            title=y * (place["col"] == 1), autorange="reversed", **_ticks(each.rows, len(values)), **place
        )
    scale = {"colorscale": SIGNED, "cmid": 0} if signed else {"colorscale": "Blues"}
    bar = {"title": {"text": unit, "side": "right"}, "thickness": 12}
    figure.update_layout(coloraxis=scale | {"colorbar": bar}).update_xaxes(showgrid=False, zeroline=False)
    figure.update_yaxes(showgrid=False, zeroline=False)
    return finish(
        figure,
        title,
        n_rows * (body + gap) + 50 + 110 * any(len(name) > 4 for each in maps for name in each.columns or ()),
    )


def curves(
    frame: pd.DataFrame, x: str, y: str, by: str | None, title: str, x_title: str, y_title: str
) -> go.Figure:
    """Lines, with error bars where the table has a `high` column."""
    figure = go.Figure()
    for name, own in frame.groupby(by, sort=False) if by else [("", frame)]:
        bars = {"array": own["high"] - own[y], "thickness": 1, "width": 3} if "high" in own else None
        figure.add_scatter(x=own[x], y=own[y], error_y=bars, name=label(name), mode="lines+markers")
    return finish(figure.update_layout(xaxis_title=x_title, yaxis_title=y_title, showlegend=bool(by)), title)


def histograms(
    panels: Mapping[str, Mapping[str, Any]], title: str, x_title: str, y_title: str, *, log: bool = False
) -> go.Figure:
    """One panel per key, each with overlaid groups on shared bins. `log` applies once a bar reaches 100."""
    panels = panels or {"": {}}
    figure = make_subplots(
        1, len(panels), subplot_titles=[label(name) for name in panels] if any(panels) else None
    )
    groups = [
        (column, name, pd.Series(own, dtype=float).dropna())
        for column, each in enumerate(panels.values(), 1)
        for name, own in each.items()
    ]
    values = np.concatenate([[], *(own for _, _, own in groups)])
    edges = np.histogram_bin_edges(values, int(np.clip(2 * len(values) ** 0.5, 5, 40)))
    colours: dict[str, str] = {}
    for column, name, own in groups:
        is_new = name not in colours
        colour = colours.setdefault(name, COLOURS[len(colours) % len(COLOURS)])
        style = {
            "name": label(name),
            "legendgroup": label(name),
            "showlegend": is_new and bool(name),
            "marker_color": colour,
        }
        figure.add_bar(
            x=(edges[1:] + edges[:-1]) / 2,
            y=np.histogram(own, edges)[0],
            opacity=0.7,
            **style,
            row=1,
            col=column,
        )
    figure.update_layout(barmode="overlay", bargap=0.05, yaxis_title=y_title).update_xaxes(title=x_title)
    if log and (tallest := max((max(bar.y) for bar in figure.data), default=0)) >= 100:
        figure.update_yaxes(type="log", dtick=1, range=[-0.3, np.log10(tallest) + 0.1])
        figure.update_layout(yaxis_title=f"{y_title} (log scale)")
    return finish(figure, title, 340)


def bars(
    names: Sequence[object],
    groups: Mapping[str, Any],
    title: str,
    y_title: str,
    errors: Mapping[str, Any] | None = None,
) -> go.Figure:
    figure = go.Figure()
    for name, values in groups.items():
        spread = {"array": errors[name], "thickness": 1, "width": 2} if errors else None
        figure.add_bar(y=values, name=label(name), error_y=spread)
    figure.update_xaxes(tickvals=list(range(len(names))), ticktext=[label(name, 24) for name in names])
    return finish(figure.update_layout(yaxis_title=y_title, showlegend=len(groups) > 1), title, 440)


def _ticks(names: Sequence[str] | None, size: int) -> dict[str, Any]:
    if names is None:
        return {"dtick": math.ceil(size / 10), "tickangle": 0}
    # Positions, not categories: plotly would merge a repeated token's rows.
    shown = range(0, size, math.ceil(size / 48))
    short = [name if len(name) <= 42 else name[:39] + "..." for name in names]
    return {"tickvals": list(shown), "ticktext": [label(short[place]) for place in shown]}
