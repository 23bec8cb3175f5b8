"""Chart blocks as matplotlib figures."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from relrecall.views import layout
from relrecall.views.blocks import Bars, Curves, HeatMaps, Histograms, Scatters
from relrecall.views.layout import COLOURS, Series, longest, one_line, shortened
from relrecall.views.pictures.canvas import CHARACTER, LINE, POINTS, grid, text

SIGNED = LinearSegmentedColormap.from_list("signed", [layout.RED, layout.NEUTRAL, layout.BLUE])
MARKERS = "osD^xvP*"
DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (8, 2, 1, 2)))
PANEL_HEIGHT, NARROWEST_PANEL = 1.7, 2.2
LABEL_CHARACTERS = 20


def _errors(series: Series) -> Any:
    return None if series.above is None else np.nan_to_num([series.below, series.above])


def _legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """It makes the figure taller."""
    if names := [one_line(name) for name in handles if name]:
        width, height = figure.get_size_inches()
        per_row = max(1, int(width / (0.5 + CHARACTER * longest(names))))
        figure.legend(
            [handles[name] for name in handles if name],
            [text(name, width - 0.5) for name in names],
            loc="outside lower center",
            ncols=per_row,
            frameon=False,
            handlelength=2.6,
        )
        figure.set_size_inches(width, height + 1.2 * LINE * math.ceil(len(names) / per_row) + 0.1)


def _curves(block: Curves, width: float) -> Figure:
    figure, (axes,) = grid(block.title, 1, 1, width, 2)
    places, handles = list(block.frame[block.x].unique()), {}
    is_numeric = pd.api.types.is_numeric_dtype(block.frame[block.x])
    lines = layout.curve_series(block)
    for series, x in zip(lines, layout.spacing_of(block, lines).places, strict=True):
        style = {
            "color": series.colour,
            "linestyle": DASHES[series.dash % len(DASHES)],
            "marker": MARKERS[series.marker % len(MARKERS)],
            "markersize": 2.5,
            "linewidth": 1,
        }
        handles[series.name] = axes.errorbar(x, series.y, _errors(series), elinewidth=0.5, **style)  # type: ignore[arg-type]
    axes.set(xlabel=text(block.x_title or block.x, width - 0.6), ylabel=text(block.y_title or block.y, 1.7))
    axes.set(xscale="log" if block.log_x else "linear", yscale="log" if block.log_y else "linear")
    if block.log_x or block.log_y:
        (axes.xaxis if block.log_x else axes.yaxis).set(minor_locator=NullLocator(), major_formatter="{x:g}")
    if not is_numeric:
        is_crowded = CHARACTER * (longest(places) + 1) * len(places) > width - 0.7
        names = [shortened(place, 26) for place in places]
        axes.set_xticks(
            range(len(places)),
            names,
            rotation=30 if is_crowded else 0,
            ha="right" if is_crowded else "center",
        )
    elif block.x_ticks is not None or len(places) == 1:
        ticks = places if block.x_ticks is None else block.x_ticks
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    elif pd.api.types.is_integer_dtype(block.frame[block.x]):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    _legend(figure, handles)
    return figure


def _histograms(block: Histograms, width: float) -> Figure:
    bins, handles = layout.bins_of(block), {}
    n_columns = max(1, min(len(bins.counts), int(width / NARROWEST_PANEL)))
    figure, panels = grid(block.title, len(bins.counts), n_columns, width, PANEL_HEIGHT)
    step = 0.88 * bins.width / max(1, len(bins.groups))
    for axes, (title, groups) in zip(panels, bins.counts.items(), strict=True):
        for name, counts in groups.items():
            number = bins.groups.index(name)
            handles[name] = axes.bar(
                bins.centres + step * (number - (len(bins.groups) - 1) / 2),
                counts,
                step,
                color=layout.colour_of(number),
            )
        axes.set(
            title=text(title, width / n_columns),
            xlabel=text(block.x_title, width / n_columns - 0.4),
            xlim=block.x_range,
        )
        if bins.is_log:
            axes.set(
                yscale="log", ylim=(0.5, 1.3 * bins.tallest), ylabel=one_line(f"{block.y_title} (log scale)")
            )
            axes.yaxis.set_major_formatter("{x:g}")
        else:
            axes.set(ylim=(0, 1.05 * max(1, bins.tallest)), ylabel=one_line(block.y_title))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, handles)
    return figure


def _bars(block: Bars, width: float) -> Figure:
    is_flat, handles = layout.lies_flat(block, (width - 0.6) / CHARACTER), {}
    names = ["\n".join(layout.wrapped(name, 24, 2)) for name in block.names]
    pitch = max(
        LINE * max((name.count("\n") + 1.2 for name in names), default=1), 0.05 * (1 + len(block.groups))
    )
    figure, (axes,) = grid(block.title, 1, 1, width, 0.5 + pitch * len(names) if is_flat else 2)
    step = 0.8 / max(1, len(block.groups))
    for number, series in enumerate(layout.bar_series(block)):
        places = series.x + step * (number - (len(block.groups) - 1) / 2)
        style: dict[str, Any] = {
            "color": series.colour,
            "error_kw": {"linewidth": 0.5},
            "xerr" if is_flat else "yerr": _errors(series),
        }
        handles[series.name] = (axes.barh if is_flat else axes.bar)(places, series.y, step, **style)
        for place in places[series.y == 0]:  # a bar with no area
            stroke = [place - step / 2, place + step / 2], [0, 0]
            axes.plot(
                *stroke[:: -1 if is_flat else 1],
                color=series.colour,
                linewidth=2,
                solid_capstyle="butt",
                clip_on=False,
                zorder=3,
            )
    of_names, of_values = (axes.yaxis, axes.xaxis) if is_flat else (axes.xaxis, axes.yaxis)
    of_names.set_ticks(range(len(names)), names)
    of_names.set_label_text(one_line(block.x_title))
    of_values.set_label_text(text(block.y_title, 1.7))
    if is_flat:
        axes.set_ylim(len(names) - 0.5, -0.5)
    _legend(figure, handles if len(handles) > 1 else {})
    return figure


def _scatters(block: Scatters, width: float) -> Figure:
    n_columns = max(1, min(len(block.clouds), int(width / 1.6)))
    figure, panels = grid(block.title, len(block.clouds), n_columns, width, PANEL_HEIGHT)
    for number, (axes, cloud) in enumerate(zip(panels, block.clouds, strict=True)):
        axes.scatter(cloud.x, block.y, 8, color=COLOURS[0])
        room = width / n_columns - 0.35
        axes.set(
            title=text(cloud.title, room),
            xlabel=text(cloud.x_title, room),
            ylabel="" if number % n_columns else one_line(block.y_title),
        )
        axes.sharey(panels[0])
        if cloud.log_x:
            axes.set_xscale("log")
            axes.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:.0e}")
    return figure


def _heat_maps(block: HeatMaps, width: float) -> Figure:
    row_labels = 0.3 + CHARACTER * min(LABEL_CHARACTERS, max(longest(panel.rows) for panel in block.maps))
    n_columns = int(
        np.clip(
            (width - 0.6) // (row_labels + (1.4 if len(block.maps) <= 6 else 0.9)),
            1,
            min(block.per_row, len(block.maps)),
        )
    )
    panel_width = (width - 0.6) / n_columns - row_labels
    n_rows = max(len(panel.values) for panel in block.maps)
    height = float(
        np.clip(LINE * n_rows, 0.6, 6) if block.maps[0].rows is not None else np.clip(0.08 * n_rows, 0.7, 1.6)
    )
    column_labels = min(
        LABEL_CHARACTERS, max(0 if panel.columns is None else longest(panel.columns) for panel in block.maps)
    )
    is_upright = layout.has_upright_labels(block, panel_width / CHARACTER)
    titles = [text(panel.title, panel_width + 0.2) for panel in block.maps]
    around = (
        0.42
        + LINE * max(len(title.splitlines()) for title in titles)
        + (CHARACTER * column_labels if is_upright else 0)
    )
    figure, panels = grid(block.title, len(block.maps), n_columns, width, height + around)

    scale = layout.colour_scale(block)
    for axes, panel, title in zip(panels, block.maps, titles, strict=True):
        values = layout.shades(block, panel)
        edges = [np.arange(size + 1) - 0.5 for size in reversed(values.shape)]
        colours = {
            "cmap": SIGNED if layout.is_signed(block) else "Blues",
            "vmin": scale.low,
            "vmax": scale.high,
        }
        mesh = axes.pcolormesh(*edges, values, edgecolors="face", linewidth=0.1, **colours)  # type: ignore[arg-type]
        if corner := layout.marked_corner(panel):
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=layout.OUTLINE, clip_on=False, zorder=3))
        pitch = LINE if is_upright else CHARACTER * layout.level_room(panel.columns)
        axes.set_xticks(
            *layout.ticks(panel.columns, values.shape[1], panel_width / pitch + 0.5, LABEL_CHARACTERS),
            rotation=90 if is_upright else 0,
        )
        axes.set_yticks(*layout.ticks(panel.rows, len(values), height / LINE + 0.5, LABEL_CHARACTERS))
        axes.set(
            title=title,
            xlabel=one_line(block.x_title),
            ylabel=text(block.y_title, height + 0.2),
            ylim=(len(values) - 0.5, -0.5),
        )
        texts = layout.cell_texts(
            block, panel, panel_width / values.shape[1] / (CHARACTER * (POINTS - 1) / POINTS)
        )
        for row, column in np.ndindex(*values.shape) if texts and height / len(values) > 0.08 else ():
            colour = "white" if abs(values[row, column]) > 0.6 * scale.high else "black"
            axes.text(
                column,
                row,
                (texts or [])[row][column],
                ha="center",
                va="center",
                size=POINTS - 1,
                color=colour,
                in_layout=False,
            )
    share = min(1, 1.5 / (figure.get_figheight() - 0.6))
    extend = ("both" if block.signed else "max") if scale.is_cut else "neither"
    bar = figure.colorbar(
        mesh,
        ax=panels,
        label=text(block.unit, max(1.1, min(1.7, height))),
        shrink=share,
        aspect=14,
        extend=extend,
    )
    if block.ranks:
        places, ranks = layout.rank_ticks()
        bar.set_ticks(places, labels=ranks)
    return figure


DRAWERS: dict[type, Callable[[Any, float], Figure]] = {
    HeatMaps: _heat_maps,
    Curves: _curves,
    Histograms: _histograms,
    Bars: _bars,
    Scatters: _scatters,
}
