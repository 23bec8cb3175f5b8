"""What the scripts need to draw a `TokenView` or an `AttentionView` with circuitsvis."""

import html
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from relrecall.views.blocks import AttentionView, Contrasts, TokenView
from relrecall.views.layout import one_line, values_of

Mark = dict[str, Any]  # `text`, as `markup`, CSS `marks`, and the `parts`: tokens whose scores it adds up
FOLD = " \N{MIDLINE HORIZONTAL ELLIPSIS} "
COLUMN_CELLS = 54  # in a line of a picture that a script draws
ATTENTION_AXES: dict[str, Any] = {
    "x_title": "source token",
    "y_title": "attending token",
    "unit": "attention",
}


class Box(NamedTuple):
    """A mark's place in a picture, in cells of a monospaced font."""

    mark: int | None  # None for a label
    words: str
    column: int
    row: int
    length: int


def contrast_name(relation: str, rival: str | None) -> str:
    return f"{relation!r} against {'the others' if rival is None else repr(rival)}"


def token_view_data(view: TokenView) -> dict[str, Any]:
    """`values` is [score, layer, token], where layer 0 is the sum of the others."""
    letters = _letters(view)
    data: dict[str, Any] = {
        "values": list(map(_with_sum, view.scores.values())),
        "full": letters,
        "folded": shown_marks(view),
        "limit": view.limit,
        "title": one_line(view.title),
    }
    data["boxes"] = {name: boxes_of(data[name], COLUMN_CELLS) for name in ("full", "folded")}
    return data | ({"contrasts": _contrast_data(view.contrasts)} if view.contrasts else {})


def attention_view_data(view: AttentionView) -> dict[str, Any]:
    """The tokens are drawn on a canvas, so they need no escaping."""
    patterns = [
        {
            "title": one_line(f"{view.title}: {each.title}"),
            "tokens": list(map(one_line, each.rows or ())),
            "attention": values_of(each).round(4).tolist(),
        }
        for each in view.patterns
    ]
    return {"patterns": patterns, "axes": ATTENTION_AXES}


def changeable_texts(view: object) -> list[str]:
    """All that a script may have to write in a picture. Nothing, if the reader has no choice."""
    if isinstance(view, AttentionView):
        return [view.title, *(text for each in view.patterns for text in (each.title, *(each.rows or ())))]
    if isinstance(view, TokenView) and not view.labels:
        return [view.title, *view.tokens, *view.scores, *(view.contrasts.names if view.contrasts else ())]
    return []


def cells(words: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in words)


def boxes_of(marks: Sequence[Mark], line_cells: float) -> list[Box]:
    """A label is in brackets, with room on both sides, so that it is never read as part of the text."""
    boxes: list[Box] = []
    column, row = 0, 0
    for place, mark in enumerate(marks):
        parts: list[tuple[int | None, str, int]] = [(place, " ... " if mark.get("fold") else mark["text"], 0)]
        parts += [(None, f"[{mark['label']}]", 1)] if "label" in mark else []
        for owner, text, gap in parts:
            length = cells(words := one_line(text))
            column += gap
            if column > gap and column + length > line_cells:
                column, row = 0, row + 1
            boxes.append(Box(owner, words, column, row, length))
            column += length + gap
    return boxes


def shown_marks(view: TokenView) -> list[Mark]:
    return _without_scaffold(_letters(view))


def _contrast_data(contrasts: Contrasts) -> dict[str, Any]:
    names, rival = contrasts.names, contrasts.rival
    return {
        "logits": list(contrasts.logits),
        "names": list(map(repr, names)),
        "firstName": contrast_name(names[contrasts.chosen], None if rival is None else names[rival]),
        "tokenScores": list(map(_with_sum, contrasts.scores)),
        "headScores": list(map(_rounded, contrasts.head_scores)),
        "heads": contrasts.heads.to_dict("split")["data"],
        "map": {name: getattr(contrasts.head_map, name) for name in ("title", "x_title", "y_title", "unit")},
        "followers": dict(contrasts.followers),
    }


def _with_sum(scores: torch.Tensor) -> list[list[float]]:
    return _rounded(torch.cat([scores.sum(0, keepdim=True), scores]))


def _rounded(scores: torch.Tensor) -> list[list[float]]:
    return [[float(f"{value:.6g}") for value in layer] for layer in scores.tolist()]


def _letters(view: TokenView) -> list[Mark]:
    """Tokens that share one letter are drawn as one."""
    shown: list[Mark] = []
    for place, (piece, role) in enumerate(zip(view.tokens, view.roles, strict=True)):
        if piece or not shown:
            shown.append({"text": piece, "markup": html.escape(piece), "marks": f"rr-{role}", "parts": []})
        shown[-1]["parts"].append(place)
        if view.labels and view.labels[place]:
            shown[-1]["label"] = view.labels[place]
    if not view.labels:
        shown[-1]["marks"] += " rr-recall"
    return shown


def _without_scaffold(letters: list[Mark]) -> list[Mark]:
    """Each stretch of scaffolding becomes one mark that carries its total score."""
    shown: list[Mark] = []
    for letter in letters:
        if letter["marks"] != "rr-scaffold":
            shown.append(letter)
        elif shown and shown[-1]["marks"] == "rr-scaffold":
            shown[-1]["parts"] += letter["parts"]
        else:
            markup = f"{FOLD}\n" if shown else FOLD
            shown.append(letter | {"markup": markup, "parts": list(letter["parts"]), "fold": True})
    return shown
