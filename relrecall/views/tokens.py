"""What the scripts need to draw a `TokenView` or an `AttentionView` with circuitsvis."""

import html
from typing import Any

import torch

from relrecall.views.blocks import AttentionView, TokenView
from relrecall.views.layout import one_line, values_of

Mark = dict[str, Any]  # `text`, as `markup`, CSS `marks`, and the `parts`: tokens whose scores it adds up
FOLD = " \N{MIDLINE HORIZONTAL ELLIPSIS} "


def token_view_data(view: TokenView) -> dict[str, Any]:
    """`values` is [score, layer, token], where layer 0 is the sum of the others."""
    letters = _letters(view)
    data: dict[str, Any] = {
        "values": list(map(_with_sum, view.scores.values())),
        "full": letters,
        "folded": shown_marks(view),
        "limit": view.limit,
    }
    if view.contrasts:
        data["contrasts"] = {
            "logits": list(view.contrasts.logits),
            "values": list(map(_with_sum, view.contrasts.scores)),
        }
    return data


def attention_view_data(view: AttentionView) -> list[dict[str, Any]]:
    """The tokens are drawn on a canvas, so they need no escaping."""
    return [
        {"tokens": list(map(one_line, each.rows or ())), "attention": values_of(each).round(4).tolist()}
        for each in view.patterns
    ]


def shown_marks(view: TokenView) -> list[Mark]:
    return _without_scaffold(_letters(view))


def _with_sum(scores: torch.Tensor) -> list[list[float]]:
    return [
        [float(f"{value:.6g}") for value in layer]
        for layer in torch.cat([scores.sum(0, keepdim=True), scores]).tolist()
    ]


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
