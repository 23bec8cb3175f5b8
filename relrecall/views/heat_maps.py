"""`HeatMaps` as a plotly figure."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from relrecall.views.blocks import HeatMaps, Map
from relrecall.views.layout import (
    BLUE,
    NEUTRAL,
    OUTLINE,
    RED,
    cell_texts,
    colour_scale,
    has_upright_labels,
    is_signed,
    level_room,
    longest,
    marked_corner,
    rank_ticks,
    shades,
    ticks,
    values_of,
)
from relrecall.views.style import CHARACTER, LINE, finish, hover, label, n_lines

LABEL_CHARACTERS = 26
NARROWEST_PANEL = 160
MARGINS = 150  # for the axis's title and the colour bar


class _Size(NamedTuple):
    width: float
    height: float
    has_upright_labels: bool


def draw_heat_maps(block: HeatMaps, width: int) -> go.Figure:
    has_row_labels = any(panel.rows is not None for panel in block.maps)
    row_labels = 20 + CHARACTER * min(LABEL_CHARACTERS, max(longest(panel.rows) for panel in block.maps))
    n_columns = int(
        np.clip((width - MARGINS) // (row_labels + NARROWEST_PANEL), 1, min(block.per_row, len(block.maps)))
    )
    n_rows = math.ceil(len(block.maps) / n_columns)
    panel_width = (width - MARGINS) / n_columns - row_labels
    most_rows = max(len(panel.values) for panel in block.maps)
    column_labels = min(
        LABEL_CHARACTERS, max(0 if panel.columns is None else longest(panel.columns) for panel in block.maps)
    )
    size = _Size(
        panel_width,
        float(
            np.clip(
                (22 if has_row_labels else 16) * most_rows,
                66 if has_row_labels else 120,
                1100 if has_row_labels else 400,
            )
        ),
        has_upright_labels(block, panel_width / CHARACTER),
    )
    titles = [label(panel.title, (panel_width + row_labels / 2) / CHARACTER) for panel in block.maps]
    below = 55 + (CHARACTER * column_labels if size.has_upright_labels else 0)
    gap = below + LINE * n_lines(titles)
    height = n_rows * (size.height + gap) - gap

    figure = make_subplots(
        n_rows,
        n_columns,
        subplot_titles=titles if any(titles) else None,
        horizontal_spacing=row_labels / (width - MARGINS - row_labels) if n_columns > 1 else 0,
        vertical_spacing=gap / height if n_rows > 1 else 0,
    )
    for number, panel in enumerate(block.maps):
        row, column = divmod(number, n_columns)
        place = {"row": row + 1, "col": column + 1}
        _add_panel(figure, block, panel, size, place)
        if number >= len(block.maps) - n_columns:
            figure.update_xaxes(title=label(block.x_title), **place)
        if column == 0:
            figure.update_yaxes(title=label(block.y_title, size.height / CHARACTER), **place)

    scale, bar_pixels = colour_scale(block), float(np.clip(height, 110, 260))
    bar: dict[str, Any] = {
        "title": {"text": label(block.unit, bar_pixels / CHARACTER + 4), "side": "right"},
        "thickness": 12,
        "lenmode": "pixels",
        "len": bar_pixels,
        "nticks": 5,
    }
    if block.ranks:
        bar["tickvals"], bar["ticktext"] = rank_ticks()
    colours = [RED, NEUTRAL, BLUE] if is_signed(block) else "Blues"
    figure.update_layout(
        coloraxis={"colorscale": colours, "cmin": scale.low, "cmax": scale.high, "colorbar": bar}
    )
    figure.update_xaxes(showgrid=False, zeroline=False).update_yaxes(showgrid=False, zeroline=False)
    return finish(figure, block.title, width, height, below)


def _add_panel(figure: go.Figure, block: HeatMaps, panel: Map, size: _Size, place: dict[str, int]) -> None:
    values = values_of(panel)
    n_rows, n_columns = values.shape
    rows = [hover(f"{block.y_title}: {name}") for name in _names(panel.rows, n_rows)]
    columns = [hover(f"{block.x_title}: {name}") for name in _names(panel.columns, n_columns)]
    hovered = [[f"{row}<br>{column}" for column in columns] for row in rows]
    if panel.texts is not None:
        hovered = [
            [f"{cell}<br>{label(text)}" for cell, text in zip(*both, strict=True)]
            for both in zip(hovered, panel.texts, strict=True)
        ]
    unit = hover(f"{block.unit}:")
    if block.ranks:  # what is coloured is not the value
        hovered = [
            [f"{cell}<br>{unit} {rank:,.0f}" for cell, rank in zip(*both, strict=True)]
            for both in zip(hovered, values, strict=True)
        ]
    reading = "" if block.ranks else f"<br>{unit} %{{z:.3~g}}"
    texts = cell_texts(block, panel, size.width / n_columns / 6.4) if size.height / n_rows >= 13 else None
    figure.add_heatmap(
        z=shades(block, panel),
        customdata=hovered,
        hovertemplate=f"%{{customdata}}{reading}<extra></extra>",
        text=texts and [list(map(label, row)) for row in texts],
        texttemplate="%{text}" if texts else None,
        textfont={"size": 10},
        coloraxis="coloraxis",
        hoverongaps=False,
        **place,
    )
    if corner := marked_corner(panel):
        x, y = corner
        figure.add_shape(x0=x, x1=x + 1, y0=y, y1=y + 1, line={"color": OUTLINE, "width": 2.5}, **place)
    # Positions, not categories: plotly would merge a repeated token's rows.
    pitch = LINE if size.has_upright_labels else CHARACTER * level_room(panel.columns)
    x_places, x_names = ticks(panel.columns, n_columns, size.width / pitch, LABEL_CHARACTERS)
    y_places, y_names = ticks(panel.rows, n_rows, size.height / LINE, LABEL_CHARACTERS)
    angle = -90 if size.has_upright_labels else 0
    figure.update_xaxes(tickvals=x_places, ticktext=list(map(label, x_names)), tickangle=angle, **place)
    figure.update_yaxes(tickvals=y_places, ticktext=list(map(label, y_names)), autorange="reversed", **place)


def _names(given: Sequence[str] | None, size: int) -> list[str]:
    return [str(name) for name in (range(size) if given is None else given)]
