"""A token view as a matplotlib figure: each panel's tokens in lines, summed over layers.

A report's script gives this picture the colours and headings of a reader's choice. It finds the parts by their `gid`.
"""

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from relrecall.views.blocks import TokenView
from relrecall.views.layout import wrapped
from relrecall.views.pictures.canvas import CHARACTER, LINE
from relrecall.views.pictures.charts import SIGNED
from relrecall.views.tokens import Box, Mark, boxes_of, possible_titles, shown_marks

ROW, MARGIN = 1.35 * LINE, 0.05
UNDERLINES = {"subject": "#009e73", "object": "#e69f00", "generated": "#999999"}
PADDING = 0.25 * CHARACTER  # on both sides of an outline, to keep it off the letters


def draw_tokens(view: TokenView, width: float) -> Figure:
    """The layout depends on no score and no class, so that the pictures of two classes match."""
    marks = shown_marks(view)
    boxes = boxes_of(marks, (width - 2 * MARGIN) / CHARACTER)
    figure = Figure((width, 1))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-MARGIN, width - MARGIN))
    axes.set_axis_off()

    def paragraph(name: str, words: str, top: float, *others: str) -> float:
        """It has room for any of the `others`. Returns where it ends."""
        lines, *rest = (wrapped(each, width / CHARACTER) for each in (words, *others))
        lines += ["\N{NO-BREAK SPACE}"] * (max(map(len, [lines, *rest])) - len(lines))
        for row, line in enumerate(lines):
            axes.text(0, top + LINE * (row + 0.7), line, gid=f"{name}-{row}")
        return top + LINE * len(lines)

    top = paragraph("title", view.title, 0, *possible_titles(view)) + LINE / 2 if view.title else 0
    for panel, (title, scores) in enumerate(view.scores.items()):
        totals = [float(scores.sum(0)[mark["parts"]].sum()) for mark in marks]
        # As on the page: the first token soaks up attention, and a fold adds up many.
        sizes = [
            abs(total) for mark, total in zip(marks[1:], totals[1:], strict=True) if not mark.get("fold")
        ]
        limit = view.limit or max([1e-12, *sizes])
        scale, signs = f"full colour at {float(f'{limit:.2g}'):g}", "; blue for, red against"
        top = paragraph(f"heading-{panel}", title + ", all layers, summed" * (len(scores) > 1), top)
        top = paragraph(f"scale-{panel}", scale + signs * (min(totals) < 0), top, scale + signs)
        for box in boxes:
            mark, total = (None, 0.0) if box.mark is None else (marks[box.mark], totals[box.mark])
            _draw_box(axes, box, mark, max(-1, min(1, total / limit)), top, panel)
        top += ROW * (boxes[-1].row + 1.6)
    roles = [role for role in UNDERLINES if role in view.roles]
    for number, role in enumerate(roles):
        _underline(axes, role, 0.8 * number, top + LINE / 2, 0.15)
        axes.text(0.8 * number + 0.2, top + LINE / 2, role, va="center_baseline")
    height = top + ROW * bool(roles)
    axes.set_ylim(height, -MARGIN)
    figure.set_figheight(height + MARGIN)
    return figure


def _draw_box(axes: Axes, box: Box, mark: Mark | None, share: float, top: float, panel: int) -> None:
    """Without a mark, it is a label."""
    is_outlined = mark is None or "rr-recall" in mark["marks"]
    padding = PADDING * (mark is not None and is_outlined)
    x, y, length = CHARACTER * box.column + padding, top + ROW * box.row, CHARACTER * box.length + 2 * padding
    name = f"{panel}-{box.mark}" if mark else f"{panel}-label-{box.row}-{box.column}"
    axes.add_patch(
        Rectangle(
            (x, y),
            length,
            LINE,
            facecolor="white" if mark is None else SIGNED(0.5 + share / 2),
            edgecolor="black" if is_outlined else "none",
            linewidth=0.6,
            zorder=1 + is_outlined,
            gid=f"box-{name}",
        )
    )
    axes.text(
        x + length - padding,
        y + LINE / 2,
        box.words.strip(),
        ha="right",
        va="center_baseline",
        family=["monospace", *rcParams["font.family"]],
        color="white" if abs(share) > 0.65 else "black",
        gid=f"word-{name}",
    )
    for role in UNDERLINES:
        if mark and f"rr-{role}" in mark["marks"]:
            _underline(axes, role, x, y + 1.12 * LINE, length)


def _underline(axes: Axes, role: str, x: float, y: float, length: float) -> None:
    axes.plot([x, x + length], [y, y], color=UNDERLINES[role], linewidth=1.2, solid_capstyle="butt")
