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
LONGEST_NAMES = 8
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


def possible_titles(view: TokenView) -> list[str]:
    """The view's title for each of the longest contrasts that a reader can choose."""
    if view.contrasts is None:
        return []
    names = sorted(view.contrasts.names, key=len)[-LONGEST_NAMES:]
    return [
        view.title.replace(_first_name(view.contrasts), contrast_name(name, rival))
        for name in names
        for rival in (None, *names)
        if rival != name
    ]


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


def _first_name(contrasts: Contrasts) -> str:
    names, rival = contrasts.names, contrasts.rival
    return contrast_name(names[contrasts.chosen], None if rival is None else names[rival])


def _contrast_data(contrasts: Contrasts) -> dict[str, Any]:
    return {
        "logits": list(contrasts.logits),
        "names": list(map(repr, contrasts.names)),
        "firstName": _first_name(contrasts),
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
