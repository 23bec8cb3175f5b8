"""Chart blocks as plotly figures. Every label passes through `label`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from relrecall.views.blocks import Bars, Curves, HeatMaps, Histograms, Scatters
from relrecall.views.heat_maps import LABEL_CHARACTERS, draw_heat_maps
from relrecall.views.layout import (
    COLOURS,
    Series,
    Spacing,
    bar_series,
    bins_of,
    colour_of,
    curve_series,
    lies_flat,
    longest,
    number,
    readings,
    shortened,
    spacing_of,
)
from relrecall.views.style import CHARACTER, LINE, UPLOAD_BUTTON, WIDE, finish, hover, label, n_lines

PANEL_HEIGHT, NARROWEST_PANEL = 220, 260
MARKERS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "cross", "star")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")


def is_figure(block: object) -> bool:
    return isinstance(block, go.Figure) or type(block) in _DRAWERS


def draw(block: Any, width: int = WIDE) -> go.Figure:
    """Without plotly's button that uploads the figure, and with it the user's prompts."""
    figure = go.Figure(block) if isinstance(block, go.Figure) else _DRAWERS[type(block)](block, width)
    if not isinstance(block, go.Figure):
        figure.update_yaxes(ticklabelstandoff=6)  # clear of the other axis's first label
    removed = figure.layout.modebar.remove or ()
    return figure.update_layout(
        modebar_remove=[*([removed] if isinstance(removed, str) else removed), UPLOAD_BUTTON]
    )


def _error_bars(series: Series) -> dict[str, Any] | None:
    return (
        None
        if series.above is None
        else {"array": series.above, "arrayminus": series.below, "thickness": 1, "width": 2}
    )


def _curves(block: Curves, width: int) -> go.Figure:
    figure, is_numeric = go.Figure(), pd.api.types.is_numeric_dtype(block.frame[block.x])
    lines = curve_series(block)
    x_title, y_title = block.x_title or block.x, block.y_title or block.y
    for series in lines:
        figure.add_scatter(
            x=series.x if is_numeric else list(map(label, series.x)),
            y=series.y,
            error_y=_error_bars(series),
            name=label(series.name),
            mode="lines+markers",
            line={"color": series.colour, "dash": DASHES[series.dash % len(DASHES)]},
            marker_symbol=MARKERS[series.marker % len(MARKERS)],
            hovertext=[
                hover(series.name, f"{x_title}: {number(x)}", f"{y_title}:", reading)
                for x, reading in zip(series.x, readings(series), strict=True)
            ],
            hoverinfo="text",
        )
    if block.dash_by:
        figure.update_layout(legend_itemwidth=50)  # to show a dash
    if (spacing := spacing_of(block, lines)).spread:
        _set_apart(figure, spacing, is_log=block.log_x and is_numeric and block.frame[block.x].nunique() > 1)
    places, below = block.frame[block.x].unique(), 50.0
    axis: dict[str, Any] = {"tickvals": block.x_ticks}
    if not is_numeric:
        is_upright = CHARACTER * (longest(places) + 1) * len(places) > width - 120
        names = [label(shortened(place, LABEL_CHARACTERS)) for place in places]
        axis = {
            "type": "category",
            "tickvals": list(map(label, places)),
            "ticktext": names,
            "tickangle": -90 if is_upright else 0,
        }
        below += CHARACTER * min(LABEL_CHARACTERS, longest(places)) if is_upright else 0
    elif len(places) == 1:
        axis["tickvals"] = places
    elif block.log_x:
        axis["type"] = "log"
    elif (
        block.x_ticks is None
        and pd.api.types.is_integer_dtype(places)
        and len(places)
        and np.ptp(places) <= 16
    ):
        axis["dtick"] = 1
    figure.update_xaxes(title=label(x_title), **axis)
    figure.update_yaxes(title=label(y_title, 36), **_vertical_scale(block))
    return finish(
        figure.update_layout(showlegend=bool(block.by or block.dash_by)), block.title, width, below=below
    )


def _set_apart(figure: go.Figure, spacing: Spacing, is_log: bool) -> None:
    """Plotly can do it and leave the data alone, but not on a logarithmic axis."""
    for order, (line, places) in enumerate(zip(figure.data, spacing.places, strict=True)):
        if is_log:
            line.update(customdata=line.x, x=places)
        else:
            line.update(offsetgroup=str(order))
    if not is_log:
        figure.update_layout(scattermode="group", scattergap=1 - spacing.spread)


def _vertical_scale(block: Curves) -> dict[str, Any]:
    """Left alone, plotly gives a flat line a range of 1 either way, and a short log axis a single tick."""
    values = block.frame.filter([block.y, "low", "high"]).to_numpy(float).ravel()
    values = values[np.isfinite(values) & (values > 0 if block.log_y else True)]
    if block.log_y:
        decades = np.log10(values) if len(values) else np.array([0, 1])
        span = [np.floor(decades.min()) - 0.1, np.ceil(decades.max()) + 0.1]
        return {"type": "log", "dtick": math.ceil((span[1] - span[0]) / 10), "range": span}
    if len(values) and np.ptp(values) == 0 and values[0]:
        return {"range": sorted([0, 1.05 * values[0]])}
    return {}


def _round_step(span: float) -> float:
    """One that marks a span at most five times."""
    unit = 10.0 ** math.floor(math.log10(span / 4))
    return next(factor * unit for factor in (1, 2, 5, 10) if span / (factor * unit) <= 4 + 1e-9)


def _panels(titles: Sequence[str], width: int) -> tuple[go.Figure, list[dict[str, int]], float]:
    """A grid that fits, each panel's place in it, and its height."""
    n_columns = max(1, min(len(titles), width // NARROWEST_PANEL))
    n_columns = 2 if (len(titles), n_columns) == (4, 3) else n_columns
    n_rows = math.ceil(len(titles) / n_columns)
    labels = [label(title, (width - 120) / n_columns / CHARACTER) for title in titles]
    gap = 70 + LINE * n_lines(labels)
    height = n_rows * (PANEL_HEIGHT + gap) - gap
    figure = make_subplots(
        max(1, n_rows),
        n_columns,
        subplot_titles=labels if any(labels) else None,
        horizontal_spacing=60 / width,
        vertical_spacing=gap / height if n_rows > 1 else 0,
    )
    return (
        figure,
        [{"row": order // n_columns + 1, "col": order % n_columns + 1} for order in range(len(titles))],
        height,
    )


def _histograms(block: Histograms, width: int) -> go.Figure:
    bins = bins_of(block)
    figure, places, height = _panels(list(bins.counts), width)
    in_legend = {""}
    ends = (bins.centres + np.array([[-0.5], [0.5]]) * bins.width).round(12).T
    spans = [f"{number(low)} to {number(high)}" for low, high in ends]
    for place, groups in zip(places, bins.counts.values(), strict=True):
        for name, counts in groups.items():
            figure.add_bar(
                x=bins.centres,
                y=counts,
                name=label(name),
                legendgroup=label(name),
                offsetgroup=label(name),
                showlegend=name not in in_legend,
                hovertext=[
                    hover(name, f"{block.x_title}: {span}", f"{block.y_title}: {count:,}")
                    for span, count in zip(spans, counts, strict=True)
                ],
                hoverinfo="text",
                marker={"color": colour_of(bins.groups.index(name)), "line": {"width": 0}},
                **place,
            )
            in_legend.add(name)
    figure.update_layout(barmode="group", bargap=0.12, showlegend=len(in_legend) > 1)
    step = _round_step(bins.width * len(bins.centres))  # or plotly would label every bar
    figure.update_xaxes(title=label(block.x_title), range=block.x_range, tick0=0, dtick=step, tickangle=0)
    if bins.is_log:
        figure.update_yaxes(type="log", dtick=1, range=[-0.3, np.log10(bins.tallest) + 0.1])
    else:
        figure.update_yaxes(range=[0, 1.05 * max(1, bins.tallest)], dtick=1 if bins.tallest < 8 else None)
    figure.update_yaxes(title=label(f"{block.y_title} (log scale)" if bins.is_log else block.y_title), col=1)
    return finish(figure, block.title, width, height)


def _bars(block: Bars, width: int) -> go.Figure:
    figure, is_flat = go.Figure(), lies_flat(block, (width - 120) / CHARACTER)
    names, values = ("y", "x") if is_flat else ("x", "y")
    heights = []
    for series in bar_series(block):
        bars = {names: series.x, values: series.y, f"error_{values}": _error_bars(series)}
        figure.add_bar(
            **bars,
            name=label(series.name),
            orientation="h" if is_flat else "v",
            marker={"color": series.colour, "line": {"color": series.colour, "width": 4 * (series.y == 0)}},
            cliponaxis=False,
            hovertext=[
                hover(series.name, name, f"{block.y_title}:", reading)
                for name, reading in zip(block.names, readings(series), strict=True)
            ],
            hoverinfo="text",
        )
        heights += series.y.tolist()
    are_small_counts = (
        all(value in range(8) for value in heights) and max(heights, default=0) > 0 and not block.errors
    )
    ticks = {
        "tickvals": list(range(len(block.names))),
        "ticktext": [label(shortened(name, 40)) for name in block.names],
    }
    figure.layout[f"{names}axis"].update(
        title=label(block.x_title), autorange="reversed" if is_flat else True, tickangle=0, **ticks
    )
    figure.layout[f"{values}axis"].update(
        title=label(block.y_title, 36), dtick=1 if are_small_counts else None, tickangle=0
    )
    height = max(120, len(block.names) * max(20, 8 + 8 * len(block.groups))) if is_flat else 280
    return finish(figure.update_layout(showlegend=len(block.groups) > 1), block.title, width, height)


def _scatters(block: Scatters, width: int) -> go.Figure:
    figure, places, height = _panels([cloud.title for cloud in block.clouds], width)
    for place, cloud in zip(places, block.clouds, strict=True):
        figure.add_scatter(
            x=cloud.x,
            y=block.y,
            text=[label(name) for name in block.names],
            hovertext=[
                hover(name, f"{cloud.x_title}: {number(x)}", f"{block.y_title}: {number(y)}")
                for name, x, y in zip(block.names, np.asarray(cloud.x), np.asarray(block.y), strict=True)
            ],
            hoverinfo="text",
            mode="markers",
            marker={"color": COLOURS[0], "size": 8},
            **place,
        )
        scale = {"type": "log", "dtick": 1} if cloud.log_x else {"nticks": 6}
        figure.update_xaxes(title=label(cloud.x_title), tickangle=0, **scale, **place)
    figure.update_yaxes(matches="y").update_yaxes(title=label(block.y_title), col=1)
    return finish(figure.update_layout(showlegend=False), block.title, width, height)


_DRAWERS: dict[type, Callable[[Any, int], go.Figure]] = {
    HeatMaps: draw_heat_maps,
    Curves: _curves,
    Histograms: _histograms,
    Bars: _bars,
    Scatters: _scatters,
}
