"""The circuitsvis token view: TokenScore and its baselines side by side, summed or by layer."""

import html
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from relrecall.probing.explanation import Explanation
from relrecall.views.blocks import asset, script_json, text

TITLES = {"token_score": "TokenScore", "gxa": "GxA", "attention": "Attention"}


@dataclass(frozen=True)
class TokenView:
    why: Explanation

    def markup(self) -> str:
        """Needs the circuitsvis bundle earlier on the page."""
        why, name, methods = self.why, f"rr-{uuid.uuid4().hex}", self.why._methods()
        by_layer = [torch.cat([scores.sum(0, keepdim=True), scores]).tolist() for scores in methods.values()]
        values = [[[float(f"{value:.5g}") for value in row] for row in each] for each in by_layer]
        full = _letters(why)
        view = {"values": values, "full": full, "folded": _without_scaffold(full)}
        options = "".join(f"<option>layer {layer}</option>" for layer in range(len(why.token_scores)))
        panels = "".join(
            f"<div><b>{TITLES[method]}</b><small></small><div></div></div>" for method in methods
        )
        return (
            f'<div class="rr-tokens" id="{name}"><div class="rr-controls">'
            f'<select aria-label="Layer"><option>all layers, summed</option>{options}</select>'
            '<label><input type="checkbox"> show chat scaffolding</label><span class="rr-subject">subject</span>'
            '<span class="rr-object">object</span><span class="rr-recall">&nbsp;recall position&nbsp;</span></div>'
            f'<div class="rr-panels">{panels}</div><div class="rr-next">Next comes the object, '
            f'<span class="rr-object">{text(why.example.object)}</span>, which is not run. Blue speaks for the '
            "prediction, red against. Hover for values.</div></div>"
            f"<script>{asset('tokens.js')}({script_json(name)}, {script_json(view)});</script>"
        )


def _letters(why: Explanation) -> list[dict[str, Any]]:
    """Tokens to draw. Those that share one letter are drawn as one, with their scores added."""
    shown: list[dict[str, Any]] = []
    for place, (piece, role) in enumerate(zip(why.tokens, why.roles, strict=True)):
        if piece or not shown:
            shown.append({"markup": html.escape(piece), "marks": f"rr-{role}", "parts": []})
        shown[-1]["parts"].append(place)
    shown[-1]["marks"] += " rr-recall"
    return shown


def _without_scaffold(tokens: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each stretch of scaffolding becomes one mark that carries its total score."""
    shown: list[dict[str, Any]] = []
    for token in tokens:
        if token["marks"] != "rr-scaffold":
            shown.append(token)
        elif shown and shown[-1]["marks"] == "rr-scaffold":
            shown[-1]["parts"] += token["parts"]
        else:
            shown.append(
                token
                | {
                    "markup": " \N{MIDLINE HORIZONTAL ELLIPSIS} " + "\n" * bool(shown),
                    "parts": list(token["parts"]),
                    "fold": True,
                }
            )
    return shown
