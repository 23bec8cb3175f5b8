"""`HeatMaps` as a plotly figure."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from relrecall.views.blocks import HeatMaps, Map
from relrecall.views.style import LINE_PIXELS, SIGNED, finish, label

TITLE_CHARACTERS = 130  # across the whole figure
MAX_TICKS, MAX_TICK_CHARACTERS = 48, 42
SLANTED_TICK_PIXELS = 110


def draw_heat_maps(block: HeatMaps) -> go.Figure:
    n_columns = min(block.per_row, len(block.maps))
    n_rows = math.ceil(len(block.maps) / n_columns)
    titles = [label(panel.title, TITLE_CHARACTERS // n_columns) for panel in block.maps]
    has_row_labels = any(panel.rows is not None for panel in block.maps)
    row_pixels = 26 if has_row_labels else 16
    panel_pixels = int(np.clip(row_pixels * max(len(panel.values) for panel in block.maps), 120, 620))
    gap_pixels = 70 + LINE_PIXELS * max(title.count("<br>") for title in titles)
    height = n_rows * (panel_pixels + gap_pixels)

    figure = make_subplots(
        n_rows,
        n_columns,
        subplot_titles=titles if any(titles) else None,
        horizontal_spacing=0.11 if has_row_labels else 0.04,
        vertical_spacing=gap_pixels / height,
    )
    for number, panel in enumerate(block.maps):
        row, column = divmod(number, n_columns)
        place = {"row": row + 1, "col": column + 1}
        _add_panel(figure, block, panel, place)
        if number >= len(block.maps) - n_columns:
            figure.update_xaxes(title=label(block.x_title), **place)
        if column == 0:
            figure.update_yaxes(title=label(block.y_title), **place)

    scale = {"colorscale": SIGNED, "cmid": 0} if block.signed else {"colorscale": "Blues"}
    bar = {"title": {"text": label(block.unit), "side": "right"}, "thickness": 12}
    figure.update_layout(coloraxis=scale | {"colorbar": bar})
    figure.update_xaxes(showgrid=False, zeroline=False).update_yaxes(showgrid=False, zeroline=False)
    column_labels = [name for panel in block.maps if panel.columns is not None for name in panel.columns]
    if any(len(str(name)) > 4 for name in column_labels):
        height += SLANTED_TICK_PIXELS
    return finish(figure, block.title, height + 50)


def _add_panel(figure: go.Figure, block: HeatMaps, panel: Map, place: dict[str, int]) -> None:
    values = np.asarray(panel.values.cpu() if hasattr(panel.values, "cpu") else panel.values).astype(float)
    n_rows, n_columns = values.shape
    rows = [label(f"{block.y_title} {name}") for name in _names(panel.rows, n_rows)]
    columns = [label(f"{block.x_title} {name}") for name in _names(panel.columns, n_columns)]
    figure.add_heatmap(
        z=values,
        customdata=[[f"{row}<br>{column}" for column in columns] for row in rows],
        hovertemplate=f"%{{customdata}}<br>{label(block.unit)} %{{z:.4g}}<extra></extra>",
        texttemplate=f"%{{z:{block.digits}}}" if block.digits else None,
        coloraxis="coloraxis",
        hoverongaps=False,
        **place,
    )
    figure.update_xaxes(**_ticks(panel.columns, n_columns), **place)
    figure.update_yaxes(autorange="reversed", **_ticks(panel.rows, n_rows), **place)


def _names(given: Sequence[str] | None, size: int) -> list[str]:
    return [str(name) for name in (range(size) if given is None else given)]


def _ticks(given: Sequence[str] | None, size: int) -> dict[str, Any]:
    if given is None:
        return {"dtick": math.ceil(size / 10), "tickangle": 0}
    names = [
        name if len(name) <= MAX_TICK_CHARACTERS else f"{name[: MAX_TICK_CHARACTERS - 3]}..."
        for name in _names(given, size)
    ]
    # Positions, not categories: plotly would merge a repeated token's rows.
    shown = range(0, size, math.ceil(size / MAX_TICKS))
    return {"tickvals": list(shown), "ticktext": [label(names[place]) for place in shown]}
