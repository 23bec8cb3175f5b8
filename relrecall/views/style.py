"""The one look of all plotly figures. Sizes are in pixels."""

import functools
import html
from typing import Any

import plotly.graph_objects as go
import plotly.io

from relrecall.views.layout import COLOURS, one_line, wrapped

WIDE, NARROW = 900, 600  # a figure is laid out for one of these widths, and stretches
LINE, CHARACTER, TITLE_CHARACTER = 16, 7.0, 8.4
HOVER_CHARACTERS = 36
UPLOAD_BUTTON = "sendChartToCloud"
_OTHER_PLOTS = ("polar", "ternary", "scene", "geo", "map", "mapbox")


def config_for(file_name: str) -> dict[str, Any]:
    return {
        "displaylogo": False,
        "responsive": True,
        "showSendToCloud": False,
        "toImageButtonOptions": {"format": "svg", "filename": file_name},
    }


def label(value: object, width: float = 0) -> str:
    """Text that plotly shows as typed, not as tags, entities or TeX; wrapped at `width` characters if given."""
    lines = wrapped(value, width) if width else [one_line(value)]
    escaped = "<br>".join(html.escape(line, quote=False) for line in lines)
    return escaped.replace("$", "&#36;").replace("%{", "&#37;{")


def hover(*lines: object) -> str:
    """Short lines, as plotly cuts a wide label off at the figure's edge."""
    return "<br>".join(label(line, HOVER_CHARACTERS) for line in lines if str(line))


def n_lines(labels: Any) -> int:
    return max((text.count("<br>") + 1 for text in labels if text), default=0)


@functools.cache
def _template() -> go.layout.Template:
    """plotly_white without the kinds of plot that no chart has, as plotly checks all of it for each figure."""
    whole = plotly.io.templates["plotly_white"].to_plotly_json()
    return go.layout.Template(
        data={kind: whole["data"][kind] for kind in ("bar", "scatter", "heatmap")},
        layout={name: part for name, part in whole["layout"].items() if name not in _OTHER_PLOTS},
    )


def finish(figure: go.Figure, title: str, width: int, height: float = 280, below: float = 50) -> go.Figure:
    """Add the title, the legend and the style. `height` is that of the plots, and `below` the room under them."""
    title = label(title, (width - 20) / TITLE_CHARACTER)
    above = 34 + 20 * n_lines([title]) + LINE * n_lines(note.text for note in figure.layout.annotations)
    names = {trace.name for trace in figure.data if trace.name and trace.showlegend is not False}
    if figure.layout.showlegend and names:
        per_row = max(1, (width - 90) // (50 + CHARACTER * max(map(len, names))))
        below += 10 + 22 * -(-len(names) // per_row)
    figure.layout.template = _template()
    figure.update_layout(
        title={"text": title, "font": {"size": 15}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 26}},
        font={"family": "system-ui, sans-serif", "size": 12},
        height=round(above + height + below),
        margin={"l": 60, "r": 30, "t": above, "b": below},
        legend={
            "orientation": "h",
            "x": 0,
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        colorway=COLOURS,
        hoverlabel={"align": "left", "namelength": -1},
    )
    figure.update_annotations(font_size=12)
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
