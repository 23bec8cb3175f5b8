"""The one look of all figures."""

import html
import textwrap

import plotly.graph_objects as go

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#999933"]
SIGNED = [[0, "#b2182b"], [0.5, "#f7f7f7"], [1, "#2166ac"]]
LINE_PIXELS = 16


def label(value: object, width: int = 0) -> str:
    """Text that plotly shows as typed, not as tags, entities or TeX; wrapped at `width` if given."""
    words = str(value).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}")
    lines = textwrap.wrap(words, width, max_lines=3, placeholder=" ...") if width else [words]
    escaped = "<br>".join(html.escape(line, quote=False) for line in lines)
    return escaped.replace("$", "&#36;").replace("%{", "&#37;{")


def finish(figure: go.Figure, title: str, height: int = 380) -> go.Figure:
    """Add the title and the style. `height` is in pixels, without the panels' titles."""
    panel_title_lines = max((note.text.count("<br>") + 1 for note in figure.layout.annotations), default=0)
    extra = LINE_PIXELS * panel_title_lines
    placement = {"x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 14}}
    figure.update_layout(
        template="plotly_white",
        title={"text": label(title), "font": {"size": 15}, **placement},
        font={"family": "system-ui, sans-serif", "size": 12},
        height=height + extra,
        margin={"l": 60, "r": 30, "t": 54 + extra, "b": 50},
        colorway=COLOURS,
    )
    figure.update_annotations(font_size=12)
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
