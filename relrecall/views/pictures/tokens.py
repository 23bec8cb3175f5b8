"""A token view as a matplotlib figure: each panel's tokens in lines, summed over layers."""

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from relrecall.views.blocks import TokenView
from relrecall.views.pictures.canvas import CHARACTER, LINE, text
from relrecall.views.pictures.charts import SIGNED
from relrecall.views.tokens import boxes_of, shown_marks

ROW, MARGIN = 1.35 * LINE, 0.05
UNDERLINES = {"subject": "#009e73", "object": "#e69f00", "generated": "#999999"}


def draw_tokens(view: TokenView, width: float) -> Figure:
    marks = shown_marks(view)
    boxes = boxes_of(marks, (width - 2 * MARGIN) / CHARACTER)
    roles = [role for role in UNDERLINES if role in view.roles]
    headings = {}
    for title, scores in view.scores.items():
        totals = [float(scores.sum(0)[mark["parts"]].sum()) for mark in marks]
        # As on the page: the first token soaks up attention, and a fold adds up many.
        sizes = [
            abs(total) for mark, total in zip(marks[1:], totals[1:], strict=True) if not mark.get("fold")
        ]
        limit = view.limit or max([1e-12, *sizes])
        signs = "; blue for, red against" if min(totals) < 0 else ""
        layers = ", all layers" if len(scores) > 1 else ""
        headings[title] = (
            text(f"{title}{layers} (full colour at {float(f'{limit:.2g}'):g}{signs})", width),
            totals,
            limit,
        )
    title = text(view.title, width)
    top = LINE * (len(title.splitlines()) + 0.5) if title else 0
    height = top + sum(
        LINE * len(heading.splitlines()) + ROW * (boxes[-1].row + 1.6) for heading, _, _ in headings.values()
    )
    height += ROW if roles else 0

    figure = Figure((width, height + MARGIN))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-MARGIN, width - MARGIN), ylim=(height, -MARGIN))
    axes.set_axis_off()
    axes.text(0, 0, title, va="top")
    for heading, totals, limit in headings.values():
        axes.text(0, top, heading, va="top")
        top += LINE * len(heading.splitlines())
        for place, words, column, row, n_cells in boxes:
            x, y, length = CHARACTER * column, top + ROW * row, CHARACTER * n_cells
            mark, share = (
                (None, 0.0) if place is None else (marks[place], max(-1, min(1, totals[place] / limit)))
            )
            is_outlined = mark is None or "rr-recall" in mark["marks"]
            colours = {
                "facecolor": "white" if mark is None else SIGNED(0.5 + share / 2),
                "edgecolor": "black" if is_outlined else "none",
            }
            axes.add_patch(Rectangle((x, y), length, LINE, linewidth=0.6, zorder=1 + is_outlined, **colours))  # type: ignore[arg-type]
            axes.text(
                x + length,
                y + LINE / 2,
                words.strip(),
                ha="right",
                va="center_baseline",
                family=["monospace", *rcParams["font.family"]],
                color="white" if abs(share) > 0.65 else "black",
            )
            for role in roles:
                if mark and f"rr-{role}" in mark["marks"]:
                    axes.plot(
                        [x, x + length],
                        [y + 1.12 * LINE] * 2,
                        color=UNDERLINES[role],
                        linewidth=1.2,
                        solid_capstyle="butt",
                    )
        top += ROW * (boxes[-1].row + 1.6)
    for number, role in enumerate(roles):
        axes.plot(
            [0.8 * number, 0.8 * number + 0.15], [top + LINE / 2] * 2, color=UNDERLINES[role], linewidth=1.2
        )
        axes.text(0.8 * number + 0.2, top + LINE / 2, role, va="center_baseline")
    return figure
