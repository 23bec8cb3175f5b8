"""The look of all pictures. Sizes are in inches."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relrecall.views.layout import wrapped

POINTS = 7
CHARACTER, LINE = 0.6 * POINTS / 72, 1.3 * POINTS / 72


def text(value: object, inches: float) -> str:
    return "\n".join(wrapped(value, inches / CHARACTER))


def canvas(title: str, width: float, height: float) -> Figure:
    """`height` is without the title."""
    heading = text(title, width * 0.88)
    figure = Figure((width, height + 1.2 * LINE * len(heading.splitlines())), layout="constrained")
    if heading:
        figure.suptitle(heading, fontsize=POINTS + 1)
    return figure


def grid(
    title: str, count: int, n_columns: int, width: float, panel_height: float, below: float = 0
) -> tuple[Figure, list[Axes]]:
    n_rows = math.ceil(max(1, count) / n_columns)
    figure = canvas(title, width, n_rows * panel_height + below)
    return figure, [figure.add_subplot(n_rows, n_columns, number + 1) for number in range(count)]
