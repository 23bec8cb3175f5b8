"""A block as the bytes of a picture's file."""

import io
import re
import threading
import warnings
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from relrecall.errors import RelrecallError
from relrecall.views.blocks import AttentionView, HeatMaps, TokenView
from relrecall.views.layout import BLUE, NEUTRAL, RED
from relrecall.views.pictures.canvas import CHARACTER, LINE, POINTS
from relrecall.views.pictures.charts import DRAWERS
from relrecall.views.pictures.tokens import draw_tokens
from relrecall.views.tokens import ATTENTION_AXES

WIDTHS = {"column": 3.3, "page": 6.9}  # in inches
DPI = 300
LOOK = {  # for a report's script, in points
    "size": POINTS,
    "cell": 72 * CHARACTER,
    "line": 72 * LINE,
    "width": 72 * WIDTHS["column"],
    "red": RED,
    "neutral": NEUTRAL,
    "blue": BLUE,
}
FURTHER_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
)
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_drawing = threading.Lock()  # matplotlib's settings are global


def picture(block: Any, format_name: str, width: str | float | None = None) -> tuple[bytes, str]:
    """The file, and the letters that no font has."""
    if isinstance(block, AttentionView):
        block = HeatMaps([block.patterns[0]], title=block.title, signed=False, limit=1, **ATTENTION_AXES)
    inches, file = _inches(block, width), io.BytesIO()
    with _drawing, matplotlib.rc_context(_settings()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = {**DRAWERS, TokenView: draw_tokens}[type(block)](block, inches)  # type: ignore[operator]
        _lay_out(figure, format_name)
        figure.savefig(file, format=format_name, dpi=DPI, metadata=_UNDATED.get(format_name))
    codes = [int(found[1]) for warning in caught if (found := re.match(r"Glyph (\d+)", str(warning.message)))]
    return file.getvalue(), "".join(map(chr, dict.fromkeys(codes)))


def _further_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in FURTHER_FONTS if name in installed]


def _lay_out(figure: Figure, format_name: str) -> None:
    """Place the panels once, by that format's measures. Left to `savefig`, this costs another drawing."""
    if engine := figure.get_layout_engine():
        figure.set_dpi(DPI if format_name == "png" else 72)  # vector formats are measured in points
        with matplotlib.rc_context({"savefig.format": format_name}):
            engine.execute(figure)
        figure.set_layout_engine(None)


def _inches(block: Any, width: str | float | None) -> float:
    if width is None:
        has_words_in_cells = isinstance(block, HeatMaps) and block.maps[0].texts is not None
        width = "page" if has_words_in_cells else "column"
    inches = WIDTHS.get(width) if isinstance(width, str) else width
    if not isinstance(inches, int | float) or not 2 <= inches <= 50:
        raise RelrecallError(f"width must be 'column', 'page', or from 2 to 50 inches, not {width!r:.60}.")
    return float(inches)


def _settings() -> dict[Any, Any]:
    """Matplotlib's defaults, whatever the user has set. Text stays text, and is never read as TeX."""
    defaults = {name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"}
    return defaults | {
        "font.family": ["sans-serif", *_further_fonts()],
        "font.size": POINTS,
        "axes.titlesize": POINTS,
        "axes.linewidth": 0.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "xtick.major.size": 2,
        "ytick.major.size": 2,
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "relrecall",
        "pdf.fonttype": 42,  # publishers refuse Type 3
    }
