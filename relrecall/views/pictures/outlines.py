"""What a report's script needs to draw pictures itself: the look, and each letter's outline for a PDF."""

import functools
import string
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath

from relrecall.views.layout import BLUE, NEUTRAL, RED, one_line
from relrecall.views.pictures.canvas import CHARACTER, LINE, POINTS
from relrecall.views.pictures.files import drawing, further_fonts
from relrecall.views.pictures.tokens import UNDERLINES
from relrecall.views.tokens import cells

LOOK = {
    "size": POINTS,
    "cell": 72 * CHARACTER,
    "line": 72 * LINE,
    "red": RED,
    "neutral": NEUTRAL,
    "blue": BLUE,
    "underlines": UNDERLINES,
}
_OPERATORS: dict[Any, str] = {Path.MOVETO: "m", Path.LINETO: "l", Path.CURVE3: "c", Path.CURVE4: "c"}


def letters_of(texts: Iterable[str]) -> dict[str, tuple[int, str]]:
    """The width in cells and the outline of each of their letters, and of all ASCII."""
    with drawing():
        return {
            letter: (cells(letter), _outline(letter))
            for letter in sorted(set(one_line("".join([string.printable, *texts]))))
        }


@functools.cache
def _outline(letter: str) -> str:
    """PDF's operators, for a font of size 1,000."""
    if letter.isspace():
        return ""
    font = FontProperties(["DejaVu Sans Mono", "DejaVu Sans", *further_fonts()])
    steps, last = [], np.zeros(2)
    for points, code in TextPath((0, 0), letter, 1000, font).iter_segments(simplify=False):
        if code == Path.CURVE3:  # PDF has only cubic curves
            control, end = points.reshape(2, 2)
            points = np.concatenate([(last + 2 * control) / 3, (end + 2 * control) / 3, end])
        if code in _OPERATORS:
            steps += [*(f"{value:.0f}" for value in points), _OPERATORS[code]]
            last = points[-2:]
    return " ".join([*steps, "f"]) if steps else ""
